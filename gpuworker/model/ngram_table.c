#include "gpuworker/model/ngram_table.h"

#include <errno.h>

#include "gpuworker/model/keys.h"

static void take_tensor(struct builder *b, struct ngram_table *table) {
    static const char name[] = "per_layer_token_embd.weight";
    uint32_t n_cols = key_count(b, "embedding_length_per_layer_input", KERN_MAX_COLS, 0);
    if (n_cols * table->n_heads != b->model->n_embd)
        build_fail(b, EINVAL, "%u rows of %u from %s do not make an embedding of %u",
                   table->n_heads, n_cols, name, b->model->n_embd);

    const struct gguf_tensor *found = shards_find(b->shards, name);
    uint32_t n_rows = found ? (uint32_t)min_u64(found->dims[1], INT32_MAX) : 0;
    table->tensor = build_take(b, name, n_cols, n_rows);
    build_refuse_scale(b, &table->tensor, "an n-gram table");
    for (uint32_t head = 0; head < table->n_heads; head++)
        if (table->n_rows[head] == 0 ||
            table->n_rows[head] > sub_or_zero(n_rows, table->first_rows[head]))
            build_fail(b, EINVAL, "n-gram head %u has no rows, or some beyond the %u of %s", head,
                       n_rows, name);
}

void ngram_table_read(struct builder *b) {
    struct ngram_table *table = &b->model->ngrams;
    table->size = key_count(b, "ple.ngram_size", NGRAM_MAX_SIZE, 0);
    if (table->size == 1) key_refuse(b, "ple.ngram_size", "an n-gram of one token");
    uint32_t n_lengths = (uint32_t)max_u64(table->size - 1, 1);
    table->n_heads =
        n_lengths * key_count(b, "ple.heads_per_ngram", NGRAM_MAX_HEADS / n_lengths, 0);
    table->boundary = key_u32(b, "ple.eos_token_id", UINT32_MAX);
    if (table->boundary == UINT32_MAX)
        build_fail(b, EINVAL, "%s.ple.eos_token_id is missing", b->architecture);
    key_wide_list(b, "ple.layer_multipliers", table->multipliers, table->size);
    key_wide_list(b, "ple.head_offsets", table->first_rows, table->n_heads);
    key_wide_list(b, "ple.head_vocab_sizes", table->n_rows, table->n_heads);
    take_tensor(b, table);
}

void ngram_table_find(const struct ngram_table *table, const int32_t *tokens, uint32_t count,
                      uint32_t *rows) {
    uint32_t n_for_each = table->n_heads / (table->size - 1), head = 0;
    uint64_t hash = (uint64_t)tokens[0] * table->multipliers[0];
    bool is_cut = false;
    for (uint32_t back = 1; back < table->size; back++) {
        is_cut = is_cut || back >= count || (uint32_t)tokens[back] == table->boundary;
        hash ^= (is_cut ? table->boundary : (uint32_t)tokens[back]) * table->multipliers[back];
        for (; head < back * n_for_each; head++)
            rows[head] = (uint32_t)(table->first_rows[head] + hash % table->n_rows[head]);
    }
}
