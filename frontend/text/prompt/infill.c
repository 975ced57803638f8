#include "frontend/text/prompt/infill.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/text/tokenizer/vocab.h"
#include "shared/util.h"

/* Few files have the keys, so the tokens are known by their spellings too. */
/* clang-format off */
static const struct {
    const char *keys[2], *spellings[9];
} known[INFILL_N_TOKENS] = {
    [INFILL_PREFIX] = {{VOCAB_KEY("fim_pre_token_id"), VOCAB_KEY("prefix_token_id")},
        {"<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>",
         "<|code_prefix|>"}},
    [INFILL_SUFFIX] = {{VOCAB_KEY("fim_suf_token_id"), VOCAB_KEY("suffix_token_id")},
        {"<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>",
         "<|code_suffix|>"}},
    [INFILL_MIDDLE] = {{VOCAB_KEY("fim_mid_token_id"), VOCAB_KEY("middle_token_id")},
        {"<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>",
         "<|code_middle|>"}},
    [INFILL_REPOSITORY] = {{VOCAB_KEY("fim_rep_token_id")},
        {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}},
    [INFILL_FILE] = {{VOCAB_KEY("fim_sep_token_id")}, {"<|file_sep|>"}},
};
/* clang-format on */

static int32_t find_spelling(const struct tokenizer *tokenizer, const char *spelling) {
    struct tokens tokens = {0};
    struct err ignored; /* there are no tokens then */
    tokenizer_encode(tokenizer, spelling, strlen(spelling), TOKENIZE_PARSE_SPECIAL, &tokens,
                     &ignored);
    int32_t token = tokens.count == 1 ? tokens.ids[0] : TOKEN_NONE;
    tokens_fini(&tokens);
    return token;
}

static int32_t find_token(const struct gguf *gguf, const struct tokenizer *tokenizer,
                          enum infill_token kind) {
    for (size_t i = 0; i < ARRAY_SIZE(known->keys) && known[kind].keys[i]; i++) {
        uint32_t id;
        struct err ignored;
        if (gguf_get_u32(gguf, known[kind].keys[i], &id, &ignored) > 0 &&
            id < tokenizer_n_tokens(tokenizer))
            return (int32_t)id;
    }
    int32_t token = TOKEN_NONE;
    for (const char *const *name = known[kind].spellings; *name && token == TOKEN_NONE; name++)
        token = find_spelling(tokenizer, *name);
    return token;
}

struct infill_tokens infill_find_tokens(const struct gguf *gguf,
                                        const struct tokenizer *tokenizer) {
    struct infill_tokens controls;
    for (enum infill_token kind = 0; kind < INFILL_N_TOKENS; kind++)
        controls.ids[kind] = find_token(gguf, tokenizer, kind);
    return controls;
}

struct infill_encoder {
    const struct infill_tokens *controls;
    const struct tokenizer *tokenizer;
    struct tokens *tokens;
    struct err *err;
};

/* As a chat in which every byte is a user's, less the BOS that a chat is given. */
static int add_text(struct infill_encoder *writer, struct span text) {
    char *foreign = memset(xcalloc(text.size + 1, 1), 1, text.size);
    struct tokens part = {0};
    int status = tokenizer_encode_chat(writer->tokenizer, text, foreign, &part, writer->err);
    for (size_t i = tokenizer_adds_bos(writer->tokenizer); i < part.count; i++)
        tokens_push(writer->tokens, part.ids[i]);
    tokens_fini(&part);
    free(foreign);
    return status;
}

static bool has(const struct infill_encoder *writer, enum infill_token kind) {
    return writer->controls->ids[kind] != TOKEN_NONE;
}

static int add_part(struct infill_encoder *writer, enum infill_token kind, struct span text) {
    tokens_push(writer->tokens, writer->controls->ids[kind]);
    return add_text(writer, text);
}

static int add_heading(struct infill_encoder *writer, enum infill_token kind, struct span name) {
    if (!has(writer, kind)) return 0;
    struct buffer line = {0};
    buffer_append(&line, name);
    buffer_push(&line, '\n');
    int status = add_part(writer, kind, buffer_span(&line));
    buffer_fini(&line);
    return status;
}

static int add_repository(struct infill_encoder *writer, const struct infill *infill) {
    if (add_heading(writer, INFILL_REPOSITORY, span_of("myproject")) < 0) return -1;
    struct span rule = span_of(has(writer, INFILL_FILE) ? "" : "\n\n--- snippet ---\n\n");
    for (size_t i = 0; i < infill->n_files; i++)
        if (add_heading(writer, INFILL_FILE, infill->files[i].name) < 0 ||
            add_text(writer, rule) < 0 || add_text(writer, infill->files[i].text) < 0)
            return -1;
    return add_heading(writer, INFILL_FILE, span_of("filename"));
}

int infill_encode(const struct infill *infill, const struct infill_tokens *controls,
                  const struct tokenizer *tokenizer, struct tokens *tokens, struct err *err) {
    struct infill_encoder writer = {controls, tokenizer, tokens, err};
    if (!has(&writer, INFILL_PREFIX) || !has(&writer, INFILL_SUFFIX) ||
        !has(&writer, INFILL_MIDDLE))
        return err_set(err, ENOTSUP,
                       "this model cannot fill in the middle: it has no tokens for a prefix, a "
                       "suffix and a middle");
    if (infill->is_in_repository && add_repository(&writer, infill) < 0) return -1;
    if (tokenizer_adds_bos(tokenizer)) tokens_push(tokens, tokenizer_bos(tokenizer));
    if (add_part(&writer, INFILL_PREFIX, infill->prefix) < 0 ||
        add_text(&writer, infill->typed) < 0 ||
        add_part(&writer, INFILL_SUFFIX, infill->suffix) < 0)
        return -1;
    return add_part(&writer, INFILL_MIDDLE, span_of(""));
}
