#include "gpuworker/model/shape.h"

#include <errno.h>
#include <math.h>

#include "shared/ipc/work_proto.h"

/* GGUF's numbers. A softmax over all scores whose chosen weights are then made to sum to 1 is the
 * same as a softmax over the chosen scores. */
enum { GATING_UNSET = 0, GATING_SOFTMAX = 1, GATING_SOFTMAX_OF_CHOSEN = 3 };

static int refuse(const struct keys *keys, const char *what, const char *key, struct err *err) {
    return err_set(err, ENOTSUP, "%s, which %s calls for, is not supported", what,
                   keys_name(keys, key).text);
}

static int read_heads(struct model *m, const struct keys *keys, struct err *err) {
    if (keys_get_count(keys, "attention.head_count", KERN_MAX_COLS, &m->n_heads, err) < 0)
        return -1;
    m->n_kv_heads = m->n_heads;
    m->head_size = m->n_embd / m->n_heads;
    if (keys_get_count(keys, "attention.head_count_kv", m->n_heads, &m->n_kv_heads, err) < 0 ||
        keys_get_count(keys, "attention.key_length", KERN_MAX_HEAD_SIZE, &m->head_size, err) < 0)
        return -1;
    uint32_t value_size = m->head_size;
    bool is_causal = true;
    if (keys_get_u32(keys, "attention.value_length", &value_size, err) < 0 ||
        keys_get_bool(keys, "attention.causal", &is_causal, err) < 0)
        return -1;

    if (!is_causal) return refuse(keys, "attending to later tokens", "attention.causal", err);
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

static int read_window(struct model *m, const struct keys *keys, struct err *err) {
    m->window_period = keys->architecture->window_period;
    if (!m->window_period) return 0;
    float base = m->rope.base;
    if (keys_get_count(keys, "attention.sliding_window", UINT32_MAX, &m->window_size, err) < 0 ||
        keys_get_count(keys, "attention.sliding_window_pattern", UINT32_MAX, &m->window_period,
                       err) < 0 ||
        keys_get_real(keys, "rope.freq_base_swa", &base, err) < 0)
        return -1;
    if (base == m->rope.base) return 0;
    return refuse(keys, "another RoPE in the layers with a window", "rope.freq_base_swa", err);
}

static int check_routing(const struct keys *keys, struct err *err) {
    uint32_t n_shared = 0, n_groups = 0, function = GATING_UNSET;
    float scale = 0;
    bool is_normalized = true;
    if (keys_get_u32(keys, "expert_shared_count", &n_shared, err) < 0 ||
        keys_get_u32(keys, "expert_group_count", &n_groups, err) < 0 ||
        keys_get_u32(keys, "expert_gating_func", &function, err) < 0 ||
        keys_get_real(keys, "expert_weights_scale", &scale, err) < 0 ||
        keys_get_bool(keys, "expert_weights_norm", &is_normalized, err) < 0)
        return -1;
    if (n_shared) return refuse(keys, "a shared expert", "expert_shared_count", err);
    if (n_groups > 1) return refuse(keys, "routing by groups", "expert_group_count", err);
    if (function != GATING_UNSET && function != GATING_SOFTMAX &&
        function != GATING_SOFTMAX_OF_CHOSEN)
        return refuse(keys, "a gating function other than softmax", "expert_gating_func", err);
    if (scale != 0 && scale != 1)
        return refuse(keys, "scaling the experts' weights", "expert_weights_scale", err);
    if (!is_normalized)
        return refuse(keys, "leaving the experts' weights unnormalized", "expert_weights_norm",
                      err);
    return 0;
}

static int read_mixture(struct model *m, const struct keys *keys, struct err *err) {
    m->gating = keys->architecture->gating;
    /* Where both lengths are given, the plain one is that of a dense layer which is not there. */
    if (keys_get_count(keys, "expert_count", KERN_MAX_EXPERTS, &m->n_experts, err) < 0 ||
        keys_get_count(keys, "expert_used_count", (uint32_t)min_u64(m->n_experts, KERN_MAX_CHOICES),
                       &m->n_choices, err) < 0 ||
        keys_get_u32(keys, "feed_forward_length", &m->n_ffn, err) < 0 ||
        keys_get_count(keys, "expert_feed_forward_length", KERN_MAX_COLS, &m->n_ffn, err) < 0)
        return -1;
    if (m->n_embd % KERN_EXPERT_MULTIPLE || m->n_ffn % KERN_EXPERT_MULTIPLE)
        return err_set(err, ENOTSUP,
                       "experts of %u x %u are not supported: both must be multiples of %d",
                       m->n_embd, m->n_ffn, KERN_EXPERT_MULTIPLE);
    return check_routing(keys, err);
}

static int read_feed_forward(struct model *m, const struct keys *keys, struct err *err) {
    unsigned allowed = keys->architecture->feed_forwards;
    if (keys_get_u32(keys, "expert_count", &m->n_experts, err) < 0) return -1;
    if (m->n_experts == 0 && allowed & FEED_FORWARD_DENSE)
        return keys_get_count(keys, "feed_forward_length", KERN_MAX_COLS, &m->n_ffn, err);
    if (allowed & FEED_FORWARD_MIXTURE) return read_mixture(m, keys, err);
    return refuse(keys, "a mixture of experts in this architecture", "expert_count", err);
}

int shape_read(struct model *m, const struct keys *keys, struct err *err) {
    m->norm_eps = NAN;
    if (keys_get_count(keys, "block_count", WORK_MAX_LAYERS, &m->n_layers, err) < 0 ||
        keys_get_count(keys, "context_length", UINT32_MAX, &m->train_ctx_size, err) < 0 ||
        keys_get_count(keys, "embedding_length", KERN_MAX_COLS, &m->n_embd, err) < 0 ||
        keys_get_real(keys, "attention.layer_norm_rms_epsilon", &m->norm_eps, err) < 0 ||
        read_feed_forward(m, keys, err) < 0 || read_heads(m, keys, err) < 0 ||
        rope_read(&m->rope, keys, m->head_size, m->train_ctx_size, err) < 0)
        return -1;
    return read_window(m, keys, err);
}
