/* Attention over the paged cache, with a running softmax. A query takes the keys that it sees in
 * runs of 64, however they lie in the cache, so a path in a tree gets the same bits as a chain. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/ops.h"
#include "shared/model/half.h"
#include "shared/util.h"

enum side { KEYS, VALUES };

/* An item is some tokens with some query heads of one KV head: at most ISA_TOKENS queries. */
struct cpu_attention_job {
    const struct isa *isa;
    const struct kern_attention *op;
    uint32_t width; /* of a row of the cache */
    uint32_t group; /* query heads for each KV head */
    uint32_t item_tokens, item_heads, n_token_parts, n_head_parts;
};

/* An item's queries within one span, as [token][head], and what they have gathered so far. */
struct queries {
    const struct cpu_attention_job *job;
    const struct kern_span *span;
    uint32_t first_token, n_tokens, first_head, n_heads, kv_head;
    struct softmax softmax[ISA_TOKENS];
    uint32_t n_keys_left[ISA_TOKENS]; /* with a relative bias: that are still to come */
    _Alignas(64) float q[ISA_TOKENS * KERN_MAX_KEY_SIZE], sums[ISA_TOKENS * KERN_MAX_KEY_SIZE];
    _Alignas(64) uint16_t run[2][ISA_ROWS * KERN_MAX_KEY_SIZE]; /* unless it is read in place */
};

/* A row of the cache. Those of the page's later slots follow it. */
struct row {
    void *values;
    uint16_t *scales; /* NULL in F16 */
};

/* A latent is blended with the whole of its key, and the start of the result is left out. */
static struct row cell_row(const struct kern_kv *kv, uint32_t cell, uint32_t layer, enum side side,
                           uint32_t head) {
    char *plane = (char *)kv->data + cell / KERN_PAGE_SLOTS * kern_kv_page_bytes(kv) +
                  layer * kern_kv_layer_bytes(kv) +
                  (side % kern_kv_n_sides(kv) * kv->n_kv_heads + head) * kern_kv_plane_bytes(kv);
    size_t width = kern_kv_row_size(kv), at = cell % KERN_PAGE_SLOTS * width;
    if (kv->type != QUANT_Q8_0) return (struct row){(uint16_t *)plane + at, NULL};
    return (struct row){plane + at,
                        (uint16_t *)(plane + KERN_PAGE_SLOTS * width) + at / KERN_KV_BLOCK};
}

static uint32_t cell_of(const struct kern_attention *op, const struct kern_span *span,
                        uint32_t slot) {
    uint32_t page = op->tables[span->pages_at + slot / KERN_PAGE_SLOTS];
    return page * KERN_PAGE_SLOTS + slot % KERN_PAGE_SLOTS;
}

static struct row slot_row(const struct kern_attention *op, const struct kern_span *span,
                           uint32_t slot, enum side side, uint32_t head) {
    return cell_row(&op->kv, cell_of(op, span, slot), op->layer, side, head);
}

/* Returns the scale. */
static uint16_t quantize_block(const float *x, int8_t *q) {
    float largest = 0;
    for (int i = 0; i < KERN_KV_BLOCK; i++) largest = fmaxf(largest, fabsf(x[i]));
    uint16_t scale = half_from_float(fminf(largest, KERN_KV_Q8_MAX) / 127);
    float inverse = scale ? 1 / half_to_float(scale) : 0;
    for (int i = 0; i < KERN_KV_BLOCK; i++)
        q[i] = (int8_t)lrintf(fminf(fmaxf(x[i] * inverse, -127), 127));
    return scale;
}

static void write_row(const struct cpu_attention_job *job, const float *x, struct row row) {
    if (!row.scales) job->isa->to_halves(x, row.values, job->width);
    for (uint32_t at = 0; row.scales && at < job->width; at += KERN_KV_BLOCK)
        row.scales[at / KERN_KV_BLOCK] = quantize_block(x + at, (int8_t *)row.values + at);
}

/* Puts the `n_rows` from `row` on into `halves`. */
static void read_rows(const struct cpu_attention_job *job, struct row row, size_t n_rows,
                      uint16_t *halves) {
    const int8_t *q = row.values;
    if (!row.scales) memcpy(halves, row.values, n_rows * job->width * sizeof *halves);
    for (size_t at = 0; row.scales && at < n_rows * job->width; at += KERN_KV_BLOCK) {
        float x[KERN_KV_BLOCK], scale = half_to_float(row.scales[at / KERN_KV_BLOCK]);
        for (size_t i = 0; i < KERN_KV_BLOCK; i++) x[i] = scale * (float)q[at + i];
        job->isa->to_halves(x, halves + at, KERN_KV_BLOCK);
    }
}

static const struct kern_span *span_of(const struct kern_attention *op, uint32_t token) {
    const struct kern_span *span = op->host_spans;
    while (token >= span->first_token + span->n_tokens) span++;
    return span;
}

static uint32_t slot_of(const struct kern_span *span, uint32_t token) {
    return span->first_slot + token - span->first_token;
}

static uint32_t window_start(const struct kern_attention *op, uint32_t token) {
    return op->first_slots ? op->first_slots[token] : 0;
}

/* Copies a head into a row as wide as the cache's. */
static void widen(const struct cpu_attention_job *job, const float *head, float *row) {
    uint32_t size = job->op->kv.head_size;
    memcpy(row, head, size * sizeof *row);
    memset(row + size, 0, (job->width - size) * sizeof *row);
}

static void normalize(const struct kern_attention *op, const float *gain, float *row) {
    uint32_t size = op->kv.head_size;
    double squares = 0;
    for (uint32_t d = 0; d < size; d++) squares += (double)row[d] * row[d];
    float factor = (float)(1 / sqrt(squares / size + op->norm_eps));
    for (uint32_t d = 0; d < size; d++) row[d] = row[d] * factor * (gain ? gain[d] : 1);
}

/* Split pairs end up side by side, like the others. No score depends on the elements' order. */
static void rotate(const struct kern_attention *op, uint32_t token, float *row) {
    size_t step = op->is_rope_split ? 1 : 2, apart = op->is_rope_split ? op->n_rope_pairs : 1;
    float x[KERN_MAX_KEY_SIZE];
    memcpy(x, row, 2 * sizeof *x * op->n_rope_pairs);
    for (size_t i = 0; i < op->n_rope_pairs; i++) {
        const float *turn = op->rope + 2 * ((size_t)token * op->n_rope_pairs + i);
        float cosine = turn[0], sine = turn[1], a = x[i * step], b = x[i * step + apart];
        row[2 * i] = a * cosine - b * sine;
        row[2 * i + 1] = a * sine + b * cosine;
    }
}

/* Makes a head of q or k into the row that is scored. */
static void prepare(const struct cpu_attention_job *job, uint32_t token, const float *head,
                    const float *gain, float *row) {
    widen(job, head, row);
    if (gain) normalize(job->op, gain, row);
    rotate(job->op, token, row);
}

/* The same for the two parts of a latent query or key. */
static void prepare_latent(const struct cpu_attention_job *job, uint32_t token, const float *turned,
                           const float *latent, float *row) {
    const struct kern_kv *kv = &job->op->kv;
    uint32_t n_turned = kv->head_size - kv->latent_size;
    memset(row, 0, job->width * sizeof *row);
    memcpy(row, turned, n_turned * sizeof *row);
    memcpy(row + n_turned, latent, kv->latent_size * sizeof *row);
    rotate(job->op, token, row);
}

static void store_latents(const void *argument, uint32_t begin, uint32_t end) {
    const struct cpu_attention_job *job = argument;
    const struct kern_attention *op = job->op;
    size_t latent_size = op->kv.latent_size, n_turned = op->kv.head_size - latent_size;
    float row[KERN_MAX_KEY_SIZE];
    for (uint32_t token = begin; token < end; token++) {
        const struct kern_span *span = span_of(op, token);
        prepare_latent(job, token, op->k + token * n_turned, op->v + token * latent_size, row);
        write_row(job, row, slot_row(op, span, slot_of(span, token), KEYS, 0));
    }
}

static void store_tokens(const void *argument, uint32_t begin, uint32_t end) {
    const struct cpu_attention_job *job = argument;
    const struct kern_attention *op = job->op;
    float row[KERN_MAX_KEY_SIZE];
    for (uint32_t token = begin; token < end; token++) {
        const struct kern_span *span = span_of(op, token);
        uint32_t slot = slot_of(span, token);
        for (uint32_t head = 0; head < op->kv.n_kv_heads; head++) {
            size_t at = ((size_t)token * op->kv.n_kv_heads + head) * op->kv.head_size;
            prepare(job, token, op->k + at, op->k_norm, row);
            write_row(job, row, slot_row(op, span, slot, KEYS, head));
            widen(job, op->v + at, row);
            if (op->norms_values) normalize(op, NULL, row);
            write_row(job, row, slot_row(op, span, slot, VALUES, head));
        }
    }
}

/* Of query i, among all tokens' heads. */
static size_t query_number(const struct queries *qs, uint32_t i) {
    const struct kern_attention *op = qs->job->op;
    size_t token = qs->first_token + i / qs->n_heads, head = qs->first_head + i % qs->n_heads;
    return token * op->n_heads + head;
}

/* Where it lies in out. */
static size_t query_at(const struct queries *qs, uint32_t i) {
    return query_number(qs, i) * kern_kv_value_size(&qs->job->op->kv);
}

static const float *query_of(const struct queries *qs, uint32_t i) {
    const struct kern_attention *op = qs->job->op;
    return op->q + query_at(qs, i) * (op->is_gated ? 2 : 1);
}

static void load_queries(struct queries *qs) {
    const struct kern_attention *op = qs->job->op;
    size_t width = qs->job->width;
    uint32_t count = qs->n_tokens * qs->n_heads;
    for (uint32_t i = 0; i < count; i++) {
        float *row = qs->q + i * width, scale = op->scale;
        uint32_t token = qs->first_token + i / qs->n_heads;
        if (op->query_scales) scale *= op->query_scales[token];
        if (op->kv.latent_size)
            prepare_latent(qs->job, token, op->q_turned + query_number(qs, i) * op->q_turned_stride,
                           query_of(qs, i), row);
        else
            prepare(qs->job, token, query_of(qs, i), op->q_norm, row);
        for (size_t d = 0; d < width; d++) row[d] *= scale;
        qs->softmax[i] = op->sinks
                             ? (struct softmax){op->sinks[qs->first_head + i % qs->n_heads], 1}
                             : (struct softmax){-INFINITY, 0};
        if (!op->relative.table) continue;
        qs->softmax[i] = (struct softmax){op->relative.sinks[query_number(qs, i)], 1};
        qs->n_keys_left[i] = kern_span_n_seen(qs->span, op->tables, token - qs->span->first_token,
                                              window_start(op, token));
    }
    memset(qs->sums, 0, count * width * sizeof *qs->sums);
}

static void store_results(const struct queries *qs) {
    const struct kern_attention *op = qs->job->op;
    uint32_t size = kern_kv_value_size(&op->kv);
    for (uint32_t i = 0; i < qs->n_tokens * qs->n_heads; i++) {
        const float *sums = qs->sums + (size_t)i * qs->job->width + (op->kv.head_size - size);
        float *out = op->out + query_at(qs, i), factor = 1 / qs->softmax[i].total;
        for (uint32_t d = 0; d < size; d++) out[d] = sums[d] * factor;
        const float *gates = op->is_gated ? query_of(qs, i) + op->kv.head_size : NULL;
        if (op->relative.table) gates = op->relative.gates + query_at(qs, i);
        for (uint32_t d = 0; gates && d < op->kv.head_size; d++) out[d] *= kern_sigmoid(gates[d]);
    }
}

struct run {
    const uint16_t *keys, *values, *next_keys;
    uint32_t n_keys;
};

/* Shows a run to `count` queries from `first`. */
static void take_run(struct queries *qs, uint32_t first, uint32_t count, struct run run) {
    const struct isa *isa = qs->job->isa;
    uint32_t width = qs->job->width;
    size_t at = (size_t)first * width;
    _Alignas(64) float scores[ISA_TOKENS][ISA_ROWS];
    isa->dot_floats(&(struct dots){.rows = run.keys,
                                   .next = run.values,
                                   .type = QUANT_F16,
                                   .n_rows = run.n_keys,
                                   .n_cols = width,
                                   .n_tokens = count,
                                   .floats = qs->q + at,
                                   .out = scores});
    const struct kern_relative *relative = &qs->job->op->relative;
    for (uint32_t i = 0; relative->table && i < count; i++) {
        size_t query = query_number(qs, first + i);
        for (uint32_t key = 0; key < run.n_keys; key++)
            scores[i][key] += kern_relative_bias(relative, query, --qs->n_keys_left[first + i]);
    }
    for (size_t i = 0; i < count; i++)
        isa->soften(&qs->softmax[first + i], scores[i], run.n_keys, qs->sums + at + i * width,
                    width);
    isa->blend(&(struct blend){run.values, run.next_keys, run.n_keys, width, count, scores,
                               qs->sums + at});
}

/* The first `n_rows` of a page as halves: where they lie, if they can be. */
static const uint16_t *page_halves(struct queries *qs, uint32_t slot, enum side side,
                                   uint32_t n_rows) {
    struct row row = slot_row(qs->job->op, qs->span, slot, side, qs->kv_head);
    if (!row.scales) return row.values;
    read_rows(qs->job, row, n_rows, qs->run[side]);
    return qs->run[side];
}

/* The slots from `begin`, which starts a page. */
static void take_slots(struct queries *qs, uint32_t first, uint32_t count, uint32_t begin,
                       uint32_t end) {
    const struct kern_attention *op = qs->job->op;
    for (uint32_t slot = begin; slot < end; slot += KERN_PAGE_SLOTS) {
        uint32_t next_slot = slot + KERN_PAGE_SLOTS < end ? slot + KERN_PAGE_SLOTS : slot;
        uint32_t n_keys = (uint32_t)min_u64(KERN_PAGE_SLOTS, end - slot);
        struct run run = {
            .keys = page_halves(qs, slot, KEYS, n_keys),
            .values = page_halves(qs, slot, VALUES, n_keys),
            .next_keys = slot_row(op, qs->span, next_slot, KEYS, qs->kv_head).values,
            .n_keys = n_keys,
        };
        take_run(qs, first, count, run);
    }
}

/* Adds a cell to one token's run, and shows that to its queries once it is full. */
static void gather(struct queries *qs, uint32_t token, uint32_t cell, struct run *run) {
    const struct kern_attention *op = qs->job->op;
    for (enum side side = KEYS; side <= VALUES; side++) {
        struct row row = cell >> KERN_CELL_BITS
                             ? (struct row){kern_compressed_row(op->compressed, cell), NULL}
                             : cell_row(&op->kv, cell, op->layer, side, qs->kv_head);
        read_rows(qs->job, row, 1, qs->run[side] + (size_t)run->n_keys * qs->job->width);
    }
    if (++run->n_keys < ISA_ROWS) return;
    take_run(qs, (token - qs->first_token) * qs->n_heads, qs->n_heads, *run);
    run->n_keys = 0;
}

static void take_cells(struct queries *qs, uint32_t token) {
    const uint32_t *list = qs->job->op->cells + (size_t)token * qs->job->op->cells_stride;
    struct run run = {qs->run[KEYS], qs->run[VALUES], qs->run[KEYS], 0};
    for (uint32_t i = 1; i <= list[0]; i++) gather(qs, token, list[i], &run);
    if (run.n_keys) take_run(qs, (token - qs->first_token) * qs->n_heads, qs->n_heads, run);
}

/* The slots from `begin` that one token sees, closed up into runs. */
static void take_path(struct queries *qs, uint32_t token, uint32_t begin) {
    const struct kern_attention *op = qs->job->op;
    const struct kern_span *span = qs->span;
    const uint32_t *mask =
        op->tables + span->masks_at + (size_t)(token - span->first_token) * span->mask_words;
    uint32_t first = (token - qs->first_token) * qs->n_heads;
    struct run run = {qs->run[KEYS], qs->run[VALUES], qs->run[KEYS], 0};
    for (uint32_t slot = begin; slot <= slot_of(span, token); slot++) {
        uint32_t node = slot - span->tree_slot;
        bool is_node = span->mask_words && slot >= span->tree_slot;
        if (is_node && !(mask[node / 32] >> node % 32 & 1)) continue;
        gather(qs, token, cell_of(op, span, slot), &run);
    }
    if (run.n_keys) take_run(qs, first, qs->n_heads, run);
}

/* The pages that all the tokens see in full are read once for all of them. But runs count from a
 * window's start, so tokens whose windows have moved share none. */
static void attend(struct queries *qs) {
    const struct kern_span *span = qs->span;
    uint32_t common = slot_of(span, qs->first_token) + 1;
    if (span->mask_words && span->tree_slot < common) common = span->tree_slot;
    common -= common % KERN_PAGE_SLOTS;
    for (uint32_t i = 0; i < qs->n_tokens; i++)
        if (qs->job->op->cells || window_start(qs->job->op, qs->first_token + i)) common = 0;

    load_queries(qs);
    take_slots(qs, 0, qs->n_tokens * qs->n_heads, 0, common);
    for (uint32_t i = 0, token = qs->first_token; i < qs->n_tokens; i++, token++) {
        uint32_t start = window_start(qs->job->op, token);
        if (qs->job->op->cells)
            take_cells(qs, token);
        else if (span->mask_words || start)
            take_path(qs, token, start ? start : common);
        else
            take_slots(qs, i * qs->n_heads, qs->n_heads, common, slot_of(span, token) + 1);
    }
    store_results(qs);
}

static void attend_items(const void *argument, uint32_t begin, uint32_t end) {
    const struct cpu_attention_job *job = argument;
    struct queries qs;
    qs.job = job;
    for (uint32_t item = begin; item < end; item++) {
        uint32_t head_part = item / job->n_token_parts;
        uint32_t head = head_part % job->n_head_parts * job->item_heads;
        qs.kv_head = head_part / job->n_head_parts;
        qs.first_head = qs.kv_head * job->group + head;
        qs.n_heads = (uint32_t)min_u64(job->item_heads, job->group - head);

        /* Late tokens cost most, so they go first. */
        qs.first_token = (job->n_token_parts - 1 - item % job->n_token_parts) * job->item_tokens;
        uint64_t end_token = min_u64(qs.first_token + job->item_tokens, job->op->n_tokens);
        for (; qs.first_token < end_token; qs.first_token += qs.n_tokens) {
            qs.span = span_of(job->op, qs.first_token);
            qs.n_tokens = (uint32_t)min_u64(end_token, qs.span->first_token + qs.span->n_tokens) -
                          qs.first_token;
            attend(&qs);
        }
    }
}

static uint32_t count_items(struct cpu_attention_job *job) {
    job->n_token_parts = (uint32_t)div_up(job->op->n_tokens, job->item_tokens);
    job->n_head_parts = (uint32_t)div_up(job->group, job->item_heads);
    return job->op->kv.n_kv_heads * job->n_head_parts * job->n_token_parts;
}

void cpu_attention(const struct cpu *cpu, const struct kern_attention *op) {
    struct cpu_attention_job job = {.isa = cpu->isa,
                                    .op = op,
                                    .width = kern_kv_row_size(&op->kv),
                                    .group = op->n_heads / op->kv.n_kv_heads};
    job.item_heads = (uint32_t)min_u64(job.group, ISA_TOKENS);
    job.item_tokens = ISA_TOKENS / job.item_heads;

    /* Large items read the cache least often, but every thread should have one. */
    uint32_t n_threads = pool_n_threads(cpu->pool);
    while (count_items(&job) < n_threads && job.item_tokens > 1) job.item_tokens /= 2;
    while (count_items(&job) < n_threads && job.item_heads > 1)
        job.item_heads = (job.item_heads + 1) / 2;

    pool_run(cpu->pool, op->n_tokens, op->kv.latent_size ? store_latents : store_tokens, &job);
    if (op->out) pool_run(cpu->pool, count_items(&job), attend_items, &job);
}

static void move_row(struct row to, struct row from, size_t width) {
    memmove(to.values, from.values, from.scales ? width : width * sizeof(uint16_t));
    if (from.scales) memmove(to.scales, from.scales, width / KERN_KV_BLOCK * sizeof *to.scales);
}

static struct row index_row(const struct kern_kv *kv, size_t cell, uint32_t layer) {
    char *page = (char *)kv->data + cell / KERN_PAGE_SLOTS * kern_kv_page_bytes(kv);
    uint16_t *keys = (uint16_t *)(page + kern_kv_index_at(kv, layer));
    return (struct row){keys + cell % KERN_PAGE_SLOTS * KERN_INDEX_SIZE, NULL};
}

void cpu_kv_move(const struct kern_kv_move *op) {
    const struct kern_kv *kv = &op->kv;
    struct kern_rows extra = kern_kv_extra(kv, 0);
    for (const uint32_t *move = op->cells; move < op->cells + (size_t)2 * op->n_moves; move += 2) {
        memmove(kern_row_at(&extra, move[1]), kern_row_at(&extra, move[0]),
                kv->n_extra * sizeof *extra.data);
        for (uint32_t layer = 0; layer < kv->n_layers; layer++) {
            if (kv->has_index)
                move_row(index_row(kv, move[1], layer), index_row(kv, move[0], layer),
                         KERN_INDEX_SIZE);
            for (enum side side = KEYS; side < kern_kv_n_sides(kv); side++)
                for (uint32_t head = 0; head < kv->n_kv_heads; head++)
                    move_row(cell_row(kv, move[1], layer, side, head),
                             cell_row(kv, move[0], layer, side, head), kern_kv_row_size(kv));
        }
    }
}
