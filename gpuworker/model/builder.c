#include "gpuworker/model/builder.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "shared/util.h"

void build_fail(struct builder *b, int code, const char *format, ...) {
    if (b->has_failed) return;
    char text[sizeof b->err->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    err_format(b->err, code, "%s", text);
    b->has_failed = true;
}

void *build_block(struct builder *b, const struct block_ops *ops, size_t size_bytes,
                  uint32_t layer) {
    struct model *m = b->model;
    struct block *block = xcalloc(1, size_bytes);
    *block = (struct block){.ops = ops, .layer = layer, .first_unit = m->n_units};
    m->blocks = xrealloc(m->blocks, m->n_blocks + 1, sizeof(struct block *));
    b->layer = layer;
    return m->blocks[m->n_blocks++] = block;
}

struct tensor_name {
    char text[GGUF_MAX_NAME_BYTES + 1];
};

static struct tensor_name name_of(const struct builder *b, const char *role) {
    struct tensor_name name;
    if (b->layer == BUILD_NO_LAYER)
        snprintf(name.text, sizeof name.text, "%s", role);
    else
        snprintf(name.text, sizeof name.text, "blk.%u.%s", b->layer, role);
    return name;
}

bool build_has(const struct builder *b, const char *role) {
    return shards_find(b->shards, name_of(b, role).text) != NULL;
}

bool build_is_stack(const struct builder *b, const char *role) {
    const struct gguf_tensor *found = shards_find(b->shards, name_of(b, role).text);
    return found && found->dims[2] > 1;
}

void build_ignore(struct builder *b, const char *pattern) {
    shards_ignore(b->shards, name_of(b, pattern).text);
}

static struct tensor take(struct builder *b, const char *role, uint32_t n_cols, uint32_t n_rows,
                          uint32_t count) {
    struct tensor tensor = {0};
    b->has_failed = b->has_failed || shards_take(b->shards, name_of(b, role).text, n_cols, n_rows,
                                                 count, &tensor, b->err) < 0;
    return tensor;
}

/* "ffn_up.scale" for "ffn_up.weight". */
static struct tensor_name sibling_of(const char *role, const char *suffix) {
    struct tensor_name sibling;
    const char *dot = strrchr(role, '.');
    int stem_bytes = dot ? (int)(dot - role) : (int)strlen(role);
    snprintf(sibling.text, sizeof sibling.text, "%.*s.%s", stem_bytes, role, suffix);
    return sibling;
}

/* An input_scale is for rounding activations to 4 bits, which no kernel here does. */
const struct vector *build_take_scale(struct builder *b, const char *role, uint32_t count) {
    struct tensor_name scale = sibling_of(role, "scale"), input = sibling_of(role, "input_scale");
    if (build_has(b, input.text)) build_ignore(b, input.text);
    if (!build_has(b, scale.text)) return NULL;
    return build_for_cpu(b, build_vector_of(b, take(b, scale.text, count, 1, 1)));
}

struct tensor build_take_stack(struct builder *b, const char *role, uint32_t n_cols,
                               uint32_t n_rows, uint32_t count) {
    struct tensor tensor = take(b, role, n_cols, n_rows, count);
    if (tensor.type == QUANT_NVFP4) tensor.scale = build_take_scale(b, role, count);
    return tensor;
}

void build_refuse_scale(struct builder *b, const struct tensor *tensor, const char *what) {
    if (tensor->scale)
        build_fail(
            b, ENOTSUP,
            "%s of type NVFP4 with a .scale tensor is not supported; use a file that keeps it "
            "in another type",
            what);
}

struct tensor build_take_whole_stack(struct builder *b, const char *role, uint32_t n_cols,
                                     uint32_t n_rows, uint32_t count) {
    struct tensor first = build_take_stack(b, role, n_cols, n_rows, count);
    build_refuse_scale(b, &first, role);
    return tensor_rows(first, 0, n_rows * count);
}

struct tensor build_take(struct builder *b, const char *role, uint32_t n_cols, uint32_t n_rows) {
    return build_take_stack(b, role, n_cols, n_rows, 1);
}

void build_take_parts(struct builder *b, const char *joined_role, uint32_t n_cols,
                      const struct tensor_part *parts, uint32_t count, struct tensor *tensors) {
    if (!build_has(b, joined_role)) {
        for (uint32_t i = 0; i < count; i++)
            tensors[i] = build_take(b, parts[i].role, n_cols, parts[i].n_rows);
        return;
    }
    uint32_t n_rows = 0;
    for (uint32_t i = 0; i < count; i++) n_rows += parts[i].n_rows;
    struct tensor joined = build_take(b, joined_role, n_cols, n_rows);
    for (uint32_t i = 0, first = 0; i < count; first += parts[i++].n_rows)
        tensors[i] = tensor_rows(joined, first, parts[i].n_rows);
}

static bool is_same(const struct tensor *a, const struct tensor *b) {
    return a->extent.source == b->extent.source && a->extent.offset == b->extent.offset &&
           a->type == b->type && a->n_cols == b->n_cols && a->n_rows == b->n_rows;
}

static struct unit *find_unit(const struct model *m, const struct unit *wanted) {
    for (struct unit *unit = m->units; unit < m->units + m->n_units; unit++) {
        bool fits = unit->kind != UNIT_TABLE && unit->n_tensors == wanted->n_tensors;
        for (uint32_t i = 0; fits && i < unit->n_tensors; i++)
            fits = is_same(&unit->tensors[i], &wanted->tensors[i]);
        if (fits) return unit;
    }
    return NULL;
}

uint32_t build_unit(struct builder *b, struct unit unit) {
    struct model *m = b->model;
    struct unit *earlier = b->is_repeating ? find_unit(m, &unit) : NULL;
    if (earlier) {
        earlier->kind = UNIT_RESIDENT;
        return earlier->index;
    }
    uint32_t n_cols = unit.tensors[0].n_cols;
    if (unit.kind != UNIT_TABLE && (n_cols % KERN_COL_MULTIPLE || n_cols > KERN_MAX_COLS))
        build_fail(b, ENOTSUP,
                   "the %s matrix has rows of %u weights; ntx takes multiples of %d up to %d",
                   trace_kinds[unit.product].name, n_cols, KERN_COL_MULTIPLE, KERN_MAX_COLS);
    if (unit.kind == UNIT_TABLE) build_refuse_scale(b, unit.tensors, "an embedding table");

    unit.layer = (uint32_t)min_u64(b->layer, m->n_layers);
    if (unit.kind == UNIT_MOVABLE && (unit.layer == m->n_layers || b->is_repeating)) {
        unit.kind = UNIT_RESIDENT;
        unit.share = UNIT_NOT_SHARED;
    }
    for (uint32_t i = 0; unit.kind != UNIT_TABLE && i < unit.n_tensors; i++) {
        unit.device_at[i] = unit.device_bytes;
        unit.device_bytes += round_up(unit.tensors[i].extent.size_bytes, KERN_ALIGN);
    }
    if (unit.kind != UNIT_TABLE) m->blocks[m->n_blocks - 1]->n_units++;
    m->units = xrealloc(m->units, m->n_units + 1, sizeof unit);
    unit.index = m->n_units;
    m->units[m->n_units] = unit;
    return m->n_units++;
}

uint32_t build_product(struct builder *b, enum trace_kind product, const char *role,
                       uint32_t n_cols, uint32_t n_rows) {
    return build_unit(b, (struct unit){.product = product,
                                       .n_tensors = 1,
                                       .tensors = {build_take(b, role, n_cols, n_rows)}});
}

uint32_t build_extra(struct builder *b, enum state_kind kind, uint32_t n_halves) {
    return (b->model->n_extra[kind] += n_halves) - n_halves;
}

static size_t take_room(size_t *total_bytes, const struct tensor *tensor) {
    size_t at = *total_bytes;
    *total_bytes += round_up(sizeof(float) * tensor_n_weights(tensor), KERN_ALIGN);
    return at;
}

struct vector *build_vector_of(struct builder *b, struct tensor tensor) {
    struct model *m = b->model;
    build_refuse_scale(b, &tensor, "a router or another small tensor");
    for (struct vector *earlier = m->vectors; b->is_repeating && earlier; earlier = earlier->next)
        if (is_same(&earlier->tensor, &tensor)) return earlier;
    struct vector *vector = xcalloc(1, sizeof *vector);
    *vector = (struct vector){m->vectors, tensor, 1, .at = take_room(&m->vectors_bytes, &tensor)};
    return m->vectors = vector;
}

struct vector *build_vector(struct builder *b, const char *role, uint32_t n_cols, uint32_t n_rows) {
    return build_vector_of(b, build_take(b, role, n_cols, n_rows));
}

struct vector *build_vector_for_streams(struct builder *b, const char *role) {
    struct vector *vector = build_vector(b, role, b->model->n_embd, 1);
    for (; vector->n_repeats + 1 < b->model->n_streams; vector->n_repeats++)
        take_room(&b->model->vectors_bytes, &vector->tensor);
    return vector;
}

struct vector *build_indices(struct builder *b, const char *role, uint32_t n_cols, uint32_t n_rows,
                             uint32_t limit) {
    struct tensor table = {0};
    b->has_failed = b->has_failed || shards_take_indices(b->shards, name_of(b, role).text, n_cols,
                                                         n_rows, &table, b->err) < 0;
    struct vector *vector = build_vector_of(b, table);
    vector->index_limit = limit;
    return vector;
}

struct vector *build_vector_if(struct builder *b, enum presence presence, const char *role,
                               uint32_t n_cols, uint32_t n_rows) {
    return build_wants(b, presence, role) ? build_vector(b, role, n_cols, n_rows) : NULL;
}

struct vector *build_input_norm(struct builder *b, const char *role) {
    const struct model *m = b->model;
    return m->n_streams > 1 && m->mixing == MIXING_GATED ? NULL
                                                         : build_vector(b, role, m->n_embd, 1);
}

struct vector *build_for_cpu(struct builder *b, struct vector *vector) {
    if (!vector || vector->is_for_cpu) return vector;
    vector->is_for_cpu = true;
    vector->cpu_at = take_room(&b->model->cpu_vectors_bytes, &vector->tensor);
    return vector;
}
