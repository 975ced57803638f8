#include "gpuworker/blocks/indexer.h"

#include "gpuworker/blocks/attention.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

enum { N_QUERIES = KERN_INDEX_HEADS * KERN_INDEX_SIZE };

uint32_t indexer_read_best(struct builder *b, uint32_t most_best, uint32_t n_counted) {
    static const char budget_key[] = "attention.indexer.top_k";
    if (key_count(b, "attention.indexer.key_length", KERN_MAX_COLS, 0) != KERN_INDEX_SIZE)
        key_refuse(b, "attention.indexer.key_length", "an indexer with keys of other than 128");
    if (2 * b->model->rope.n_pairs > KERN_INDEX_SIZE)
        key_refuse(b, "rope.dimension_count", "turning more than the indexer's keys hold");
    uint32_t budget = key_count(b, budget_key, most_best * n_counted, 0);
    if (budget % n_counted) key_refuse(b, budget_key, "attending to a part of a block");
    return (uint32_t)div_up(budget, n_counted);
}

uint32_t indexer_read(struct builder *b) {
    if (key_count(b, "attention.indexer.head_count", KERN_MAX_COLS, 0) != KERN_INDEX_HEADS)
        key_refuse(b, "attention.indexer.head_count", "an indexer with other than 4 heads");
    return indexer_read_best(b, KERN_INDEX_MAX_BEST, KERN_INDEX_BLOCK);
}

struct indexer indexer_take(struct builder *b, uint32_t n_best) {
    struct unit unit = {.product = TRACE_INDEXER, .n_tensors = 2};
    unit.tensors[0] = build_take(b, "indexer.q_proj.weight", b->model->n_embd, N_QUERIES);
    unit.tensors[1] = build_take(b, "indexer.k_proj.weight", b->model->n_embd, KERN_INDEX_SIZE);
    struct indexer indexer = {.n_best = n_best, .unit = build_unit(b, unit)};
    indexer.q_norm = build_vector(b, "indexer.q_norm.weight", KERN_INDEX_SIZE, 1);
    indexer.k_norm = build_vector(b, "indexer.k_norm.weight", KERN_INDEX_SIZE, 1);
    return indexer;
}

size_t indexer_measure(const struct indexer *indexer, struct kern_limits *limits) {
    limits->n_best_blocks = indexer->n_best;
    return N_QUERIES + KERN_INDEX_SIZE + kern_index_row_size(indexer->n_best);
}

void indexer_emit(const struct indexer *indexer, struct forward *f,
                  struct kern_attention *attention) {
    const struct kern_kv *kv = &attention->kv;
    float *k = forward_take(f, KERN_INDEX_SIZE);
    struct kern_indexer op = {
        .n_tokens = f->n_tokens,
        .k = k,
        .q_norm = forward_vector(f, indexer->q_norm),
        .k_norm = forward_vector(f, indexer->k_norm),
        .norm_eps = attention->norm_eps,
        .n_rope_pairs = attention->n_rope_pairs,
        .rope = attention->rope,
        .block_rope = forward_input(f, f->batch->block_rope_at),
        .keys = {(uint8_t *)kv->data + kern_kv_index_at(kv, attention->layer),
                 kern_kv_page_bytes(kv)},
        .n_spans = attention->n_spans,
        .spans = attention->spans,
        .tables = attention->tables,
        .n_best = indexer->n_best,
        .n_blocks = attention_count_blocks(attention, KERN_INDEX_BLOCK),
        .scratch = attention->scratch,
    };
    /* While every block would be chosen, dense attention is the same and is faster. */
    struct kern_matmul product = {.x = f->x, .n_matrices = 1, .y = {k}};
    if (attention->q && op.n_blocks > op.n_best) {
        op.q = forward_take(f, N_QUERIES);
        product = (struct kern_matmul){.x = f->x, .y = {op.q, k}};
        attention->cells_stride = kern_index_row_size(op.n_best);
        attention->cells = op.cells = (uint32_t *)forward_take(f, attention->cells_stride);
    }
    forward_matmul(f, indexer->unit, product);
    schedule_indexer(f->schedule, f->program->model->units[indexer->unit].layer, op);
}
