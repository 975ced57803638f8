#include "frontend/cli/commands/setup.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/random.h>

#include "shared/util.h"

struct tokenizer *setup_tokenizer(const struct client *client, const struct gguf *header,
                                  struct err *err) {
    const struct work_model *model = client_model(client);
    struct tokenizer *tokenizer = tokenizer_new(header, err);
    /* The other way round is common: models pad their matrices with tokens that have no text. */
    if (tokenizer && tokenizer_n_tokens(tokenizer) > model->n_vocab) {
        err_format(err, EINVAL, "its vocabulary has %u tokens, but its weights only %u",
                   tokenizer_n_tokens(tokenizer), model->n_vocab);
        tokenizer_free(tokenizer);
        tokenizer = NULL;
    }
    if (!tokenizer) err_prefix(err, "%s", model->source_name);
    return tokenizer;
}

/* Small enough to type back in. */
static uint64_t random_seed(void) {
    uint32_t seed;
    return getrandom(&seed, sizeof seed, GRND_NONBLOCK) == sizeof seed ? seed : (uint32_t)now_ns();
}

static void override(float *value, struct setting setting) {
    if (is_given(setting)) *value = (float)setting.real;
}

int setup_sampling(const struct options *options, const struct gguf *header,
                   struct sampler_params *params, struct err *err) {
    *params = sampler_defaults();
    if (sampler_params_from_gguf(params, header, err) < 0) return -1;
    override(&params->temperature, options->temperature);
    override(&params->top_p, options->top_p);
    override(&params->min_p, options->min_p);
    override(&params->repeat_penalty, options->repeat_penalty);
    params->top_k = (uint32_t)integer_or(options->top_k, params->top_k);
    int64_t seed = integer_or(options->seed, -1);
    params->seed = seed < 0 ? random_seed() : (uint64_t)seed;
    log_debug("sampling with --temp %g --top-k %u --top-p %g --min-p %g --repeat-penalty %g "
              "--seed %" PRIu64,
              params->temperature, params->top_k, params->top_p, params->min_p,
              params->repeat_penalty, params->seed);
    return 0;
}

int setup_check_context(const struct client *client, const struct options *options,
                        uint64_t n_tokens, const char *need, struct err *err) {
    uint32_t ctx_size = client_model(client)->ctx_size;
    if (n_tokens <= ctx_size) return 0;
    if (n_tokens > WORK_MAX_CTX)
        return err_set(err, E2BIG, "%s, but the context holds %u, and can hold at most %d", need,
                       ctx_size, WORK_MAX_CTX);
    return err_set(err, E2BIG, "%s, but the context holds %u; %s -c %" PRIu64 " or more", need,
                   ctx_size, is_given(options->worker) ? "give" : "restart `ntx up` with",
                   n_tokens);
}
