#include "shared/draft/fit.h"

#include <errno.h>
#include <string.h>

#include "shared/util.h"

enum { TYPE_NORMAL = 1, TYPE_BYTE = 6 }; /* of tokenizer.ggml.token_type */

/* Padding is not always marked as such, so this many surplus tokens may be of any type. */
enum { MAX_PADDING = 128 };

/* A walk through the list. */
struct token_walk {
    struct gguf_array texts, types;
    size_t id; /* of the next token */
};

struct listed_token {
    struct gguf_str text;
    bool is_ordinary;
};

static int open_list(const struct gguf *metadata, struct token_walk *v, struct err *err) {
    *v = (struct token_walk){0};
    if (gguf_get_array(metadata, "tokenizer.ggml.tokens", GGUF_STRING, &v->texts, err) < 0)
        return -1;
    return gguf_get_array(metadata, "tokenizer.ggml.token_type", GGUF_I32, &v->types, err);
}

static struct listed_token next_token(struct token_walk *v) {
    int32_t type = TYPE_NORMAL;
    if (v->id < v->types.count) memcpy(&type, v->types.data + v->id * sizeof type, sizeof type);
    v->id++;
    return (struct listed_token){gguf_next_str(&v->texts),
                                 type == TYPE_NORMAL || type == TYPE_BYTE};
}

static bool is_same(struct gguf_str a, struct gguf_str b) {
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

static size_t count_ordinary(struct token_walk *v) {
    size_t count = 0;
    while (v->texts.count) count += next_token(v).is_ordinary;
    return count;
}

int draft_check_vocabulary(const struct gguf *target, const struct gguf *draft, struct err *err) {
    struct token_walk ours, theirs;
    if (open_list(target, &ours, err) < 0 || open_list(draft, &theirs, err) < 0) return -1;
    size_t n_ours = ours.texts.count, n_theirs = theirs.texts.count;
    while (ours.texts.count && theirs.texts.count) {
        struct listed_token a = next_token(&ours), b = next_token(&theirs);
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
