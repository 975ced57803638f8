#include "gpuworker/pass/workspace.h"

#include "gpuworker/pass/batch.h"
#include "gpuworker/weights/device_table.h"

enum { MAX_ARRAYS = 16 }; /* of one block's activations, each of which is aligned */

/* Kernels may count an array's elements in 32 bits. */
#define MOST_BYTES (4 * GIB)

/* A window keeps all the tokens of a pass until that ends. In Gemma 4 31B, 2,048 of them would take
 * twice what the window itself does, and 512 still keep the tensor cores busy. */
#define MOST_WINDOW_BYTES (512 * MIB)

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

static size_t measure_all(const struct program *program, struct kern_limits *limits) {
    const struct model *model = program->model;
    size_t n_floats = 0;
    for (uint32_t i = 0; i < program->n_blocks; i++)
        n_floats = max_u64(n_floats, measure(model, program->blocks[i].block, limits));
    for (uint32_t i = 0; program->state.n_hidden && i < model->mtp.n_blocks; i++)
        n_floats =
            max_u64(n_floats, measure(model, model->blocks[model->mtp.first_block + i], limits));
    return n_floats;
}

static void take_for_blocks(struct workspace *ws, const struct program *program, uint32_t ctx_size,
                            const struct backend_ops *ops) {
    struct kern_limits limits = {
        .n_tokens = ws->n_tokens,
        .n_slots = (uint32_t)min_u64((uint64_t)ctx_size + WORK_MAX_TREE_NODES, UINT32_MAX)};
    size_t n_floats = measure_all(program, &limits);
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

static struct workspace lay_out(const struct workspaces *sizes, uint32_t n_tokens) {
    const struct program *program = sizes->program;
    const struct model *model = program->model;
    struct workspace ws = {.n_tokens = n_tokens,
                           .input_bytes = batch_max_bytes(program, n_tokens, sizes->ctx_size)};
    ws.vectors_at = take(&ws, model->vectors_bytes);
    ws.logits_at = take(&ws, sizeof(float) * WORKSPACE_LOGIT_ROWS * model->n_vocab);
    ws.top_at = take(&ws, workspace_top_bytes());
    ws.experts_at = take(&ws, device_table_bytes(model));
    ws.input_at = take(&ws, ws.input_bytes);
    take_for_blocks(&ws, program, sizes->ctx_size, sizes->ops);
    ws.chosen_cells_at = take(&ws, sizeof(uint32_t) * model->n_chosen_cells * n_tokens);
    ws.sums_at = take(&ws, sizeof(float) * model->n_sums * n_tokens * model->n_embd);
    return ws;
}

static bool is_too_large(const struct workspaces *sizes, uint32_t n_tokens) {
    uint64_t page_bytes = state_page_bytes(&sizes->program->state, STATE_WINDOWED);
    return state_pages_for(n_tokens) * page_bytes > MOST_WINDOW_BYTES ||
           lay_out(sizes, n_tokens).size_bytes > MOST_BYTES;
}

/* Sparse attention reads a fixed number of slots, and so does a window. */
static double count_slot_flop(const struct program *program) {
    const struct kern_kv *kv = &program->state.kv[STATE_PAGED];
    struct kern_limits limits = {0};
    measure_all(program, &limits);
    if (kv->has_index || limits.has_selection) return 0;
    return 2.0 * kv->n_layers * limits.n_heads * (kv->head_size + kern_kv_value_size(kv));
}

struct workspaces workspaces_lay_out(const struct program *program, uint32_t n_tokens,
                                     uint32_t ctx_size, const struct backend_ops *ops) {
    struct workspaces sizes = {.program = program,
                               .ctx_size = ctx_size,
                               .ops = ops,
                               .slot_flop = count_slot_flop(program)};
    uint32_t n_usual = n_tokens ? n_tokens : ops->batch_tokens;
    while (n_usual > WORK_ASSURED_NODES && is_too_large(&sizes, n_usual)) n_usual /= 2;
    n_usual = (uint32_t)max_u64(min_u64(n_usual, ctx_size), WORKSPACE_LEAST_TOKENS);

    uint32_t n_most = n_usual;
    uint64_t n_useful =
        min_u64(min_u64(WORKSPACE_MOST_PASSES * (uint64_t)n_usual, WORK_MAX_PASS_NODES), ctx_size);
    while (n_tokens == 0 && n_usual == ops->batch_tokens && n_most < n_useful &&
           !is_too_large(&sizes, n_most + n_usual))
        n_most += n_usual;

    sizes.least = lay_out(&sizes, (uint32_t)min_u64(n_usual, WORK_ASSURED_NODES));
    sizes.usual = lay_out(&sizes, n_usual);
    sizes.most = lay_out(&sizes, n_most);
    return sizes;
}

struct workspace workspaces_for(const struct workspaces *sizes, uint32_t n_tokens) {
    if (n_tokens <= sizes->least.n_tokens) return sizes->least;
    if (n_tokens == sizes->usual.n_tokens) return sizes->usual;
    struct workspace ws = lay_out(sizes, n_tokens);
    ws.size_bytes = max_u64(ws.size_bytes, sizes->least.size_bytes); /* it may have lost layers */
    return ws;
}
