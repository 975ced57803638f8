#include "frontend/text/tokenizer/merge.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { NO_MERGE = 0 }; /* a rank; of the others, the lowest joins first */

struct merge_rules {
    const struct vocab *vocab;
    /* SentencePiece: one for each token. Others: one for each byte of the spellings, that of
     * the merge whose right half starts there. So one look-up by spelling finds either. */
    uint32_t *ranks;
    int32_t byte_tokens[256]; /* SentencePiece's alphabet spells with these what has no token */
};

/* A run of the word, in a list that ends with an empty symbol. */
struct symbol {
    uint32_t start, previous, next;
    uint32_t rank; /* of joining it with the next */
};

struct merger {
    const struct merge_rules *rules;
    struct span word;
    struct symbol *symbols;
    size_t max_symbols;
    uint64_t *heap; /* rank << 32 | symbol, least first; stale once the symbol's rank differs */
    size_t heap_size, heap_capacity;
};

/* Falls as the score rises. Floats of one sign are ordered as their bits are. */
static uint32_t rank_of_score(float score) {
    if (score == 0) score = 0; /* -0 */
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return score < 0 ? bits : INT32_MAX - bits;
}

static int rank_by_scores(struct merge_rules *rules, const struct gguf *gguf, struct err *err) {
    const char *key = VOCAB_KEY("scores");
    struct gguf_array column;
    int found = vocab_get_column(rules->vocab, gguf, key, GGUF_F32, &column, err);
    if (found < 0) return -1;

    rules->ranks = xcalloc(rules->vocab->n_tokens, sizeof *rules->ranks);
    for (uint32_t i = 0; i < rules->vocab->n_tokens; i++) {
        float score = 0;
        if (found) memcpy(&score, column.data + i * sizeof score, sizeof score);
        if (isnan(score)) return err_set(err, EINVAL, "%s is NaN for token %u", key, i);
        rules->ranks[i] = rank_of_score(score);
    }
    return 0;
}

static int add_merge(struct merge_rules *rules, struct span merge, uint32_t rank,
                     struct buffer *joined, struct err *err) {
    const char *space = merge.size > 2 ? memchr(merge.data + 1, ' ', merge.size - 2) : NULL;
    if (!space) return err_set(err, EINVAL, "not two tokens with a space between them");
    size_t left_size = (size_t)(space - merge.data);

    joined->size = 0;
    buffer_append(joined, span_slice(merge, 0, left_size));
    buffer_append(joined, span_slice(merge, left_size + 1, merge.size));
    int32_t token = vocab_find(rules->vocab, buffer_span(joined));
    if (token == TOKEN_NONE) return err_set(err, EINVAL, "what it makes is not a token");

    uint32_t *slot = &rules->ranks[rules->vocab->spellings.starts[token] + left_size];
    if (*slot == NO_MERGE) *slot = rank;
    return 0;
}

static int rank_by_merges(struct merge_rules *rules, const struct gguf *gguf, struct err *err) {
    const char *key = VOCAB_KEY("merges");
    struct gguf_array rest;
    int found = gguf_get_array(gguf, key, GGUF_STRING, &rest, err);
    if (found < 0) return -1;
    if (!found) return err_set(err, EINVAL, "%s is missing; convert the model again", key);

    rules->ranks = xcalloc(rules->vocab->spellings.bytes.size, sizeof *rules->ranks);
    struct buffer joined = {0};
    int status = 0;
    for (uint32_t i = 0, count = (uint32_t)rest.count; i < count && status == 0; i++) {
        struct gguf_str merge = gguf_next_str(&rest);
        if (add_merge(rules, (struct span){merge.data, merge.size}, i + 1, &joined, err) < 0)
            status = err_wrap(err, "%s, entry %u (\"%.*s\")", key, i, QUOTED(merge));
    }
    buffer_fini(&joined);
    return status;
}

static int32_t find_byte_token(const struct vocab *vocab, uint8_t byte) {
    char name[sizeof "<0x00>"];
    snprintf(name, sizeof name, "<0x%02X>", byte);
    int32_t token = vocab_find(vocab, span_of(name));
    return token != TOKEN_NONE ? token : vocab_find(vocab, (struct span){(const char *)&byte, 1});
}

struct merge_rules *merge_rules_new(const struct vocab *vocab, const struct gguf *gguf,
                                    struct err *err) {
    struct merge_rules *rules = xcalloc(1, sizeof *rules);
    rules->vocab = vocab;
    bool scored = vocab->model == VOCAB_SENTENCEPIECE;
    bool has_bytes = vocab->alphabet == ALPHABET_SENTENCEPIECE;
    for (size_t byte = 0; byte < ARRAY_SIZE(rules->byte_tokens); byte++)
        rules->byte_tokens[byte] = has_bytes ? find_byte_token(vocab, (uint8_t)byte) : TOKEN_NONE;
    if ((scored ? rank_by_scores : rank_by_merges)(rules, gguf, err) == 0) return rules;
    merge_rules_free(rules);
    return NULL;
}

void merge_rules_free(struct merge_rules *rules) {
    if (!rules) return;
    free(rules->ranks);
    free(rules);
}

static uint32_t rank_of_pair(const struct merge_rules *rules, struct span pair, size_t left_size) {
    const struct vocab *vocab = rules->vocab;
    int32_t token = vocab_find(vocab, pair);
    if (token == TOKEN_NONE) return NO_MERGE;
    if (vocab->model == VOCAB_SENTENCEPIECE) return rules->ranks[token];
    return rules->ranks[vocab->spellings.starts[token] + left_size];
}

/* Puts `entry` in the hole at `at`, or above it. */
static void heap_place(uint64_t *heap, size_t at, uint64_t entry) {
    for (; at > 0 && entry < heap[(at - 1) / 2]; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static void heap_push(struct merger *merger, uint64_t entry) {
    if (merger->heap_size == merger->heap_capacity) {
        merger->heap_capacity = max_u64(64, 2 * merger->heap_capacity);
        merger->heap = xrealloc(merger->heap, merger->heap_capacity, sizeof *merger->heap);
    }
    heap_place(merger->heap, merger->heap_size++, entry);
}

/* The hole sinks all the way before the last entry fills it: one comparison a level, no branch. */
static uint64_t heap_pop(struct merger *merger) {
    uint64_t *heap = merger->heap, least = heap[0];
    size_t size = --merger->heap_size, hole = 0;
    for (size_t child = 1; child < size; child = 2 * hole + 1) {
        child += heap[child + 1] < heap[child];
        heap[hole] = heap[child];
        hole = child;
    }
    heap_place(heap, hole, heap[size]);
    return least;
}

static void rank_with_next(struct merger *merger, uint32_t index) {
    struct symbol *left = &merger->symbols[index], *right = &merger->symbols[left->next];
    left->rank = NO_MERGE;
    if (right->start == merger->word.size) return;
    struct span pair = span_slice(merger->word, left->start, merger->symbols[right->next].start);
    left->rank = rank_of_pair(merger->rules, pair, right->start - left->start);
}

/* The best pair of all beats both its neighbours, so only such pairs need be in the heap. That
 * keeps it tiny in a long run of one character. */
static void offer(struct merger *merger, uint32_t index) {
    const struct symbol *symbol = &merger->symbols[index];
    if (symbol->rank == NO_MERGE) return;
    uint32_t before = index > 0 ? merger->symbols[symbol->previous].rank : NO_MERGE;
    uint32_t after = merger->symbols[symbol->next].rank;
    if (before != NO_MERGE && before <= symbol->rank) return;
    if (after != NO_MERGE && after < symbol->rank) return;
    heap_push(merger, (uint64_t)symbol->rank << 32 | index);
}

static void start_from_characters(struct merger *merger, struct span word) {
    if (merger->max_symbols <= word.size) {
        merger->max_symbols = word.size + 1;
        merger->symbols = xrealloc(merger->symbols, merger->max_symbols, sizeof *merger->symbols);
    }
    merger->word = word;
    uint32_t count = 0;
    for (uint32_t at = 0;; at += utf8_decode(word, at).size, count++) {
        merger->symbols[count] = (struct symbol){at, count - 1, count + 1, NO_MERGE};
        if (at == word.size) break;
    }
    for (uint32_t i = 0; i < count; i++) rank_with_next(merger, i);
    for (uint32_t i = 0; i < count; i++) offer(merger, i);
}

/* Two ranks change, and with them the standing of the pair on either side. */
static void join_with_next(struct merger *merger, uint32_t index) {
    struct symbol *left = &merger->symbols[index], *right = &merger->symbols[left->next];
    right->rank = NO_MERGE;
    left->next = right->next;
    merger->symbols[left->next].previous = index;
    rank_with_next(merger, index);
    if (index > 0) {
        rank_with_next(merger, left->previous);
        if (left->previous > 0) offer(merger, merger->symbols[left->previous].previous);
        offer(merger, left->previous);
    }
    offer(merger, index);
    offer(merger, left->next);
}

static int fail_on_byte(enum alphabet alphabet, struct span spelling, struct err *err) {
    struct buffer bytes = {0};
    alphabet_read(alphabet, spelling, &bytes);
    uint8_t byte = (uint8_t)bytes.data[0];
    buffer_fini(&bytes);
    return err_set(err, EILSEQ, "the vocabulary has no token for the byte 0x%02X", byte);
}

static int emit_symbol(const struct merge_rules *rules, struct span spelling, struct tokens *tokens,
                       struct err *err) {
    int32_t token = vocab_find(rules->vocab, spelling);
    if (token != TOKEN_NONE) {
        tokens_push(tokens, token);
        return 0;
    }
    for (size_t i = 0; i < spelling.size; i++) {
        token = rules->byte_tokens[(uint8_t)spelling.data[i]];
        if (token == TOKEN_NONE)
            return fail_on_byte(rules->vocab->alphabet, span_slice(spelling, i, spelling.size),
                                err);
        tokens_push(tokens, token);
    }
    return 0;
}

int merger_run(struct merger *merger, struct span word, struct tokens *tokens, struct err *err) {
    start_from_characters(merger, word);
    const struct symbol *symbols = merger->symbols;
    while (merger->heap_size > 0) {
        uint64_t entry = heap_pop(merger);
        uint32_t index = (uint32_t)entry;
        if (symbols[index].rank == entry >> 32) join_with_next(merger, index);
    }
    for (const struct symbol *s = symbols; s->start < word.size; s = &symbols[s->next]) {
        struct span spelling = span_slice(word, s->start, symbols[s->next].start);
        if (emit_symbol(merger->rules, spelling, tokens, err) < 0) return -1;
    }
    return 0;
}

struct merger *merger_new(const struct merge_rules *rules) {
    struct merger *merger = xcalloc(1, sizeof *merger);
    merger->rules = rules;
    return merger;
}

void merger_free(struct merger *merger) {
    if (!merger) return;
    free(merger->heap);
    free(merger->symbols);
    free(merger);
}
