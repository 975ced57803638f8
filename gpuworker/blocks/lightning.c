#include "gpuworker/blocks/lightning.h"

#include <errno.h>

#include "gpuworker/blocks/indexer.h"
#include "gpuworker/model/keys.h"
#include "gpuworker/pass/forward.h"

enum { SIZE = KERN_INDEX_SIZE };
enum { WEIGHTS, KEY, GATES };

#define KEY_NORM_EPS 1e-6F /* which GLM-5's files do not give */

struct lightning_shape lightning_read(struct builder *b, uint32_t block_size,
                                      uint32_t counted_size) {
    struct lightning_shape s = {.block_size = block_size, .chooser = BUILD_NO_LAYER};
    s.n_heads = key_count(b, "attention.indexer.head_count", KERN_SELECT_MAX_HEADS, 0);
    s.norm_eps = key_real(b, "attention.layer_norm_epsilon", KEY_NORM_EPS);
    s.n_best = indexer_read_best(b, KERN_SELECT_MAX_BEST, block_size / counted_size);
    return s;
}

void lightning_read_choosers(struct builder *b, uint32_t *chooses) {
    key_list(b, "attention.indexer.types", chooses, b->model->n_layers);
}

static uint32_t n_slot_halves(const struct lightning_shape *shape) {
    return shape->block_size > 1 ? 2 * SIZE : SIZE;
}

static struct kern_select shape_of_choice(const struct lightning_shape *shape) {
    return (struct kern_select){
        .n_heads = shape->n_heads, .keys.block_size = shape->block_size, .n_best = shape->n_best};
}

struct lightning lightning_take(struct builder *b, const struct lightning_shape *shape) {
    struct lightning l = {*shape, .chooses = shape->n_heads && shape->chooser == b->layer};
    if (shape->n_heads && shape->chooser == BUILD_NO_LAYER)
        build_fail(b, EINVAL,
                   "%s.attention.indexer.types gives layer %u no indexer, nor any before it",
                   b->architecture, b->layer);
    if (shape->n_heads && !l.chooses)
        build_ignore(b, "indexer*"); /* which some files have all the same */
    if (!l.chooses) return l;

    uint32_t n_embd = b->model->n_embd;
    struct kern_select choice = shape_of_choice(shape);
    b->model->n_chosen_cells = kern_select_row_size(&choice);
    struct unit unit = {.product = TRACE_INDEXER, .n_tensors = GATES};
    unit.tensors[WEIGHTS] = build_take(b, "indexer.proj.weight", n_embd, shape->n_heads);
    unit.tensors[KEY] = build_take(b, "indexer.attn_k.weight", n_embd, SIZE);
    if (shape->block_size > 1) {
        unit.tensors[unit.n_tensors++] =
            build_take(b, "indexer_compressor_gate.weight", n_embd, SIZE);
        l.position_bias = build_vector(b, "indexer_compressor_ape.weight", SIZE, shape->block_size);
    }
    l.unit = build_unit(b, unit);
    l.keys_at = build_extra(b, STATE_PAGED, n_slot_halves(shape));
    l.key_gain = build_vector(b, "indexer.k_norm.weight", SIZE, 1);
    l.key_bias = build_vector(b, "indexer.k_norm.bias", SIZE, 1);
    return l;
}

size_t lightning_measure(const struct lightning *l, struct kern_limits *limits) {
    if (!l->chooses) return 0;
    limits->has_selection = true;
    return (size_t)l->shape.n_heads + lightning_n_queries(&l->shape) + n_slot_halves(&l->shape);
}

void lightning_add_state(const struct lightning *l, struct state_layout *layout) {
    if (l->chooses) state_add_extra(layout, STATE_PAGED, l->keys_at + n_slot_halves(&l->shape));
}

/* The start of a head turns, if the model has RoPE. */
static struct kern_head_form turned(const struct forward *f) {
    return (struct kern_head_form){.n_rope_pairs = f->program->model->rope.n_pairs,
                                   .rope = forward_input(f, f->batch->rope_at[STATE_PAGED])};
}

struct kern_select lightning_store(const struct lightning *l, struct forward *f,
                                   const struct vector *norm,
                                   const struct kern_attention *attention) {
    struct kern_select select = shape_of_choice(&l->shape);
    if (!l->chooses) return select;
    struct kern_matmul product = forward_from_residual(f, norm);
    select.weights = product.y[WEIGHTS] = forward_take(f, l->shape.n_heads);
    product.y[KEY] = forward_take(f, SIZE);
    if (l->position_bias) product.y[GATES] = forward_take(f, SIZE);
    forward_matmul(f, l->unit, product);

    struct kern_turn key = {f->n_tokens, 1, SIZE, product.y[KEY], turned(f)};
    key.form.norm = KERN_LAYER_NORM;
    key.form.gain = forward_vector(f, l->key_gain);
    key.form.bias = forward_vector(f, l->key_bias);
    key.form.norm_eps = l->shape.norm_eps;
    schedule_turn(f->schedule, l->shape.chooser, key);

    select.n_tokens = f->n_tokens;
    select.token_spans = select.keys.spans = attention->spans;
    select.keys.rows[KERN_KEY_STORED] = kern_kv_extra(&attention->kv, l->keys_at);
    select.tables = attention->tables;
    select.scratch = attention->scratch;
    schedule_compress(f->schedule, l->shape.chooser,
                      (struct kern_compress){.n_tokens = f->n_tokens,
                                             .size = SIZE,
                                             .values = key.x,
                                             .gates = product.y[GATES],
                                             .position_bias = forward_vector(f, l->position_bias),
                                             .inputs = select.keys.rows[KERN_KEY_STORED],
                                             .input_spans = attention->spans,
                                             .tables = attention->tables,
                                             .keys = select.keys});
    return select;
}

/* While every block would be chosen, dense attention is the same and is faster. It also stands in
 * for a choice whose layer is skipped. */
float *lightning_attach(const struct lightning *l, struct forward *f, struct kern_select *select,
                        struct kern_attention *attention) {
    if (l->shape.n_heads == 0) return NULL;
    select->n_blocks = attention_count_blocks(attention, l->shape.block_size);
    if (select->n_blocks <= select->n_best || !program_has_layer(f->program, l->shape.chooser))
        return NULL;
    attention->cells = select->cells = (uint32_t *)(f->memory + f->ws->chosen_cells_at);
    attention->cells_stride = kern_select_row_size(select);
    return l->chooses ? forward_take(f, lightning_n_queries(&l->shape)) : NULL;
}

void lightning_choose(const struct lightning *l, const struct forward *f,
                      const struct kern_select *select, float *queries) {
    struct kern_turn turn = {f->n_tokens, l->shape.n_heads, SIZE, queries, turned(f)};
    if (turn.form.n_rope_pairs) schedule_turn(f->schedule, l->shape.chooser, turn);
    struct kern_select op = *select;
    op.q = queries;
    schedule_select(f->schedule, l->shape.chooser, op);
}
