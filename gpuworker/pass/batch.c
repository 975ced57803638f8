#include "gpuworker/pass/batch.h"

#include <math.h>
#include <string.h>

#include "shared/util.h"

enum { MAX_MASK_WORDS = WORK_MAX_TREE_NODES / 32 };

static void lay_out(struct batch *batch, const struct model *model) {
    size_t column_bytes = sizeof(float) * batch->n_tokens;
    batch->rope_at = round_up(column_bytes * model->n_embd, KERN_ALIGN);
    batch->first_slots_at =
        batch->rope_at + round_up(column_bytes * 2 * model->rope.n_pairs, KERN_ALIGN);
    size_t n_first_slots = model->window_size ? batch->n_tokens : 0;
    batch->spans_at =
        batch->first_slots_at + round_up(sizeof(uint32_t) * n_first_slots, KERN_ALIGN);
    batch->tables_at =
        batch->spans_at + round_up(batch->n_parts * sizeof(struct kern_span), KERN_ALIGN);
}

uint32_t batch_n_unkept(const struct batch_part *part) {
    return (uint32_t)min_u64(sub_or_zero(part->first_kept, part->seq->n_evaluated), part->n_nodes);
}

size_t batch_max_bytes(const struct model *model, uint32_t n_tokens, uint32_t n_kv_pages) {
    struct batch batch = {.n_parts = n_tokens, .n_tokens = n_tokens};
    lay_out(&batch, model);
    return batch.tables_at + sizeof(uint32_t) * (n_kv_pages + (size_t)n_tokens * MAX_MASK_WORDS);
}

/* In double precision, since a float angle is coarse at far positions. */
static float *write_rope(float *out, const struct rope *rope, const double *turns,
                         uint32_t position) {
    for (uint32_t i = 0; i < rope->n_pairs; i++) {
        *out++ = (float)(rope->magnitude * cos(turns[i] * position));
        *out++ = (float)(rope->magnitude * sin(turns[i] * position));
    }
    return out;
}

/* The slot of the earliest position in the node's window. Slots are positions as far as the chain
 * goes; past that it is an ancestor's, and the node's mask hides the strangers that follow it. */
static uint32_t first_slot(const struct sequence *seq, uint32_t node, uint32_t window_size) {
    uint32_t depth = seq->nodes[node].depth;
    if (depth + 1 < window_size || node < seq->n_chain)
        return (uint32_t)sub_or_zero(seq->n_committed + depth + 1, window_size);
    for (uint32_t i = 1; i < window_size; i++) node = (uint32_t)seq->nodes[node].parent;
    return seq->n_committed + node;
}

/* Appends the part's page table and masks to `tables`, of which `*n_words` are in use. */
static struct kern_span write_span(const struct batch_part *part, uint32_t first_token,
                                   uint32_t *tables, uint32_t *n_words) {
    const struct sequence *seq = part->seq;
    uint32_t end = seq->n_evaluated + part->n_nodes;
    struct kern_span span = {.first_token = first_token,
                             .n_tokens = part->n_nodes,
                             .first_slot = seq->n_committed + seq->n_evaluated,
                             .pages_at = *n_words,
                             .tree_slot = seq->n_committed,
                             .masks_at = *n_words + seq->n_pages,
                             .mask_words = end > seq->n_chain ? (uint32_t)div_up(end, 32) : 0};
    memcpy(tables + span.pages_at, seq->pages, seq->n_pages * sizeof *tables);
    *n_words = span.masks_at;
    for (uint32_t node = seq->n_evaluated; span.mask_words && node < end; node++) {
        memset(tables + *n_words, 0, span.mask_words * sizeof *tables);
        sequence_mask(seq, node, tables + *n_words);
        *n_words += span.mask_words;
    }
    return span;
}

struct batch batch_describe(const struct model *model, const double *rope_turns,
                            const struct batch_part *parts, uint32_t n_parts, uint8_t *input,
                            int32_t *tokens) {
    struct batch batch = {.parts = parts, .n_parts = n_parts};
    for (uint32_t i = 0; i < n_parts; i++) batch.n_tokens += parts[i].n_nodes;
    lay_out(&batch, model);

    float *rope = (float *)(input + batch.rope_at);
    uint32_t *first_slots = (uint32_t *)(input + batch.first_slots_at);
    struct kern_span *spans = (struct kern_span *)(input + batch.spans_at);
    uint32_t *tables = (uint32_t *)(input + batch.tables_at), n_words = 0, n_tokens = 0;
    for (uint32_t i = 0; i < n_parts; i++) {
        const struct sequence *seq = parts[i].seq;
        spans[i] = write_span(&parts[i], n_tokens, tables, &n_words);
        for (uint32_t node = seq->n_evaluated; node < seq->n_evaluated + parts[i].n_nodes; node++) {
            tokens[n_tokens++] = seq->tokens[seq->n_committed + node];
            rope = write_rope(rope, &model->rope, rope_turns,
                              seq->n_committed + seq->nodes[node].depth);
            if (model->window_size) *first_slots++ = first_slot(seq, node, model->window_size);
        }
    }
    batch.size_bytes = batch.tables_at + n_words * sizeof *tables;
    return batch;
}
