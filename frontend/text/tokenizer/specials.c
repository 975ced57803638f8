#include "frontend/text/tokenizer/specials.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

enum { MAX_LISTED_ENDS = 256 };

/* Which bytes the special tokens of one size begin and end with: most text needs no look-up. */
struct special_shape {
    bool exists;
    bool first[256], last[256];
};

static const char *const end_keys[] = {
    VOCAB_KEY("eot_token_id"),     VOCAB_KEY("eom_token_id"),     VOCAB_KEY("fim_pad_token_id"),
    VOCAB_KEY("fim_rep_token_id"), VOCAB_KEY("fim_sep_token_id"),
};

/* A file names one end token, but a chat model has several, so they are known by spelling too. */
/* clang-format off */
static const char *const end_spellings[] = {
    /* of a turn or a message */
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>",
    "<EOT>", "_<EOT>", "[EOT]", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "[e~[",
    "<|observation|>", "<|content_model_end_sampling|>",
    /* of the text */
    "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>",
    /* of a file, for a code model: padding, or the start of the next one */
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>",
    "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>",
};

static const char *const infill_spellings[] = {
    "<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>",
    "<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>",
    "<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>",
    "<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>",
};
/* clang-format on */

static const char *const marker_spellings[N_MARKERS] = {
    [MARKER_START] = "<|start|>",
    [MARKER_CHANNEL] = "<|channel|>",
    [MARKER_CONSTRAIN] = "<|constrain|>",
    [MARKER_MESSAGE] = "<|message|>",
    [MARKER_END] = "<|end|>",
};

enum marker specials_marker(const struct specials *specials, int32_t token) {
    const struct vocab *vocab = specials->vocab;
    if (!specials->is_harmony || (uint32_t)token >= vocab->n_tokens ||
        vocab->types[token] != TOKEN_CONTROL)
        return MARKER_NONE;
    struct span spelling = vocab_string(&vocab->spellings, token);
    for (enum marker marker = MARKER_START; marker < N_MARKERS; marker++)
        if (span_equals(spelling, span_of(marker_spellings[marker]))) return marker;
    return MARKER_NONE;
}

/* Harmony's <|end|> only separates the messages of one answer, whatever the file calls it. */
static void add_end(struct specials *specials, int32_t token) {
    if (token != TOKEN_NONE && specials_marker(specials, token) == MARKER_NONE &&
        !tokens_contain(&specials->ends, token))
        tokens_push(&specials->ends, token);
}

/* The keys above hold too few for some models, so Ollama's converter and ours also write a list. */
static int read_listed_ends(struct specials *specials, const struct gguf *gguf, struct err *err) {
    const char *key = VOCAB_KEY("eos_token_ids");
    struct gguf_array list = {0};
    if (gguf_get_array(gguf, key, GGUF_I32, &list, err) < 0 &&
        gguf_get_array(gguf, key, GGUF_U32, &list, err) < 0)
        return -1;
    if (list.count > MAX_LISTED_ENDS)
        return err_set(err, E2BIG, "%s has %zu tokens; the limit is %d", key, list.count,
                       MAX_LISTED_ENDS);
    for (size_t i = 0; i < list.count; i++) {
        int32_t token;
        memcpy(&token, list.data + i * sizeof token, sizeof token);
        if ((uint32_t)token < specials->vocab->n_tokens) add_end(specials, token);
    }
    return 0;
}

static int read_ids(struct specials *specials, const struct gguf *gguf, struct err *err) {
    const struct vocab *vocab = specials->vocab;
    bool has_defaults = vocab->model == VOCAB_SENTENCEPIECE && vocab->n_tokens > 2;
    specials->bos = has_defaults ? 1 : TOKEN_NONE;
    specials->eos = has_defaults ? 2 : TOKEN_NONE;
    if (vocab_get_id(vocab, gguf, VOCAB_KEY("bos_token_id"), &specials->bos, err) < 0) return -1;
    if (vocab_get_id(vocab, gguf, VOCAB_KEY("eos_token_id"), &specials->eos, err) < 0) return -1;

    add_end(specials, specials->eos);
    for (size_t i = 0; i < ARRAY_SIZE(end_keys); i++) {
        int32_t token = TOKEN_NONE;
        if (vocab_get_id(vocab, gguf, end_keys[i], &token, err) < 0) return -1;
        add_end(specials, token);
    }
    return read_listed_ends(specials, gguf, err);
}

static int32_t make_control(struct vocab *vocab, const char *spelling) {
    int32_t token = vocab_find(vocab, span_of(spelling));
    if (token != TOKEN_NONE) vocab->types[token] = TOKEN_CONTROL;
    return token;
}

static void make_normal(struct vocab *vocab, const char *spelling) {
    int32_t token = vocab_find(vocab, span_of(spelling));
    if (token != TOKEN_NONE) vocab->types[token] = TOKEN_NORMAL;
}

static void find_markers(struct specials *specials, struct vocab *vocab) {
    specials->is_harmony = vocab_find(vocab, span_of("<|return|>")) != TOKEN_NONE &&
                           vocab_find(vocab, span_of("<|call|>")) != TOKEN_NONE;
    for (enum marker marker = MARKER_START; specials->is_harmony && marker < N_MARKERS; marker++)
        make_control(vocab, marker_spellings[marker]);
}

static bool is_special(const struct vocab *vocab, int32_t token, bool with_control) {
    enum token_type type = vocab->types[token];
    if (type == TOKEN_CONTROL || type == TOKEN_UNKNOWN) return with_control;
    return type == TOKEN_USER_DEFINED;
}

bool specials_is_reserved(const struct specials *specials, int32_t token) {
    static const char *const edges[] = {"<|", "|>", "<｜", "｜>"};
    const struct vocab *vocab = specials->vocab;
    if (vocab->types[token] != TOKEN_USER_DEFINED) return is_special(vocab, token, true);
    struct span name = vocab_string(&vocab->spellings, token);
    bool has_bar = false;
    for (size_t i = 0; i < ARRAY_SIZE(edges); i++) has_bar |= span_contains(name, edges[i]);
    return has_bar && name.data[0] == '<' && name.data[name.size - 1] == '>';
}

static int index_shapes(struct specials *specials, struct err *err) {
    const struct vocab *vocab = specials->vocab;
    specials->shapes = xcalloc(SPECIALS_MAX_BYTES + 1, sizeof *specials->shapes);
    for (int32_t token = 0; token < (int32_t)vocab->n_tokens; token++) {
        struct span spelling = vocab_string(&vocab->spellings, token);
        if (!is_special(vocab, token, true) || spelling.size == 0) continue;
        if (spelling.size > SPECIALS_MAX_BYTES)
            return err_set(err, E2BIG, "%s: special token %d has %zu bytes; the limit is %d",
                           VOCAB_KEY("tokens"), token, spelling.size, SPECIALS_MAX_BYTES);
        struct special_shape *shape = &specials->shapes[spelling.size];
        shape->exists = true;
        shape->first[(uint8_t)spelling.data[0]] = true;
        shape->last[(uint8_t)spelling.data[spelling.size - 1]] = true;
        specials->longest = max_u64(specials->longest, spelling.size);
    }
    return 0;
}

/* As llama.cpp, it passes over an id that is no token. */
static int read_suppressed(struct specials *specials, const struct gguf *gguf, struct err *err) {
    struct gguf_array ids = {0};
    if (gguf_get_array(gguf, VOCAB_KEY("suppress_tokens"), GGUF_I32, &ids, err) < 0) return -1;
    for (size_t i = 0; i < ids.count; i++) {
        int32_t token;
        memcpy(&token, ids.data + i * sizeof token, sizeof token);
        if ((uint32_t)token < specials->vocab->n_tokens) tokens_push(&specials->suppressed, token);
    }
    return 0;
}

int specials_init(struct specials *specials, struct vocab *vocab, const struct gguf *gguf,
                  struct err *err) {
    specials->vocab = vocab;
    find_markers(specials, vocab);
    if (read_ids(specials, gguf, err) < 0 || read_suppressed(specials, gguf, err) < 0) return -1;
    if (vocab->model == VOCAB_GEMMA4)
        make_normal(vocab, "</s>"); /* there it is HTML's tag */
    else
        add_end(specials, make_control(vocab, "</s>"));
    for (size_t i = 0; i < ARRAY_SIZE(end_spellings); i++)
        add_end(specials, make_control(vocab, end_spellings[i]));
    for (size_t i = 0; i < ARRAY_SIZE(infill_spellings); i++)
        make_control(vocab, infill_spellings[i]);
    return index_shapes(specials, err);
}

void specials_fini(struct specials *specials) {
    free(specials->shapes);
    tokens_fini(&specials->suppressed);
    tokens_fini(&specials->ends);
}

static void add_fragment(struct fragments *list, struct span text, int32_t token) {
    if (text.size == 0) return;
    if (list->count == list->capacity) {
        list->capacity = max_u64(8, 2 * list->capacity);
        list->items = xrealloc(list->items, list->capacity, sizeof *list->items);
    }
    list->items[list->count++] = (struct fragment){text, token};
}

static int32_t find_special(const struct specials *specials, struct span text, bool with_control) {
    const struct special_shape *shape = &specials->shapes[text.size];
    if (!shape->first[(uint8_t)text.data[0]] || !shape->last[(uint8_t)text.data[text.size - 1]])
        return TOKEN_NONE;
    int32_t token = vocab_find(specials->vocab, text);
    if (token == TOKEN_NONE || !is_special(specials->vocab, token, with_control)) return TOKEN_NONE;
    return token;
}

static bool has_foreign_byte(const char *foreign, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (foreign[i]) return true;
    return false;
}

/* `foreign` is NULL or begins where `text` does. */
static void split_at_size(const struct specials *specials, struct span text, size_t size,
                          bool with_control, const char *foreign, struct fragments *out) {
    size_t done = 0;
    for (size_t at = 0; at + size <= text.size;) {
        struct span window = span_slice(text, at, at + size);
        int32_t token = find_special(specials, window, with_control);
        if (token != TOKEN_NONE && foreign && specials_is_reserved(specials, token) &&
            has_foreign_byte(foreign + at, size))
            token = TOKEN_NONE;
        if (token == TOKEN_NONE) {
            at++;
            continue;
        }
        add_fragment(out, span_slice(text, done, at), TOKEN_NONE);
        add_fragment(out, window, token);
        at += size;
        done = at;
    }
    add_fragment(out, span_slice(text, done, text.size), TOKEN_NONE);
}

struct fragments specials_split(const struct specials *specials, struct span text,
                                bool with_control, const char *foreign) {
    struct fragments list = {0};
    add_fragment(&list, text, TOKEN_NONE);
    for (size_t size = specials->longest; size > 0; size--) {
        if (!specials->shapes[size].exists) continue;
        struct fragments finer = {0};
        for (size_t i = 0; i < list.count; i++) {
            struct fragment fragment = list.items[i];
            if (fragment.token == TOKEN_NONE)
                split_at_size(specials, fragment.text, size, with_control,
                              foreign ? foreign + (fragment.text.data - text.data) : NULL, &finer);
            else
                add_fragment(&finer, fragment.text, fragment.token);
        }
        free(list.items);
        list = finer;
    }
    return list;
}
