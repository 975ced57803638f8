/* A mixture's experts. Choices are sorted by expert into groups, each of which reads its weights
 * once, and groups are taken in batches that fit the scratch memory. The threads share out the gate
 * and up rows of a whole batch, and then its down rows.
 *
 * A GPU's cache misses come here too: one token and a few experts, where microseconds count. So
 * those two are the only times that the threads meet for one token. */
#include <stdatomic.h>
#include <string.h>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/product.h"
#include "shared/util.h"

enum {
    BATCH_CHOICES = 2 * SLAB_TOKENS,
    BATCH_GROUPS = 64,
    READING_TOKENS = 4, /* reading a weight takes about as long as using it for so many */
};

struct expert_group {
    uint32_t expert;
    uint32_t cost, cost_before; /* of one strip: this group's, and the sum of the earlier ones' */
    const uint32_t *choices;    /* [x.n_tokens], as indices into the operation's */
    struct token_slab x, hidden;
    struct kern_expert weights;
};

struct countdown {
    _Alignas(CACHE_LINE) atomic_uint n_rows;
};

struct expert_batch {
    const struct isa *isa;
    const struct kern_experts *op;
    struct token_slab x, hidden; /* room for all groups */
    uint32_t n_groups, n_choices, cost;
    struct expert_group *groups;
    struct countdown *unfinished; /* for each group, of its hidden rows */
};

/* Scratch memory holds the sorted choices, and then a batch's two slabs. */
static size_t sorted_bytes(size_t n_choices) {
    return round_up(n_choices * sizeof(uint32_t), KERN_ALIGN);
}

size_t cpu_experts_scratch_bytes(const struct kern_limits *limits) {
    size_t n_choices = (size_t)limits->n_tokens * limits->n_choices;
    size_t n_in_batch = min_u64(n_choices, BATCH_CHOICES);
    return sorted_bytes(n_choices) + slab_bytes(n_in_batch, limits->n_embd) +
           slab_bytes(n_in_batch, limits->n_expert_ffn);
}

static void prepare_token(const struct expert_batch *batch, const struct expert_group *g,
                          uint32_t t) {
    const struct kern_experts *op = batch->op;
    size_t n_embd = op->n_embd, token = g->choices[t] / op->n_choices;
    float *to = g->x.floats + t * n_embd;
    if (op->norm)
        batch->isa->normalize(op->x + token * n_embd, op->norm, op->norm_eps, to, op->n_embd);
    else
        memcpy(to, op->x + token * n_embd, n_embd * sizeof *to);
    slab_quantize(batch->isa, &g->x, t);
}

static void prepare_choices(const void *job, uint32_t begin, uint32_t end) {
    const struct expert_batch *batch = job;
    const struct expert_group *g = batch->groups;
    for (uint32_t i = begin, first = 0; i < end; i++) {
        while (i >= first + g->x.n_tokens) first += g++->x.n_tokens;
        prepare_token(batch, g, i - first);
    }
}

static uint32_t count_rows(const struct kern_experts *op, enum kern_expert_matrix m) {
    return m == KERN_DOWN ? op->n_embd : op->n_ffn;
}

static struct kern_matrix matrix_of(const struct expert_batch *batch, const struct expert_group *g,
                                    enum kern_expert_matrix m) {
    return (struct kern_matrix){g->weights.matrices[m], batch->op->types[m],
                                count_rows(batch->op, m)};
}

static const struct token_slab *input_of(const struct expert_group *g, enum kern_expert_matrix m) {
    return m == KERN_DOWN ? &g->hidden : &g->x;
}

static void prefetch(const struct expert_batch *batch, const struct expert_group *g,
                     enum kern_expert_matrix m, uint32_t first_row) {
    struct kern_matrix w = matrix_of(batch, g, m);
    rows_prefetch(&w, input_of(g, m)->n_cols, first_row);
}

static void multiply(const struct expert_batch *batch, const struct expert_group *g,
                     enum kern_expert_matrix m, struct patch p, float (*out)[ISA_ROWS]) {
    struct kern_matrix w = matrix_of(batch, g, m);
    const float *scales = batch->op->scales[m], *biases = batch->op->biases[m];
    patch_multiply(batch->isa, input_of(g, m), &w, scales ? scales + g->expert : NULL,
                   biases ? biases + (size_t)g->expert * w.n_rows : NULL, p, out);
}

static void gate_rows(const struct isa *isa, const struct kern_experts *op, float gate[ISA_ROWS],
                      float *up, uint32_t count) {
    if (op->caps.gate == 0) apply_gating(isa, op->gating, gate, up, count);
    for (uint32_t i = 0; op->caps.gate > 0 && i < count; i++)
        gate[i] = kern_gate_within(op->caps, gate[i], up[i]);
}

/* Whoever finishes a group's last rows quantizes them all, which saves the threads a meeting. */
static void compute_hidden(const struct expert_batch *batch, const struct expert_group *g,
                           uint32_t begin, uint32_t end) {
    _Alignas(64) float gate[ISA_TOKENS][ISA_ROWS], up[ISA_TOKENS][ISA_ROWS];
    size_t n_ffn = batch->op->n_ffn;
    prefetch(batch, g, KERN_GATE, begin);
    prefetch(batch, g, KERN_UP, begin);
    for (struct patch p = patch_first(&g->x, begin, end); p.n_rows; p = patch_next(&g->x, p, end)) {
        multiply(batch, g, KERN_GATE, p, gate);
        multiply(batch, g, KERN_UP, p, up);
        for (uint32_t t = 0; t < p.n_tokens; t++) {
            gate_rows(batch->isa, batch->op, gate[t], up[t], p.n_rows);
            memcpy(g->hidden.floats + (p.first_token + t) * n_ffn + p.first_row, gate[t],
                   p.n_rows * sizeof(float));
        }
    }
    /* Releases these rows to the thread that comes last, and acquires the others' if it is this. */
    atomic_uint *n_unfinished = &batch->unfinished[g - batch->groups].n_rows;
    if (atomic_fetch_sub_explicit(n_unfinished, end - begin, memory_order_acq_rel) == end - begin)
        for (uint32_t t = 0; t < g->hidden.n_tokens; t++) slab_quantize(batch->isa, &g->hidden, t);
}

static void compute_outputs(const struct expert_batch *batch, const struct expert_group *g,
                            uint32_t begin, uint32_t end) {
    _Alignas(64) float out[ISA_TOKENS][ISA_ROWS];
    size_t n_embd = batch->op->n_embd;
    prefetch(batch, g, KERN_DOWN, begin);
    for (struct patch p = patch_first(&g->x, begin, end); p.n_rows; p = patch_next(&g->x, p, end)) {
        multiply(batch, g, KERN_DOWN, p, out);
        for (uint32_t t = 0; t < p.n_tokens; t++)
            memcpy(batch->op->outputs + g->choices[p.first_token + t] * n_embd + p.first_row,
                   out[t], p.n_rows * sizeof(float));
    }
}

/* So that equal ranges of items take equal times, a strip is as many items as it costs. It goes to
 * the range that has the first of them. */
struct stage {
    const struct expert_batch *batch;
    uint32_t n_strips; /* of each group */
    void (*compute)(const struct expert_batch *batch, const struct expert_group *g, uint32_t begin,
                    uint32_t end);
};

static uint32_t row_at(const struct stage *s, const struct expert_group *g, uint32_t item) {
    uint64_t strip = div_up(sub_or_zero(item, (uint64_t)g->cost_before * s->n_strips), g->cost);
    return (uint32_t)min_u64(strip, s->n_strips) * STRIP_ROWS;
}

static void compute_items(const void *job, uint32_t begin, uint32_t end) {
    const struct stage *s = job;
    for (const struct expert_group *g = s->batch->groups; g < s->batch->groups + s->batch->n_groups;
         g++) {
        uint32_t first_row = row_at(s, g, begin), end_row = row_at(s, g, end);
        if (end_row == 0) break;
        if (first_row < end_row) s->compute(s->batch, g, first_row, end_row);
    }
}

/* Leaves the batch empty. */
static void compute_batch(struct pool *pool, struct expert_batch *batch) {
    const struct kern_experts *op = batch->op;
    if (batch->n_groups == 0) return;
    if (op->n_tokens == 1 && batch->n_choices == batch->n_groups) {
        prepare_token(batch, batch->groups, 0);
        for (uint32_t i = 1; i < batch->n_groups; i++) batch->groups[i].x = batch->groups[0].x;
    } else {
        pool_run(pool, batch->n_choices, prepare_choices, batch);
    }
    struct stage hidden = {batch, op->n_ffn / STRIP_ROWS, compute_hidden};
    struct stage outputs = {batch, op->n_embd / STRIP_ROWS, compute_outputs};
    pool_run(pool, batch->cost * hidden.n_strips, compute_items, &hidden);
    pool_run(pool, batch->cost * outputs.n_strips, compute_items, &outputs);
    batch->n_groups = batch->n_choices = batch->cost = 0;
}

static struct kern_expert weights_of(const struct kern_experts *op, uint32_t expert) {
    return (op->device_experts ? op->device_experts : op->host_experts)[expert];
}

static void add_group(struct expert_batch *batch, uint32_t expert, const uint32_t *choices,
                      uint32_t count) {
    uint32_t cost = (uint32_t)div_up(READING_TOKENS - 1 + count, READING_TOKENS);
    atomic_init(&batch->unfinished[batch->n_groups].n_rows, batch->op->n_ffn);
    batch->groups[batch->n_groups++] = (struct expert_group){
        .expert = expert,
        .cost = cost,
        .cost_before = batch->cost,
        .choices = choices,
        .x = slab_part(&batch->x, batch->n_choices, count),
        .hidden = slab_part(&batch->hidden, batch->n_choices, count),
        .weights = weights_of(batch->op, expert),
    };
    batch->n_choices += count;
    batch->cost += cost;
}

/* A counting sort, into zeros. An expert's choices end at ends[expert], where the next one's begin.
 */
static void sort_choices(const struct kern_experts *op, uint32_t *sorted, uint32_t *ends) {
    uint32_t n_choices = op->n_tokens * op->n_choices;
    for (uint32_t i = 0; i < n_choices; i++) ends[op->choices[i].expert]++;
    for (uint32_t expert = 0, begin = 0; expert < op->n_experts; expert++) {
        uint32_t count = ends[expert];
        ends[expert] = begin;
        begin += count;
    }
    for (uint32_t i = 0; i < n_choices; i++) sorted[ends[op->choices[i].expert]++] = i;
}

void cpu_experts(const struct cpu *cpu, const struct kern_experts *op) {
    uint32_t n_choices = op->n_tokens * op->n_choices, *sorted = op->scratch;
    uint32_t ends[KERN_MAX_EXPERTS] = {0}, room = (uint32_t)min_u64(n_choices, BATCH_CHOICES);
    sort_choices(op, sorted, ends);

    char *slabs = (char *)op->scratch + sorted_bytes(n_choices);
    struct expert_group groups[BATCH_GROUPS];
    struct countdown unfinished[BATCH_GROUPS];
    struct expert_batch batch = {
        .isa = cpu->isa,
        .op = op,
        .x = slab_at(slabs, room, op->n_embd,
                     is_quantized(op->types[KERN_GATE]) || is_quantized(op->types[KERN_UP])),
        .hidden = slab_at(slabs + slab_bytes(room, op->n_embd), room, op->n_ffn,
                          is_quantized(op->types[KERN_DOWN])),
        .groups = groups,
        .unfinished = unfinished,
    };
    for (uint32_t expert = 0, at = 0; expert < op->n_experts; at = ends[expert++])
        for (; at < ends[expert] && weights_of(op, expert).matrices[0]; at += SLAB_TOKENS) {
            uint32_t count = (uint32_t)min_u64(SLAB_TOKENS, ends[expert] - at);
            if (batch.n_groups == BATCH_GROUPS || batch.n_choices + count > room)
                compute_batch(cpu->pool, &batch);
            add_group(&batch, expert, sorted + at, count);
        }
    compute_batch(cpu->pool, &batch);
    for (int i = 0; i < 2 && op->shared[i]; i++) cpu_matmul(cpu, op->shared[i]);
}
