#include "frontend/sequence.h"

#include <stdlib.h>

#include "shared/util.h"

struct sequence {
    struct client *client;
    struct sampler *sampler;
    uint32_t id;
    int32_t last_node; /* of the chain that the next step commits, or WORK_ROOT */
    struct client_call call;

    /* A step brings back the best n_top logits, or if that is 0, the whole row. */
    uint32_t n_top;
    struct work_top *top;
    float *row;

    uint32_t n_logprobs;
    struct logprob *logprobs;
};

struct sequence *sequence_new(struct client *client, const struct sampler_params *params,
                              uint32_t n_logprobs, struct err *err) {
    uint32_t n_vocab = client_model(client)->n_vocab;
    struct sampler *sampler = sampler_new(params, n_vocab, err);
    if (!sampler) return NULL;
    struct sequence *sequence = xcalloc(1, sizeof *sequence);
    sequence->client = client;
    sequence->sampler = sampler;
    sequence->n_logprobs = n_logprobs;
    sequence->logprobs = xcalloc(n_logprobs, sizeof *sequence->logprobs);

    uint32_t n_candidates = sampler_n_candidates(sampler);
    if (n_candidates == 0 || n_logprobs > WORK_MAX_TOP) {
        sequence->row = xcalloc(n_vocab, sizeof *sequence->row);
    } else {
        sequence->n_top = (uint32_t)max_u64(n_candidates, n_logprobs);
        sequence->top =
            xcalloc(1, sizeof *sequence->top + sequence->n_top * sizeof *sequence->top->best);
    }
    return sequence;
}

void sequence_free(struct sequence *sequence) {
    if (!sequence) return;
    client_abandon(sequence->client, &sequence->call);
    free(sequence->top);
    free(sequence->row);
    free(sequence->logprobs);
    sampler_free(sequence->sampler);
    free(sequence);
}

int sequence_open(struct sequence *sequence, const int32_t *prompt, uint32_t n_tokens,
                  uint32_t *n_cached, struct err *err) {
    if (client_open(sequence->client, prompt, n_tokens, &sequence->id, n_cached, err) < 0)
        return -1;
    sequence->last_node = WORK_ROOT;
    for (uint32_t i = 0; i < *n_cached; i++) sampler_accept(sequence->sampler, prompt[i]);
    return 0;
}

int sequence_close(struct sequence *sequence, struct err *err) {
    return client_close(sequence->client, sequence->id, err);
}

int sequence_feed(struct sequence *sequence, const int32_t *tokens, uint32_t n_tokens,
                  const struct client_progress *progress, struct err *err) {
    struct work_node *nodes = xcalloc(n_tokens, sizeof *nodes);
    client_chain(nodes, tokens, n_tokens);
    int32_t last_node = (int32_t)n_tokens - 1;
    struct client_step step = {
        .sequence = sequence->id,
        .commit = sequence->last_node,
        .nodes = nodes,
        .n_nodes = n_tokens,
        .n_keep = 1,
        .rows = &last_node,
        .n_rows = 1,
        .n_top = sequence->n_top,
        .logits = sequence->row,
    };
    if (sequence->top) {
        step.top = sequence->top->best;
        step.log_sums = sequence->n_logprobs ? &sequence->top->log_sum_exp : NULL;
    }
    sequence->call.progress = progress ? *progress : (struct client_progress){0};
    int status = client_submit_step(sequence->client, &sequence->call, &step, err);
    free(nodes);
    if (status < 0) return -1;
    sequence->last_node = last_node;
    for (uint32_t i = 0; i < n_tokens; i++) sampler_accept(sequence->sampler, tokens[i]);
    return 0;
}

static int find_logprobs(struct sequence *sequence, struct err *err) {
    uint32_t count = sequence->n_logprobs, n_vocab = client_model(sequence->client)->n_vocab;
    if (count == 0) return 0;
    if (sequence->top) return logprobs_from_top(sequence->top, count, sequence->logprobs, err);
    return logprobs_from_row(sequence->row, n_vocab, count, sequence->logprobs, err);
}

int sequence_sample(struct sequence *sequence, int32_t *token, struct err *err) {
    if (client_wait(sequence->client, &sequence->call, err) < 0 || find_logprobs(sequence, err) < 0)
        return -1;
    if (sequence->row) return sampler_pick_row(sequence->sampler, sequence->row, token, err);
    return sampler_pick_top(sequence->sampler, sequence->top->best, sequence->n_top, token, err);
}

const struct logprob *sequence_logprobs(const struct sequence *sequence) {
    return sequence->logprobs;
}
