#include "frontend/text/tokenizer/tokenizer.h"

#include <errno.h>
#include <stdlib.h>
#include <uninorm.h>

#include "frontend/text/tokenizer/alphabet.h"
#include "frontend/text/tokenizer/merge.h"
#include "frontend/text/tokenizer/pretokenizer.h"
#include "frontend/text/tokenizer/specials.h"
#include "frontend/text/tokenizer/vocab.h"
#include "frontend/text/utf8.h"
#include "shared/log.h"
#include "shared/util.h"

struct tokenizer {
    struct vocab vocab;
    struct specials specials;
    struct merge_rules *rules;
    bool add_bos, add_eos;

    /* Byte-level BPE */
    struct pretokenizer *pretokenizer;
    bool whole_words, wants_nfc;

    /* SentencePiece */
    bool add_space_prefix;
    bool tokens_span_words;
};

/* One call of tokenizer_encode. */
struct encoder {
    const struct tokenizer *tokenizer;
    struct merger *merger;
    struct buffer spelling;
    struct tokens *tokens;
};

/* The offset of the first space that follows something else, or the size. */
static size_t first_word_size(struct span spelling) {
    const struct span space = span_of(SENTENCEPIECE_SPACE);
    size_t at = 0;
    while (span_starts_with(span_slice(spelling, at, spelling.size), space)) at += space.size;
    const char *next = memmem(spelling.data + at, spelling.size - at, space.data, space.size);
    return next ? (size_t)(next - spelling.data) : spelling.size;
}

static bool any_token_spans_words(const struct vocab *vocab) {
    for (int32_t token = 0; token < (int32_t)vocab->n_tokens; token++) {
        struct span spelling = vocab_string(&vocab->spellings, token);
        if (first_word_size(spelling) < spelling.size) return true;
    }
    return false;
}

static int load_sentencepiece(struct tokenizer *tokenizer, const struct gguf *gguf,
                              struct err *err) {
    if (vocab_init(&tokenizer->vocab, gguf, VOCAB_SENTENCEPIECE, err) < 0) return -1;
    tokenizer->tokens_span_words = any_token_spans_words(&tokenizer->vocab);
    tokenizer->add_bos = true;
    tokenizer->add_space_prefix = true;
    return gguf_get_bool(gguf, VOCAB_KEY("add_space_prefix"), &tokenizer->add_space_prefix, err);
}

/* Files from before the key was there include Ollama's Llama 3, which this token gives away. */
static struct span guess_pretokenizer(const struct vocab *vocab) {
    enum { LLAMA3_END_OF_TURN = 128009 };
    if (vocab_find(vocab, span_of("<|eot_id|>")) == LLAMA3_END_OF_TURN) return span_of("llama-bpe");
    log_note(VOCAB_KEY("pre") " is missing, so \"default\" is used; if the output is poor, convert "
                              "the model again");
    return span_of("default");
}

static int load_byte_level(struct tokenizer *tokenizer, const struct gguf *gguf, struct err *err) {
    const char *key = VOCAB_KEY("pre");
    struct gguf_str pre = {0};
    if (gguf_get_str(gguf, key, &pre, err) < 0 ||
        gguf_get_bool(gguf, VOCAB_KEY("normalizer.nfc"), &tokenizer->wants_nfc, err) < 0 ||
        vocab_init(&tokenizer->vocab, gguf, VOCAB_BYTE_LEVEL, err) < 0)
        return -1;
    struct span name =
        pre.size ? (struct span){pre.data, pre.size} : guess_pretokenizer(&tokenizer->vocab);

    struct pretokenizer_traits traits;
    tokenizer->pretokenizer = pretokenizer_new(name, &traits, err);
    if (!tokenizer->pretokenizer) return err_wrap(err, "%s", key);
    tokenizer->whole_words = traits.whole_words;
    tokenizer->add_bos = traits.add_bos;
    return 0;
}

static int load_model(struct tokenizer *tokenizer, const struct gguf *gguf, struct err *err) {
    const char *key = VOCAB_KEY("model");
    struct gguf_str model;
    int found = gguf_get_str(gguf, key, &model, err);
    if (found < 0) return -1;
    if (!found) return err_set(err, EINVAL, "there is no vocabulary: %s is missing", key);
    if (gguf_str_is(model, "llama")) return load_sentencepiece(tokenizer, gguf, err);
    if (gguf_str_is(model, "gpt2")) return load_byte_level(tokenizer, gguf, err);
    if (gguf_str_is(model, "gemma4")) return vocab_init(&tokenizer->vocab, gguf, VOCAB_GEMMA4, err);
    return err_set(err, ENOTSUP,
                   "%s: tokenizer \"%.*s\" is not supported; these are: llama (SentencePiece), "
                   "gpt2 (byte-level BPE), gemma4",
                   key, QUOTED(model));
}

static int load_bos_and_eos(struct tokenizer *tokenizer, const struct gguf *gguf, struct err *err) {
    if (gguf_get_bool(gguf, VOCAB_KEY("add_bos_token"), &tokenizer->add_bos, err) < 0) return -1;
    if (gguf_get_bool(gguf, VOCAB_KEY("add_eos_token"), &tokenizer->add_eos, err) < 0) return -1;
    /* Early files of Gemma 4 say otherwise, but the model needs it. */
    tokenizer->add_bos |= tokenizer->vocab.model == VOCAB_GEMMA4;
    if (tokenizer->add_bos && tokenizer->specials.bos == TOKEN_NONE)
        return err_set(err, EINVAL, "text must start with BOS, but %s is missing",
                       VOCAB_KEY("bos_token_id"));
    if (tokenizer->add_eos && tokenizer->specials.eos == TOKEN_NONE)
        return err_set(err, EINVAL, "text must end with EOS, but %s is missing",
                       VOCAB_KEY("eos_token_id"));
    return 0;
}

struct tokenizer *tokenizer_new(const struct gguf *gguf, struct err *err) {
    struct tokenizer *tokenizer = xcalloc(1, sizeof *tokenizer);
    if (load_model(tokenizer, gguf, err) < 0) goto fail;
    if (specials_init(&tokenizer->specials, &tokenizer->vocab, gguf, err) < 0) goto fail;
    if (load_bos_and_eos(tokenizer, gguf, err) < 0) goto fail;
    tokenizer->rules = merge_rules_new(&tokenizer->vocab, gguf, err);
    if (!tokenizer->rules) goto fail;
    return tokenizer;
fail:
    tokenizer_free(tokenizer);
    return NULL;
}

void tokenizer_free(struct tokenizer *tokenizer) {
    if (!tokenizer) return;
    merge_rules_free(tokenizer->rules);
    specials_fini(&tokenizer->specials);
    vocab_fini(&tokenizer->vocab);
    pretokenizer_free(tokenizer->pretokenizer);
    free(tokenizer);
}

/* With `as_whole`, a word that is a token is taken as it is. */
static int encode_word(struct encoder *encoder, struct span text, bool as_whole, struct err *err) {
    const struct vocab *vocab = &encoder->tokenizer->vocab;
    encoder->spelling.size = 0;
    alphabet_spell(vocab->alphabet, text, &encoder->spelling);
    struct span word = buffer_span(&encoder->spelling);

    int32_t token = as_whole ? vocab_find(vocab, word) : TOKEN_NONE;
    if (token == TOKEN_NONE) return merger_run(encoder->merger, word, encoder->tokens, err);
    tokens_push(encoder->tokens, token);
    return 0;
}

static int encode_byte_level_word(void *context, struct span text, struct err *err) {
    struct encoder *encoder = context;
    return encode_word(encoder, text, encoder->tokenizer->whole_words, err);
}

/* Its words are lines, and the runs of newlines between them. */
static int encode_gemma4(struct encoder *encoder, struct span text, struct err *err) {
    for (size_t at = 0, end = 0; at < text.size; at = end) {
        bool is_newline = text.data[at] == '\n';
        while (end < text.size && (text.data[end] == '\n') == is_newline) end++;
        if (encode_word(encoder, span_slice(text, at, end), is_newline, err) < 0) return -1;
    }
    return 0;
}

/* SentencePiece merges over the whole text. Going word by word is several times faster, and gives
 * the same tokens unless the vocabulary has one that spans words. */
static int encode_sentencepiece(struct encoder *encoder, struct span text, struct err *err) {
    const struct tokenizer *tokenizer = encoder->tokenizer;
    encoder->spelling.size = 0;
    if (tokenizer->add_space_prefix)
        buffer_append(&encoder->spelling, span_of(SENTENCEPIECE_SPACE));
    alphabet_spell(ALPHABET_SENTENCEPIECE, text, &encoder->spelling);

    for (struct span rest = buffer_span(&encoder->spelling); rest.size > 0;) {
        size_t size = tokenizer->tokens_span_words ? rest.size : first_word_size(rest);
        if (merger_run(encoder->merger, span_slice(rest, 0, size), encoder->tokens, err) < 0)
            return -1;
        rest = span_slice(rest, size, rest.size);
    }
    return 0;
}

static int encode_byte_level(struct encoder *encoder, struct span text, struct err *err) {
    const struct tokenizer *tokenizer = encoder->tokenizer;
    uint8_t *normal = NULL;
    if (tokenizer->wants_nfc && utf8_valid_size(text) == text.size) {
        normal = u8_normalize(UNINORM_NFC, (const uint8_t *)text.data, text.size, NULL, &text.size);
        if (!normal) return err_sys(err, "cannot normalize the text");
        text.data = (const char *)normal;
    }
    int status =
        pretokenizer_split(tokenizer->pretokenizer, text, encode_byte_level_word, encoder, err);
    free(normal);
    return status;
}

static int encode_fragment(struct encoder *encoder, struct fragment fragment, struct err *err) {
    if (fragment.token != TOKEN_NONE) {
        tokens_push(encoder->tokens, fragment.token);
        return 0;
    }
    switch (encoder->tokenizer->vocab.model) {
    case VOCAB_BYTE_LEVEL: return encode_byte_level(encoder, fragment.text, err);
    case VOCAB_GEMMA4: return encode_gemma4(encoder, fragment.text, err);
    default: return encode_sentencepiece(encoder, fragment.text, err);
    }
}

static bool is_control(const struct vocab *vocab, int32_t token) {
    return vocab->types[token] == TOKEN_CONTROL || vocab->types[token] == TOKEN_UNKNOWN;
}

static int encode_characters(struct encoder *encoder, struct span spelling, struct err *err) {
    struct tokens *tokens = encoder->tokens;
    for (size_t at = 0, end; at < spelling.size; at = end) {
        end = at + utf8_decode(spelling, at).size;
        if (merger_run(encoder->merger, span_slice(spelling, at, end), tokens, err) < 0) return -1;
        if (is_control(&encoder->tokenizer->vocab, tokens->ids[tokens->count - 1]))
            return err_set(err, EINVAL, "the vocabulary has \"%.*s\" only as a control token",
                           QUOTED(spelling));
    }
    return 0;
}

/* Plain text can merge into a control token, as "<" and "s>" do, so those are spelled out. */
static int encode_without_control(struct encoder *encoder, struct fragment fragment,
                                  struct err *err) {
    const struct vocab *vocab = &encoder->tokenizer->vocab;
    struct tokens *tokens = encoder->tokens, merged = {0};
    encoder->tokens = &merged;
    int status = encode_fragment(encoder, fragment, err);
    encoder->tokens = tokens;
    for (size_t i = 0; i < merged.count && status == 0; i++) {
        int32_t token = merged.ids[i];
        if (specials_is_reserved(&encoder->tokenizer->specials, token))
            status = encode_characters(encoder, vocab_string(&vocab->spellings, token), err);
        else
            tokens_push(tokens, token);
    }
    tokens_fini(&merged);
    return status;
}

static int encode_fragments(const struct tokenizer *tokenizer, const struct fragments *fragments,
                            bool guarded, struct tokens *tokens, struct err *err) {
    struct encoder encoder = {tokenizer, merger_new(tokenizer->rules), {0}, tokens};
    int status = 0;
    for (size_t i = 0; i < fragments->count && status == 0; i++) {
        struct fragment fragment = fragments->items[i];
        status = guarded && fragment.token == TOKEN_NONE
                     ? encode_without_control(&encoder, fragment, err)
                     : encode_fragment(&encoder, fragment, err);
    }
    buffer_fini(&encoder.spelling);
    merger_free(encoder.merger);
    return status;
}

static int check_size(size_t size, struct err *err) {
    if (size <= TOKENIZER_MAX_TEXT_BYTES) return 0;
    return err_set(err, E2BIG, "the text has %zu bytes; the tokenizer's limit is %s", size,
                   format_size(TOKENIZER_MAX_TEXT_BYTES).text);
}

int tokenizer_encode(const struct tokenizer *tokenizer, const char *text, size_t size,
                     unsigned flags, struct tokens *tokens, struct err *err) {
    if (check_size(size, err) < 0) return -1;
    const struct specials *specials = &tokenizer->specials;
    struct fragments fragments =
        specials_split(specials, (struct span){text, size}, flags & TOKENIZE_PARSE_SPECIAL, NULL);
    bool has_bos = fragments.count > 0 && fragments.items[0].token == specials->bos;
    bool framed = flags & TOKENIZE_ADD_BOS;

    size_t old_count = tokens->count;
    if (framed && tokenizer->add_bos && !(has_bos && flags & TOKENIZE_SINGLE_BOS))
        tokens_push(tokens, specials->bos);
    int status = encode_fragments(tokenizer, &fragments, false, tokens, err);
    if (framed && tokenizer->add_eos) tokens_push(tokens, specials->eos);
    if (status < 0) tokens->count = old_count;
    free(fragments.items);
    return status;
}

static bool is_blank(struct span text) {
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] != ' ' && text.data[i] != '\t' && text.data[i] != '\n') return false;
    return true;
}

/* A template that was laid out for reading may write white space first. */
static bool opens_with(const struct fragments *fragments, int32_t token) {
    size_t first = 0;
    while (first < fragments->count && is_blank(fragments->items[first].text)) first++;
    return first < fragments->count && fragments->items[first].token == token;
}

int tokenizer_encode_chat(const struct tokenizer *tokenizer, struct span text, const char *foreign,
                          struct tokens *tokens, struct err *err) {
    if (check_size(text.size, err) < 0) return -1;
    const struct specials *specials = &tokenizer->specials;
    struct fragments fragments = specials_split(specials, text, true, foreign);
    size_t old_count = tokens->count;
    if (tokenizer->add_bos && !opens_with(&fragments, specials->bos))
        tokens_push(tokens, specials->bos);
    int status = encode_fragments(tokenizer, &fragments, true, tokens, err);
    if (status < 0) tokens->count = old_count;
    free(fragments.items);
    return status;
}

static struct span token_text(const struct vocab *vocab, int32_t token, bool show_control) {
    if ((uint32_t)token >= vocab->n_tokens) return span_of("");
    if (!is_control(vocab, token)) return vocab_string(&vocab->pieces, token);
    return show_control ? vocab_string(&vocab->spellings, token) : span_of("");
}

struct span tokenizer_piece(const struct tokenizer *tokenizer, int32_t token) {
    return token_text(&tokenizer->vocab, token, tokenizer_marker(tokenizer, token) != MARKER_NONE);
}

struct span tokenizer_spelling(const struct tokenizer *tokenizer, int32_t token) {
    return token_text(&tokenizer->vocab, token, true);
}

bool tokenizer_is_special(const struct tokenizer *tokenizer, int32_t token) {
    const struct vocab *vocab = &tokenizer->vocab;
    return (uint32_t)token < vocab->n_tokens &&
           (is_control(vocab, token) || vocab->types[token] == TOKEN_USER_DEFINED);
}

enum marker tokenizer_marker(const struct tokenizer *tokenizer, int32_t token) {
    return specials_marker(&tokenizer->specials, token);
}

uint32_t tokenizer_n_tokens(const struct tokenizer *tokenizer) {
    return tokenizer->vocab.n_tokens;
}

int32_t tokenizer_bos(const struct tokenizer *tokenizer) {
    return tokenizer->specials.bos;
}

int32_t tokenizer_eos(const struct tokenizer *tokenizer) {
    return tokenizer->specials.eos;
}

bool tokenizer_adds_bos(const struct tokenizer *tokenizer) {
    return tokenizer->add_bos;
}

const struct tokens *tokenizer_end_tokens(const struct tokenizer *tokenizer) {
    return &tokenizer->specials.ends;
}

const struct tokens *tokenizer_suppressed_tokens(const struct tokenizer *tokenizer) {
    return &tokenizer->specials.suppressed;
}

bool tokenizer_is_end(const struct tokenizer *tokenizer, int32_t token) {
    return tokens_contain(&tokenizer->specials.ends, token);
}
