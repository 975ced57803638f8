#include "gpuworker/arch/load.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>

#include "gpuworker/arch/families.h"
#include "shared/ipc/work_proto.h"

static const struct family {
    const char *architecture;
    void (*build)(struct builder *b);
} families[] = {
    {"llama", build_llama},         {"qwen2", build_qwen2},
    {"qwen3", build_qwen3},         {"qwen3moe", build_qwen3moe},
    {"qwen3next", build_qwen3next}, {"qwen35", build_qwen35},
    {"qwen35moe", build_qwen35moe}, {"gpt-oss", build_gpt_oss},
    {"granite", build_granite},     {"granitemoe", build_granite},
    {"glm4moe", build_glm4moe},     {"minimax-m2", build_minimax_m2},
    {"mistral3", build_mistral3},   {"qwen4exp", build_qwen4exp},
    {"gemma4", build_gemma4},       {"deepseek2", build_deepseek2},
    {"inkling2", build_inkling2},   {"inkling2_loop", build_inkling2_loop},
    {"glm-dsa", build_glm_dsa},     {"glm5-next", build_glm5_next},
    {"glm5next", build_glm5_next},  {"deepseek4", build_deepseek4},
};

static int read_name(const struct gguf *meta, struct gguf_str *name, struct err *err) {
    struct gguf_str type = {"model", 5};
    if (gguf_get_str(meta, "general.type", &type, err) < 0) return -1;
    if (gguf_str_is(type, "adapter"))
        return err_set(err, EINVAL,
                       "this is a LoRA adapter, not a model; merge it into its base model first");
    if (gguf_str_is(type, "imatrix"))
        return err_set(err, EINVAL, "this is an importance matrix for quantizing, not a model");

    int found = gguf_get_str(meta, "general.architecture", name, err);
    if (found < 0) return -1;
    if (!found) return err_set(err, EINVAL, "general.architecture is missing: this is not a model");
    if (gguf_str_is(type, "mmproj") || gguf_str_is(*name, "clip"))
        return err_set(err, EINVAL,
                       "this is a multimodal projector (mmproj), not a model; pass the language "
                       "model that came with it");
    if (gguf_str_is(*name, "gptoss"))
        return err_set(err, ENOTSUP,
                       "Ollama's own form of gpt-oss is not supported; take llama.cpp's, such as "
                       "hf:ggml-org/gpt-oss-20b-GGUF");

    uint32_t rotation = 0;
    if (gguf_get_u32(meta, "prism.hadamard.version", &rotation, err) != 0)
        return err_set(err, ENOTSUP, "prism.hadamard: rotated weights are not supported");
    return 0;
}

static const struct family *find_family(const struct gguf *meta, struct err *err) {
    struct gguf_str name;
    if (read_name(meta, &name, err) < 0) return NULL;
    for (size_t i = 0; i < ARRAY_SIZE(families); i++)
        if (gguf_str_is(name, families[i].architecture)) return &families[i];

    char known[sizeof err->text];
    for (size_t i = 0, at = 0; i < ARRAY_SIZE(families) && at < sizeof known; i++)
        at += (size_t)snprintf(known + at, sizeof known - at, "%s%s", i ? ", " : "",
                               families[i].architecture);
    err_format(err, ENOTSUP, "architecture '%.*s' is not supported (supported: %s)",
               (int)min_u64(name.size, 64), name.data, known);
    return NULL;
}

/* DeepSeek V4's first files count an MTP layer, though their last block is the model's own. */
static bool ends_with_plain_layer(const struct builder *b, uint32_t n_blocks) {
    char pattern[sizeof "blk.4294967295.nextn.*"];
    snprintf(pattern, sizeof pattern, "blk.%u.nextn.*", n_blocks - 1);
    if (shards_has(b->shards, pattern)) return false;
    snprintf(pattern, sizeof pattern, "blk.%u.*", n_blocks - 1);
    return shards_has(b->shards, pattern);
}

static void read_common_keys(struct builder *b) {
    struct model *m = b->model;
    uint32_t n_blocks = key_count(b, "block_count", WORK_MAX_LAYERS, 0);
    uint32_t n_mtp = key_u32(b, "nextn_predict_layers", 0);
    if (n_mtp > 1 || n_mtp == n_blocks)
        key_refuse(b, "nextn_predict_layers", "that number of MTP layers");
    if (n_mtp && ends_with_plain_layer(b, n_blocks)) n_mtp = 0;
    m->n_layers = b->has_failed ? 1 : n_blocks - n_mtp;
    m->train_ctx_size = key_count(b, "context_length", UINT32_MAX, 0);
    m->n_embd = key_count(b, "embedding_length", KERN_MAX_COLS, 0);
    m->norm_eps = key_real(b, "attention.layer_norm_rms_epsilon", NAN);
    m->embedding_scale = 1;
    m->n_streams = 1;
}

/* Leaving out a bias, say, would give wrong answers without a sign. */
static void refuse_untaken(struct builder *b, const struct shards *shards) {
    const char *extra = shards_untaken(shards);
    if (extra)
        build_fail(b, ENOTSUP, "tensor %s has no place in a %s model of %u layers", extra,
                   b->architecture, b->model->n_layers);
}

bool model_is_companion(const struct shards *shards) {
    if (shards_has(shards, "nextn.pre_projection.weight")) return true; /* Gemma's assistant */
    return !shards_has(shards, "blk.0.*") && shards_has(shards, "blk.*.nextn.eh_proj.weight");
}

static void find_mtp(struct builder *b, struct shards *companion) {
    char pattern[sizeof "blk.4294967295.*"];
    snprintf(pattern, sizeof pattern, "blk.%u.*", b->model->n_layers);
    if (!companion) {
        /* Some files still count a layer that was stripped from them. */
        if (key_u32(b, "nextn_predict_layers", 0) && shards_has(b->shards, pattern))
            b->mtp_shards = b->shards;
        return;
    }
    struct gguf_str name;
    char assistant[64];
    snprintf(assistant, sizeof assistant, "%s-assistant", b->architecture);
    b->has_failed = b->has_failed || read_name(shards_metadata(companion), &name, b->err) < 0;
    if (!b->has_failed && !gguf_str_is(name, b->architecture) && !gguf_str_is(name, assistant))
        build_fail(b, EINVAL, "it is not for a %s model", b->architecture);
    b->mtp_shards = companion;
    shards_ignore(b->shards, pattern);
    shards_ignore(companion, "token_embd.weight"); /* copies of the model's */
    shards_ignore(companion, "output*.weight");
}

struct model *model_load(struct shards *shards, struct shards *companion, struct err *err) {
    if (model_is_companion(shards)) {
        err_format(err, EINVAL,
                   "this is only a model's MTP layer; pass the model, with this as --draft-model");
        return NULL;
    }
    const struct family *family = find_family(shards_metadata(shards), err);
    if (!family) return NULL;
    struct model *m = xcalloc(1, sizeof *m);
    struct builder b = {m,      family->architecture,    shards_metadata(shards),
                        shards, .layer = BUILD_NO_LAYER, .err = err};
    if (!shards_has(shards, "*"))
        build_fail(&b, EINVAL, "it holds no tensors, so it can only be used to tokenize");
    read_common_keys(&b);
    find_mtp(&b, companion);
    family->build(&b);
    m->layers.n_blocks = (m->mtp.head ? m->mtp.first_block : m->n_blocks) - m->layers.first_block;
    refuse_untaken(&b, shards);
    if (companion) refuse_untaken(&b, companion);
    if (!b.has_failed) return m;
    model_free(m);
    return NULL;
}
