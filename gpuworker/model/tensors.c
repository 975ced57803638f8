#include "gpuworker/model/tensors.h"

#include <errno.h>
#include <stdio.h>

#include "shared/ipc/work_proto.h"
#include "shared/util.h"

struct taker {
    struct model *model;
    const struct architecture *architecture;
    struct shards *shards;
};

struct tensor_name {
    char text[GGUF_MAX_NAME_BYTES + 1];
};

/* Layer n_layers stands for the tensors outside the layers. */
static struct tensor_name name_in(const struct taker *t, uint32_t layer, const char *role) {
    struct tensor_name name;
    if (layer < t->model->n_layers)
        snprintf(name.text, sizeof name.text, "blk.%u.%s", layer, role);
    else
        snprintf(name.text, sizeof name.text, "%s", role);
    return name;
}

/* These would otherwise be refused for some other tensor that they stand in for. */
static int refuse_known_strangers(const struct taker *t, struct err *err) {
    static const struct {
        const char *name, *meaning;
    } strangers[] = {
        {"blk.0.ffn_gate.0.weight",
         "a tensor for each expert, as in files from before April 2024, is not supported; download "
         "a newer file, or convert the model again with llama.cpp's convert_hf_to_gguf.py"},
        {"blk.0.ffn_up_shexp.weight", "a shared expert is not supported"},
        {"blk.0.ffn_gate_up_exps.weight",
         "gate and up in one tensor are not supported; convert the model without fusing them"},
        {"blk.0.attn_qkv.weight",
         "Q, K and V in one tensor are not supported; convert the model without fusing them"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(strangers); i++)
        if (shards_find(t->shards, strangers[i].name))
            return err_set(err, ENOTSUP, "tensor %s: %s", strangers[i].name, strangers[i].meaning);
    return 0;
}

static int take_matrix(const struct taker *t, struct unit *unit, const char *role, uint32_t n_cols,
                       uint32_t n_rows, struct err *err) {
    struct tensor_name name = name_in(t, unit->layer, role);
    struct tensor *tensor = &unit->tensors[unit->n_tensors];
    if (shards_take(t->shards, name.text, n_cols, n_rows, tensor, err) < 0) return -1;
    if (n_cols % KERN_COL_MULTIPLE || n_cols > KERN_MAX_COLS)
        return err_set(err, ENOTSUP,
                       "tensor %s has rows of %u weights; ntx takes multiples of %d up to %d",
                       name.text, n_cols, KERN_COL_MULTIPLE, KERN_MAX_COLS);
    unit->device_at[unit->n_tensors++] = unit->device_bytes;
    unit->device_bytes += round_up(tensor->extent.size_bytes, KERN_ALIGN);
    return 0;
}

static int take_attention(const struct taker *t, struct unit *units, struct err *err) {
    const struct model *m = t->model;
    uint32_t q_size = m->n_heads * m->head_size, kv_size = m->n_kv_heads * m->head_size;
    if (take_matrix(t, &units[UNIT_QKV], "attn_q.weight", m->n_embd, q_size, err) < 0 ||
        take_matrix(t, &units[UNIT_QKV], "attn_k.weight", m->n_embd, kv_size, err) < 0 ||
        take_matrix(t, &units[UNIT_QKV], "attn_v.weight", m->n_embd, kv_size, err) < 0)
        return -1;
    return take_matrix(t, &units[UNIT_ATTN_OUT], "attn_output.weight", q_size, m->n_embd, err);
}

static int take_feed_forward(const struct taker *t, struct unit *units, struct err *err) {
    const struct model *m = t->model;
    if (take_matrix(t, &units[UNIT_GATE_UP], "ffn_gate.weight", m->n_embd, m->n_ffn, err) < 0 ||
        take_matrix(t, &units[UNIT_GATE_UP], "ffn_up.weight", m->n_embd, m->n_ffn, err) < 0)
        return -1;
    return take_matrix(t, &units[UNIT_DOWN], "ffn_down.weight", m->n_ffn, m->n_embd, err);
}

static int take_experts(const struct taker *t, uint32_t layer, struct err *err) {
    static const char *const roles[] = {[KERN_GATE] = "ffn_gate_exps.weight",
                                        [KERN_UP] = "ffn_up_exps.weight",
                                        [KERN_DOWN] = "ffn_down_exps.weight"};
    const struct model *m = t->model;
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++) {
        struct tensor_name name = name_in(t, layer, roles[i]);
        struct tensor *tensor = &m->experts[layer].tensors[i];
        if (shards_take_stack(t->shards, name.text, i == KERN_DOWN ? m->n_ffn : m->n_embd,
                              i == KERN_DOWN ? m->n_embd : m->n_ffn, m->n_experts, tensor, err) < 0)
            return -1;
        /* The later experts are aligned if the first is, since their rows come in 32s. */
        if (tensor->extent.offset % KERN_EXPERT_ALIGN)
            return err_set(err, ENOTSUP,
                           "tensor %s does not start at a multiple of %d bytes; write the file "
                           "again with the usual general.alignment of 32",
                           name.text, KERN_EXPERT_ALIGN);
    }
    return 0;
}

static int take_vectors(const struct taker *t, uint32_t layer, struct err *err) {
    const struct model *m = t->model;
    const struct architecture *a = t->architecture;
    uint32_t q_size = m->n_heads * m->head_size, kv_size = m->n_kv_heads * m->head_size;
    const struct {
        const char *role;
        uint32_t n_cols, n_rows;
    } vectors[N_VECTORS] = {
        [VECTOR_ATTN_NORM] = {"attn_norm.weight", m->n_embd, 1},
        [VECTOR_Q_BIAS] = {"attn_q.bias", q_size, 1},
        [VECTOR_K_BIAS] = {"attn_k.bias", kv_size, 1},
        [VECTOR_V_BIAS] = {"attn_v.bias", kv_size, 1},
        [VECTOR_Q_NORM] = {"attn_q_norm.weight", m->head_size, 1},
        [VECTOR_K_NORM] = {"attn_k_norm.weight", m->head_size, 1},
        [VECTOR_SINKS] = {"attn_sinks.weight", m->n_heads, 1},
        [VECTOR_ATTN_OUT_BIAS] = {"attn_output.bias", m->n_embd, 1},
        [VECTOR_FFN_NORM] = {a->ffn_norm_name ? a->ffn_norm_name : "ffn_norm.weight", m->n_embd, 1},
        [VECTOR_ROUTER] = {"ffn_gate_inp.weight", m->n_embd, m->n_experts},
        [VECTOR_ROUTER_BIAS] = {"ffn_gate_inp.bias", m->n_experts, 1},
        [VECTOR_GATE_BIASES] = {"ffn_gate_exps.bias", m->n_ffn, m->n_experts},
        [VECTOR_UP_BIASES] = {"ffn_up_exps.bias", m->n_ffn, m->n_experts},
        [VECTOR_DOWN_BIASES] = {"ffn_down_exps.bias", m->n_embd, m->n_experts},
        [VECTOR_OUTPUT_NORM] = {"output_norm.weight", m->n_embd, 1},
        [VECTOR_OUTPUT_BIAS] = {"output.bias", m->n_vocab, 1},
    };
    uint32_t needed = a->needed_vectors | VECTOR_BIT(VECTOR_ATTN_NORM) |
                      VECTOR_BIT(VECTOR_FFN_NORM) | VECTOR_BIT(VECTOR_OUTPUT_NORM) |
                      (m->n_experts ? VECTOR_BIT(VECTOR_ROUTER) : 0);

    for (int i = 0; i < N_VECTORS; i++) {
        if ((i >= VECTOR_OUTPUT_NORM) != (layer == m->n_layers)) continue;
        struct tensor_name name = name_in(t, layer, vectors[i].role);
        uint32_t wanted = needed | (shards_find(t->shards, name.text) ? a->optional_vectors : 0);
        if (wanted & VECTOR_BIT(i) &&
            shards_take(t->shards, name.text, vectors[i].n_cols, vectors[i].n_rows,
                        &m->vectors[layer][i], err) < 0)
            return -1;
    }
    return 0;
}

static int take_layer(const struct taker *t, uint32_t layer, struct err *err) {
    struct unit *units = &t->model->units[(size_t)layer * UNITS_PER_LAYER];
    for (int i = 0; i < UNITS_PER_LAYER; i++) units[i].layer = layer;
    if (take_attention(t, units, err) < 0 || take_vectors(t, layer, err) < 0) return -1;
    return t->model->n_experts ? take_experts(t, layer, err) : take_feed_forward(t, units, err);
}

/* The tensors outside the layers. */
static int take_ends(const struct taker *t, struct err *err) {
    static const char embedding[] = "token_embd.weight", output[] = "output.weight",
                      divisors[] = "rope_freqs.weight";
    struct model *m = t->model;
    const struct gguf_tensor *table = shards_find(t->shards, embedding);
    if (table && table->dims[1] > WORK_MAX_VOCAB)
        return err_set(err, ERANGE, "the vocabulary is above the limit of %d", WORK_MAX_VOCAB);
    m->n_vocab = table ? (uint32_t)table->dims[1] : 0;
    m->is_tied = !shards_find(t->shards, output);

    struct unit *unit = &m->units[model_output_unit(m)];
    unit->layer = m->n_layers;
    m->embedding.n_tensors = 1;
    if (shards_take(t->shards, embedding, m->n_embd, m->n_vocab, m->embedding.tensors, err) < 0 ||
        take_vectors(t, m->n_layers, err) < 0 ||
        take_matrix(t, unit, m->is_tied ? embedding : output, m->n_embd, m->n_vocab, err) < 0)
        return -1;
    if (!t->architecture->has_rope_divisors || !shards_find(t->shards, divisors)) return 0;
    return shards_take(t->shards, divisors, m->rope.n_pairs, 1, &m->rope.divisors, err);
}

int tensors_take(struct model *m, const struct architecture *architecture, struct shards *shards,
                 struct err *err) {
    const struct taker t = {m, architecture, shards};
    m->n_units = m->n_layers * UNITS_PER_LAYER + 1;
    m->units = xcalloc(m->n_units, sizeof *m->units);
    m->vectors = xcalloc(m->n_layers + 1, sizeof *m->vectors);
    if (m->n_experts) m->experts = xcalloc(m->n_layers, sizeof *m->experts);
    if (refuse_known_strangers(&t, err) < 0 || take_ends(&t, err) < 0) return -1;
    for (uint32_t layer = 0; layer < m->n_layers; layer++)
        if (take_layer(&t, layer, err) < 0) return -1;

    /* Leaving out a bias, say, would give wrong answers without a sign. */
    const char *extra = shards_untaken(shards);
    if (extra)
        return err_set(err, ENOTSUP, "tensor %s has no place in a %s model of %u layers", extra,
                       architecture->name, m->n_layers);
    return 0;
}
