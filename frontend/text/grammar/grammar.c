#include "frontend/text/grammar/grammar.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "frontend/text/grammar/matcher.h"
#include "frontend/text/grammar/schema.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

struct grammar {
    struct arena arena;
    struct answer answer;
};

struct entry {
    int32_t token;
    uint32_t n_shared; /* the bytes at its start that the entry before has too */
    struct span rest;  /* the others */
};

/* Sorted by their bytes, the tokens are a trie laid flat: each goes on from a part of the last. */
struct grammar_vocab {
    const struct tokenizer *tokenizer;
    struct entry *entries;
    char *rests; /* end to end, so that a mask reads memory in order */
    uint32_t n_entries, longest;
    struct buffer others; /* of int32_t: the tokens that are not in the trie */
};

struct grammar_state {
    const struct grammar_vocab *vocab;
    struct matcher matcher;
    uint32_t place;
    uint32_t *trail; /* while masking, the place after each byte of a token */
};

static int check_literal(const char *text, struct err *err) {
    if (!text || utf8_valid_size(span_of(text)) == strlen(text)) return 0;
    return err_set(err, EINVAL, "the text around a schema is not UTF-8");
}

static struct span copy_literal(struct grammar *grammar, const char *text) {
    struct span span = span_of(text ? text : "");
    return (struct span){arena_copy(&grammar->arena, span), span.size};
}

static int add_branch(struct grammar *grammar, const char *prefix, json_t *schema,
                      struct err *err) {
    json_t *any_object = json_pack("{ss}", "type", "object");
    const struct rule *value = schema_compile(schema ? schema : any_object, &grammar->arena, err);
    json_decref(any_object);
    if (!value) return -1;
    struct answer *answer = &grammar->answer;
    answer->branches[answer->n_branches++] =
        (struct answer_branch){copy_literal(grammar, prefix), value};
    return 0;
}

static int add_calls(struct grammar *grammar, json_t *functions, struct err *err) {
    const size_t most = ARRAY_SIZE(grammar->answer.branches);
    if (json_object_size(functions) > most)
        return err_set(err, EINVAL, "a call can be forced among at most %zu functions", most);
    const char *name;
    json_t *schema;
    json_object_foreach(functions, name, schema) {
        char *header = xasprintf(
            BYTE_CHANNEL "commentary to=functions.%s " BYTE_CONSTRAIN "json" BYTE_MESSAGE, name);
        int status = add_branch(grammar, header, schema, err);
        free(header);
        if (status < 0) return err_wrap(err, "%.100s", name);
    }
    return 0;
}

static int compile(struct grammar *grammar, const struct grammar_spec *spec, struct err *err) {
    if (check_literal(spec->prefix, err) < 0 || check_literal(spec->suffix, err) < 0) return -1;
    grammar->answer.reasoning = spec->reasoning;
    grammar->answer.suffix = copy_literal(grammar, spec->suffix);
    if (spec->reasoning != GRAMMAR_REASONING_CHANNELS)
        return add_branch(grammar, spec->prefix, spec->schema, err);
    if (spec->functions) return add_calls(grammar, spec->functions, err);
    return add_branch(grammar, BYTE_CHANNEL "final" BYTE_MESSAGE, spec->schema, err);
}

struct grammar *grammar_new(const struct grammar_spec *spec, struct err *err) {
    struct grammar *grammar = xcalloc(1, sizeof *grammar);
    if (compile(grammar, spec, err) == 0) return grammar;
    grammar_free(grammar);
    return NULL;
}

void grammar_free(struct grammar *grammar) {
    if (!grammar) return;
    arena_fini(&grammar->arena);
    free(grammar);
}

static int compare_entries(const void *a, const void *b) {
    return literals_compare(&((const struct entry *)a)->rest, &((const struct entry *)b)->rest);
}

/* Takes sorted entries that hold whole tokens, and leaves each with what the last did not have. */
static void share_beginnings(struct grammar_vocab *vocab) {
    struct span last = span_of("");
    char *end = vocab->rests;
    for (uint32_t i = 0; i < vocab->n_entries; i++) {
        struct entry *entry = &vocab->entries[i];
        struct span text = entry->rest;
        size_t n = 0;
        while (n < min_u64(last.size, text.size) && last.data[n] == text.data[n]) n++;
        entry->n_shared = n;
        entry->rest = (struct span){memcpy(end, text.data + n, text.size - n), text.size - n};
        end += entry->rest.size;
        last = text;
    }
}

static bool has_marker_byte(struct span text) {
    for (size_t i = 0; i < text.size; i++)
        if ((uint8_t)text.data[i] >= MARKER_BYTES) return true;
    return false;
}

struct grammar_vocab *grammar_vocab_new(const struct tokenizer *tokenizer) {
    struct grammar_vocab *vocab = xcalloc(1, sizeof *vocab);
    int32_t n_tokens = tokenizer_n_tokens(tokenizer);
    size_t n_bytes = 0;
    vocab->tokenizer = tokenizer;
    vocab->entries = xcalloc(n_tokens, sizeof *vocab->entries);
    for (int32_t token = 0; token < n_tokens; token++) {
        struct span piece = tokenizer_piece(tokenizer, token);
        if (piece.size == 0 || has_marker_byte(piece) || tokenizer_is_end(tokenizer, token) ||
            tokenizer_marker(tokenizer, token) != MARKER_NONE) {
            LIST_PUSH(&vocab->others, token);
            continue;
        }
        vocab->entries[vocab->n_entries++] = (struct entry){token, 0, piece};
        vocab->longest = max_u64(vocab->longest, piece.size);
        n_bytes += piece.size;
    }
    qsort(vocab->entries, vocab->n_entries, sizeof *vocab->entries, compare_entries);
    vocab->rests = xcalloc(n_bytes + 1, 1);
    share_beginnings(vocab);
    return vocab;
}

void grammar_vocab_free(struct grammar_vocab *vocab) {
    if (!vocab) return;
    buffer_fini(&vocab->others);
    free(vocab->rests);
    free(vocab->entries);
    free(vocab);
}

struct grammar_state *grammar_state_new(const struct grammar *grammar,
                                        const struct grammar_vocab *vocab) {
    struct grammar_state *state = xcalloc(1, sizeof *state);
    state->vocab = vocab;
    state->place = matcher_init(&state->matcher, &grammar->answer);
    state->trail = xcalloc(vocab->longest + 1, sizeof *state->trail);
    return state;
}

void grammar_state_free(struct grammar_state *state) {
    if (!state) return;
    matcher_fini(&state->matcher);
    free(state->trail);
    free(state);
}

static uint32_t place_after(struct grammar_state *state, int32_t token) {
    const struct tokenizer *tokenizer = state->vocab->tokenizer;
    struct matcher *matcher = &state->matcher;
    if (matcher_is_full(matcher)) state->place = matcher_forget(matcher, state->place);
    uint32_t place = state->place;
    if (tokenizer_is_end(tokenizer, token)) return grammar_may_end(state) ? place : MATCHER_NOWHERE;
    enum marker marker = tokenizer_marker(tokenizer, token);
    if (marker != MARKER_NONE) return matcher_move(matcher, place, MARKER_BYTES + marker);

    struct span text = tokenizer_piece(tokenizer, token);
    if (has_marker_byte(text)) return MATCHER_NOWHERE;
    if (text.size == 0) {
        text = tokenizer_spelling(tokenizer, token);
        if (text.size == 0 || !matcher_expects(matcher, place, text)) return MATCHER_NOWHERE;
    }
    for (size_t i = 0; i < text.size && place != MATCHER_NOWHERE; i++)
        place = matcher_move(matcher, place, text.data[i]);
    return place;
}

bool grammar_allows(struct grammar_state *state, int32_t token) {
    return place_after(state, token) != MATCHER_NOWHERE;
}

int grammar_accept(struct grammar_state *state, int32_t token, struct err *err) {
    uint32_t place = place_after(state, token);
    if (place == MATCHER_NOWHERE)
        return err_set(err, EINVAL, "the schema does not allow token %d here", token);
    state->place = place;
    return 0;
}

bool grammar_may_end(struct grammar_state *state) {
    return matcher_is_whole(&state->matcher, state->place);
}

/* Carries the trail on from its first `from` bytes, and returns how far it then gets in all. */
static uint32_t extend_trail(struct grammar_state *state, uint32_t from, struct span bytes) {
    uint32_t place = state->trail[from];
    for (size_t i = 0; i < bytes.size; i++) {
        place = matcher_move(&state->matcher, place, bytes.data[i]);
        if (place == MATCHER_NOWHERE) break;
        state->trail[++from] = place;
    }
    return from;
}

/* Brings the trail, which is good for `n_good` bytes, to the entry that comes next. */
static uint32_t follow_entry(struct grammar_state *state, const struct entry *entry,
                             uint32_t n_good) {
    if (entry->n_shared > n_good) return n_good; /* it has the byte that was refused */
    if (!matcher_is_full(&state->matcher)) return extend_trail(state, entry->n_shared, entry->rest);
    state->trail[0] = state->place = matcher_forget(&state->matcher, state->place);
    return extend_trail(state, 0, tokenizer_piece(state->vocab->tokenizer, entry->token));
}

static uint32_t apply(float *logits, uint32_t n_logits, uint32_t token, bool allowed) {
    if (token >= n_logits) return 0;
    if (!allowed) logits[token] = -INFINITY;
    return allowed;
}

uint32_t grammar_mask(struct grammar_state *state, float *logits, uint32_t n_logits) {
    const struct grammar_vocab *vocab = state->vocab;
    uint32_t n_allowed = 0, n_good = 0;
    state->trail[0] = state->place;
    for (uint32_t i = 0; i < vocab->n_entries; i++) {
        const struct entry *entry = &vocab->entries[i];
        n_good = follow_entry(state, entry, n_good);
        n_allowed +=
            apply(logits, n_logits, entry->token, n_good == entry->n_shared + entry->rest.size);
    }
    for (size_t i = 0; i < LIST_COUNT(&vocab->others, int32_t); i++) {
        int32_t token = LIST_ITEMS(&vocab->others, int32_t)[i];
        n_allowed += apply(logits, n_logits, token, grammar_allows(state, token));
    }
    for (uint32_t token = tokenizer_n_tokens(vocab->tokenizer); token < n_logits; token++)
        logits[token] = -INFINITY;
    return n_allowed;
}
