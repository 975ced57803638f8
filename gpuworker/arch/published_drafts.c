#include "gpuworker/arch/published_drafts.h"

#include <fnmatch.h>
#include <stdio.h>

static const struct published_draft drafts[] = {
    {"hf:bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M", 808, 16, "llama", "llama-bpe", 128256,
     128256},
    {"hf:Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0", 676, 24, "qwen2", "qwen2", 151936, 152064},
    {"hf:Qwen/Qwen3-0.6B-GGUF:Q8_0", 639, 28, "qwen3*", "qwen2", 151936, 151936},
    {"hf:unsloth/Qwen3.5-0.8B-GGUF:Q8_0", 812, 24, "qwen35*", "qwen35", 248320, 248320},
    {"hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", 145, 30, "llama", "smollm", 49152, 49152},
};

const struct published_draft *published_draft_for(const struct models *models) {
    const struct gguf *header = shards_metadata(models->shards);
    struct gguf_str name = {"", 0}, pre_tokenizer = name;
    struct err ignored; /* the frontend names what is wrong with a tokenizer */
    gguf_get_str(header, "general.architecture", &name, &ignored);
    gguf_get_str(header, "tokenizer.ggml.pre", &pre_tokenizer, &ignored);
    char architecture[32];
    snprintf(architecture, sizeof architecture, "%.*s", (int)name.size, name.data);

    uint32_t n_vocab = models->target->n_vocab;
    for (const struct published_draft *d = drafts; d < drafts + ARRAY_SIZE(drafts); d++)
        if (fnmatch(d->architectures, architecture, 0) == 0 &&
            gguf_str_is(pre_tokenizer, d->pre_tokenizer) && n_vocab >= d->least_vocab &&
            n_vocab <= d->most_vocab &&
            d->size_mb * UINT64_C(1000000) <= models->target_bytes / DRAFT_SIZE_DIVISOR)
            return d;
    return NULL;
}
