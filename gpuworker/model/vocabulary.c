#include "gpuworker/model/vocabulary.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "shared/log.h"
#include "shared/util.h"

enum { TYPE_NORMAL = 1, TYPE_BYTE = 6 }; /* of tokenizer.ggml.token_type */

/* Padding is not always marked as such, so this many surplus tokens may be of any type. */
enum { MAX_PADDING = 128 };

/* A walk through the list. */
struct vocabulary {
    struct gguf_array texts, types;
    size_t id; /* of the next token */
};

struct token {
    struct gguf_str text;
    bool is_ordinary;
};

static int open_list(const struct gguf *metadata, struct vocabulary *v, struct err *err) {
    *v = (struct vocabulary){0};
    if (gguf_get_array(metadata, "tokenizer.ggml.tokens", GGUF_STRING, &v->texts, err) < 0)
        return -1;
    return gguf_get_array(metadata, "tokenizer.ggml.token_type", GGUF_I32, &v->types, err);
}

static struct token next_token(struct vocabulary *v) {
    int32_t type = TYPE_NORMAL;
    if (v->id < v->types.count) memcpy(&type, v->types.data + v->id * sizeof type, sizeof type);
    v->id++;
    return (struct token){gguf_next_str(&v->texts), type == TYPE_NORMAL || type == TYPE_BYTE};
}

static bool is_same(struct gguf_str a, struct gguf_str b) {
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

static size_t count_ordinary(struct vocabulary *v) {
    size_t count = 0;
    while (v->texts.count) count += next_token(v).is_ordinary;
    return count;
}

int vocabulary_check_draft(const struct gguf *target, const struct gguf *draft, struct err *err) {
    struct vocabulary ours, theirs;
    if (open_list(target, &ours, err) < 0 || open_list(draft, &theirs, err) < 0) return -1;
    size_t n_ours = ours.texts.count, n_theirs = theirs.texts.count;
    while (ours.texts.count && theirs.texts.count) {
        struct token a = next_token(&ours), b = next_token(&theirs);
        if (is_same(a.text, b.text) || !(a.is_ordinary || b.is_ordinary)) continue;
        return err_set(err, EINVAL,
                       "it has another vocabulary: token %zu of its %zu is '%.*s', but of the "
                       "model's %zu it is '%.*s'; take a draft from the model's own family",
                       ours.id - 1, n_theirs, (int)min_u64(b.text.size, 64), b.text.data, n_ours,
                       (int)min_u64(a.text.size, 64), a.text.data);
    }
    if (count_ordinary(&ours) + count_ordinary(&theirs) <= MAX_PADDING) return 0;
    return err_set(err, EINVAL,
                   "it has another vocabulary: %zu tokens against the model's %zu, and the "
                   "difference is more than padding; take a draft from the model's own family",
                   n_theirs, n_ours);
}

/* Common words only, which even a list of 32,000 holds whole. Each ends in a space. */
static const char passage[] =
    "The old bridge over the river was built in the year after the war , when the town had only "
    "one school and no train . Today more than ten thousand people cross it every morning on "
    "their way to work . Why does it still stand ? The answer is simple : the weight of each stone "
    "pushes against the next , so that the force moves down into the ground . My father told me "
    "this when I was a child , but I did not believe him until we made a small model at home . "
    "If you want to write a program that finds the largest number in a list , first set the "
    "result to the first value , then compare it with each of the others and return it at the "
    "end . Prices rose again last month , and the government said that it would not change its "
    "policy before the next election . ";

/* Both kinds of tokenizer mark a word that follows a space. Punctuation follows none. */
static bool spells(struct gguf_str text, struct gguf_str word) {
    if (text.size < word.size) return false;
    struct gguf_str mark = {text.data, text.size - word.size};
    if (!is_same((struct gguf_str){text.data + mark.size, word.size}, word)) return false;
    if (ispunct((unsigned char)word.data[0])) return mark.size == 0;
    return gguf_str_is(mark, "\u0120") || gguf_str_is(mark, "\u2581");
}

static bool look_up(struct vocabulary v, struct gguf_str word, uint32_t *id) {
    while (v.texts.count) {
        if (!spells(next_token(&v).text, word)) continue;
        *id = (uint32_t)v.id - 1;
        return true;
    }
    return false;
}

uint32_t vocabulary_sample(const struct gguf *metadata, uint32_t n_vocab,
                           int32_t tokens[VOCABULARY_MAX_SAMPLE]) {
    struct err ignored; /* the frontend names what is wrong with a tokenizer */
    struct vocabulary list;
    uint32_t bos = 0, count = 0, n_found = 0;
    open_list(metadata, &list, &ignored);
    gguf_get_u32(metadata, "tokenizer.ggml.bos_token_id", &bos, &ignored);

    tokens[count++] = (int32_t)(bos % n_vocab);
    for (const char *at = passage; *at && count < VOCABULARY_MAX_SAMPLE; count++) {
        struct gguf_str word = {at, strcspn(at, " ")};
        uint32_t id = count * UINT32_C(0x9e3779b9);
        n_found += look_up(list, word, &id);
        tokens[count] = (int32_t)(id % n_vocab);
        at += word.size + 1;
    }
    log_debug("the vocabulary holds %u of the sample's %u words", n_found, count - 1);
    return count;
}
