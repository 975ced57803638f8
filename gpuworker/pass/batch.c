#include "gpuworker/pass/batch.h"

#include <math.h>
#include <string.h>

#include "kernels/indexer.h"
#include "shared/util.h"

enum {
    MAX_MASK_WORDS = WORK_MAX_TREE_NODES / 32,
    MAX_DELTA_WORDS = 2 * SEQUENCE_MAX_DUE + KERN_DELTA_MAX_GUESSES +
                      KERN_DELTA_MAX_GUESSES / KERN_DELTA_PAGE_GUESSES, /* of one span */
};

static size_t take(struct batch *batch, size_t count, size_t each_bytes) {
    size_t at = batch->tables_at;
    batch->tables_at += round_up(count * each_bytes, KERN_ALIGN);
    return at;
}

static void lay_out(struct batch *batch, const struct program *program) {
    const struct state_layout *state = &program->state;
    uint32_t n_tokens = batch->n_tokens, n_parts = batch->n_parts;
    batch->tables_at = 0;
    take(batch, n_tokens, sizeof(float) * model_n_residual(program->model));
    size_t rope_bytes = sizeof(float) * 2 * program->model->rope.n_pairs;
    size_t window_rope_bytes = sizeof(float) * 2 * program->model->window_rope.n_pairs;
    batch->rope_at[STATE_PAGED] = take(batch, n_tokens, rope_bytes);
    batch->rope_at[STATE_WINDOWED] =
        window_rope_bytes ? take(batch, n_tokens, window_rope_bytes) : batch->rope_at[STATE_PAGED];
    batch->block_rope_at = take(batch, state->kv[STATE_PAGED].has_index ? n_tokens : 0, rope_bytes);
    for (int i = 0; i < MODEL_BLOCK_ROPES; i++)
        batch->compressed_rope_at[i] =
            take(batch, program->model->rope_block_sizes[i] ? n_tokens : 0, rope_bytes);
    batch->tokens_at =
        take(batch, program->model->n_routed_by_token ? n_tokens : 0, sizeof(uint32_t));
    batch->ngrams_at =
        take(batch, state->n_ngram_rows ? n_tokens : 0, sizeof(float) * program->model->n_embd);
    batch->first_slots_at = take(batch, state->window_size ? n_tokens : 0, sizeof(uint32_t));
    batch->parents_at = take(batch, state->n_hidden ? n_tokens : 0, sizeof(uint32_t));
    batch->query_scales_at =
        take(batch, program->model->rope.query_growth > 0 ? n_tokens : 0, sizeof(float));
    batch->spans_at[STATE_PAGED] = take(batch, n_parts, sizeof(struct kern_span));
    batch->spans_at[STATE_WINDOWED] =
        take(batch, state->window_size ? n_parts : 0, sizeof(struct kern_span));
    batch->spans_at[STATE_RECURRENT] =
        take(batch, state_is_recurrent(state) ? n_parts : 0, sizeof(struct kern_delta_span));
}

size_t batch_max_bytes(const struct program *program, uint32_t n_tokens, uint32_t ctx_size) {
    const struct state_layout *state = &program->state;
    struct batch batch = {.n_parts = WORK_MAX_SEQUENCES, .n_tokens = n_tokens};
    lay_out(&batch, program);
    size_t n_part_words = div_up(ctx_size, KERN_PAGE_SLOTS) * (state->window_size ? 2 : 1) +
                          (state_is_recurrent(state) ? MAX_DELTA_WORDS : 0);
    return batch.tables_at +
           sizeof(uint32_t) * (batch.n_parts * n_part_words + (size_t)n_tokens * MAX_MASK_WORDS);
}

uint32_t batch_n_unkept(const struct batch_part *part) {
    return (uint32_t)min_u64(sub_or_zero(part->first_kept, part->seq->n_evaluated), part->n_nodes);
}

/* Besides logits, an MTP layer needs it wherever a later pass or a later prompt may go on. */
bool batch_keeps_hidden(const struct program *program, const struct batch_part *part,
                        uint32_t node) {
    const struct sequence *seq = part->seq;
    if (node >= part->first_kept) return true;
    if (!program->state.n_hidden) return false;
    for (uint32_t i = 0; i < seq->n_due; i++)
        if (seq->due[i].position == seq->n_committed + node + 1) return true;
    return node + 1 >= seq->n_certain || node + 1 == seq->n_evaluated + part->n_nodes;
}

/* In double precision, since a float angle is coarse at far positions. */
static void write_rope(uint8_t *table, size_t token, const struct rope *rope, const double *turns,
                       uint32_t position) {
    float *out = (float *)table + 2 * token * rope->n_pairs;
    for (uint32_t i = 0; i < rope->n_pairs; i++) {
        *out++ = (float)(rope->magnitude * cos(turns[i] * position));
        *out++ = (float)(rope->magnitude * sin(turns[i] * position));
    }
}

/* What only compressed attention and routing by token need. A draft may lack a token. */
static void write_for_compressed(struct batch *batch, const struct model *model,
                                 const struct rope_turns *turns, size_t token, uint32_t id,
                                 uint32_t position) {
    for (int i = 0; i < MODEL_BLOCK_ROPES; i++) {
        uint32_t size = model->rope_block_sizes[i], end = size ? (position + 1) / size * size : 0;
        if (end)
            write_rope(batch->input + batch->compressed_rope_at[i], token, &model->rope,
                       turns->of[STATE_PAGED], end - size);
    }
    if (model->n_routed_by_token)
        ((uint32_t *)(batch->input + batch->tokens_at))[token] = id < model->n_vocab ? id : 0;
}

static bool sees_only_committed(const struct model *model, const struct sequence *seq) {
    return model->mtp.sees_only_committed && seq->is_drafted && seq->n_committed > 0;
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

/* The upload's last part, which spans point into. */
struct tables {
    uint32_t *words;
    uint32_t count;
};

/* Returns where they start. */
static uint32_t append_frames(struct tables *tables, const struct page_table *pages) {
    uint32_t at = tables->count;
    for (uint32_t i = 0; i < pages->end; i++)
        tables->words[tables->count++] =
            i < pages->first ? PAGE_NO_FRAME : page_at(pages, i)->frame;
    return at;
}

/* All but its pages. */
static struct kern_span write_span(const struct model *model, const struct batch_part *part,
                                   uint32_t first_token, struct tables *tables) {
    const struct sequence *seq = part->seq;
    bool hides_nodes = sees_only_committed(model, seq);
    uint32_t end = seq->n_evaluated + part->n_nodes;
    struct kern_span span = {.first_token = first_token,
                             .n_tokens = part->n_nodes,
                             .first_slot = seq->n_committed + seq->n_evaluated,
                             .tree_slot = seq->n_committed,
                             .masks_at = tables->count,
                             .mask_words =
                                 end > seq->n_chain || hides_nodes ? (uint32_t)div_up(end, 32) : 0};
    for (uint32_t node = seq->n_evaluated; span.mask_words && node < end; node++) {
        memset(tables->words + tables->count, 0, span.mask_words * sizeof *tables->words);
        if (!hides_nodes) sequence_mask(seq, node, tables->words + tables->count);
        tables->count += span.mask_words;
    }
    return span;
}

static struct kern_delta_span write_delta_span(const struct batch_part *part, uint32_t first_token,
                                               struct tables *tables) {
    const struct sequence *seq = part->seq;
    uint32_t n_stored = sequence_n_stored(seq);
    struct kern_delta_span span = {
        .first_token = first_token,
        .n_tokens = part->n_nodes,
        .state = page_at(&seq->tables[STATE_RECURRENT], 0)->frame,
        .is_empty = n_stored == 0,
        .n_certain =
            (uint32_t)min_u64(sub_or_zero(seq->n_certain, seq->n_evaluated), part->n_nodes),
        .n_checkpoints = seq->n_due,
        .checkpoints_at = tables->count,
        .n_earlier = (uint32_t)sub_or_zero(seq->n_evaluated, seq->n_certain),
    };
    for (const struct due_checkpoint *due = seq->due; due < seq->due + seq->n_due; due++) {
        tables->words[tables->count++] = due->position - n_stored;
        tables->words[tables->count++] = due->state->frame;
    }
    span.parents_at = tables->count;
    for (uint32_t node = seq->n_certain; node < seq->n_evaluated + part->n_nodes; node++)
        tables->words[tables->count++] = (uint32_t)seq->nodes[node].parent - seq->n_certain;
    span.pages_at = append_frames(tables, &seq->tables[STATE_GUESSES]);
    return span;
}

static void write_spans(struct batch *batch, const struct program *program) {
    const struct state_layout *state = &program->state;
    struct tables tables = {(uint32_t *)(batch->input + batch->tables_at), 0};
    for (uint32_t i = 0, token = 0; i < batch->n_parts; token += batch->parts[i++].n_nodes) {
        const struct batch_part *part = &batch->parts[i];
        struct kern_span span = write_span(program->model, part, token, &tables);
        for (int kind = 0; kind < (state->window_size ? STATE_N_KV_KINDS : STATE_WINDOWED);
             kind++) {
            span.pages_at = append_frames(&tables, &part->seq->tables[kind]);
            ((struct kern_span *)(batch->input + batch->spans_at[kind]))[i] = span;
        }
        if (state_is_recurrent(state) && !part->seq->is_drafted)
            ((struct kern_delta_span *)(batch->input + batch->spans_at[STATE_RECURRENT]))[i] =
                write_delta_span(part, token, &tables);
    }
    batch->size_bytes = batch->tables_at + tables.count * sizeof *tables.words;
}

static void write_query_scales(struct batch *batch, const struct rope *rope) {
    float *scale = (float *)(batch->input + batch->query_scales_at);
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         part++) {
        const struct sequence *seq = part->seq;
        for (uint32_t node = seq->n_evaluated; node < seq->n_evaluated + part->n_nodes; node++) {
            *scale = rope_query_scale(rope, seq->n_committed + seq->nodes[node].depth);
            batch->scales_queries |= *scale++ != 1;
        }
    }
}

/* For the tokens whose parents `role` has computed. The first token of all has a row of zeros. */
static void write_parents(struct batch *batch, const struct program *program, enum work_role role) {
    size_t n_hidden = role == WORK_TARGET ? program->state.n_hidden : program->n_residual;
    float *to = batch->earlier + (size_t)batch->n_earlier[WORK_TARGET] * program->state.n_hidden;
    uint32_t *rows = (uint32_t *)(batch->input + batch->parents_at), token = 0;
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         part++) {
        const struct sequence *seq = part->seq;
        for (uint32_t node = seq->n_evaluated; node < seq->n_evaluated + part->n_nodes;
             node++, token++) {
            int32_t parent = seq->nodes[node].parent;
            if ((seq->is_drafted && parent != WORK_ROOT) != (role == WORK_DRAFT)) continue;
            if (parent >= (int32_t)seq->n_evaluated) {
                rows[token] = token - (node - (uint32_t)parent);
                continue;
            }
            const float *hidden = parent == WORK_ROOT ? seq->hidden : seq->nodes[parent].hidden;
            uint32_t row = batch->n_earlier[WORK_TARGET] + batch->n_earlier[WORK_DRAFT];
            for (size_t i = 0; i < n_hidden; i++) *to++ = hidden ? hidden[i] : 0;
            rows[token] = batch->n_tokens + row;
            batch->n_earlier[role]++;
        }
    }
}

void batch_describe(struct batch *batch, const struct program *program,
                    const struct rope_turns *turns, int32_t *tokens) {
    const struct state_layout *state = &program->state;
    for (uint32_t i = 0; i < batch->n_parts; i++) batch->n_tokens += batch->parts[i].n_nodes;
    lay_out(batch, program);

    const struct model *model = program->model;
    size_t token = 0;
    uint32_t *first_slots = (uint32_t *)(batch->input + batch->first_slots_at);
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         part++) {
        const struct sequence *seq = part->seq;
        for (uint32_t node = seq->n_evaluated; node < seq->n_evaluated + part->n_nodes; node++) {
            tokens[token] = seq->tokens[seq->n_committed + node];
            uint32_t placed = sees_only_committed(model, seq) ? 0 : node; /* whose place it has */
            uint32_t position = seq->n_committed + seq->nodes[placed].depth;
            write_rope(batch->input + batch->rope_at[STATE_PAGED], token, &model->rope,
                       turns->of[STATE_PAGED], position);
            write_rope(batch->input + batch->rope_at[STATE_WINDOWED], token, &model->window_rope,
                       turns->of[STATE_WINDOWED], position);
            if (state->kv[STATE_PAGED].has_index && (position + 1) % KERN_INDEX_BLOCK == 0)
                write_rope(batch->input + batch->block_rope_at, token, &model->rope,
                           turns->of[STATE_PAGED], position + 1 - KERN_INDEX_BLOCK);
            write_for_compressed(batch, model, turns, token, (uint32_t)tokens[token], position);
            if (state->window_size)
                first_slots[token] = first_slot(seq, placed, state->window_size);
            token++;
        }
    }
    write_spans(batch, program);
    if (model->rope.query_growth > 0) write_query_scales(batch, &model->rope);
    for (int role = 0; state->n_hidden && role < WORK_N_ROLES; role++)
        write_parents(batch, program, role);
}
