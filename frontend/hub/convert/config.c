#include "frontend/hub/convert/config.h"

#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "frontend/hub/files.h"

/* Far above any real model, and low enough that no size overflows. */
enum { MAX_LAYERS = 1024, MAX_HEADS = 1024, MAX_WIDTH = 1 << 20, MAX_VOCAB = 1 << 21 };

/* In both, *value holds the default, or 0 if the key is required. */
static int get_count(const json_t *json, const char *key, uint32_t most, uint32_t *value,
                     struct err *err) {
    uint64_t whole = *value;
    const json_t *given = json_given(json, key);
    if ((given && !json_whole(given, most, &whole)) || whole == 0 || whole > most)
        return err_set(err, EINVAL, "%s must be a whole number from 1 to %" PRIu32, key, most);
    *value = (uint32_t)whole;
    return 0;
}

static int get_positive(const json_t *json, const char *key, double *value, struct err *err) {
    if (json_given(json, key)) *value = json_number_value(json_given(json, key));
    if (*value < FLT_MIN || *value > FLT_MAX)
        return err_set(err, EINVAL, "%s must be a positive number", key);
    return 0;
}

static int check_supported(const json_t *json, struct err *err) {
    const char *name = json_string_value(json_array_get(json_given(json, "architectures"), 0));
    if (!name) name = "(none given)";
    if (strcmp(name, "LlamaForCausalLM") != 0 && strcmp(name, "MistralForCausalLM") != 0)
        return err_set(err, ENOTSUP,
                       "cannot convert architecture %s (supported: LlamaForCausalLM, "
                       "MistralForCausalLM)",
                       name);
    if (json_given(json, "quantization_config"))
        return err_set(err, ENOTSUP,
                       "cannot convert weights that are already quantized (quantization_config); "
                       "pull the original model or a GGUF version");
    if (json_given(json, "hidden_act") && !json_text_is(json, "hidden_act", "silu"))
        return err_set(err, ENOTSUP, "hidden_act '%s' is not supported (supported: silu)",
                       json_text(json, "hidden_act"));
    if (json_is_true(json_given(json, "attention_bias")) ||
        json_is_true(json_given(json, "mlp_bias")))
        return err_set(err, ENOTSUP, "attention_bias and mlp_bias are not supported");
    return 0;
}

static int parse_shape(struct config *c, const json_t *json, struct err *err) {
    if (get_count(json, "num_hidden_layers", MAX_LAYERS, &c->n_layers, err) < 0 ||
        get_count(json, "hidden_size", MAX_WIDTH, &c->hidden_size, err) < 0 ||
        get_count(json, "intermediate_size", MAX_WIDTH, &c->ffn_size, err) < 0 ||
        get_count(json, "num_attention_heads", MAX_HEADS, &c->n_heads, err) < 0 ||
        get_count(json, "vocab_size", MAX_VOCAB, &c->vocab_size, err) < 0 ||
        get_count(json, "max_position_embeddings", INT32_MAX, &c->ctx_size, err) < 0)
        return -1;
    c->n_kv_heads = c->n_heads;
    c->head_size = c->hidden_size / c->n_heads;
    if (get_count(json, "num_key_value_heads", MAX_HEADS, &c->n_kv_heads, err) < 0 ||
        get_count(json, "head_dim", CONFIG_MAX_HEAD_SIZE, &c->head_size, err) < 0)
        return -1;
    if (c->head_size % 2) return err_set(err, EINVAL, "head_dim must be even");
    if (c->n_heads % c->n_kv_heads)
        return err_set(err, EINVAL, "num_key_value_heads must divide num_attention_heads");
    return 0;
}

/* Pairs that turn fewer than `low` times in the original context are slowed by `factor`, those
 * that turn more than `high` times are left alone, and those between are blended. */
static int parse_llama3_scaling(struct config *c, const json_t *scaling, struct err *err) {
    double factor = 0, low = 0, high = 0, original_ctx = 0;
    if (get_positive(scaling, "factor", &factor, err) < 0 ||
        get_positive(scaling, "low_freq_factor", &low, err) < 0 ||
        get_positive(scaling, "high_freq_factor", &high, err) < 0 ||
        get_positive(scaling, "original_max_position_embeddings", &original_ctx, err) < 0)
        return -1;
    for (uint32_t i = 0; i < c->head_size / 2; i++) {
        double turns = original_ctx * pow(c->rope_base, -2.0 * i / c->head_size) / (2 * M_PI);
        double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
        c->rope_freqs[i] = (float)(1 / (kept + (1 - kept) / factor));
    }
    c->has_rope_freqs = true;
    return 0;
}

static int parse_rope(struct config *c, const json_t *json, struct err *err) {
    /* Transformers 5 moved the scaling and the base into rope_parameters. */
    const json_t *rope = json_given(json, "rope_scaling");
    if (!rope) rope = json_given(json, "rope_parameters");
    double share = 1;
    if (get_positive(json, "rope_theta", &c->rope_base, err) < 0 ||
        get_positive(rope, "rope_theta", &c->rope_base, err) < 0 ||
        get_positive(json, "partial_rotary_factor", &share, err) < 0 ||
        get_positive(rope, "partial_rotary_factor", &share, err) < 0)
        return -1;
    if (share != 1) return err_set(err, ENOTSUP, "partial_rotary_factor is not supported");

    const char *type = json_text(rope, json_given(rope, "rope_type") ? "rope_type" : "type");
    if (strcmp(type, "default") == 0 || (!*type && !json_given(rope, "factor"))) return 0;
    if (strcmp(type, "linear") == 0) return get_positive(rope, "factor", &c->linear_factor, err);
    if (strcmp(type, "llama3") == 0) return parse_llama3_scaling(c, rope, err);
    return err_set(err, ENOTSUP, "RoPE scaling '%s' is not supported (supported: linear, llama3)",
                   type);
}

int config_parse(struct config *config, const json_t *json, struct err *err) {
    /* The defaults are those of Transformers. */
    *config = (struct config){
        .norm_epsilon = 1e-6,
        .rope_base = 10000,
        .tied_embeddings = json_is_true(json_given(json, "tie_word_embeddings")),
    };
    if (check_supported(json, err) < 0 || parse_shape(config, json, err) < 0 ||
        get_positive(json, "rms_norm_eps", &config->norm_epsilon, err) < 0 ||
        parse_rope(config, json, err) < 0)
        return err_wrap(err, "config.json");
    return 0;
}

void config_write(const struct config *config, struct header *header) {
    header_add_u32(header, "llama.block_count", config->n_layers);
    header_add_u32(header, "llama.context_length", config->ctx_size);
    header_add_u32(header, "llama.vocab_size", config->vocab_size);
    header_add_u32(header, "llama.embedding_length", config->hidden_size);
    header_add_u32(header, "llama.feed_forward_length", config->ffn_size);
    header_add_u32(header, "llama.attention.head_count", config->n_heads);
    header_add_u32(header, "llama.attention.head_count_kv", config->n_kv_heads);
    header_add_u32(header, "llama.attention.key_length", config->head_size);
    header_add_u32(header, "llama.attention.value_length", config->head_size);
    header_add_f32(header, "llama.attention.layer_norm_rms_epsilon", (float)config->norm_epsilon);
    header_add_u32(header, "llama.rope.dimension_count", config->head_size);
    header_add_f32(header, "llama.rope.freq_base", (float)config->rope_base);
    if (config->linear_factor > 0) {
        header_add_string(header, "llama.rope.scaling.type", "linear");
        header_add_f32(header, "llama.rope.scaling.factor", (float)config->linear_factor);
    }
}
