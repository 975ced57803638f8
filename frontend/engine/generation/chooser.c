#include "frontend/engine/generation/chooser.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

/* Candidates asked for beyond the sampler's, to make up for those that a grammar refuses. */
enum { SPARE_CANDIDATES = 128 };

struct chooser {
    struct sampler *sampler;
    bool has_grammar;
    struct grammar_state *grammar; /* from chooser_begin to chooser_retire; else NULL */
    uint32_t n_vocab;
    int32_t forced; /* or TOKEN_NONE */

    /* A step brings back the best n_top logits of some nodes, or if wants_row, all of one's. */
    bool wants_row;
    uint32_t n_top; /* 0 if no number of candidates would do */
    uint32_t n_nodes;
    int32_t nodes[CHOOSER_MAX_ROWS];
    double log_sums[CHOOSER_MAX_ROWS];
    struct work_candidate *tops; /* [CHOOSER_MAX_ROWS][n_top] */
    struct work_top *top;        /* one of those rows */
    float *row;                  /* made when first needed */

    bool want_logprobs;
    uint32_t n_logprobs;
    struct logprob *logprobs;
};

static uint32_t count_top(const struct chooser *chooser) {
    uint64_t count = sampler_n_candidates(chooser->sampler);
    if (count == 0 || chooser->n_logprobs > WORK_MAX_TOP) return 0;
    if (chooser->has_grammar) count += SPARE_CANDIDATES;
    count = max_u64(count, chooser->n_logprobs);
    return (uint32_t)min_u64(count, min_u64(WORK_MAX_TOP, chooser->n_vocab));
}

struct chooser *chooser_new(const struct generation_request *request, uint32_t n_vocab,
                            struct err *err) {
    struct sampler *sampler = sampler_new(&request->sampling, n_vocab, err);
    if (!sampler) return NULL;

    struct chooser *chooser = xcalloc(1, sizeof *chooser);
    chooser->sampler = sampler;
    chooser->n_vocab = n_vocab;
    chooser->forced = TOKEN_NONE;
    chooser->has_grammar = request->grammar != NULL;
    if (request->want_logprobs) {
        chooser->want_logprobs = true;
        chooser->n_logprobs = (uint32_t)min_u64(request->n_top_logprobs, n_vocab);
        chooser->logprobs = xcalloc(chooser->n_logprobs, sizeof *chooser->logprobs);
    }
    chooser->n_top = count_top(chooser);
    chooser->wants_row = chooser->n_top == 0;
    chooser->top = xcalloc(1, sizeof *chooser->top + chooser->n_top * sizeof *chooser->top->best);
    chooser->tops = xcalloc((size_t)CHOOSER_MAX_ROWS * chooser->n_top, sizeof *chooser->tops);
    return chooser;
}

void chooser_begin(struct chooser *chooser, const struct tokens *prompt,
                   const struct grammar *grammar, const struct grammar_vocab *vocab) {
    for (size_t i = 0; i < prompt->count; i++) sampler_accept(chooser->sampler, prompt->ids[i]);
    if (grammar) chooser->grammar = grammar_state_new(grammar, vocab);
}

void chooser_retire(struct chooser *chooser) {
    if (chooser->grammar) grammar_state_free(chooser->grammar);
    chooser->grammar = NULL;
}

void chooser_free(struct chooser *chooser) {
    if (!chooser) return;
    chooser_retire(chooser);
    free(chooser->logprobs);
    free(chooser->row);
    free(chooser->top);
    free(chooser->tops);
    sampler_free(chooser->sampler);
    free(chooser);
}

const struct sampler *chooser_sampler(const struct chooser *chooser) {
    return chooser->sampler;
}

void chooser_force(struct chooser *chooser, int32_t token) {
    chooser->forced = token;
    chooser->wants_row = true; /* for its log-probability */
    chooser->n_nodes = 0;
}

void chooser_aim(struct chooser *chooser, struct client_step *step) {
    if (chooser->wants_row) {
        chooser->n_nodes = 0;
        step->n_rows = 1;
        if (!chooser->row) chooser->row = xcalloc(chooser->n_vocab, sizeof *chooser->row);
        step->logits = chooser->row;
        return;
    }
    chooser->n_nodes = step->n_rows;
    memcpy(chooser->nodes, step->rows, step->n_rows * sizeof *step->rows);
    step->n_top = chooser->n_top;
    step->top = chooser->tops;
    step->log_sums = chooser->want_logprobs ? chooser->log_sums : NULL;
}

static size_t find_row(const struct chooser *chooser, int32_t node) {
    size_t row = 0;
    while (row < chooser->n_nodes && chooser->nodes[row] != node) row++;
    return row;
}

bool chooser_has_row(const struct chooser *chooser, int32_t node) {
    return find_row(chooser, node) < chooser->n_nodes;
}

/* The best that the grammar allows of the whole row are the best that it allows of the top, as long
 * as there are enough of those. */
static uint32_t keep_allowed(struct chooser *chooser, struct work_candidate *allowed,
                             uint32_t n_needed) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < chooser->n_top && count < n_needed; i++) {
        struct work_candidate candidate = chooser->top->best[i];
        if (!chooser->grammar || grammar_allows(chooser->grammar, candidate.token))
            allowed[count++] = candidate;
    }
    return count;
}

static int choose_from_top(struct chooser *chooser, size_t row, struct generation_token *token,
                           struct err *err) {
    chooser->top->log_sum_exp = chooser->log_sums[row];
    memcpy(chooser->top->best, chooser->tops + row * chooser->n_top,
           chooser->n_top * sizeof *chooser->tops);
    struct work_candidate allowed[WORK_MAX_TOP];
    uint32_t count = sampler_n_candidates(chooser->sampler);
    if (keep_allowed(chooser, allowed, count) < count) return 0;
    if (sampler_pick_top(chooser->sampler, allowed, count, &token->id, err) < 0) return -1;
    if (!chooser->want_logprobs) return 1;
    for (uint32_t i = 0; i < count; i++)
        if (allowed[i].token == token->id)
            token->logprob = allowed[i].logit - chooser->top->log_sum_exp;
    if (logprobs_from_top(chooser->top, chooser->n_logprobs, chooser->logprobs, err) < 0) return -1;
    return 1;
}

static int pick_from_row(struct chooser *chooser, int32_t *token, struct err *err) {
    *token = chooser->forced;
    chooser->forced = TOKEN_NONE;
    if (*token != TOKEN_NONE) return 0;
    if (chooser->grammar && grammar_mask(chooser->grammar, chooser->row, chooser->n_vocab, err) < 0)
        return -1;
    return sampler_pick_row(chooser->sampler, chooser->row, token, err);
}

static int choose_from_row(struct chooser *chooser, struct generation_token *token,
                           struct err *err) {
    float *row = chooser->row;
    double log_sum_exp = chooser->want_logprobs ? logits_log_sum_exp(row, chooser->n_vocab) : 0;
    if (chooser->n_logprobs &&
        logprobs_from_row(row, chooser->n_vocab, chooser->n_logprobs, chooser->logprobs, err) < 0)
        return -1;
    if (pick_from_row(chooser, &token->id, err) < 0) return -1;
    if (chooser->want_logprobs) token->logprob = row[token->id] - log_sum_exp;
    return 1;
}

int chooser_choose(struct chooser *chooser, int32_t node, struct generation_token *token,
                   struct err *err) {
    *token = (struct generation_token){.top = chooser->logprobs, .n_top = chooser->n_logprobs};
    int status = chooser->wants_row ? choose_from_row(chooser, token, err)
                                    : choose_from_top(chooser, find_row(chooser, node), token, err);
    chooser->wants_row = status == 0 || chooser->n_top == 0;
    if (status <= 0) return status;
    sampler_accept(chooser->sampler, token->id);
    return chooser->grammar && grammar_accept(chooser->grammar, token->id, err) < 0 ? -1 : 1;
}
