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
#define SPLIT(pattern) "Split(" pattern ") ByteLevel(no regex)"

/* Normalizers and pre-tokenizers are spelt as describe_step spells them. */
static const struct {
    struct scheme scheme;
    const char *normalizer, *pre_tokenizer;
    bool may_ignore_merges; /* that is, look a whole word up first */
} known[] = {
    {{false, false, "gpt-2"}, "", "ByteLevel", false},
    {{false, false, "smollm"}, "", "Digits(individual) ByteLevel", false},
    {{false, false, "llama-bpe"},
     "",
     SPLIT(CONTRACTIONS LEAD "\\p{L}+|\\p{N}{1,3}|" SYMBOLS "[\\r\\n]*" SPACES),
     true},
    {{false, false, "qwen2"},
     "NFC",
     SPLIT(CONTRACTIONS LEAD "\\p{L}+|\\p{N}|" SYMBOLS "[\\r\\n]*" SPACES),
     false},
    {{false, false, "tekken"},
     "",
     SPLIT(LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER "*|\\p{N}|" SYMBOLS "[\\r\\n/]*" SPACES),
     true},
    {{true, true, "default"}, "Prepend(" SPACE_MARK ") Replace( ," SPACE_MARK ")", "", false},
    {{true, false, "default"}, "Replace( ," SPACE_MARK ")", "", false},
    {{true, true, "default"}, "", "Metaspace(" SPACE_MARK ",first)", false},
    {{true, true, "default"}, "", "Metaspace(" SPACE_MARK ",always)", false},
    {{true, false, "default"}, "", "Metaspace(" SPACE_MARK ",never)", false},
};

static bool flag(const json_t *step, const char *key, bool otherwise) {
    return json_given(step, key) ? json_is_true(json_given(step, key)) : otherwise;
}

/* A step's type, and each of its settings that changes tokens. */
static char *describe_step(const json_t *step) {
    const char *type = json_text(step, "type");
    const json_t *pattern = json_given(step, "pattern");
    if (strcmp(type, "ByteLevel") == 0)
        return xasprintf("ByteLevel%s%s", flag(step, "use_regex", true) ? "" : "(no regex)",
                         flag(step, "add_prefix_space", true) ? "(prefix space)" : "");
    if (strcmp(type, "Digits") == 0)
        return xasprintf("Digits%s", flag(step, "individual_digits", false) ? "(individual)" : "");
    if (strcmp(type, "Split") == 0) {
        bool isolates = json_text_is(step, "behavior", "Isolated") && !flag(step, "invert", false);
        return xasprintf("Split(%s)%s", json_text(pattern, "Regex"),
                         isolates ? "" : "(not isolated)");
    }
    if (strcmp(type, "Metaspace") == 0)
        return xasprintf("Metaspace(%s,%s)%s", json_text(step, "replacement"),
                         json_text(step, "prepend_scheme"),
                         flag(step, "split", true) ? "(split)" : "");
    if (strcmp(type, "Prepend") == 0) return xasprintf("Prepend(%s)", json_text(step, "prepend"));
    if (strcmp(type, "Replace") == 0)
        return xasprintf("Replace(%s,%s)", json_text(pattern, "String"),
                         json_text(step, "content"));
    return xstrdup(*type ? type : "?");
}

static char *describe(const json_t *stage, const char *list_key) {
    if (!stage) return xstrdup("");
    if (!json_text_is(stage, "type", "Sequence")) return describe_step(stage);
    const json_t *steps = json_given(stage, list_key);
    char *text = xstrdup("");
    for (size_t i = 0; i < json_array_size(steps) && strlen(text) < ERR_TEXT_BYTES; i++) {
        char *step = describe_step(json_array_get(steps, i));
        char *longer = xasprintf("%s%s%s", text, i ? " " : "", step);
        free(step);
        free(text);
        text = longer;
    }
    return text;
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
    char *pre_tokenizer = describe(json_given(tokenizer, "pre_tokenizer"), "pretokenizers");
    bool ignores_merges = flag(model, "ignore_merges", false);
    bool has_byte_fallback = flag(model, "byte_fallback", false), found = false;
    for (size_t i = 0; !found && i < ARRAY_SIZE(known); i++) {
        *scheme = known[i].scheme;
        found = strcmp(normalizer, known[i].normalizer) == 0 &&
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
