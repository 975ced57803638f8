/* A token's cells come in the order of their positions. So while it has no more blocks than it may
 * choose, attention gives the same bits as without an indexer. */
#include <string.h>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/shortlist.h"
#include "shared/model/half.h"

enum { SIZE = KERN_INDEX_SIZE, BLOCK = KERN_INDEX_BLOCK };

struct cpu_indexer_job {
    const struct isa *isa;
    const struct kern_indexer *op;
};

/* In place. */
static void norm_and_turn(const struct cpu_indexer_job *job, float *head, const float *gain,
                          const float *rope, uint32_t token) {
    float normed[SIZE];
    job->isa->normalize(head, gain, job->op->norm_eps, normed, SIZE);
    for (size_t d = 0; d < SIZE; d++) head[d] = index_turn(job->op, rope, token, normed, d);
}

/* Every key is rounded as the cache has it, whichever batch it came in. */
static void pool_block(const struct cpu_indexer_job *job, struct token_path path, float *mean) {
    for (uint32_t position = path.position + 1 - BLOCK; position <= path.position; position++) {
        const float *fresh = index_new_key_at(job->op, path, position);
        uint16_t rounded[SIZE];
        if (fresh) job->isa->to_halves(fresh, rounded, SIZE);
        const uint16_t *key = fresh ? rounded : index_key_at(job->op, path, position);
        for (size_t d = 0; d < SIZE; d++) mean[d] += half_to_float(key[d]) / BLOCK;
    }
}

static void store_keys(const void *argument, uint32_t begin, uint32_t end) {
    const struct cpu_indexer_job *job = argument;
    const struct kern_indexer *op = job->op;
    for (uint32_t token = begin; token < end; token++) {
        struct token_path path = path_of(op->spans, op->tables, token);
        const float *key = op->k + (size_t)token * SIZE;
        float pooled[SIZE] = {0};
        if (path.position % BLOCK == BLOCK - 1) {
            pool_block(job, path, pooled);
            norm_and_turn(job, pooled, op->k_norm, op->block_rope, token);
            key = pooled;
        }
        job->isa->to_halves(key, index_key_at(op, path, path.position), SIZE);
    }
}

/* Offers the list up to ISA_ROWS blocks. */
static void score_blocks(const struct cpu_indexer_job *job, struct token_path path, const float *q,
                         uint32_t first, uint32_t count, struct shortlist *list) {
    _Alignas(64) uint16_t keys[ISA_ROWS][SIZE];
    _Alignas(64) float products[KERN_INDEX_HEADS][ISA_ROWS];
    for (uint32_t i = 0; i < count; i++)
        memcpy(keys[i], index_key_at(job->op, path, (first + i + 1) * BLOCK - 1), sizeof *keys);
    job->isa->dot_floats(&(struct dots){.rows = keys,
                                        .next = keys,
                                        .type = QUANT_F16,
                                        .n_rows = count,
                                        .n_cols = SIZE,
                                        .n_tokens = KERN_INDEX_HEADS,
                                        .floats = q,
                                        .out = products});
    for (uint32_t i = 0; i < count; i++) {
        float score = 0;
        for (int head = 0; head < KERN_INDEX_HEADS; head++) score += fmaxf(products[head][i], 0);
        shortlist_offer(list, first + i, score);
    }
}

static void choose(const struct cpu_indexer_job *job, uint32_t token) {
    const struct kern_indexer *op = job->op;
    float *q = op->q + (size_t)token * KERN_INDEX_HEADS * SIZE;
    for (size_t head = 0; head < KERN_INDEX_HEADS; head++)
        norm_and_turn(job, q + head * SIZE, op->q_norm, op->rope, token);

    struct token_path path = path_of(op->spans, op->tables, token);
    uint32_t n_whole = (path.position + 1) / BLOCK;
    struct shortlist list;
    shortlist_begin(&list, op->n_best);
    for (uint32_t first = 0; first < n_whole; first += ISA_ROWS)
        score_blocks(job, path, q, first, (uint32_t)min_u64(n_whole - first, ISA_ROWS), &list);
    shortlist_end(&list);

    uint32_t *row = op->cells + (size_t)token * kern_index_row_size(op->n_best), count = 0;
    for (uint32_t i = 0; i < list.count * BLOCK; i++)
        row[++count] =
            path_cell_at(op->tables, path, list.blocks[i / BLOCK].index * BLOCK + i % BLOCK);
    for (uint32_t position = n_whole * BLOCK; position <= path.position; position++)
        row[++count] = path_cell_at(op->tables, path, position);
    row[0] = count;
}

static void choose_for_tokens(const void *job, uint32_t begin, uint32_t end) {
    for (uint32_t token = begin; token < end; token++) choose(job, token);
}

void cpu_indexer(const struct cpu *cpu, const struct kern_indexer *op) {
    struct cpu_indexer_job job = {cpu->isa, op};
    pool_run(cpu->pool, op->n_tokens, store_keys, &job);
    if (op->cells) pool_run(cpu->pool, op->n_tokens, choose_for_tokens, &job);
}
