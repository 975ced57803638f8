#include "frontend/text/tokenizer/vocab.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "shared/ipc/work_proto.h"
#include "shared/log.h"
#include "shared/util.h"

struct vocab_slot {
    uint32_t hash; /* 0 in an empty slot */
    int32_t token;
};

static uint32_t hash_of(struct span text) {
    uint32_t hash = 2166136261U; /* FNV-1a */
    for (size_t i = 0; i < text.size; i++) hash = (hash ^ (uint8_t)text.data[i]) * 16777619U;
    return hash | 1U << 31;
}

/* The slot that holds `spelling`, or the empty one where it would go. */
static struct vocab_slot *probe(const struct vocab *vocab, struct span spelling, uint32_t hash) {
    for (uint32_t i = hash;; i++) {
        struct vocab_slot *slot = &vocab->slots[i & vocab->slot_mask];
        if (!slot->hash) return slot;
        if (slot->hash != hash) continue;
        if (span_equals(vocab_string(&vocab->spellings, slot->token), spelling)) return slot;
    }
}

int32_t vocab_find(const struct vocab *vocab, struct span spelling) {
    const struct vocab_slot *slot = probe(vocab, spelling, hash_of(spelling));
    return slot->hash ? slot->token : TOKEN_NONE;
}

static void index_spellings(struct vocab *vocab) {
    uint32_t n_slots = 2;
    while (n_slots < 2 * vocab->n_tokens) n_slots *= 2;
    vocab->slots = xcalloc(n_slots, sizeof *vocab->slots);
    vocab->slot_mask = n_slots - 1;
    for (int32_t token = 0; token < (int32_t)vocab->n_tokens; token++) {
        struct span spelling = vocab_string(&vocab->spellings, token);
        uint32_t hash = hash_of(spelling);
        *probe(vocab, spelling, hash) = (struct vocab_slot){hash, token};
    }
}

static int read_spellings(struct vocab *vocab, const struct gguf *gguf, struct err *err) {
    const char *key = VOCAB_KEY("tokens");
    struct gguf_array rest = {0};
    if (gguf_get_array(gguf, key, GGUF_STRING, &rest, err) < 0) return -1;
    if (rest.count == 0) return err_set(err, EINVAL, "%s is missing or empty", key);
    if (rest.count > WORK_MAX_VOCAB)
        return err_set(err, E2BIG, "%s has %zu tokens; the limit is %d", key, rest.count,
                       WORK_MAX_VOCAB);

    struct vocab_strings *spellings = &vocab->spellings;
    vocab->n_tokens = (uint32_t)rest.count;
    spellings->starts = xcalloc(vocab->n_tokens + 1, sizeof *spellings->starts);
    for (uint32_t i = 0; i < vocab->n_tokens; i++) {
        struct gguf_str spelling = gguf_next_str(&rest);
        if (spelling.size > VOCAB_MAX_BYTES - spellings->bytes.size)
            return err_set(err, E2BIG, "%s holds more text than the limit of %s", key,
                           format_size(VOCAB_MAX_BYTES).text);
        buffer_append(&spellings->bytes, (struct span){spelling.data, spelling.size});
        spellings->starts[i + 1] = (uint32_t)spellings->bytes.size;
    }
    return 0;
}

static int read_types(struct vocab *vocab, const struct gguf *gguf, struct err *err) {
    const char *key = VOCAB_KEY("token_type");
    struct gguf_array column;
    int found = vocab_get_column(vocab, gguf, key, GGUF_I32, &column, err);
    if (found < 0) return -1;

    vocab->types = xcalloc(vocab->n_tokens, sizeof *vocab->types);
    for (uint32_t i = 0; i < vocab->n_tokens; i++) {
        int32_t type = TOKEN_NORMAL;
        if (found) memcpy(&type, column.data + i * sizeof type, sizeof type);
        if (type < TOKEN_UNDEFINED || type > TOKEN_BYTE)
            return err_set(err, EINVAL, "%s gives token %u the unknown type %d", key, i, type);
        vocab->types[i] = (uint8_t)type;
    }
    return 0;
}

/* The byte that "<0x0A>" stands for, or -1. */
static int parse_byte_token(struct span spelling) {
    const char *text = spelling.data;
    if (spelling.size != 6 || !span_starts_with(spelling, span_of("<0x")) || text[5] != '>')
        return -1;
    if (!isxdigit((uint8_t)text[3]) || !isxdigit((uint8_t)text[4])) return -1;
    return (int)strtol(text + 3, NULL, 16);
}

static int append_piece(struct vocab *vocab, int32_t token, struct err *err) {
    struct span spelling = vocab_string(&vocab->spellings, token);
    struct buffer *out = &vocab->pieces.bytes;
    enum token_type type = vocab->types[token];
    if (type == TOKEN_NORMAL) {
        alphabet_read(vocab->alphabet, spelling, out);
    } else if (type == TOKEN_USER_DEFINED || type == TOKEN_CONTROL) { /* it may be retyped */
        buffer_append(out, spelling);
    } else if (type == TOKEN_BYTE) {
        int byte = parse_byte_token(spelling);
        if (byte < 0)
            return err_set(err, EINVAL, "byte token %d is \"%.*s\", not of the form <0x0A>", token,
                           QUOTED(spelling));
        buffer_push(out, (char)byte);
    }
    return 0;
}

static int make_pieces(struct vocab *vocab, struct err *err) {
    vocab->pieces.starts = xcalloc(vocab->n_tokens + 1, sizeof *vocab->pieces.starts);
    for (int32_t token = 0; token < (int32_t)vocab->n_tokens; token++) {
        if (append_piece(vocab, token, err) < 0) return err_wrap(err, VOCAB_KEY("tokens"));
        vocab->pieces.starts[token + 1] = (uint32_t)vocab->pieces.bytes.size;
    }
    return 0;
}

int vocab_init(struct vocab *vocab, const struct gguf *gguf, enum vocab_model model,
               struct err *err) {
    vocab->model = model;
    vocab->alphabet = model == VOCAB_BYTE_LEVEL ? ALPHABET_BYTE_LEVEL : ALPHABET_SENTENCEPIECE;
    if (read_spellings(vocab, gguf, err) < 0 || read_types(vocab, gguf, err) < 0) return -1;
    index_spellings(vocab);
    return make_pieces(vocab, err);
}

void vocab_fini(struct vocab *vocab) {
    free(vocab->pieces.starts);
    buffer_fini(&vocab->pieces.bytes);
    free(vocab->slots);
    free(vocab->types);
    free(vocab->spellings.starts);
    buffer_fini(&vocab->spellings.bytes);
}

int vocab_get_column(const struct vocab *vocab, const struct gguf *gguf, const char *key,
                     enum gguf_type element, struct gguf_array *column, struct err *err) {
    int found = gguf_get_array(gguf, key, element, column, err);
    if (found > 0 && column->count != vocab->n_tokens)
        return err_set(err, EINVAL, "%s has %zu entries for %u tokens", key, column->count,
                       vocab->n_tokens);
    return found;
}

int vocab_get_id(const struct vocab *vocab, const struct gguf *gguf, const char *key,
                 int32_t *token, struct err *err) {
    uint32_t id;
    int found = gguf_get_u32(gguf, key, &id, err);
    if (found <= 0) return found;
    if (id >= vocab->n_tokens) { /* converters have written -1 for "none" */
        log_note("%s is left out: it is %u, but there are only %u tokens", key, id,
                 vocab->n_tokens);
        return 0;
    }
    *token = (int32_t)id;
    return 1;
}
