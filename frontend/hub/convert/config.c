#include "frontend/hub/convert/config.h"

#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "frontend/hub/files.h"
#include "shared/util.h"

/* Far above any real model, and low enough that no size overflows. */
enum {
    MAX_LAYERS = 1024,
    MAX_HEADS = 1024,
    MAX_EXPERTS = 1024,
    MAX_WIDTH = 1 << 20,
    MAX_VOCAB = 1 << 21
};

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

static int find_family(struct config *c, const json_t *json, struct err *err) {
    static const struct family families[] = {
        {"LlamaForCausalLM", "llama", .pairs_neighbours = true},
        {"MistralForCausalLM", "llama", .pairs_neighbours = true, .has_window = true},
        {"Qwen2ForCausalLM", "qwen2", .has_qkv_biases = true},
        {"Qwen3ForCausalLM", "qwen3", .head_size = 128, .has_head_norms = true},
        {"GraniteMoeForCausalLM", "granitemoe", .pairs_neighbours = true, .is_granite = true},
    };
    const char *name = json_string_value(json_array_get(json_given(json, "architectures"), 0));
    if (!name) name = "(none given)";
    for (c->family = families; c->family < families + ARRAY_SIZE(families); c->family++)
        if (strcmp(name, c->family->class_name) == 0) return 0;
    return err_set(err, ENOTSUP,
                   "cannot convert architecture %s (supported: LlamaForCausalLM, "
                   "MistralForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM, "
                   "GraniteMoeForCausalLM); look for a GGUF version of the model",
                   name);
}

static int check_supported(const struct config *c, const json_t *json, struct err *err) {
    if (json_given(json, "quantization_config"))
        return err_set(err, ENOTSUP,
                       "cannot convert weights that are already quantized (quantization_config); "
                       "pull the original model or a GGUF version");
    if (json_given(json, "hidden_act") && !json_text_is(json, "hidden_act", "silu"))
        return err_set(err, ENOTSUP, "hidden_act '%s' is not supported (supported: silu)",
                       json_text(json, "hidden_act"));
    if ((json_is_true(json_given(json, "attention_bias")) && !c->family->has_qkv_biases) ||
        json_is_true(json_given(json, "mlp_bias")))
        return err_set(err, ENOTSUP, "attention_bias and mlp_bias are not supported");
    if (json_is_true(json_given(json, "use_sliding_window")))
        return err_set(err, ENOTSUP, "use_sliding_window is not supported");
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
    c->head_size = c->family->head_size ? c->family->head_size : c->hidden_size / c->n_heads;
    if (get_count(json, "num_key_value_heads", MAX_HEADS, &c->n_kv_heads, err) < 0 ||
        get_count(json, "head_dim", CONFIG_MAX_HEAD_SIZE, &c->head_size, err) < 0)
        return -1;
    if (c->head_size % 2) return err_set(err, EINVAL, "head_dim must be even");
    if (c->n_heads % c->n_kv_heads)
        return err_set(err, EINVAL, "num_key_value_heads must divide num_attention_heads");
    return 0;
}

/* Readers of `llama` files attend to the whole context, which is right as far as the window goes.
 */
static int parse_window(struct config *c, const json_t *json, struct err *err) {
    enum { MISTRAL_WINDOW = 4096 }; /* Transformers' default; null means none */
    if (!c->family->has_window || json_is_null(json_object_get(json, "sliding_window"))) return 0;
    uint32_t window = MISTRAL_WINDOW;
    if (get_count(json, "sliding_window", INT32_MAX, &window, err) < 0) return -1;
    if (window < c->ctx_size) c->ctx_size = c->window = window;
    return 0;
}

static int parse_granite(struct config *c, const json_t *json, struct err *err) {
    c->attention_scale = c->embedding_scale = c->residual_scale = c->logit_divisor = 1;
    if (get_count(json, "num_local_experts", MAX_EXPERTS, &c->n_experts, err) < 0 ||
        get_count(json, "num_experts_per_tok", c->n_experts, &c->n_choices, err) < 0 ||
        get_positive(json, "attention_multiplier", &c->attention_scale, err) < 0 ||
        get_positive(json, "embedding_multiplier", &c->embedding_scale, err) < 0 ||
        get_positive(json, "residual_multiplier", &c->residual_scale, err) < 0)
        return -1;
    return get_positive(json, "logits_scaling", &c->logit_divisor, err);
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

/* No reader of these architectures' GGUF files heeds a key for YaRN's other settings. */
static int parse_yarn(struct config *c, const json_t *scaling, struct err *err) {
    double fast = 32, slow = 1;
    c->yarn_ctx_size = c->ctx_size;
    if (get_positive(scaling, "factor", &c->rope_factor, err) < 0 ||
        get_count(scaling, "original_max_position_embeddings", INT32_MAX, &c->yarn_ctx_size, err) <
            0 ||
        get_positive(scaling, "beta_fast", &fast, err) < 0 ||
        get_positive(scaling, "beta_slow", &slow, err) < 0)
        return -1;
    if (fast != 32 || slow != 1 || json_given(scaling, "attention_factor") ||
        json_given(scaling, "mscale") || json_is_false(json_given(scaling, "truncate")))
        return err_set(err, ENOTSUP,
                       "YaRN is supported only with the default beta_fast, beta_slow, "
                       "attention_factor, mscale and truncate");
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
    if (strcmp(type, "linear") == 0) return get_positive(rope, "factor", &c->rope_factor, err);
    if (strcmp(type, "yarn") == 0) return parse_yarn(c, rope, err);
    if (strcmp(type, "llama3") == 0 && strcmp(c->family->architecture, "llama") == 0)
        return parse_llama3_scaling(c, rope, err);
    return err_set(
        err, ENOTSUP,
        "RoPE scaling '%s' is not supported (supported: linear, yarn, and llama3 in a Llama)",
        type);
}

int config_parse(struct config *config, const json_t *json, struct err *err) {
    /* The defaults are those of Transformers. */
    *config = (struct config){
        .norm_epsilon = 1e-6,
        .rope_base = 10000,
        .tied_embeddings = json_is_true(json_given(json, "tie_word_embeddings")),
    };
    if (find_family(config, json, err) < 0 || check_supported(config, json, err) < 0 ||
        parse_shape(config, json, err) < 0 ||
        get_positive(json, "rms_norm_eps", &config->norm_epsilon, err) < 0 ||
        parse_rope(config, json, err) < 0 || parse_window(config, json, err) < 0 ||
        (config->family->is_granite && parse_granite(config, json, err) < 0))
        return err_wrap(err, "config.json");
    return 0;
}

struct key {
    char text[64];
};

static struct key key(const struct config *config, const char *name) {
    struct key full;
    snprintf(full.text, sizeof full.text, "%s.%s", config->family->architecture, name);
    return full;
}

static void write_granite(const struct config *config, struct header *header) {
    header_add_u32(header, key(config, "expert_count").text, config->n_experts);
    header_add_u32(header, key(config, "expert_used_count").text, config->n_choices);
    header_add_f32(header, key(config, "attention.scale").text, (float)config->attention_scale);
    header_add_f32(header, key(config, "embedding_scale").text, (float)config->embedding_scale);
    header_add_f32(header, key(config, "residual_scale").text, (float)config->residual_scale);
    header_add_f32(header, key(config, "logit_scale").text, (float)config->logit_divisor);
}

void config_write(const struct config *config, struct header *header) {
    header_add_u32(header, key(config, "block_count").text, config->n_layers);
    header_add_u32(header, key(config, "context_length").text, config->ctx_size);
    header_add_u32(header, key(config, "vocab_size").text, config->vocab_size);
    header_add_u32(header, key(config, "embedding_length").text, config->hidden_size);
    header_add_u32(header, key(config, "feed_forward_length").text, config->ffn_size);
    header_add_u32(header, key(config, "attention.head_count").text, config->n_heads);
    header_add_u32(header, key(config, "attention.head_count_kv").text, config->n_kv_heads);
    header_add_u32(header, key(config, "attention.key_length").text, config->head_size);
    header_add_u32(header, key(config, "attention.value_length").text, config->head_size);
    header_add_f32(header, key(config, "attention.layer_norm_rms_epsilon").text,
                   (float)config->norm_epsilon);
    header_add_u32(header, key(config, "rope.dimension_count").text, config->head_size);
    header_add_f32(header, key(config, "rope.freq_base").text, (float)config->rope_base);
    if (config->rope_factor > 0) {
        header_add_string(header, key(config, "rope.scaling.type").text,
                          config->yarn_ctx_size ? "yarn" : "linear");
        header_add_f32(header, key(config, "rope.scaling.factor").text, (float)config->rope_factor);
    }
    if (config->yarn_ctx_size)
        header_add_u32(header, key(config, "rope.scaling.original_context_length").text,
                       config->yarn_ctx_size);
    if (config->window)
        header_add_u32(header, key(config, "attention.sliding_window").text, config->window);
    if (config->family->is_granite) write_granite(config, header);
}
