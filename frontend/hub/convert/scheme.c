#include "frontend/hub/convert/scheme.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/hub/files.h"
#include "shared/util.h"

#define SPACE_MARK "\xe2\x96\x81"

#define CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define SPLIT(pattern) "Split(" pattern ") ByteLevel"
#define GPT2_SPLIT SPLIT("'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+|" SYMBOLS "|\\s+(?!\\S)|\\s+")

/* Normalizers and pre-tokenizers are spelt as describe_step spells them. */
static const struct {
    struct scheme scheme;
    const char *normalizer, *pre_tokenizer;
    bool may_ignore_merges; /* that is, look a whole word up first */
} known[] = {
    {{false, false, "gpt-2", false}, "", GPT2_SPLIT, false},
    {{false, false, "smollm", false}, "", "Digits(individual) " GPT2_SPLIT, false},
    {{false, false, "llama-bpe", false},
     "",
     SPLIT(CONTRACTIONS LEAD "\\p{L}+|\\p{N}{1,3}|" SYMBOLS "[\\r\\n]*" SPACES),
     true},
    {{false, false, "qwen2", false},
     "",
     SPLIT(CONTRACTIONS LEAD "\\p{L}+|\\p{N}|" SYMBOLS "[\\r\\n]*" SPACES),
     false},
    {{false, false, "tekken", false},
     "",
     SPLIT(LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER "*|\\p{N}|" SYMBOLS "[\\r\\n/]*" SPACES),
     true},
    {{true, true, "default", false},
     "Prepend(" SPACE_MARK ") Replace( ," SPACE_MARK ")",
     "",
     false},
    {{true, false, "default", false}, "Replace( ," SPACE_MARK ")", "", false},
    {{true, true, "default", false}, "", "Metaspace(" SPACE_MARK ",first)", false},
    {{true, true, "default", false}, "", "Metaspace(" SPACE_MARK ",always)", false},
    {{true, false, "default", false}, "", "Metaspace(" SPACE_MARK ",never)", false},
};

static bool flag(const json_t *step, const char *key, bool otherwise) {
    return json_given(step, key) ? json_is_true(json_given(step, key)) : otherwise;
}

static char *describe_split(const json_t *step) {
    const json_t *pattern = json_given(step, "pattern"), *regex = json_given(pattern, "Regex");
    bool isolates = (!json_given(step, "behavior") || json_text_is(step, "behavior", "Isolated")) &&
                    !flag(step, "invert", false);
    return xasprintf("Split(%s)%s",
                     json_is_string(regex) ? json_string_value(regex) : json_text(regex, "pattern"),
                     isolates ? "" : "(not isolated)");
}

static char *describe_metaspace(const json_t *step) {
    if (json_text_is(step, "whitespace_match", "only_space")) /* version 2.0, which never splits */
        return xasprintf("Metaspace(%s,%s)", json_text(step, "replacement"),
                         json_text(step, "prepend"));
    return xasprintf("Metaspace(%s,%s)%s", json_text(step, "replacement"),
                     json_text(step, "prepend_scheme"), flag(step, "split", true) ? "(split)" : "");
}

/* A step's type, and each of its settings that changes tokens. */
static char *describe_step(const json_t *step) {
    const char *type = json_text(step, "type");
    const json_t *pattern = json_given(step, "pattern");
    if (strcmp(type, "Split") == 0) return describe_split(step);
    if (strcmp(type, "Metaspace") == 0) return describe_metaspace(step);
    if (strcmp(type, "ByteLevel") == 0)
        return xasprintf("%s%s", flag(step, "use_regex", true) ? GPT2_SPLIT : "ByteLevel",
                         flag(step, "add_prefix_space", true) ? "(prefix space)" : "");
    if (strcmp(type, "Digits") == 0)
        return xasprintf("Digits%s", flag(step, "individual_digits", false) ? "(individual)" : "");
    if (strcmp(type, "Prepend") == 0) return xasprintf("Prepend(%s)", json_text(step, "prepend"));
    if (strcmp(type, "Replace") == 0)
        return xasprintf("Replace(%s,%s)", json_text(pattern, "String"),
                         json_text(step, "content"));
    return xstrdup(*type ? type : "?");
}

/* Takes over both. */
static char *join(char *first, char *second) {
    char *both = xasprintf("%s%s%s", first, *first && *second ? " " : "", second);
    free(second);
    free(first);
    return both;
}

static char *describe(const json_t *stage, const char *list_key) {
    if (!stage) return xstrdup("");
    if (!json_text_is(stage, "type", "Sequence")) return describe_step(stage);
    const json_t *steps = json_given(stage, list_key);
    char *text = xstrdup("");
    for (size_t i = 0; i < json_array_size(steps) && strlen(text) < ERR_TEXT_BYTES; i++)
        text = join(text, describe_step(json_array_get(steps, i)));
    return text;
}

/* Version 2.0 of the format moves Metaspace to a stage of its own, and ByteLevel into the model. */
static char *describe_pre_tokenizer(const json_t *tokenizer) {
    char *text = join(describe(json_given(tokenizer, "piece_normalizer"), "normalizers"),
                      describe(json_given(tokenizer, "pre_tokenizer"), "pretokenizers"));
    bool is_byte_level = flag(json_given(tokenizer, "model"), "byte_level", false);
    return is_byte_level ? join(text, xstrdup("ByteLevel")) : text;
}

static int check_model(const json_t *model, struct err *err) {
    /* Files from before the "type" key show by their merges that they are BPE. */
    if (!json_text_is(model, "type", "BPE") &&
        (json_given(model, "type") || !json_given(model, "merges")))
        return err_set(err, ENOTSUP, "tokenizer model '%s' is not supported (supported: BPE)",
                       json_text(model, "type"));
    if (*json_text(model, "continuing_subword_prefix") || *json_text(model, "end_of_word_suffix"))
        return err_set(err, ENOTSUP, "BPE with word prefixes or suffixes is not supported");
    return 0;
}

int scheme_recognise(struct scheme *scheme, const json_t *tokenizer, struct err *err) {
    const json_t *model = json_given(tokenizer, "model");
    if (check_model(model, err) < 0) return -1;
    char *normalizer = describe(json_given(tokenizer, "normalizer"), "normalizers");
    char *pre_tokenizer = describe_pre_tokenizer(tokenizer);
    bool ignores_merges = flag(model, "ignore_merges", false);
    bool has_byte_fallback = flag(model, "byte_fallback", false), found = false;
    for (size_t i = 0; !found && i < ARRAY_SIZE(known); i++) {
        *scheme = known[i].scheme;
        scheme->wants_nfc = !scheme->is_sentencepiece && strcmp(normalizer, "NFC") == 0;
        found = (scheme->wants_nfc || strcmp(normalizer, known[i].normalizer) == 0) &&
                strcmp(pre_tokenizer, known[i].pre_tokenizer) == 0 &&
                (known[i].may_ignore_merges || !ignores_merges) &&
                (has_byte_fallback || !scheme->is_sentencepiece);
    }
    if (!found)
        err_format(err, ENOTSUP,
                   "BPE%s with normalizer [%s] and pre-tokenizer [%s] is not supported (supported: "
                   "gpt-2, llama-bpe, qwen2, smollm, tekken, SentencePiece with byte fallback)",
                   ignores_merges ? " (ignore_merges)" : "", normalizer, pre_tokenizer);
    free(pre_tokenizer);
    free(normalizer);
    return found ? 0 : -1;
}
