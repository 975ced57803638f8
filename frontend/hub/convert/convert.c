#include "frontend/hub/convert/convert.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "frontend/hub/convert/config.h"
#include "frontend/hub/convert/encode.h"
#include "frontend/hub/convert/safetensors.h"
#include "frontend/hub/convert/sampling.h"
#include "frontend/hub/convert/vocab.h"
#include "frontend/hub/files.h"
#include "frontend/hub/progress.h"
#include "shared/log.h"
#include "shared/util.h"

#define INDEX_FILE "model.safetensors.index.json"
#define ROUTER "ffn_gate_inp.weight"

enum { NAME_BYTES = 64, MAX_WEIGHT_FILES = 512, QUANTIZATION_VERSION = 2, ROWS_A_REPORT = 1024 };

/* Which of the source's rows a tensor has, and in what order. */
enum row_order {
    ROWS_SAME,
    ROWS_PAIRED,      /* for RoPE */
    ROWS_FIRST_HALF,  /* of each expert, whose gate and up are one matrix in the source */
    ROWS_SECOND_HALF, /* follows the tensor with the first */
};

struct tensor {
    char source_name[NAME_BYTES];
    struct tensor_shape shape;
    enum row_order order;
    enum quant_type type;
    struct safetensor source;
};

struct convert {
    const struct convert_source *source;
    const struct convert_target *target;
    struct config config;
    struct header header;
    struct hub_files weight_files;
    struct safetensors *weights;
    struct tensor *tensors;
    size_t n_tensors;
};

struct output {
    const char *path;
    FILE *stream;
    uint64_t size_bytes;
    struct hub_step progress;
};

const struct convert_target *convert_find_target(const char *name) {
    static const struct convert_target targets[] = {
        {"Q8_0", QUANT_Q8_0, 7},
        {"F16", QUANT_F16, 1},
        {"BF16", QUANT_BF16, 32},
        {"F32", QUANT_F32, 0},
    };
    for (size_t i = 0; i < ARRAY_SIZE(targets); i++)
        if (!name || strcasecmp(name, targets[i].name) == 0) return &targets[i];
    return NULL;
}

static int add_weight_file(struct hub_files *files, const char *name, struct err *err) {
    if (!name || !path_has_suffix(name, ".safetensors"))
        return err_set(err, EINVAL, INDEX_FILE " names something other than a safetensors file");
    for (size_t i = 0; i < files->count; i++)
        if (strcmp(files->paths[i], name) == 0) return 0;
    if (files->count == MAX_WEIGHT_FILES)
        return err_set(err, EFBIG, INDEX_FILE " names more than %d files", MAX_WEIGHT_FILES);
    files_add(files, xstrdup(name));
    return 0;
}

static int list_weight_files(const struct convert_source *source, struct hub_files *files,
                             struct err *err) {
    json_t *index = NULL, *file;
    const char *tensor;
    if (source_read_json(source, INDEX_FILE, &index, err) < 0) return -1;
    int result = 0;
    json_object_foreach(json_given(index, "weight_map"), tensor, file) {
        if (result == 0) result = add_weight_file(files, json_string_value(file), err);
    }
    if (files->count == 0) files_add(files, xstrdup("model.safetensors"));
    json_decref(index);
    return result;
}

bool convert_is_complete(const struct convert_source *source) {
    struct err ignored;
    struct hub_files names = {0};
    bool complete = list_weight_files(source, &names, &ignored) == 0;
    files_add(&names, xstrdup("config.json"));
    files_add(&names, xstrdup("tokenizer.json"));
    files_add(&names, xstrdup("tokenizer_config.json"));
    for (size_t i = 0; complete && i < names.count; i++) {
        char *path = NULL;
        complete = source->fetch(source->context, names.paths[i], &path, &ignored) > 0;
        free(path);
    }
    hub_files_fini(&names);
    return complete;
}

/* A layer's names are given without its prefix. With no columns the model has no such tensor. */
struct role {
    const char *name, *source_name;
    struct tensor_shape shape;
    enum row_order order;
};

/* A router's rounding would change which experts run. */
static enum quant_type choose_type(const struct convert *c, struct role role) {
    if (shape_n_dims(role.shape) == 1 || strcmp(role.name, ROUTER) == 0) return QUANT_F32;
    bool is_whole_blocks = role.shape.dims[0] % quant_info(c->target->type)->block_weights == 0;
    return is_whole_blocks ? c->target->type : QUANT_F16;
}

static void plan_tensor(struct convert *c, const char *prefix, const char *source_prefix,
                        struct role role) {
    c->tensors = xrealloc(c->tensors, c->n_tensors + 1, sizeof *c->tensors);
    struct tensor *t = &c->tensors[c->n_tensors++];
    *t = (struct tensor){.shape = role.shape, .order = role.order, .type = choose_type(c, role)};
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", prefix, role.name);
    snprintf(t->source_name, sizeof t->source_name, "%s%s", source_prefix, role.source_name);
    header_add_tensor(&c->header, name, t->type, t->shape);
}

static void plan_layer(struct convert *c, uint32_t layer) {
    const struct config *m = &c->config;
    uint64_t hidden = m->hidden_size, ffn = m->ffn_size, experts = m->n_experts;
    uint64_t q = (uint64_t)m->n_heads * m->head_size, kv = (uint64_t)m->n_kv_heads * m->head_size;
    uint64_t q_bias = m->family->has_qkv_biases ? q : 0, kv_bias = q_bias ? kv : 0;
    uint64_t head_norm = m->family->has_head_norms ? m->head_size : 0;
    uint64_t dense = !experts, routed = !dense;
    enum row_order rope = m->family->pairs_neighbours ? ROWS_PAIRED : ROWS_SAME;
    /* clang-format off */
    const struct role roles[] = {
        {"attn_norm.weight", "input_layernorm.weight", {{hidden}}, ROWS_SAME},
        {"attn_q.weight", "self_attn.q_proj.weight", {{hidden, q}}, rope},
        {"attn_k.weight", "self_attn.k_proj.weight", {{hidden, kv}}, rope},
        {"attn_v.weight", "self_attn.v_proj.weight", {{hidden, kv}}, ROWS_SAME},
        {"attn_q.bias", "self_attn.q_proj.bias", {{q_bias}}, ROWS_SAME},
        {"attn_k.bias", "self_attn.k_proj.bias", {{kv_bias}}, ROWS_SAME},
        {"attn_v.bias", "self_attn.v_proj.bias", {{kv_bias}}, ROWS_SAME},
        {"attn_q_norm.weight", "self_attn.q_norm.weight", {{head_norm}}, ROWS_SAME},
        {"attn_k_norm.weight", "self_attn.k_norm.weight", {{head_norm}}, ROWS_SAME},
        {"attn_output.weight", "self_attn.o_proj.weight", {{q, hidden}}, ROWS_SAME},
        {"ffn_norm.weight", "post_attention_layernorm.weight", {{hidden}}, ROWS_SAME},
        {"ffn_gate.weight", "mlp.gate_proj.weight", {{dense * hidden, ffn}}, ROWS_SAME},
        {"ffn_up.weight", "mlp.up_proj.weight", {{dense * hidden, ffn}}, ROWS_SAME},
        {"ffn_down.weight", "mlp.down_proj.weight", {{dense * ffn, hidden}}, ROWS_SAME},
        {ROUTER, "block_sparse_moe.router.layer.weight", {{routed * hidden, experts}}, ROWS_SAME},
        {"ffn_gate_exps.weight", "block_sparse_moe.input_linear.weight",
         {{routed * hidden, ffn, experts}}, ROWS_FIRST_HALF},
        {"ffn_up_exps.weight", "block_sparse_moe.input_linear.weight",
         {{routed * hidden, ffn, experts}}, ROWS_SECOND_HALF},
        {"ffn_down_exps.weight", "block_sparse_moe.output_linear.weight",
         {{routed * ffn, hidden, experts}}, ROWS_SAME},
    };
    /* clang-format on */
    char prefix[16], source_prefix[32];
    snprintf(prefix, sizeof prefix, "blk.%" PRIu32 ".", layer);
    snprintf(source_prefix, sizeof source_prefix, "model.layers.%" PRIu32 ".", layer);
    for (size_t i = 0; i < ARRAY_SIZE(roles); i++)
        if (roles[i].shape.dims[0]) plan_tensor(c, prefix, source_prefix, roles[i]);
}

/* In the order of a pass, so that streaming the model reads the file from start to end. */
static void plan_tensors(struct convert *c) {
    const struct config *m = &c->config;
    struct tensor_shape norm = {{m->hidden_size}}, table = {{m->hidden_size, m->vocab_size}};
    if (m->has_rope_freqs)
        header_add_tensor(&c->header, "rope_freqs.weight", QUANT_F32,
                          (struct tensor_shape){{m->head_size / 2}});
    plan_tensor(c, "", "model.",
                (struct role){"token_embd.weight", "embed_tokens.weight", table, ROWS_SAME});
    for (uint32_t layer = 0; layer < m->n_layers; layer++) plan_layer(c, layer);
    plan_tensor(c, "", "model.",
                (struct role){"output_norm.weight", "norm.weight", norm, ROWS_SAME});
    if (!m->tied_embeddings)
        plan_tensor(c, "", "", (struct role){"output.weight", "lm_head.weight", table, ROWS_SAME});
}

static int plan_text(struct convert *c, const json_t *config, struct err *err) {
    json_t *generation = NULL;
    bool has_failed =
        source_read_json(c->source, "generation_config.json", &generation, err) < 0 ||
        sampling_write(generation, &c->header, err) < 0 ||
        vocab_write(c->source, config, generation, c->config.vocab_size, &c->header, err) < 0;
    json_decref(generation);
    return has_failed ? -1 : 0;
}

static int plan_file(struct convert *c, const json_t *config, struct err *err) {
    if (config_parse(&c->config, config, err) < 0) return -1;
    header_add_string(&c->header, "general.architecture", c->config.family->architecture);
    header_add_string(&c->header, "general.type", "model");
    header_add_string(&c->header, "general.name", c->source->model_name);
    header_add_u32(&c->header, "general.file_type", c->target->file_type);
    header_add_u32(&c->header, "general.quantization_version", QUANTIZATION_VERSION);
    config_write(&c->config, &c->header);
    if (plan_text(c, config, err) < 0) return -1;
    plan_tensors(c);
    header_finish(&c->header);
    return list_weight_files(c->source, &c->weight_files, err);
}

struct convert *convert_open(const struct convert_source *source,
                             const struct convert_target *target, struct err *err) {
    struct convert *c = xcalloc(1, sizeof *c);
    *c = (struct convert){.source = source, .target = target, .weights = safetensors_new()};
    header_init(&c->header);
    json_t *config = NULL;
    int found = source_read_json(source, "config.json", &config, err);
    if (source_require(found, "config.json", err) < 0 || plan_file(c, config, err) < 0) {
        convert_close(c);
        c = NULL;
    }
    json_decref(config);
    return c;
}

void convert_close(struct convert *convert) {
    if (!convert) return;
    free(convert->tensors);
    safetensors_free(convert->weights);
    hub_files_fini(&convert->weight_files);
    header_fini(&convert->header);
    free(convert);
}

const struct hub_files *convert_weight_files(const struct convert *convert) {
    return &convert->weight_files;
}

const struct header *convert_header(const struct convert *convert) {
    return &convert->header;
}

uint64_t convert_output_bytes(const struct convert *convert) {
    return convert->header.size + convert->header.data_bytes;
}

static int fetch_weights(struct convert *c, struct err *err) {
    for (size_t i = 0; i < c->weight_files.count; i++) {
        const char *name = c->weight_files.paths[i];
        char *path = NULL;
        if (source_require(c->source->fetch(c->source->context, name, &path, err), name, err) < 0)
            return -1;
        int result = safetensors_add_file(c->weights, path, err);
        free(path);
        if (result < 0) return err_wrap(err, "%s", name);
    }
    return 0;
}

static int match_tensors(struct convert *c, struct err *err) {
    for (struct tensor *t = c->tensors; t < c->tensors + c->n_tensors; t++) {
        struct tensor_shape shape = t->shape;
        if (t->order == ROWS_FIRST_HALF) shape.dims[1] *= 2;
        if (t->order == ROWS_SECOND_HALF)
            t->source = t[-1].source;
        else if (safetensors_take(c->weights, t->source_name, shape, &t->source, err) < 0)
            return -1;
    }
    /* Some checkpoints also save what follows from the rest. */
    safetensors_drop(c->weights, ".rotary_emb.inv_freq");
    safetensors_drop(c->weights, "lm_head.weight");
    const char *extra = safetensors_any_left(c->weights);
    if (extra)
        return err_set(err, ENOTSUP, "tensor %s has no place in a %s model", extra,
                       c->config.family->architecture);
    return 0;
}

static int put(struct output *out, const void *data, size_t size, struct err *err) {
    if (fwrite(data, 1, size, out->stream) != size)
        return err_sys(err, "cannot write %s", out->path);
    out->size_bytes += size;
    return 0;
}

static int pad(struct output *out, struct err *err) {
    static const uint8_t zeros[HEADER_ALIGNMENT];
    return put(out, zeros, round_up(out->size_bytes, HEADER_ALIGNMENT) - out->size_bytes, err);
}

/* Transformers rotates element i of a head with element i + size / 2; llama, 2i with 2i + 1. */
static uint64_t unpaired_row(uint64_t row, uint64_t head_size) {
    uint64_t within = row % head_size;
    return row - within + within % 2 * (head_size / 2) + within / 2;
}

static uint64_t source_row(const struct tensor *t, uint64_t row, uint64_t head_size) {
    switch (t->order) {
    case ROWS_PAIRED: return unpaired_row(row, head_size);
    case ROWS_FIRST_HALF: return row + round_down(row, t->shape.dims[1]);
    case ROWS_SECOND_HALF: return row + round_down(row, t->shape.dims[1]) + t->shape.dims[1];
    default: return row;
    }
}

static int write_rows(const struct tensor *t, uint32_t head_size, float *weights, void *bytes,
                      struct output *out, struct err *err) {
    uint64_t n_columns = t->shape.dims[0];
    for (uint64_t row = 0; row < shape_n_rows(t->shape); row++) {
        if (row % ROWS_A_REPORT == 0 && progress_report(&out->progress, out->size_bytes, err) < 0)
            return -1;
        if (safetensors_read_row(&t->source, source_row(t, row, head_size), bytes, err) < 0)
            return -1;
        quant_decode(t->source.type, bytes, weights, n_columns);
        if (encode_weights(t->type, weights, n_columns, bytes, err) < 0 ||
            put(out, bytes, quant_bytes(t->type, n_columns), err) < 0)
            return -1;
    }
    return pad(out, err);
}

static int write_file(const struct convert *c, struct output *out, struct err *err) {
    const struct config *m = &c->config;
    size_t rope_bytes = m->has_rope_freqs ? m->head_size / 2 * sizeof(float) : 0;
    if (put(out, c->header.bytes, c->header.size, err) < 0 ||
        put(out, m->rope_freqs, rope_bytes, err) < 0 || pad(out, err) < 0)
        return -1;
    for (const struct tensor *t = c->tensors; t < c->tensors + c->n_tensors; t++) {
        float *weights = xcalloc(t->shape.dims[0], sizeof *weights);
        void *bytes = xcalloc(t->shape.dims[0], sizeof *weights); /* no type is wider */
        int result = write_rows(t, m->head_size, weights, bytes, out, err);
        free(bytes);
        free(weights);
        if (result < 0) return err_wrap(err, "tensor %s", t->source_name);
    }
    return progress_report(&out->progress, out->size_bytes, err);
}

int convert_write(struct convert *convert, const char *path, const struct hub_options *options,
                  struct err *err) {
    if (fetch_weights(convert, err) < 0 || match_tensors(convert, err) < 0) return -1;
    if (convert->config.window)
        log_note("the model's context will be its sliding_window, %u tokens",
                 convert->config.window);
    FILE *stream = fopen(path, "wbe");
    if (!stream) return err_sys(err, "cannot create %s", path);
    char *label = xasprintf("converting to %s", convert->target->name);
    struct output out = {path, stream, 0, {options, label, convert_output_bytes(convert)}};
    int result = write_file(convert, &out, err);
    if (fclose(stream) != 0 && result == 0) result = err_sys(err, "cannot write %s", path);
    free(label);
    return result;
}
