/* The two ends of a mixture: choosing each token's experts, and adding up what they return. */
#include <math.h>
#include <sched.h>
#include <string.h>

#include "kernels/cpu/ops.h"
#include "shared/util.h"

/* Scratch memory holds the product's, and then the scores. */
static float *scores_of(const struct kern_route *op) {
    return (void *)((char *)op->scratch + cpu_matmul_scratch_bytes(op->n_tokens, op->n_embd));
}

size_t cpu_route_scratch_bytes(const struct kern_limits *limits) {
    return cpu_matmul_scratch_bytes(limits->n_tokens, limits->n_embd) +
           (size_t)limits->n_tokens * limits->n_experts * sizeof(float);
}

/* An insertion sort, which leaves the scores as weights. The first n_best experts enter whatever
 * their scores, so NaNs leave no place empty. */
static void find_best(const float *scores, uint32_t n_experts, struct kern_choice *best,
                      uint32_t n_best) {
    for (uint32_t expert = 0; expert < n_experts; expert++) {
        uint32_t at = (uint32_t)min_u64(expert, n_best);
        for (; at > 0 && scores[expert] > best[at - 1].weight; at--)
            if (at < n_best) best[at] = best[at - 1];
        if (at < n_best) best[at] = (struct kern_choice){expert, scores[expert]};
    }
}

static void soften(struct kern_choice *best, uint32_t n_best) {
    float most = best[0].weight, total = 0;
    for (uint32_t i = 0; i < n_best; i++) {
        best[i].weight = expf(best[i].weight - most);
        total += best[i].weight;
    }
    for (uint32_t i = 0; i < n_best; i++) best[i].weight /= total;
}

static void keep_best_groups(const struct kern_route *op, float *ranks) {
    uint32_t n_groups = op->sigmoid.n_groups, size = op->n_experts / n_groups;
    struct kern_choice best[KERN_MAX_GROUPS] = {0};
    float sums[KERN_MAX_GROUPS];
    for (size_t group = 0; group < n_groups; group++) {
        find_best(ranks + group * size, size, best, 2);
        sums[group] = best[0].weight + best[1].weight;
    }
    find_best(sums, n_groups, best, n_groups);
    for (uint32_t place = op->sigmoid.n_best_groups; place < n_groups; place++)
        for (uint32_t i = 0; i < size; i++) ranks[best[place].expert * size + i] = -INFINITY;
}

static void choose_by_sigmoid(const struct kern_route *op, size_t token, const float *scores,
                              struct kern_choice *best) {
    float ranks[KERN_MAX_EXPERTS] = {0}, total = 0;
    for (uint32_t i = 0; i < op->n_experts; i++)
        ranks[i] = op->weighs_by_root ? kern_root_rank(op, token, i, scores[i])
                                      : kern_sigmoid(scores[i]) + op->rank_bias[i];
    if (op->sigmoid.n_groups) keep_best_groups(op, ranks);
    find_best(ranks, op->n_experts, best, op->n_choices);

    for (uint32_t i = 0; i < op->n_choices; i++) {
        uint32_t expert = best[i].expert;
        best[i].weight = op->weighs_by_root ? kern_root_weight(op, token, expert, scores[expert])
                                            : kern_sigmoid(scores[expert]);
        total += best[i].weight;
    }
    float factor = op->sigmoid.scale /
                   (op->sigmoid.normalizes ? fmaxf(total, kern_least_sum(&op->sigmoid)) : 1);
    for (uint32_t i = 0; i < op->n_choices; i++) best[i].weight *= factor;
}

static void choose(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_route *op = job;
    for (size_t token = begin; token < end; token++) {
        struct kern_choice *best = op->choices + token * op->n_choices;
        const float *scores = scores_of(op) + token * op->n_experts;
        if (op->rank_bias || op->weighs_by_root) {
            choose_by_sigmoid(op, token, scores, best);
        } else {
            find_best(scores, op->n_experts, best, op->n_choices);
            soften(best, op->n_choices);
            for (uint32_t i = 0; op->expert_scales && i < op->n_choices; i++)
                best[i].weight *= op->expert_scales[best[i].expert];
        }
        if (op->shared_router) op->shared_weights[token] = kern_sigmoid(op->shared_weights[token]);
    }
}

void cpu_route(const struct cpu *cpu, const struct kern_route *op) {
    struct kern_matmul scoring = {
        .n_tokens = op->n_tokens,
        .n_cols = op->n_embd,
        .x = op->x,
        .norm = op->norm,
        .norm_eps = op->norm_eps,
        .epilogue = KERN_STORE,
        .n_matrices = op->shared_router ? 2 : 1,
        .w = {{op->router, QUANT_F32, op->n_experts}, {op->shared_router, QUANT_F32, 1}},
        .biases = {op->bias},
        .y = {scores_of(op), op->shared_weights},
        .scratch = op->scratch,
    };
    cpu_matmul(cpu, &scoring);
    pool_run(cpu->pool, op->n_tokens, choose, op);

    size_t n_tokens = op->n_tokens;
    if (op->host_choices)
        memcpy(op->host_choices, op->choices, n_tokens * op->n_choices * sizeof *op->choices);
    if (op->host_x) memcpy(op->host_x, op->x, n_tokens * op->n_embd * sizeof *op->x);
    if (!op->guess.choices) return;
    struct kern_route guess = *op;
    kern_route_become_guess(&guess);
    cpu_route(cpu, &guess);
}

static bool is_on_host(const struct kern_mix *op, uint32_t expert) {
    return op->device_experts ? !op->device_experts[expert].matrices[0] : op->is_on_host[expert];
}

static void await_host(const struct kern_mix *op) {
    uint64_t start_ns = now_ns();
    for (size_t row = 0; row < (size_t)op->n_tokens * op->n_choices; row++) {
        if (!is_on_host(op, op->choices[row].expert)) continue;
        while (!__atomic_load_n(op->is_host_done, __ATOMIC_ACQUIRE) && !*op->has_given_up) {
            sched_yield();
            *op->has_given_up = now_ns() - start_ns > KERN_PATIENCE_NS;
        }
        *op->waited_ns = now_ns() - start_ns;
        return;
    }
}

/* The fixed length lets a compiler vectorize it. */
static void mix_columns(const struct kern_mix *op, size_t token, size_t first_col) {
    float sums[KERN_EXPERT_MULTIPLE] = {0}, *y = op->y + token * op->n_embd + first_col;
    for (size_t row = token * op->n_choices; row < (token + 1) * op->n_choices; row++) {
        struct kern_choice choice = op->choices[row];
        const float *outputs = is_on_host(op, choice.expert) ? op->host_outputs : op->outputs;
        outputs += row * op->n_embd + first_col;
        for (size_t i = 0; i < ARRAY_SIZE(sums); i++) sums[i] += choice.weight * outputs[i];
    }
    if (op->shared) {
        const float *shared = op->shared + token * op->n_embd + first_col;
        float weight = op->shared_weights ? op->shared_weights[token] : 1;
        for (size_t i = 0; i < ARRAY_SIZE(sums); i++) sums[i] += weight * shared[i];
    }
    if (op->overwrites) memset(y, 0, sizeof sums);
    for (size_t i = 0; i < ARRAY_SIZE(sums); i++) y[i] += sums[i];
}

static void mix_tokens(const void *job, uint32_t begin, uint32_t end) {
    const struct kern_mix *op = job;
    for (size_t token = begin; token < end; token++)
        for (size_t col = 0; col < op->n_embd; col += KERN_EXPERT_MULTIPLE)
            mix_columns(op, token, col);
}

void cpu_mix(const struct cpu *cpu, const struct kern_mix *op) {
    if (op->device_experts) await_host(op);
    pool_run(cpu->pool, op->n_tokens, mix_tokens, op);
}
