#include "frontend/engine/generation/scorer.h"

#include <stdlib.h>

#include "shared/util.h"

enum {
    CHUNK_TOKENS = 512,    /* a pass */
    STEP_LOGITS = 1 << 20, /* an eighth of the channel's arena, and a few milliseconds of exp */
};

struct scorer {
    const struct tokens *prompt;
    uint32_t n_vocab, n_top, next;
    struct logprob *top;

    /* Of the latest step. Node 0 is the token at chunk_start, and row i scores token first + i. */
    uint32_t chunk_start, n_fed, first, n_rows;
    struct work_node nodes[CHUNK_TOKENS];
    int32_t rows[CHUNK_TOKENS];
    float *logits; /* [n_rows][n_vocab] */
};

struct scorer *scorer_new(const struct tokens *prompt, uint32_t n_vocab, uint32_t n_top) {
    struct scorer *scorer = xcalloc(1, sizeof *scorer);
    scorer->prompt = prompt;
    scorer->n_vocab = n_vocab;
    scorer->n_top = (uint32_t)min_u64(n_top, n_vocab);
    scorer->top = xcalloc(scorer->n_top + 1, sizeof *scorer->top);
    scorer->next = 1;
    return scorer;
}

void scorer_free(struct scorer *scorer) {
    if (!scorer) return;
    free(scorer->logits);
    free(scorer->top);
    free(scorer);
}

uint32_t scorer_next(const struct scorer *scorer) {
    return scorer->next;
}

void scorer_aim(struct scorer *scorer, uint32_t n_held, struct client_step *step) {
    uint32_t n_prompt = (uint32_t)scorer->prompt->count;
    scorer->n_fed = 0;
    if (scorer->next > n_held) { /* the sequence lacks the token that predicts the next */
        scorer->chunk_start = n_held;
        scorer->n_fed = (uint32_t)min_u64(n_prompt - n_held, CHUNK_TOKENS);
        client_chain(scorer->nodes, scorer->prompt->ids + n_held, scorer->n_fed);
    } else {
        step->commit = WORK_NO_COMMIT;
    }
    uint32_t end = (uint32_t)min_u64(n_held + scorer->n_fed + 1, n_prompt);
    uint64_t most_rows = min_u64(div_up(STEP_LOGITS, scorer->n_vocab), CHUNK_TOKENS);
    scorer->first = scorer->next;
    scorer->n_rows = (uint32_t)min_u64(sub_or_zero(end, scorer->next), most_rows);
    for (uint32_t i = 0; i < scorer->n_rows; i++)
        scorer->rows[i] = (int32_t)(scorer->first + i - 1 - scorer->chunk_start);
    if (!scorer->logits) scorer->logits = xcalloc(most_rows * scorer->n_vocab, sizeof(float));

    step->nodes = scorer->nodes;
    step->n_nodes = step->n_keep = scorer->n_fed;
    step->rows = scorer->rows;
    step->n_rows = scorer->n_rows;
    step->logits = scorer->logits;
}

void scorer_withdraw(struct scorer *scorer) {
    free(scorer->logits);
    scorer->logits = NULL;
}

uint32_t scorer_n_fed(const struct scorer *scorer) {
    return scorer->n_fed;
}

int scorer_take(struct scorer *scorer, struct generation_token *token, struct err *err) {
    if (scorer->next == scorer->first + scorer->n_rows) return 0;
    const float *row = scorer->logits + (size_t)(scorer->next - scorer->first) * scorer->n_vocab;
    if (scorer->n_top &&
        logprobs_from_row(row, scorer->n_vocab, scorer->n_top, scorer->top, err) < 0)
        return -1;
    int32_t id = scorer->prompt->ids[scorer->next++];
    *token = (struct generation_token){
        .id = id,
        .text = span_of(""),
        .logprob = row[id] - logits_log_sum_exp(row, scorer->n_vocab),
        .top = scorer->top,
        .n_top = scorer->n_top,
    };
    return 1;
}
