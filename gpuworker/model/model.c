#include "gpuworker/model/model.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "shared/ipc/work_proto.h"
#include "shared/util.h"

#define ARCHITECTURE "llama"
#define KEY(name) ARCHITECTURE "." name

static int check_kind(const struct gguf *meta, struct err *err) {
    struct gguf_str type = {"model", 5}, architecture;
    if (gguf_get_str(meta, "general.type", &type, err) < 0) return -1;
    if (gguf_str_is(type, "adapter"))
        return err_set(err, EINVAL,
                       "this is a LoRA adapter, not a model; merge it into its base model first");
    if (gguf_str_is(type, "imatrix"))
        return err_set(err, EINVAL, "this is an importance matrix for quantizing, not a model");

    int found = gguf_get_str(meta, "general.architecture", &architecture, err);
    if (found < 0) return -1;
    if (!found) return err_set(err, EINVAL, "general.architecture is missing: this is not a model");
    if (gguf_str_is(type, "mmproj") || gguf_str_is(architecture, "clip"))
        return err_set(err, EINVAL,
                       "this is a multimodal projector (mmproj), not a model; pass the language "
                       "model that came with it");
    if (!gguf_str_is(architecture, ARCHITECTURE))
        return err_set(err, ENOTSUP, "architecture '%.*s' is not supported (supported: %s)",
                       (int)min_u64(architecture.size, 64), architecture.data, ARCHITECTURE);

    uint32_t n_experts = 0;
    if (gguf_get_u32(meta, KEY("expert_count"), &n_experts, err) < 0) return -1;
    if (n_experts > 0)
        return err_set(err, ENOTSUP,
                       "a mixture of %u experts is not supported (supported: %s without experts)",
                       n_experts, ARCHITECTURE);
    return 0;
}

/* A key from 1 to `most`. It may be absent if `*value` holds a default, that is, not 0. */
static int get_count(const struct gguf *meta, const char *key, uint32_t most, uint32_t *value,
                     struct err *err) {
    int found = gguf_get_u32(meta, key, value, err);
    if (found < 0) return -1;
    if (!found && *value == 0) return err_set(err, EINVAL, "%s is missing", key);
    if (*value == 0 || *value > most)
        return err_set(err, ERANGE, "%s is %u; ntx takes 1 to %u", key, *value, most);
    return 0;
}

/* A finite key that is not negative. It may be absent if `*value` holds a default, not NAN. */
static int get_real(const struct gguf *meta, const char *key, float *value, struct err *err) {
    int found = gguf_get_f32(meta, key, value, err);
    if (found < 0) return -1;
    if (isfinite(*value) && *value >= 0) return 0;
    return found ? err_set(err, ERANGE, "%s is %g, which makes no sense", key, *value)
                 : err_set(err, EINVAL, "%s is missing", key);
}

static int read_heads(struct model *m, const struct gguf *meta, struct err *err) {
    if (get_count(meta, KEY("attention.head_count"), KERN_MAX_COLS, &m->n_heads, err) < 0)
        return -1;
    m->n_kv_heads = m->n_heads;
    m->head_size = m->n_embd / m->n_heads;
    if (get_count(meta, KEY("attention.head_count_kv"), m->n_heads, &m->n_kv_heads, err) < 0 ||
        get_count(meta, KEY("attention.key_length"), KERN_MAX_HEAD_SIZE, &m->head_size, err) < 0)
        return -1;
    uint32_t value_size = m->head_size;
    if (gguf_get_u32(meta, KEY("attention.value_length"), &value_size, err) < 0) return -1;

    if (m->n_heads % m->n_kv_heads)
        return err_set(err, EINVAL, "%u query heads cannot share %u KV heads evenly", m->n_heads,
                       m->n_kv_heads);
    if (value_size != m->head_size || m->head_size % 2)
        return err_set(
            err, ENOTSUP,
            "keys of size %u with values of size %u are not supported: the sizes must be "
            "equal and even",
            m->head_size, value_size);
    return 0;
}

static int read_rope(struct model *m, const struct gguf *meta, struct err *err) {
    uint32_t n_dims = m->head_size;
    float magnitude = 1;
    struct gguf_str scaling = {"linear", 6};
    m->rope_base = 10000;
    if (get_count(meta, KEY("rope.dimension_count"), m->head_size, &n_dims, err) < 0 ||
        get_real(meta, KEY("rope.freq_base"), &m->rope_base, err) < 0 ||
        get_real(meta, KEY("rope.scale_linear"), &m->rope_scale, err) < 0 || /* the old name */
        get_real(meta, KEY("rope.scaling.factor"), &m->rope_scale, err) < 0 ||
        get_real(meta, KEY("rope.scaling.attn_factor"), &magnitude, err) < 0 ||
        gguf_get_str(meta, KEY("rope.scaling.type"), &scaling, err) < 0)
        return -1;
    if (m->rope_scale == 0 || gguf_str_is(scaling, "none")) m->rope_scale = 1;
    m->n_rope_pairs = n_dims / 2;

    if (!gguf_str_is(scaling, "linear") && !gguf_str_is(scaling, "none"))
        return err_set(err, ENOTSUP,
                       "RoPE scaling '%.*s' is not supported (supported: none, linear)",
                       (int)min_u64(scaling.size, 64), scaling.data);
    if (magnitude != 1)
        return err_set(err, ENOTSUP, "%s other than 1 is not supported",
                       KEY("rope.scaling.attn_factor"));
    if (n_dims % 2) return err_set(err, EINVAL, "%s is odd", KEY("rope.dimension_count"));
    if (m->rope_base == 0) return err_set(err, EINVAL, "%s is 0", KEY("rope.freq_base"));
    return 0;
}

static int read_shape(struct model *m, const struct gguf *meta, struct err *err) {
    m->norm_eps = NAN;
    if (get_count(meta, KEY("block_count"), WORK_MAX_LAYERS, &m->n_layers, err) < 0 ||
        get_count(meta, KEY("context_length"), UINT32_MAX, &m->train_ctx_size, err) < 0 ||
        get_count(meta, KEY("embedding_length"), KERN_MAX_COLS, &m->n_embd, err) < 0 ||
        get_count(meta, KEY("feed_forward_length"), KERN_MAX_COLS, &m->n_ffn, err) < 0 ||
        get_real(meta, KEY("attention.layer_norm_rms_epsilon"), &m->norm_eps, err) < 0 ||
        read_heads(m, meta, err) < 0)
        return -1;
    return read_rope(m, meta, err);
}

static int take_matrix(struct shards *shards, struct unit *unit, const char *name, uint32_t n_cols,
                       uint32_t n_rows, struct err *err) {
    struct tensor *tensor = &unit->tensors[unit->n_tensors];
    if (shards_take(shards, name, n_cols, n_rows, tensor, err) < 0) return -1;
    if (n_cols % KERN_COL_MULTIPLE || n_cols > KERN_MAX_COLS)
        return err_set(err, ENOTSUP,
                       "tensor %s has rows of %u weights; ntx takes multiples of %d up to %d", name,
                       n_cols, KERN_COL_MULTIPLE, KERN_MAX_COLS);
    unit->device_at[unit->n_tensors++] = unit->device_bytes;
    unit->device_bytes += round_up(tensor->extent.size_bytes, KERN_ALIGN);
    return 0;
}

static int take_layer(struct model *m, struct shards *shards, uint32_t layer, struct err *err) {
    static const char *const norms[] = {[NORM_ATTN] = "attn_norm", [NORM_FFN] = "ffn_norm"};
    uint32_t q_size = m->n_heads * m->head_size, kv_size = m->n_kv_heads * m->head_size;
    const struct {
        enum layer_unit unit;
        const char *name;
        uint32_t n_cols, n_rows;
    } matrices[] = {
        {UNIT_QKV, "attn_q", m->n_embd, q_size},
        {UNIT_QKV, "attn_k", m->n_embd, kv_size},
        {UNIT_QKV, "attn_v", m->n_embd, kv_size},
        {UNIT_ATTN_OUT, "attn_output", q_size, m->n_embd},
        {UNIT_GATE_UP, "ffn_gate", m->n_embd, m->n_ffn},
        {UNIT_GATE_UP, "ffn_up", m->n_embd, m->n_ffn},
        {UNIT_DOWN, "ffn_down", m->n_ffn, m->n_embd},
    };

    char name[GGUF_MAX_NAME_BYTES + 1];
    for (size_t i = 0; i < ARRAY_SIZE(matrices); i++) {
        struct unit *unit = &m->units[layer * UNITS_PER_LAYER + matrices[i].unit];
        unit->layer = layer;
        snprintf(name, sizeof name, "blk.%u.%s.weight", layer, matrices[i].name);
        if (take_matrix(shards, unit, name, matrices[i].n_cols, matrices[i].n_rows, err) < 0)
            return -1;
    }
    for (uint32_t i = 0; i < NORMS_PER_LAYER; i++) {
        snprintf(name, sizeof name, "blk.%u.%s.weight", layer, norms[i]);
        if (shards_take(shards, name, m->n_embd, 1, &m->norms[layer * NORMS_PER_LAYER + i], err) <
            0)
            return -1;
    }
    return 0;
}

/* The tensors outside the layers. */
static int take_ends(struct model *m, struct shards *shards, struct err *err) {
    static const char embedding[] = "token_embd.weight", output[] = "output.weight",
                      output_norm[] = "output_norm.weight", divisors[] = "rope_freqs.weight";
    const struct gguf_tensor *table = shards_find(shards, embedding);
    if (table && table->dims[1] > WORK_MAX_VOCAB)
        return err_set(err, ERANGE, "the vocabulary is above the limit of %d", WORK_MAX_VOCAB);
    m->n_vocab = table ? (uint32_t)table->dims[1] : 0;
    m->is_tied = !shards_find(shards, output);

    struct unit *unit = &m->units[model_output_unit(m)];
    unit->layer = m->n_layers;
    m->embedding.n_tensors = 1;
    if (shards_take(shards, embedding, m->n_embd, m->n_vocab, m->embedding.tensors, err) < 0 ||
        shards_take(shards, output_norm, m->n_embd, 1, &m->norms[m->n_norms - 1], err) < 0 ||
        take_matrix(shards, unit, m->is_tied ? embedding : output, m->n_embd, m->n_vocab, err) < 0)
        return -1;
    if (!shards_find(shards, divisors)) return 0;
    return shards_take(shards, divisors, m->n_rope_pairs, 1, &m->rope_divisors, err);
}

static int take_tensors(struct model *m, struct shards *shards, struct err *err) {
    if (!shards_untaken(shards))
        return err_set(err, EINVAL, "it holds no tensors, so it can only be used to tokenize");
    if (read_shape(m, shards_metadata(shards), err) < 0) return -1;

    m->n_units = m->n_layers * UNITS_PER_LAYER + 1;
    m->n_norms = m->n_layers * NORMS_PER_LAYER + 1;
    m->units = xcalloc(m->n_units, sizeof *m->units);
    m->norms = xcalloc(m->n_norms, sizeof *m->norms);
    if (take_ends(m, shards, err) < 0) return -1;
    for (uint32_t layer = 0; layer < m->n_layers; layer++)
        if (take_layer(m, shards, layer, err) < 0) return -1;

    /* Leaving out a bias, say, would give wrong answers without a sign. */
    const char *extra = shards_untaken(shards);
    if (extra)
        return err_set(err, ENOTSUP, "tensor %s has no place in a %s model of %u layers", extra,
                       ARCHITECTURE, m->n_layers);
    return 0;
}

struct model *model_new(struct shards *shards, struct err *err) {
    struct model *model = xcalloc(1, sizeof *model);
    if (check_kind(shards_metadata(shards), err) == 0 && take_tensors(model, shards, err) == 0)
        return model;
    model_free(model);
    return NULL;
}

void model_free(struct model *model) {
    if (!model) return;
    free(model->units);
    free(model->norms);
    free(model);
}

void model_limit_vocabulary(struct model *model, uint32_t n_vocab) {
    if (model->n_vocab <= n_vocab) return;
    model->n_vocab = model->units[model_output_unit(model)].tensors[0].n_rows = n_vocab;
}

uint64_t unit_weight_bytes(const struct unit *unit) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < unit->n_tensors; i++) total += unit->tensors[i].extent.size_bytes;
    return total;
}
