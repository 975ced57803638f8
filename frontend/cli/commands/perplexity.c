/* `ntx perplexity`, by the method of llama.cpp's llama-perplexity, so that the two compare: the
 * text is cut into chunks of one context, each starts afresh, and its second half is scored. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/commands/commands.h"
#include "frontend/cli/output.h"
#include "frontend/cli/setup.h"
#include "frontend/engine/logits.h"
#include "frontend/text/input.h"
#include "shared/util.h"

/* Tokens in a step. Each step costs a pass, and the worker keeps a hidden state for each token. */
enum { STEP_TOKENS = 1024 };

struct perplexity {
    struct client *client;
    struct tokens text;
    int32_t bos; /* replaces each chunk's first token, unless it is TOKEN_NONE */
    uint32_t chunk_size, n_chunks;

    uint32_t max_rows;
    float *logits; /* [max_rows][n_vocab] */

    uint64_t n_scored;
    double loss_sum, loss_square_sum; /* a token's loss is its negative log-probability */
};

static int tokenize(struct perplexity *job, const char *text, size_t size, struct err *err) {
    struct gguf *header = client_read_header(job->client, err);
    struct tokenizer *tokenizer =
        header ? model_new_tokenizer(header, client_model(job->client), err) : NULL;
    gguf_free(header);
    if (!tokenizer) return -1;
    /* Like llama.cpp, drop the file's last newline and take control tokens' names as text. */
    if (size > 0 && text[size - 1] == '\n') size--;
    int status = tokenizer_encode(tokenizer, text, size, TOKENIZE_ADD_BOS, &job->text, err);
    job->bos = tokenizer_adds_bos(tokenizer) ? tokenizer_bos(tokenizer) : TOKEN_NONE;
    tokenizer_free(tokenizer);
    return status;
}

static int divide(struct perplexity *job, const struct options *options, struct err *err) {
    job->chunk_size = (uint32_t)integer_or(options->chunk_size, DEFAULT_PERPLEXITY_CTX);
    char need[48];
    snprintf(need, sizeof need, "a chunk has %u tokens", job->chunk_size);
    if (setup_check_context(job->client, options, job->chunk_size, need, err) < 0) return -1;
    size_t n_chunks = job->text.count / job->chunk_size;
    if (n_chunks < 2)
        return err_set(err, EINVAL,
                       "the text has %zu tokens, but two chunks of %u need %u; give "
                       "a longer text or a smaller -c",
                       job->text.count, job->chunk_size, 2 * job->chunk_size);
    int64_t most = integer_or(options->chunks, -1);
    job->n_chunks = (uint32_t)(most < 0 ? n_chunks : min_u64(n_chunks, (uint64_t)most));
    return 0;
}

/* Scores tokens[node + 1] by the logits of each pending node from `first` to `end`. */
static int score_nodes(struct perplexity *job, uint32_t sequence, const int32_t *tokens,
                       uint32_t first, uint32_t end, struct err *err) {
    uint32_t n_vocab = client_model(job->client)->n_vocab;
    int32_t rows[STEP_TOKENS];
    struct client_step step = {
        .sequence = sequence, .commit = WORK_NO_COMMIT, .rows = rows, .logits = job->logits};
    for (; first < end; first += step.n_rows) {
        step.n_rows = (uint32_t)min_u64(end - first, job->max_rows);
        for (uint32_t i = 0; i < step.n_rows; i++) rows[i] = (int32_t)(first + i);
        if (client_step(job->client, &step, NULL, err) < 0) return -1;
        for (uint32_t i = 0; i < step.n_rows; i++) {
            const float *row = job->logits + (size_t)i * n_vocab;
            double loss = logits_log_sum_exp(row, n_vocab) - row[tokens[first + i + 1]];
            job->loss_sum += loss;
            job->loss_square_sum += loss * loss;
            job->n_scored++;
        }
    }
    return 0;
}

static int score_chunk(struct perplexity *job, uint32_t chunk, const struct client_progress *bar,
                       struct err *err) {
    int32_t *tokens = job->text.ids + (size_t)chunk * job->chunk_size;
    if (job->bos != TOKEN_NONE) tokens[0] = job->bos;
    struct work_node nodes[STEP_TOKENS];
    struct client_step step = {.commit = WORK_ROOT, .nodes = nodes};
    uint32_t n_cached; /* none, of one token */
    if (client_open(job->client, tokens, 1, &step.sequence, &n_cached, err) < 0) return -1;

    /* The chunk's last token is predicted, but predicts nothing. */
    uint32_t n_inputs = job->chunk_size - 1, first_scored = job->chunk_size / 2;
    for (uint32_t at = 0; at < n_inputs; at += step.n_nodes) {
        step.n_nodes = (uint32_t)min_u64(n_inputs - at, STEP_TOKENS);
        uint32_t n_unscored = (uint32_t)min_u64(sub_or_zero(first_scored, at), step.n_nodes);
        step.n_keep = step.n_nodes - n_unscored;
        client_chain(nodes, tokens + at, step.n_nodes);
        if (client_step(job->client, &step, NULL, err) < 0 ||
            score_nodes(job, step.sequence, tokens + at, n_unscored, step.n_nodes, err) < 0)
            return -1;
        step.commit = (int32_t)step.n_nodes - 1;
        bar->report(bar->context, (uint64_t)chunk * job->chunk_size + at + step.n_nodes + 1,
                    (uint64_t)job->n_chunks * job->chunk_size);
    }
    return client_close(job->client, step.sequence, err);
}

static int score(struct perplexity *job, struct session *session, struct err *err) {
    job->max_rows = (uint32_t)min_u64(client_max_rows(job->client, 0, 0), STEP_TOKENS);
    job->logits = xcalloc(job->max_rows, client_model(job->client)->n_vocab * sizeof(float));
    const struct client_progress *bar = session_begin_progress(
        session, "scoring", PROGRESS_TOKENS, (uint64_t)job->n_chunks * job->chunk_size);
    int status = 0;
    for (uint32_t chunk = 0; status == 0 && chunk < job->n_chunks; chunk++) {
        /* If another frontend takes its room, the chunk starts again. */
        const struct perplexity before = *job;
        while ((status = score_chunk(job, chunk, bar, err)) < 0 && err->code == ESTALE)
            *job = before;
        if (status == 0)
            log_debug("after chunk %u: %.4f", chunk + 1,
                      exp(job->loss_sum / (double)job->n_scored));
    }
    session_end_progress(session);
    return status;
}

static int report(const struct perplexity *job, const struct options *options, struct err *err) {
    double count = (double)job->n_scored, mean = job->loss_sum / count;
    double perplexity = exp(mean);
    double variance = fmax(job->loss_square_sum / count - mean * mean, 0);
    double error = perplexity * sqrt(variance / (count - 1));
    if (is_given(options->json))
        return output_json(json_pack("{s:o,s:o,s:I,s:I}", "perplexity",
                                     output_json_number(perplexity), "standard_error",
                                     output_json_number(error), "chunks", (json_int_t)job->n_chunks,
                                     "scored_tokens", (json_int_t)job->n_scored),
                           err);
    printf("perplexity %.4f +/- %.5f (%u chunks of %u tokens)\n", perplexity, error, job->n_chunks,
           job->chunk_size);
    return output_flush(err);
}

int command_perplexity(struct session *session, const struct options *options, struct err *err) {
    size_t size;
    char *text = prompt_read(options->file.text, &size, err);
    if (!text) return -1;
    struct perplexity job = {.client = session_connect(session, options, err)};
    int status = job.client ? tokenize(&job, text, size, err) : -1;
    free(text);
    if (status == 0) status = divide(&job, options, err);
    if (status == 0) status = session_await(session, err);
    if (status == 0) status = score(&job, session, err);
    if (status == 0) status = report(&job, options, err);
    free(job.logits);
    tokens_fini(&job.text);
    return status;
}
