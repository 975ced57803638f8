#include "frontend/text/grammar/grammar.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "frontend/text/grammar/matcher.h"
#include "shared/util.h"

enum {
    MAX_WAITING_BYTES = 64 << 10, /* of a graph that is kept until it is needed */
    /* For one token. A step takes about 50 ns, and no plain schema needs a fifth of these. */
    MAX_STEPS = 1 << 20,
    NO_TEXT = 0xFE, /* stands for any byte that UTF-8 never has, which only free text takes */
};

struct grammar {
    grammar_builder *build;
    void *context;
    const struct tokens *markers;
    struct graph *graph; /* without nodes until it is needed */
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
    const struct grammar *grammar;
    const struct grammar_vocab *vocab;
    struct matcher matcher; /* its graph is NULL until the first token */
    uint32_t place;
    uint32_t *trail; /* while masking, the place after each byte of a token */
};

bool grammar_is_marker(const struct tokens *markers, const struct tokenizer *tokenizer,
                       int32_t token) {
    if (!tokenizer_is_special(tokenizer, token)) return false;
    struct span name = tokenizer_spelling(tokenizer, token);
    for (size_t i = 0; i < markers->count; i++)
        if (span_equals(tokenizer_spelling(tokenizer, markers->ids[i]), name)) return true;
    return false;
}

static int build_graph(const struct grammar *grammar, struct err *err) {
    graph_init(grammar->graph);
    return grammar->build(grammar->graph, grammar->context, err);
}

struct grammar *grammar_new(grammar_builder *build, void *context, const struct tokens *markers,
                            struct err *err) {
    struct grammar *grammar = xcalloc(1, sizeof *grammar);
    struct graph *graph = xcalloc(1, sizeof *graph);
    *grammar = (struct grammar){build, context, markers, graph};
    if (build_graph(grammar, err) < 0) {
        grammar_free(grammar);
        return NULL;
    }
    if (graph->arena.size_bytes + graph->edges.size > MAX_WAITING_BYTES) graph_fini(graph);
    return grammar;
}

void grammar_free(struct grammar *grammar) {
    if (!grammar) return;
    graph_fini(grammar->graph);
    free(grammar->graph);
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
    state->grammar = grammar;
    state->vocab = vocab;
    return state;
}

void grammar_state_free(struct grammar_state *state) {
    if (!state) return;
    matcher_fini(&state->matcher);
    free(state->trail);
    free(state);
}

static void prepare(struct grammar_state *state) {
    struct graph *graph = state->grammar->graph;
    if (!state->matcher.graph) {
        struct err ignored; /* it has been built once */
        if (graph->nodes.size == 0) build_graph(state->grammar, &ignored);
        state->place = matcher_init(&state->matcher, graph);
        state->trail = xcalloc(state->vocab->longest + 1, sizeof *state->trail);
    }
    if (matcher_is_full(&state->matcher))
        state->place = matcher_forget(&state->matcher, state->place);
}

static bool is_spent(const struct grammar_state *state) {
    return state->matcher.n_steps > MAX_STEPS;
}

static uint32_t place_after(struct grammar_state *state, int32_t token) {
    const struct tokenizer *tokenizer = state->vocab->tokenizer;
    struct matcher *matcher = &state->matcher;
    prepare(state);
    uint32_t place = state->place;
    bool is_marker = grammar_is_marker(state->grammar->markers, tokenizer, token);
    struct span text = (is_marker ? tokenizer_spelling : tokenizer_piece)(tokenizer, token);
    bool is_end = tokenizer_is_end(tokenizer, token);
    if (is_end || text.size == 0) {
        bool is_free = (uint32_t)token < tokenizer_n_tokens(tokenizer) &&
                       matcher_move(matcher, place, NO_TEXT) != MATCHER_NOWHERE;
        return (is_end || is_free) && matcher_is_whole(matcher, place) ? place : MATCHER_NOWHERE;
    }
    if (is_marker) place = matcher_move(matcher, place, GRAMMAR_MARKER);
    for (size_t i = 0; i < text.size && place != MATCHER_NOWHERE; i++) {
        uint8_t byte = text.data[i];
        place = matcher_move(matcher, place, byte == GRAMMAR_MARKER ? NO_TEXT : byte);
    }
    return place;
}

bool grammar_allows(struct grammar_state *state, int32_t token) {
    return !is_spent(state) && place_after(state, token) != MATCHER_NOWHERE;
}

int grammar_accept(struct grammar_state *state, int32_t token, struct err *err) {
    uint32_t place = place_after(state, token);
    if (place == MATCHER_NOWHERE)
        return err_set(err, EINVAL, "the schema does not allow token %d here", token);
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

int grammar_mask(struct grammar_state *state, float *logits, uint32_t n_logits, struct err *err) {
    const struct grammar_vocab *vocab = state->vocab;
    uint32_t n_allowed = 0, n_good = 0;
    prepare(state);
    state->trail[0] = state->place;
    for (uint32_t i = 0; i < vocab->n_entries && !is_spent(state); i++) {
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
    if (is_spent(state))
        return err_set(err, EINVAL,
                       "the schema takes more than the limit of %d steps to choose one token; give "
                       "it fewer alternatives that begin alike",
                       MAX_STEPS);
    if (n_allowed > 0) return 0;
    return err_set(err, EDOM, "the model has no token for what the schema needs next");
}
