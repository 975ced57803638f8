#include "gpuworker/blocks/compressed.h"

#include <errno.h>

#include "gpuworker/blocks/lightning.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

enum { QUERY, KEY, N_PROJECTIONS };
enum { GROUP_MULTIPLE = 32 }; /* of a group's rank, as of any stack's rows */

/* It reads the last two matrices of its unit. */
struct compressor {
    uint32_t size; /* of a key; 0 if the layer lacks it */
    uint32_t inputs_at,
        keys_at; /* among the extra halves of a window's slot, and of a lasting one */
    const struct vector *position_bias, *norm;
};

struct compressed_block {
    struct block base;
    struct attention_shape shape;
    uint32_t block_size, delay;                     /* both 0 with a window alone */
    uint32_t input, index, queries, groups, output; /* units */
    const struct vector *norm, *query_norm, *key_norm, *sinks;
    struct compressor keys, index_keys;
};

static const struct compressed_block *compressed_of(const struct block *block) {
    return CONTAINER_OF(block, const struct compressed_block, base);
}

/* Small blocks overlap, and an indexer chooses among them. */
static bool is_fine(const struct compressed_block *c) {
    return c->block_size == COMPRESSED_FINE;
}

/* Of a compressor's values, and of its gates. */
static uint32_t width_of(const struct compressed_block *c, const struct compressor *p) {
    return is_fine(c) ? 2 * p->size : p->size;
}

/* The sizes of the tokens' lists. With a window alone, no block is ever whole. */
static struct kern_select shape_of_lists(const struct compressed_block *c, uint32_t n_blocks) {
    struct kern_select op = {
        .n_heads = c->shape.lightning.n_heads,
        .keys = {c->block_size ? c->block_size : UINT32_MAX, .delay = c->delay},
        .n_blocks = n_blocks,
        .n_best = n_blocks,
        .window_size = c->shape.window_size};
    if (is_fine(c)) op.n_best = (uint32_t)min_u64(n_blocks, c->shape.lightning.n_best);
    return op;
}

static size_t measure(const struct block *block, struct kern_limits *limits) {
    const struct compressed_block *c = compressed_of(block);
    const struct attention_shape *s = &c->shape;
    attention_raise_limits(s, limits);
    limits->n_stack_cols = s->head_size; /* a stack of groups takes no more than one of heads */
    limits->has_selection |= is_fine(c);
    struct kern_select lists =
        shape_of_lists(c, c->block_size ? limits->n_slots / c->block_size : 0);
    size_t n_to_compress = 2 * (width_of(c, &c->keys) + width_of(c, &c->index_keys)) +
                           (c->keys.size + c->index_keys.size) / 2;
    size_t n_to_choose = is_fine(c) ? s->lightning.n_heads + lightning_n_queries(&s->lightning) : 0;
    return n_to_compress + n_to_choose + kern_select_row_size(&lists) + s->latent.query_rank +
           (size_t)(s->n_heads + 1) * s->head_size + (size_t)s->groups.count * s->groups.rank;
}

static void add_compressor_state(const struct compressed_block *c, const struct compressor *p,
                                 struct state_layout *layout) {
    state_add_extra(layout, STATE_WINDOWED, p->inputs_at + 2 * width_of(c, p));
    state_add_extra(layout, STATE_PAGED, p->keys_at + p->size);
}

/* The cache's window also reaches as far back as any compressor reads. */
static uint32_t add_state(const struct block *block, struct state_layout *layout) {
    const struct compressed_block *c = compressed_of(block);
    uint64_t reach = max_u64(layout->window_size, c->block_size * (is_fine(c) ? 2 : 1) + c->delay);
    uint32_t slot = attention_add_state(&c->shape, layout);
    layout->window_size = (uint32_t)max_u64(layout->window_size, reach);
    add_compressor_state(c, &c->keys, layout);
    add_compressor_state(c, &c->index_keys, layout);
    return slot;
}

/* RoPE at the token's own position, for the end of a head of that size. */
static struct kern_head_form turned(const struct compressed_block *c, const struct forward *f,
                                    uint32_t size) {
    const struct model *model = f->program->model;
    return (struct kern_head_form){
        .norm_eps = model->norm_eps,
        .first_pair = size / 2 - model->rope.n_pairs,
        .n_rope_pairs = model->rope.n_pairs,
        .rope = forward_input(f, f->batch->rope_at[c->block_size ? STATE_PAGED : STATE_WINDOWED])};
}

static struct kern_head_form normed_and_turned(const struct compressed_block *c,
                                               const struct forward *f, uint32_t size,
                                               const struct vector *gain) {
    struct kern_head_form form = turned(c, f, size);
    form.norm = KERN_RMS_NORM;
    form.gain = forward_vector(f, gain);
    return form;
}

static struct kern_rows extra_rows(const struct forward *f, enum state_kind kind, uint32_t at) {
    struct kern_kv kv = f->program->state.kv[kind];
    kv.data = f->frames[kind];
    return kern_kv_extra(&kv, at);
}

/* Appends the unit's product, with the compressor's inputs after those that it has, and then the
 * compressor. Returns where the keys are. */
static struct kern_block_keys compress(const struct compressed_block *c, const struct compressor *p,
                                       struct forward *f, uint32_t unit,
                                       struct kern_matmul product) {
    const struct batch *batch = f->batch;
    struct kern_compress op = {
        .n_tokens = f->n_tokens,
        .size = p->size,
        .overlaps = is_fine(c),
        .position_bias = forward_vector(f, p->position_bias),
        .inputs = extra_rows(f, STATE_WINDOWED, p->inputs_at),
        .input_spans = forward_input(f, batch->spans_at[STATE_WINDOWED]),
        .tables = forward_input(f, batch->tables_at),
        .form = normed_and_turned(c, f, p->size, p->norm),
        .keys = {c->block_size, c->delay, .spans = forward_input(f, batch->spans_at[STATE_PAGED])},
    };
    op.form.rope = forward_input(f, batch->compressed_rope_at[!is_fine(c)]);
    op.values = product.y[product.n_matrices++] = forward_take(f, width_of(c, p));
    op.gates = product.y[product.n_matrices++] = forward_take(f, width_of(c, p));
    op.keys.rows[KERN_KEY_STORED] = extra_rows(f, STATE_PAGED, p->keys_at);
    op.keys.rows[KERN_KEY_PENDING] = (struct kern_rows){(uint16_t *)forward_take(f, p->size / 2),
                                                        (size_t)KERN_PAGE_SLOTS * p->size, p->size};
    forward_matmul(f, unit, product);
    schedule_compress(f->schedule, c->base.layer, op);
    return op.keys;
}

/* Appends the first product, and returns the attention that stores its key. With `low` NULL, it
 * leaves the queries out. */
static struct kern_attention project(const struct compressed_block *c, struct forward *f,
                                     uint32_t slot, float *low) {
    uint32_t size = c->shape.head_size;
    struct kern_attention op = attention_in(&c->shape, f, slot);
    struct kern_matmul input = forward_from_residual(f, c->norm);
    if (low) input.y[input.n_matrices++] = low;
    input.y[input.n_matrices++] = op.k = op.v = forward_take(f, size);
    op.n_rope_pairs = 0; /* to attention, the whole head is a latent */
    if (c->block_size) {
        struct kern_block_keys keys = compress(c, &c->keys, f, c->input, input);
        for (int i = 0; i < KERN_KEY_PLACES; i++) op.compressed[i] = keys.rows[i];
    } else {
        forward_matmul(f, c->input, input);
    }
    schedule_turn(
        f->schedule, c->base.layer,
        (struct kern_turn){f->n_tokens, 1, size, op.v, normed_and_turned(c, f, size, c->key_norm)});
    return op;
}

/* Appends the steps that give `op` its queries and its cells. */
static void prepare(const struct compressed_block *c, struct forward *f, const float *low,
                    struct kern_attention *op) {
    const struct attention_shape *s = &c->shape;
    struct kern_select lists =
        shape_of_lists(c, c->block_size ? attention_count_blocks(op, c->block_size) : 0);
    lists.n_tokens = f->n_tokens;
    lists.keys.spans = forward_input(f, f->batch->spans_at[STATE_PAGED]);
    lists.tables = op->tables;
    lists.token_spans = op->spans;
    lists.scratch = op->scratch;
    op->cells_stride = kern_select_row_size(&lists);
    op->cells = lists.cells = (uint32_t *)forward_take(f, op->cells_stride);
    if (is_fine(c)) {
        struct kern_matmul index = forward_from_residual(f, c->norm);
        lists.weights = index.y[index.n_matrices++] = forward_take(f, lists.n_heads);
        lists.keys = compress(c, &c->index_keys, f, c->index, index);
    }

    struct kern_matmul queries = {
        .x = low, .norm = forward_vector(f, c->query_norm), .norm_eps = op->norm_eps};
    if (lists.n_best < lists.n_blocks)
        lists.q = queries.y[queries.n_matrices++] =
            forward_take(f, lightning_n_queries(&s->lightning));
    op->q_turned = op->q = queries.y[queries.n_matrices++] =
        forward_take(f, (size_t)s->n_heads * s->head_size);
    forward_matmul(f, c->queries, queries);
    if (lists.q)
        schedule_turn(f->schedule, c->base.layer,
                      (struct kern_turn){f->n_tokens, lists.n_heads, KERN_INDEX_SIZE, queries.y[0],
                                         turned(c, f, KERN_INDEX_SIZE)});
    schedule_select(f->schedule, c->base.layer, lists);
    schedule_turn(f->schedule, c->base.layer,
                  (struct kern_turn){f->n_tokens, s->n_heads, s->head_size, op->q,
                                     normed_and_turned(c, f, s->head_size, NULL)});
}

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    const struct compressed_block *c = compressed_of(block);
    const struct attention_shape *s = &c->shape;
    float *low = forward_take(f, s->latent.query_rank);
    struct kern_attention op = project(c, f, slot, low);
    prepare(c, f, low, &op);
    op.out = op.q;
    op.sinks = forward_vector(f, c->sinks);
    schedule_attention(f->schedule, block->layer, op);

    struct kern_turn back = {f->n_tokens, s->n_heads, s->head_size, op.out,
                             turned(c, f, s->head_size)};
    back.form.turns_back = true;
    schedule_turn(f->schedule, block->layer, back);
    float *ranks = forward_take(f, (size_t)s->groups.count * s->groups.rank);
    forward_matmul(f, c->groups,
                   (struct kern_matmul){.x = op.out,
                                        .y = {ranks},
                                        .n_heads = s->groups.count,
                                        .x_stride = s->n_heads / s->groups.count * s->head_size});
    forward_matmul(f, c->output, forward_into_residual(f, ranks));
}

/* An MTP layer has a window alone. */
static void store(const struct block *block, struct forward *f, uint32_t slot) {
    schedule_attention(f->schedule, block->layer, project(compressed_of(block), f, slot, NULL));
}

struct attention_shape compressed_read(struct builder *b) {
    if (key_count(b, "attention.head_count_kv", KERN_MAX_COLS, 0) != 1)
        key_refuse(b, "attention.head_count_kv", "more than one key for a token");
    uint32_t n_heads = key_count(b, "attention.head_count", KERN_MAX_COLS / KERN_MAX_HEAD_SIZE, 0);
    struct attention_shape s = attention_read_heads(b, n_heads, 1, "");
    s.window_size = key_count(b, "attention.sliding_window", KERN_SELECT_MAX_BEST, 0);
    s.latent.size = s.head_size;
    s.latent.query_rank = key_count(b, "attention.q_lora_rank", KERN_MAX_COLS, 0);
    s.groups.count = key_count(b, "attention.output_group_count", n_heads, 0);
    s.groups.rank = key_count(b, "attention.output_lora_rank", KERN_MAX_COLS / s.groups.count, 0);
    if (s.head_size % KERN_KV_BLOCK)
        key_refuse(b, "attention.key_length", "a size of heads that is no multiple of 32");
    if (s.groups.rank % GROUP_MULTIPLE)
        key_refuse(b, "attention.output_lora_rank", "a rank that is no multiple of 32");
    if (n_heads % s.groups.count)
        build_fail(b, EINVAL, "%u heads do not make %u equal groups", n_heads, s.groups.count);
    rope_read_compressed(b, s.head_size);
    b->model->rope_block_sizes[0] = COMPRESSED_FINE;
    b->model->rope_block_sizes[1] = COMPRESSED_COARSE;
    s.lightning = lightning_read(b, COMPRESSED_FINE, COMPRESSED_FINE);
    return s;
}

enum { VALUES, GATES, POSITION_BIAS, NORM, N_ROLES };

/* Adds its matrices to the unit. The first of the layers that share rows makes room for them. */
static struct compressor take_compressor(struct builder *b, const struct compressed_block *c,
                                         const char *const roles[N_ROLES], uint32_t size,
                                         uint32_t *keys_at, struct unit *unit) {
    if (c->delay == 0) *keys_at = build_extra(b, STATE_PAGED, size);
    struct compressor p = {size, .keys_at = *keys_at};
    uint32_t width = width_of(c, &p);
    p.inputs_at = build_extra(b, STATE_WINDOWED, 2 * width);
    for (int i = VALUES; i <= GATES; i++)
        unit->tensors[unit->n_tensors++] = build_take(b, roles[i], b->model->n_embd, width);
    p.position_bias = build_vector(b, roles[POSITION_BIAS], width, c->block_size);
    p.norm = build_vector(b, roles[NORM], size, 1);
    return p;
}

static void take_inputs(struct builder *b, struct compressed_block *c,
                        struct compression *compression) {
    static const char *const key_roles[] = {
        "attn_compressor_kv.weight", "attn_compressor_gate.weight", "attn_compressor_ape.weight",
        "attn_compressor_norm.weight"};
    static const char *const index_roles[] = {
        "indexer_compressor_kv.weight", "indexer_compressor_gate.weight",
        "indexer_compressor_ape.weight", "indexer_compressor_norm.weight"};
    const struct attention_shape *s = &c->shape;
    uint32_t n_embd = b->model->n_embd;
    struct unit input = {.product = TRACE_QKV, .n_tensors = N_PROJECTIONS};
    input.tensors[QUERY] = build_take(b, "attn_q_a.weight", n_embd, s->latent.query_rank);
    input.tensors[KEY] = build_take(b, "attn_kv.weight", n_embd, s->head_size);
    if (compression)
        c->keys = take_compressor(b, c, key_roles, s->head_size, &compression->keys_at, &input);
    c->input = build_unit(b, input);
    if (!compression || !is_fine(c)) return;

    struct unit index = {.product = TRACE_INDEXER, .n_tensors = 1};
    index.tensors[0] = build_take(b, "indexer.proj.weight", n_embd, s->lightning.n_heads);
    c->index_keys =
        take_compressor(b, c, index_roles, KERN_INDEX_SIZE, &compression->index_keys_at, &index);
    c->index = build_unit(b, index);
}

/* The converter writes the groups' matrices as one, and llama.cpp's own writer as a stack. */
static struct tensor take_groups(struct builder *b, const struct attention_shape *s) {
    static const char role[] = "attn_output_a.weight";
    uint32_t n_cols = s->n_heads / s->groups.count * s->head_size;
    uint32_t count = build_is_stack(b, role) ? s->groups.count : 1;
    return build_take_whole_stack(b, role, n_cols, s->groups.count / count * s->groups.rank, count);
}

void add_compressed_attention(struct builder *b, uint32_t layer,
                              const struct attention_shape *shape,
                              struct compression *compression) {
    static const struct block_ops ops = {measure, emit, add_state, NULL, store};
    struct compressed_block *c = build_block(b, &ops, sizeof *c, layer);
    uint32_t rank = shape->latent.query_rank;
    c->shape = *shape;
    if (compression) {
        c->block_size = compression->block_size;
        c->delay = compression->n_layers++ % c->block_size;
    }
    take_inputs(b, c, compression);

    struct unit queries = {.product = TRACE_QKV};
    if (is_fine(c))
        queries.tensors[queries.n_tensors++] =
            build_take(b, "indexer.attn_q_b.weight", rank, lightning_n_queries(&shape->lightning));
    queries.tensors[queries.n_tensors++] =
        build_take(b, "attn_q_b.weight", rank, shape->n_heads * shape->head_size);
    c->queries = build_unit(b, queries);
    c->groups = build_unit(b, (struct unit){.product = TRACE_ATTN_OUT,
                                            .n_tensors = 1,
                                            .tensors = {take_groups(b, shape)}});
    c->output = build_product(b, TRACE_ATTN_OUT, "attn_output_b.weight",
                              shape->groups.count * shape->groups.rank, b->model->n_embd);

    c->norm = build_input_norm(b, "attn_norm.weight");
    c->query_norm = build_vector(b, "attn_q_a_norm.weight", rank, 1);
    c->key_norm = build_vector(b, "attn_kv_a_norm.weight", shape->head_size, 1);
    c->sinks = build_vector(b, "attn_sinks.weight", shape->n_heads, 1);
}
