#include "frontend/text/grammar/grammar.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "frontend/text/grammar/matcher.h"
#include "frontend/text/grammar/sets.h"
#include "shared/util.h"

/* Stands for any byte that UTF-8 never has, which only free text takes. */
enum { NO_TEXT = 0xFE };

struct grammar {
    struct graph graph;
    const struct tokens *markers;
};

struct grammar_entry {
    int32_t token;
    uint32_t n_shared; /* the bytes at its start that the entry before has too */
    struct span rest;  /* the others */
};

/* Sorted by their bytes, the tokens are a trie laid flat: each goes on from a part of the last. */
struct grammar_vocab {
    const struct tokenizer *tokenizer;
    struct grammar_entry *entries;
    char *rests; /* end to end, so that a mask reads memory in order */
    uint32_t n_entries, longest;
    struct buffer others; /* of int32_t: the tokens that are not in the trie */
};

struct grammar_state {
    const struct grammar *grammar;
    const struct grammar_vocab *vocab;
    struct matcher matcher;
    uint32_t place;
    struct sets sets;
    struct buffer bytes; /* of the token at hand, as the matcher reads it */
    uint32_t *trail;     /* while masking, the place after each byte of a token */
};

bool grammar_is_marker(const struct tokens *markers, const struct tokenizer *tokenizer,
                       int32_t token) {
    if (!tokenizer_is_special(tokenizer, token)) return false;
    struct span name = tokenizer_spelling(tokenizer, token);
    for (size_t i = 0; i < markers->count; i++)
        if (span_equals(tokenizer_spelling(tokenizer, markers->ids[i]), name)) return true;
    return false;
}

struct grammar *grammar_new(const struct graph *graph, const struct tokens *markers) {
    struct grammar *grammar = xcalloc(1, sizeof *grammar);
    *grammar = (struct grammar){*graph, markers};
    return grammar;
}

void grammar_free(struct grammar *grammar) {
    if (!grammar) return;
    graph_fini(&grammar->graph);
    free(grammar);
}

static int compare_entries(const void *a, const void *b) {
    return literals_compare(&((const struct grammar_entry *)a)->rest,
                            &((const struct grammar_entry *)b)->rest);
}

/* Takes sorted entries that hold whole tokens, and leaves each with what the last did not have. */
static void share_beginnings(struct grammar_vocab *vocab) {
    struct span last = span_of("");
    char *end = vocab->rests;
    for (uint32_t i = 0; i < vocab->n_entries; i++) {
        struct grammar_entry *entry = &vocab->entries[i];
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
    return memchr(text.data, GRAMMAR_MARKER, text.size) != NULL;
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
            tokenizer_is_special(tokenizer, token)) {
            LIST_PUSH(&vocab->others, token);
            continue;
        }
        vocab->entries[vocab->n_entries++] = (struct grammar_entry){token, 0, piece};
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
    state->grammar = grammar;
    state->vocab = vocab;
    state->place = matcher_init(&state->matcher, &grammar->graph);
    state->trail = xcalloc(vocab->longest + 1, sizeof *state->trail);
    return state;
}

void grammar_state_free(struct grammar_state *state) {
    if (!state) return;
    matcher_fini(&state->matcher);
    sets_fini(&state->sets);
    buffer_fini(&state->bytes);
    free(state->trail);
    free(state);
}

static struct span read_token(struct grammar_state *state, int32_t token) {
    const struct tokenizer *tokenizer = state->vocab->tokenizer;
    bool is_marker = grammar_is_marker(state->grammar->markers, tokenizer, token);
    struct span text = (is_marker ? tokenizer_spelling : tokenizer_piece)(tokenizer, token);
    state->bytes.size = 0;
    if (tokenizer_is_end(tokenizer, token)) return span_of("");
    if (is_marker) buffer_push(&state->bytes, (char)GRAMMAR_MARKER);
    for (size_t i = 0; i < text.size; i++)
        buffer_push(&state->bytes,
                    (uint8_t)text.data[i] == GRAMMAR_MARKER ? (char)NO_TEXT : text.data[i]);
    return buffer_span(&state->bytes);
}

static bool sets_take(struct grammar_state *state, struct span bytes) {
    return !state->matcher.graph->may_have_sets ||
           sets_allow(&state->sets, &state->matcher, state->place, bytes);
}

/* Leaves the token in `state->bytes`. */
static uint32_t place_after(struct grammar_state *state, int32_t token) {
    const struct tokenizer *tokenizer = state->vocab->tokenizer;
    struct matcher *matcher = &state->matcher;
    if (matcher_is_full(matcher)) state->place = matcher_forget(matcher, state->place);
    uint32_t place = state->place;
    struct span bytes = read_token(state, token);
    if (bytes.size == 0) {
        bool may_come = tokenizer_is_end(tokenizer, token) ||
                        ((uint32_t)token < tokenizer_n_tokens(tokenizer) &&
                         matcher_move(matcher, place, NO_TEXT) != MATCHER_NOWHERE);
        return may_come && matcher_is_whole(matcher, place) ? place : MATCHER_NOWHERE;
    }
    for (size_t i = 0; i < bytes.size && place != MATCHER_NOWHERE; i++)
        place = matcher_move(matcher, place, bytes.data[i]);
    return place != MATCHER_NOWHERE && sets_take(state, bytes) ? place : MATCHER_NOWHERE;
}

bool grammar_allows(struct grammar_state *state, int32_t token) {
    return !matcher_is_spent(&state->matcher) && place_after(state, token) != MATCHER_NOWHERE;
}

int grammar_accept(struct grammar_state *state, int32_t token, struct err *err) {
    uint32_t place = place_after(state, token);
    if (place == MATCHER_NOWHERE)
        return err_set(err, EINVAL, "the schema does not allow token %d here", token);
    if (state->matcher.graph->may_have_sets)
        sets_accept(&state->sets, &state->matcher, state->place, buffer_span(&state->bytes));
    state->place = place;
    state->matcher.n_steps = 0;
    return 0;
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
static uint32_t follow_entry(struct grammar_state *state, const struct grammar_entry *entry,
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

int grammar_mask(struct grammar_state *state, float *logits, uint32_t n_logits, struct err *err) {
    const struct grammar_vocab *vocab = state->vocab;
    uint32_t n_allowed = 0, n_good = 0;
    state->trail[0] = state->place;
    for (uint32_t i = 0; i < vocab->n_entries && !matcher_is_spent(&state->matcher); i++) {
        const struct grammar_entry *entry = &vocab->entries[i];
        n_good = follow_entry(state, entry, n_good);
        bool is_allowed = n_good == entry->n_shared + entry->rest.size;
        if (is_allowed && state->matcher.graph->may_have_sets)
            is_allowed = sets_take(state, tokenizer_piece(vocab->tokenizer, entry->token));
        n_allowed += apply(logits, n_logits, entry->token, is_allowed);
    }
    for (size_t i = 0; i < LIST_COUNT(&vocab->others, int32_t); i++) {
        int32_t token = LIST_ITEMS(&vocab->others, int32_t)[i];
        n_allowed += apply(logits, n_logits, token, grammar_allows(state, token));
    }
    for (uint32_t token = tokenizer_n_tokens(vocab->tokenizer); token < n_logits; token++)
        logits[token] = -INFINITY;
    if (matcher_is_spent(&state->matcher))
        return err_set(err, EINVAL,
                       "the schema takes more than the limit of %d steps to choose one token; give "
                       "it fewer alternatives that begin alike",
                       MATCHER_MAX_STEPS);
    if (n_allowed > 0) return 0;
    return err_set(err, EDOM, "the model has no token for what the schema needs next");
}
