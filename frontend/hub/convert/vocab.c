#include "frontend/hub/convert/vocab.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/hub/convert/scheme.h"
#include "frontend/hub/files.h"
#include "shared/util.h"

enum token_type { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE }; /* GGUF's numbers */

enum { MAX_PIECE_BYTES = 1024 }; /* for SentencePiece, where checking one is quadratic */

struct token {
    const char *text; /* points into the JSON; NULL for padding */
    int32_t type;
    float score;
    uint32_t n_merges; /* that make it */
};

struct converted_vocab {
    json_t *tokenizer, *settings; /* the second may be NULL, as may `generation` */
    const json_t *config, *generation, *model;
    json_t *ids; /* by text */
    struct scheme scheme;
    struct token *tokens;
    uint32_t count;
};

static int set_token(struct converted_vocab *v, const json_t *id_json, const char *text,
                     enum token_type type, struct err *err) {
    uint64_t id;
    if (!json_whole(id_json, v->count - 1, &id))
        return err_set(err, EINVAL, "token '%s' has no id below vocab_size, %" PRIu32, text,
                       v->count);
    if (!*text) return err_set(err, EINVAL, "token %" PRIu64 " is empty", id);
    v->tokens[id] = (struct token){.text = text, .type = type};
    return 0;
}

static bool is_byte_token(const char *text) {
    return strncmp(text, "<0x", 3) == 0 && strspn(text + 3, "0123456789ABCDEF") == 2 &&
           strcmp(text + 5, ">") == 0;
}

static enum token_type type_of_added(const struct converted_vocab *v, const json_t *added) {
    if (v->scheme.is_sentencepiece &&
        json_text_is(v->model, "unk_token", json_text(added, "content")))
        return UNKNOWN;
    bool is_control =
        json_is_true(json_given(added, "special")) || json_is_true(json_given(added, "control"));
    return is_control ? CONTROL : USER_DEFINED;
}

/* Transformers also adds the tokens that only tokenizer_config.json lists. */
static void gather_from_settings(struct converted_vocab *v) {
    const char *key;
    json_t *added;
    json_object_foreach(json_object_get(v->settings, "added_tokens_decoder"), key, added) {
        int64_t id;
        const char *text = json_text(added, "content");
        if (*text && parse_int(key, 0, v->count - 1, &id, &(struct err){0}) == 0 &&
            !v->tokens[id].text)
            v->tokens[id] = (struct token){.text = text, .type = type_of_added(v, added)};
    }
}

static int gather_tokens(struct converted_vocab *v, struct err *err) {
    const char *key;
    json_t *value;
    if (json_object_size(v->ids) == 0) return err_set(err, EINVAL, "it has no vocabulary");
    json_object_foreach(v->ids, key, value) {
        enum token_type type = v->scheme.is_sentencepiece && is_byte_token(key) ? BYTE : NORMAL;
        if (set_token(v, value, key, type, err) < 0) return -1;
    }
    const json_t *added = json_given(v->tokenizer, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++) {
        value = json_array_get(added, i);
        if (set_token(v, json_given(value, "id"), json_text(value, "content"),
                      type_of_added(v, value), err) < 0)
            return -1;
    }
    gather_from_settings(v);
    return 0;
}

/* "left right", from either of a merge's two spellings, or NULL. The caller frees it. */
static char *spell_merge(const json_t *merge) {
    const char *left = json_string_value(json_array_get(merge, 0));
    const char *right = json_string_value(json_array_get(merge, 1));
    char *text = left && right ? xasprintf("%s %s", left, right)
                               : xstrdup(json_is_string(merge) ? json_string_value(merge) : "");
    const char *space = strchr(text, ' ');
    if (space && space > text && space[1] && !strchr(space + 1, ' ')) return text;
    free(text);
    return NULL;
}

static int write_merges(const struct converted_vocab *v, struct header *header, struct err *err) {
    const json_t *merges = json_given(v->model, "merges");
    header_add_array(header, "tokenizer.ggml.merges", GGUF_STRING, json_array_size(merges));
    for (size_t i = 0; i < json_array_size(merges); i++) {
        char *merge = spell_merge(json_array_get(merges, i));
        if (!merge) return err_set(err, EINVAL, "merge %zu is not a pair of tokens", i);
        header_put_string(header, merge);
        free(merge);
    }
    return 0;
}

static int score_by_merges(struct converted_vocab *v, struct err *err) {
    const json_t *merges = json_given(v->model, "merges");
    for (size_t rank = 0; rank < json_array_size(merges); rank++) {
        char *merge = spell_merge(json_array_get(merges, rank));
        if (!merge) return err_set(err, EINVAL, "merge %zu is not a pair of tokens", rank);
        char *space = strchr(merge, ' ');
        memmove(space, space + 1, strlen(space));
        uint64_t id;
        if (json_whole(json_object_get(v->ids, merge), v->count - 1, &id) &&
            v->tokens[id].n_merges++ == 0)
            v->tokens[id].score = -(float)rank;
        free(merge);
    }
    return 0;
}

static uint32_t count_splits(const struct converted_vocab *v, const char *text) {
    char left[MAX_PIECE_BYTES + 1] = "";
    uint32_t n_splits = 0;
    for (size_t at = 1; text[at]; at++) {
        left[at - 1] = text[at - 1];
        n_splits += json_object_get(v->ids, left) && json_object_get(v->ids, text + at);
    }
    return n_splits;
}

/* SentencePiece joins any two neighbours that spell a token, the best score first. Ranks turn into
 * such scores only if the merges hold every way to split every token, as those made from a
 * SentencePiece model do. */
static int write_scores(struct converted_vocab *v, struct header *header, struct err *err) {
    if (score_by_merges(v, err) < 0) return -1;
    header_add_array(header, "tokenizer.ggml.scores", GGUF_F32, v->count);
    for (uint32_t id = 0; id < v->count; id++) {
        const struct token *t = &v->tokens[id];
        if (t->text && t->type == NORMAL &&
            (strlen(t->text) > MAX_PIECE_BYTES || t->n_merges < count_splits(v, t->text)))
            return err_set(err, ENOTSUP,
                           "BPE with byte fallback is supported only if it was made from a "
                           "SentencePiece model, and the merges for token %" PRIu32 " were not",
                           id);
        header_put(header, &t->score, sizeof t->score);
    }
    return 0;
}

static void write_tokens(const struct converted_vocab *v, struct header *header) {
    header_add_array(header, "tokenizer.ggml.tokens", GGUF_STRING, v->count);
    for (uint32_t id = 0; id < v->count; id++) {
        char padding[24];
        snprintf(padding, sizeof padding, "[PAD%" PRIu32 "]", id);
        header_put_string(header, v->tokens[id].text ? v->tokens[id].text : padding);
    }
    header_add_array(header, "tokenizer.ggml.token_type", GGUF_I32, v->count);
    for (uint32_t id = 0; id < v->count; id++) {
        int32_t type = v->tokens[id].text ? v->tokens[id].type : UNUSED;
        header_put(header, &type, sizeof type);
    }
}

static int64_t find_token(const struct converted_vocab *v, const char *text) {
    for (uint32_t id = 0; id < v->count; id++)
        if (v->tokens[id].text && strcmp(v->tokens[id].text, text) == 0) return id;
    return -1;
}

/* The tokenizer's own word counts before config.json's, which is often left from a base model. */
static int64_t find_special(const struct converted_vocab *v, const char *text_key,
                            const char *id_key) {
    const json_t *token = json_given(v->settings, text_key), *ids = json_given(v->config, id_key);
    int64_t found = find_token(v, json_is_string(token) ? json_string_value(token)
                                                        : json_text(token, "content"));
    uint64_t id;
    if (found < 0 &&
        json_whole(json_is_array(ids) ? json_array_get(ids, 0) : ids, v->count - 1, &id))
        return (int64_t)id;
    return found;
}

/* Generation may end at several tokens. ntx and Ollama read the list of them all; llama.cpp has
 * keys for two besides the EOS. */
static void write_other_ends(const struct converted_vocab *v, int64_t eos, struct header *header) {
    static const char *const keys[] = {"tokenizer.ggml.eot_token_id",
                                       "tokenizer.ggml.eom_token_id"};
    const json_t *ids = json_given(v->generation, "eos_token_id");
    bool is_binding = ids != NULL; /* config.json's are often left from a base model */
    if (!ids) ids = json_given(v->config, "eos_token_id");
    size_t count = json_is_array(ids) ? json_array_size(ids) : 1, n_ends = 0;
    int32_t *ends = xcalloc(count, sizeof *ends);
    for (size_t i = 0; i < count; i++) {
        uint64_t id;
        if (json_whole(json_is_array(ids) ? json_array_get(ids, i) : ids, v->count - 1, &id) &&
            (int64_t)id != eos && (is_binding || v->tokens[id].type == CONTROL))
            ends[n_ends++] = (int32_t)id;
    }
    for (size_t i = 0; i < n_ends && i < ARRAY_SIZE(keys); i++)
        header_add_u32(header, keys[i], (uint32_t)ends[i]);
    if (n_ends > ARRAY_SIZE(keys)) {
        header_add_array(header, "tokenizer.ggml.eos_token_ids", GGUF_I32, n_ends);
        header_put(header, ends, n_ends * sizeof *ends);
    }
    free(ends);
}

/* The special token that the post-processor puts before or after a text, or -1. */
static int64_t find_added_by_template(const struct converted_vocab *v, bool at_end) {
    const json_t *processor = json_given(v->tokenizer, "post_processor");
    const json_t *steps = json_given(processor, "processors");
    for (size_t i = 0; i < json_array_size(steps); i++)
        if (json_text_is(json_array_get(steps, i), "type", "TemplateProcessing"))
            processor = json_array_get(steps, i);
    const json_t *parts = json_given(processor, "single");
    const json_t *part = json_array_get(parts, at_end ? json_array_size(parts) - 1 : 0);
    uint64_t id; /* version 2.0 of the format gives ids instead of names */
    if (json_whole(json_array_get(json_given(part, "ids"), 0), v->count - 1, &id))
        return (int64_t)id;
    return find_token(v, json_text(json_given(part, "SpecialToken"), "id"));
}

static bool is_added(const struct converted_vocab *v, const char *key, bool by_template) {
    const json_t *setting = json_given(v->settings, key);
    return setting ? json_is_true(setting) : by_template;
}

static void write_id(struct header *header, const char *key, int64_t id) {
    if (id >= 0) header_add_u32(header, key, (uint32_t)id);
}

static void write_specials(const struct converted_vocab *v, struct header *header) {
    int64_t first = find_added_by_template(v, false), last = find_added_by_template(v, true);
    int64_t bos = first >= 0 ? first : find_special(v, "bos_token", "bos_token_id");
    int64_t eos = find_special(v, "eos_token", "eos_token_id");
    write_id(header, "tokenizer.ggml.bos_token_id", bos);
    write_id(header, "tokenizer.ggml.eos_token_id", eos);
    write_id(header, "tokenizer.ggml.unknown_token_id",
             find_special(v, "unk_token", "unk_token_id"));
    write_id(header, "tokenizer.ggml.padding_token_id",
             find_special(v, "pad_token", "pad_token_id"));
    write_other_ends(v, eos, header);
    header_add_bool(header, "tokenizer.ggml.add_bos_token",
                    bos >= 0 && is_added(v, "add_bos_token", first >= 0));
    header_add_bool(header, "tokenizer.ggml.add_eos_token",
                    eos >= 0 && is_added(v, "add_eos_token", last == eos));
    header_add_bool(header, "tokenizer.ggml.add_space_prefix", v->scheme.add_space_prefix);
}

/* A template is in a file of its own, or else in the settings: alone, or in a list of named ones.
 */
static int write_template(const struct convert_source *source, const struct converted_vocab *v,
                          const char *name, const char *file_name, const char *key,
                          struct header *header, struct err *err) {
    char *file = NULL;
    if (source_read_text(source, file_name, &file, err) < 0) return -1;
    const json_t *setting = json_given(v->settings, "chat_template");
    const char *template = file;
    if (!template && strcmp(name, "default") == 0) template = json_string_value(setting);
    for (size_t i = 0; !template && i < json_array_size(setting); i++)
        if (json_text_is(json_array_get(setting, i), "name", name))
            template = json_text(json_array_get(setting, i), "template");
    if (template) header_add_string(header, key, template);
    free(file);
    return 0;
}

static int write_templates(const struct convert_source *source, const struct converted_vocab *v,
                           struct header *header, struct err *err) {
    if (write_template(source, v, "default", "chat_template.jinja", "tokenizer.chat_template",
                       header, err) < 0)
        return -1;
    return write_template(source, v, "tool_use", "additional_chat_templates/tool_use.jinja",
                          "tokenizer.chat_template.tool_use", header, err);
}

static int write_tokenizer(struct converted_vocab *v, struct header *header, struct err *err) {
    v->model = json_given(v->tokenizer, "model");
    v->ids = json_given(v->model, "vocab");
    if (scheme_recognise(&v->scheme, v->tokenizer, err) < 0 || gather_tokens(v, err) < 0) return -1;
    header_add_string(header, "tokenizer.ggml.model",
                      v->scheme.is_sentencepiece ? "llama" : "gpt2");
    header_add_string(header, "tokenizer.ggml.pre", v->scheme.pre);
    if (v->scheme.wants_nfc) header_add_bool(header, "tokenizer.ggml.normalizer.nfc", true);
    write_tokens(v, header);
    write_specials(v, header);
    return v->scheme.is_sentencepiece ? write_scores(v, header, err) : write_merges(v, header, err);
}

static int read_files(const struct convert_source *source, struct converted_vocab *v,
                      struct err *err) {
    int found = source_read_json(source, "tokenizer.json", &v->tokenizer, err);
    if (source_require(found, "tokenizer.json", err) < 0 ||
        source_read_json(source, "tokenizer_config.json", &v->settings, err) < 0)
        return -1;
    return 0;
}

int vocab_write(const struct convert_source *source, const json_t *config, const json_t *generation,
                uint32_t vocab_size, struct header *header, struct err *err) {
    struct converted_vocab v = {.config = config, .generation = generation, .count = vocab_size};
    v.tokens = xcalloc(vocab_size, sizeof *v.tokens);
    int result = read_files(source, &v, err);
    if (result == 0 && write_tokenizer(&v, header, err) < 0)
        result = err_wrap(err, "tokenizer.json");
    if (result == 0) result = write_templates(source, &v, header, err);
    json_decref(v.settings);
    json_decref(v.tokenizer);
    free(v.tokens);
    return result;
}
