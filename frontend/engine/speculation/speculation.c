#include "frontend/engine/speculation/speculation.h"

#include <math.h>
#include <stdlib.h>

#include "shared/log.h"
#include "shared/trace/trace.h"
#include "shared/util.h"

enum {
    DEFAULT_MAX_NODES = WORK_ASSURED_NODES,
    DEFAULT_MAX_DEPTH = 32,
    HOLD_OFF_TOKENS = 64,
    PLAIN_PASS_SPACING = 32, /* tokens */
};

struct speculation {
    struct speculator *speculator;
    struct draft_context context;
    struct drafter *drafters[SPEC_N_DRAFTERS]; /* NULL if it is not to be used */

    /* Lengths of the text before which there is no tree, no draft, and no pass just for timing. */
    size_t next_tree_at, next_draft_at, next_plain_at;

    enum { STAGE_IDLE, STAGE_DRAFTING, STAGE_DRAFTED } stage;
    bool is_drafting[SPEC_N_DRAFTERS];
    uint64_t draft_start_ns;
    struct tree tree; /* its first n_nodes are verified */
    uint32_t n_nodes;
    int32_t at;
    struct trial_cycle cycle;
};

void speculator_init(struct speculator *speculator, const struct work_model *model,
                     struct spec_settings settings) {
    *speculator = (struct speculator){.settings = settings};
    sizing_init(&speculator->sizing, model);
}

struct speculation *speculation_new(struct speculator *speculator,
                                    const struct draft_context *context) {
    const struct spec_settings *settings = &speculator->settings;
    struct speculation *s = xcalloc(1, sizeof *s);
    s->speculator = speculator;
    s->context = *context;
    if (settings->is_off) return s;
    if (settings->lookup != SPEC_LOOKUP_OFF)
        s->drafters[SPEC_LOOKUP] = drafter_new_lookup(&s->context, &speculator->odds[SPEC_LOOKUP]);
    if (client_model(context->client)->draft != WORK_DRAFT_NONE)
        s->drafters[SPEC_MODEL] = drafter_new_model(&s->context, &speculator->odds[SPEC_MODEL]);
    return s;
}

void speculation_free(struct speculation *s) {
    if (!s) return;
    for (int i = 0; i < SPEC_N_DRAFTERS; i++) drafter_free(s->drafters[i]);
    tree_fini(&s->tree);
    free(s);
}

static bool has_lookup(const struct speculation *s) {
    return s->drafters[SPEC_LOOKUP] &&
           (s->speculator->settings.lookup == SPEC_LOOKUP_ON || s->speculator->is_streamed);
}

bool speculation_has_drafter(const struct speculation *s) {
    return has_lookup(s) || s->drafters[SPEC_MODEL];
}

static size_t text_length(const struct speculation *s) {
    return s->context.tokens->count;
}

static bool is_adaptive(const struct speculation *s) {
    return s->speculator->settings.n_nodes == 0;
}

/* The nodes of a tree that fit in the context beside the draft. */
static uint32_t draft_room(const struct speculation *s) {
    uint32_t ctx_size = client_model(s->context.client)->draft_ctx_size;
    return (uint32_t)sub_or_zero(ctx_size, text_length(s) - 1);
}

static bool may_use(const struct speculation *s, int drafter) {
    if (!s->drafters[drafter] || text_length(s) < s->next_tree_at) return false;
    if (drafter == SPEC_LOOKUP) return has_lookup(s);
    return text_length(s) >= s->next_draft_at && draft_room(s) > 1 &&
           !trial_is_unloaded(&s->speculator->trial, now_ns());
}

/* Drafting */

/* Everything is weighed against a pass without guesses, so there must be one now and then. It may
 * go unmeasured, if another frontend fills the pass. */
static bool is_plain_pass_due(struct speculation *s) {
    if (sizing_knows_plain(&s->speculator->sizing) || text_length(s) < s->next_plain_at)
        return false;
    s->next_plain_at = text_length(s) + PLAIN_PASS_SPACING;
    return true;
}

static struct draft_shape next_shape(struct speculation *s, uint32_t room, uint32_t n_wanted) {
    const struct spec_settings *settings = &s->speculator->settings;
    if (may_use(s, SPEC_MODEL)) room = (uint32_t)min_u64(room, draft_room(s));
    uint64_t n_nodes = min_u64(settings->n_nodes, room), depth = settings->max_depth;
    struct sizing *sizing = is_adaptive(s) ? &s->speculator->sizing : NULL;
    if (sizing) {
        n_nodes = min_u64(min_u64(DEFAULT_MAX_NODES, sizing_max_nodes(sizing)), room);
        depth = min_u64(depth ? depth : DEFAULT_MAX_DEPTH, n_wanted - 1);
        if (is_plain_pass_due(s)) depth = 0;
    } else if (!depth) {
        depth = (uint64_t)ceil(sqrt((double)n_nodes));
    }
    return (struct draft_shape){(uint32_t)n_nodes, (uint32_t)min_u64(depth, n_nodes - 1), sizing};
}

static void begin_drafting(struct speculation *s, struct draft_shape shape) {
    s->stage = STAGE_DRAFTING;
    s->draft_start_ns = now_ns();
    tree_reset(&s->tree, s->context.tokens->ids[text_length(s) - 1], shape.max_nodes);
    for (int i = 0; i < SPEC_N_DRAFTERS; i++) {
        s->is_drafting[i] = shape.max_depth > 0 && may_use(s, i);
        if (s->is_drafting[i]) drafter_begin(s->drafters[i], shape);
    }
}

static void end_drafting(struct speculation *s) {
    const struct tree *trees[SPEC_N_DRAFTERS];
    uint32_t n_trees = 0;
    double draft_s = 0, setup_s = 0;
    for (int i = 0; i < SPEC_N_DRAFTERS; i++) {
        if (!s->is_drafting[i]) continue;
        trees[n_trees++] = &s->drafters[i]->tree;
        draft_s += s->drafters[i]->draft_s;
        setup_s += s->drafters[i]->setup_s;
    }
    tree_merge(&s->tree, trees, n_trees);
    const struct sizing *sizing = &s->speculator->sizing;
    s->n_nodes = is_adaptive(s) ? sizing_n_nodes(sizing, &s->tree, draft_s) : s->tree.n_nodes;
    s->at = 0;
    s->stage = STAGE_DRAFTED;
    s->cycle = (struct trial_cycle){
        .n_sharing = sizing->n_sharing,
        .n_tokens = 1,
        .plain_s = sizing_verify_s(sizing, 1),
        .planned_s = draft_s + sizing_verify_s(sizing, s->n_nodes),
        .taken_s = draft_s + setup_s / sizing->n_sharing,
    };
    if (n_trees)
        trace_ring_add((struct trace_span){s->draft_start_ns, now_ns(), s->n_nodes,
                                           TRACE_ON_SPECULATION, TRACE_DRAFT, 0});
}

enum draft_status speculation_draft(struct speculation *s, uint32_t max_nodes, uint32_t n_wanted) {
    if (s->stage == STAGE_IDLE) begin_drafting(s, next_shape(s, max_nodes, n_wanted));
    if (s->stage == STAGE_DRAFTED) return DRAFT_DONE;
    for (int i = 0; i < SPEC_N_DRAFTERS; i++) {
        struct drafter *drafter = s->drafters[i];
        s->is_drafting[i] = s->is_drafting[i] && may_use(s, i);
        if (!s->is_drafting[i] || drafter->is_grown) continue;
        enum draft_status status = drafter->ops->grow(drafter);
        if (status != DRAFT_DONE) return status;
        drafter->is_grown = true;
    }
    end_drafting(s);
    return DRAFT_DONE;
}

static void drop_tree(struct speculation *s) {
    s->stage = STAGE_IDLE;
    s->n_nodes = 0;
}

enum draft_status speculation_release(struct speculation *s, bool is_leaving) {
    struct drafter *drafter = s->drafters[SPEC_MODEL];
    if (is_leaving) drop_tree(s);
    if (!drafter || (!is_leaving && may_use(s, SPEC_MODEL))) return DRAFT_DONE;
    s->is_drafting[SPEC_MODEL] = false;
    return drafter->ops->release(drafter);
}

void speculation_take_reply(struct speculation *s) {
    struct drafter *drafter = s->drafters[SPEC_MODEL];
    drafter->ops->take_reply(drafter);
    const struct work_reply *reply = &s->context.call->reply;
    if (reply->kind == WORK_DONE) return;
    log_debug("going on without the draft for a while: %s", reply->err.text);
    s->next_draft_at = text_length(s) + HOLD_OFF_TOKENS;
}

void speculation_hold_off(struct speculation *s) {
    drop_tree(s);
    s->next_tree_at = text_length(s) + HOLD_OFF_TOKENS;
}

/* Verifying */

uint32_t speculation_n_nodes(const struct speculation *s) {
    return s->n_nodes;
}

void speculation_get_nodes(const struct speculation *s, struct work_node *nodes) {
    for (uint32_t i = 0; i < s->n_nodes; i++) {
        const struct tree_node *node = &s->tree.nodes[i];
        nodes[i] = (struct work_node){node->token, i ? node->parent : WORK_ROOT};
    }
}

/* A row that comes along costs little on a GPU, but on a CPU nearly as much as one that is fetched
 * by itself. So it goes down the likeliest path, as far as the text is more likely than not to. */
uint32_t speculation_get_rows(const struct speculation *s, int32_t node, int32_t *rows,
                              uint32_t max_rows) {
    const struct tree_node *nodes = s->tree.nodes;
    uint32_t count = 0;
    rows[count++] = node;
    for (int32_t i = node + 1; i < (int32_t)s->n_nodes && count < max_rows; i++) {
        if (nodes[i].chance < nodes[node].chance / 2) break;
        if (nodes[i].parent == rows[count - 1]) rows[count++] = i;
    }
    return count;
}

void speculation_take_pass(struct speculation *s, const struct work_reply *reply) {
    s->speculator->is_streamed = reply->stepped.is_streamed;
    s->cycle.taken_s += sizing_record_target(&s->speculator->sizing, reply);
}

static void judge_draft(struct speculation *s) {
    struct speculator *speculator = s->speculator;
    uint64_t time_ns = now_ns();
    if (!trial_record(&speculator->trial, &s->cycle, time_ns)) return;
    speculator->odds[SPEC_MODEL] = (struct odds){0}; /* its next trial starts afresh */
    log_debug("the draft does not pay; trying it again in %.1f s",
              (double)(speculator->trial.resume_ns - time_ns) / 1e9);
}

static void count_guess(struct acceptance *acceptance, const struct drafter *draft, int32_t token) {
    if (!draft || draft->at == TREE_NONE) return;
    const struct tree_node *nodes = draft->tree.nodes, *best = NULL;
    for (int32_t i = nodes[draft->at].first_child; i != TREE_NONE; i = nodes[i].next_sibling)
        if (!best || nodes[i].claim > best->claim) best = &nodes[i];
    acceptance->n_guesses += best != NULL;
    acceptance->n_right += best && best->token == token;
}

int32_t speculation_follow(struct speculation *s, int32_t token) {
    count_guess(&s->speculator->acceptance, s->drafters[SPEC_MODEL], token);
    for (int i = 0; i < SPEC_N_DRAFTERS; i++)
        if (s->drafters[i]) drafter_follow(s->drafters[i], token);
    if (s->stage != STAGE_DRAFTED) return TREE_NONE;

    const struct drafter *model = s->is_drafting[SPEC_MODEL] ? s->drafters[SPEC_MODEL] : NULL;
    s->at = tree_child(&s->tree, s->at, token);
    if (s->at != TREE_NONE && s->at < (int32_t)s->n_nodes) {
        s->cycle.n_tokens += model && model->at != TREE_NONE;
        return s->at;
    }
    if (model && is_adaptive(s)) judge_draft(s);
    drop_tree(s);
    return TREE_NONE;
}
