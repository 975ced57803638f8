#include "gpuworker/pass/workspace.h"

#include "gpuworker/pass/batch.h"
#include "gpuworker/weights/device_table.h"

enum { MAX_ARRAYS = 16 }; /* of one block's activations, each of which is aligned */

static size_t take(struct workspace *ws, size_t size_bytes) {
    size_t at = ws->size_bytes;
    ws->size_bytes += round_up(size_bytes, KERN_ALIGN);
    return at;
}

/* Returns the block's floats for each token. */
static size_t measure(const struct model *model, const struct block *block,
                      struct kern_limits *limits) {
    uint64_t widest = max_u64(limits->n_cols, model->n_embd);
    for (uint32_t i = 0; i < block->n_units + (block->inner ? block->inner->n_units : 0); i++) {
        const struct unit *unit = &model->units[block->first_unit + i]; /* the inner's follow */
        for (const struct tensor *tensor = unit->tensors; tensor < unit->tensors + unit->n_tensors;
             tensor++)
            widest = max_u64(widest, max_u64(tensor->n_cols, tensor->n_rows));
    }
    size_t n_floats = block->ops->measure(block, limits);
    limits->n_cols = limits->n_rows = (uint32_t)max_u64(widest, limits->n_expert_ffn);
    return n_floats;
}

static void take_for_blocks(struct workspace *ws, const struct program *program, uint32_t ctx_size,
                            const struct backend_ops *ops) {
    const struct model *model = program->model;
    struct kern_limits limits = {
        .n_tokens = ws->n_tokens,
        .n_slots = (uint32_t)min_u64((uint64_t)ctx_size + WORK_MAX_TREE_NODES, UINT32_MAX)};
    size_t n_floats = 0;
    for (uint32_t i = 0; i < program->n_blocks; i++)
        n_floats = max_u64(n_floats, measure(model, program->blocks[i].block, &limits));
    for (uint32_t i = 0; program->state.n_hidden && i < model->mtp.n_blocks; i++)
        n_floats =
            max_u64(n_floats, measure(model, model->blocks[model->mtp.first_block + i], &limits));

    ws->scratch_at = take(ws, ops->scratch_bytes(&limits));
    ws->activations_bytes =
        sizeof(float) * n_floats * ws->n_tokens + (size_t)MAX_ARRAYS * KERN_ALIGN;
    ws->activations_at = take(ws, ws->activations_bytes);
}

struct workspace workspace_lay_out_share(const struct program *program, uint32_t n_tokens) {
    struct workspace ws = {.n_tokens = n_tokens,
                           .input_bytes = sizeof(float) * n_tokens * program->model->n_embd};
    ws.input_at = take(&ws, ws.input_bytes);
    ws.vectors_at = take(&ws, program->model->cpu_vectors_bytes);
    take_for_blocks(&ws, program, 0, &backend_cpu_ops);
    return ws;
}

/* A window keeps all the tokens of a pass until that ends. In Gemma 4 31B, 2,048 of them would take
 * twice what the window itself does, and 512 still keep the tensor cores busy. */
static uint32_t most_pass_tokens(const struct program *program, const struct backend_ops *ops) {
    enum { LEAST_TOKENS = 512 };
    const uint64_t most_bytes = 512 * MIB,
                   page_bytes = state_page_bytes(&program->state, STATE_WINDOWED);
    uint32_t n_tokens = ops->batch_tokens;
    while (n_tokens > LEAST_TOKENS && state_pages_for(n_tokens) * page_bytes > most_bytes)
        n_tokens /= 2;
    return n_tokens;
}

struct workspace workspace_lay_out(const struct program *program, uint32_t n_tokens,
                                   uint32_t ctx_size, const struct backend_ops *ops) {
    const struct model *model = program->model;
    struct workspace ws = {.n_tokens =
                               (uint32_t)max_u64(min_u64(n_tokens, most_pass_tokens(program, ops)),
                                                 WORKSPACE_LEAST_TOKENS)};
    ws.input_bytes = batch_max_bytes(program, ws.n_tokens, ctx_size);
    ws.input_at = take(&ws, ws.input_bytes);
    ws.vectors_at = take(&ws, model->vectors_bytes);
    take_for_blocks(&ws, program, ctx_size, ops);
    ws.chosen_cells_at = take(&ws, sizeof(uint32_t) * model->n_chosen_cells * ws.n_tokens);
    ws.sums_at = take(&ws, sizeof(float) * model->n_sums * ws.n_tokens * model->n_embd);
    ws.logits_at = take(&ws, sizeof(float) * WORKSPACE_LOGIT_ROWS * model->n_vocab);
    ws.top_at = take(&ws, workspace_top_bytes());
    ws.experts_at = take(&ws, device_table_bytes(model));
    return ws;
}
