#include "frontend/engine/speculation/sizing.h"

#include <math.h>

#include "shared/util.h"

enum { MAX_PASS_NODES = 2048 };

#define LEAST_GAIN 1.01 /* for a larger tree; below it, noise would decide */

void sizing_init(struct sizing *sizing, const struct work_model *model) {
    *sizing = (struct sizing){.is_on_gpu = work_is_on_gpu(model), .n_sharing = 1};
    struct pass_load draft = cost_resident_load(model->draft_bytes, model->n_draft_layers);
    costs_init(&sizing->target, &model->load, &model->rates);
    costs_init(&sizing->draft, &draft, &model->rates);
}

static uint32_t n_steps_of(const struct work_reply *reply) {
    return (uint32_t)min_u64(max_u64(reply->stepped.n_pass_steps, 1), MAX_PASS_NODES);
}

static double record(struct costs *costs, const struct work_reply *reply) {
    uint32_t n_steps = n_steps_of(reply);
    double pass_s = (double)reply->stepped.pass_ns / 1e9;
    costs_record(costs, reply->stepped.n_pass_nodes, n_steps, pass_s);
    return pass_s / n_steps;
}

double sizing_record_target(struct sizing *sizing, const struct work_reply *reply) {
    sizing->n_sharing = n_steps_of(reply);
    return record(&sizing->target, reply);
}

double sizing_record_draft(struct sizing *sizing, const struct work_reply *reply) {
    return record(&sizing->draft, reply);
}

static double part_s(const struct sizing *sizing, const struct costs *costs, uint32_t n_nodes) {
    return costs_pass_s(costs, n_nodes * sizing->n_sharing) / sizing->n_sharing;
}

/* A size that was never measured costs only what cost_pass_s counts. On a GPU that is near the
 * truth; on a CPU one try could cost as much as a hundred tokens, so it goes up by steps. */
static uint32_t reach(const struct sizing *sizing, const struct costs *costs) {
    uint64_t n_nodes = sizing->is_on_gpu ? MAX_PASS_NODES : 2 * costs_largest(costs);
    return (uint32_t)max_u64(min_u64(n_nodes, MAX_PASS_NODES) / sizing->n_sharing, 1);
}

bool sizing_knows_plain(const struct sizing *sizing) {
    return costs_knows(&sizing->target, sizing->n_sharing);
}

double sizing_verify_s(const struct sizing *sizing, uint32_t n_nodes) {
    return part_s(sizing, &sizing->target, n_nodes);
}

uint32_t sizing_max_nodes(const struct sizing *sizing) {
    return reach(sizing, &sizing->target);
}

struct sized_tree {
    uint32_t n_nodes;
    double tokens_a_second;
};

static struct sized_tree choose(const struct sizing *sizing, const struct tree *tree,
                                double draft_s) {
    struct sized_tree best = {1, 0};
    double n_tokens = 0;
    for (uint32_t n_nodes = 0; n_nodes < tree->n_best;) {
        uint64_t next = min_u64(costs_next_size(n_nodes), tree->n_best);
        while (n_nodes < next) n_tokens += tree->nodes[tree->best[n_nodes++]].chance;
        double rate = n_tokens / (draft_s + sizing_verify_s(sizing, n_nodes));
        if (rate > LEAST_GAIN * best.tokens_a_second) best = (struct sized_tree){n_nodes, rate};
    }
    return best;
}

uint32_t sizing_n_nodes(const struct sizing *sizing, const struct tree *tree, double draft_s) {
    return choose(sizing, tree, draft_s).n_nodes;
}

/* In tokens, what one more node costs to verify. It is the mean over all larger trees, since the
 * next node alone may stand at a step in the cost that many more would make up for. A
 * mixture's cost rises steeply and then levels off, so there only the next few nodes count. */
static double node_price(const struct sizing *sizing, const struct tree *tree,
                         struct sized_tree now) {
    uint64_t largest = min_u64(costs_largest(&sizing->target) / sizing->n_sharing, tree->max_best);
    if (sizing->target.is_mixture) largest = 2 * (uint64_t)now.n_nodes;
    if (largest <= now.n_nodes) return 0;
    double more_s =
        sizing_verify_s(sizing, (uint32_t)largest) - sizing_verify_s(sizing, now.n_nodes);
    return now.tokens_a_second * more_s / (double)(largest - now.n_nodes);
}

/* The chance that the text takes any of the root's children, which stands for that of any node. */
static double coverage(const struct tree *tree) {
    double sum = 0;
    for (int32_t i = tree->nodes[0].first_child; i != TREE_NONE; i = tree->nodes[i].next_sibling)
        sum += tree->nodes[i].chance;
    return sum;
}

uint32_t sizing_width(const struct sizing *sizing, const struct tree *tree, double draft_s,
                      const int32_t *leaves, uint32_t n_leaves) {
    struct sized_tree now = choose(sizing, tree, draft_s);
    double price = fmax(node_price(sizing, tree, now), tree_cutoff(tree));
    double covered = coverage(tree), gain = 0, best_profit = 0;
    uint64_t max_width = min_u64(n_leaves, reach(sizing, &sizing->draft));
    uint32_t best_width = 0;
    for (uint32_t width = 1; width <= max_width; width++) {
        gain += covered * tree->nodes[leaves[width - 1]].chance - price;
        double profit = gain - now.tokens_a_second * part_s(sizing, &sizing->draft, width);
        if (profit > best_profit) best_profit = profit, best_width = width;
    }
    return best_width;
}
