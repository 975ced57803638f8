/* Where tokens are generated: many generations at once, on one client, sharing the worker's passes.
 *
 * Nothing here blocks but generation_wait. All progress is made, and every callback runs, inside
 * client_dispatch, so any event loop that watches client_poll_fd drives it. A callback may start,
 * cancel, abandon, pause or resume any generation, but may not wait or free the generator.
 *
 * Generations start in order of arrival. If the KV cache fills, the worker evicts the youngest,
 * which go on later from where they were. Their callers see only a delay. */
#ifndef NTX_FRONTEND_ENGINE_GENERATION_GENERATE_H
#define NTX_FRONTEND_ENGINE_GENERATION_GENERATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/engine/client.h"
#include "frontend/engine/logits.h"
#include "frontend/engine/sampler.h"
#include "frontend/engine/speculation/settings.h"
#include "frontend/text/span.h"
#include "frontend/text/tokenizer/tokenizer.h"
#include "shared/err.h"

enum {
    GENERATOR_MAX_RUNNING = WORK_MAX_IN_FLIGHT - 8, /* the client's other calls are its owner's */
    GENERATOR_PAGE_TOKENS = 64,                     /* the worker's unit of the KV cache */
};

#define GENERATION_NO_LIMIT UINT32_MAX

struct grammar;
struct reply;

/* All that it points to is valid only during the callback. */
struct generation_token {
    int32_t id;
    /* The text that has now become certain: valid UTF-8, perhaps empty, perhaps with NULs, and
     * perhaps in part from earlier tokens. An end token adds none, and a reply takes it all. */
    struct span text;

    /* With `want_logprobs`: as the model gave them, before any sampler or grammar. */
    double logprob;
    const struct logprob *top; /* the likeliest first */
    uint32_t n_top;
};

enum generation_reason {
    GENERATION_STOP,         /* an end token or a stop string */
    GENERATION_LENGTH,       /* max_tokens */
    GENERATION_CONTEXT_FULL, /* the prompt and the answer fill the context */
    GENERATION_CANCELLED,
    GENERATION_FAILED,
};

struct generation_end {
    enum generation_reason reason;
    struct err err;   /* if it failed */
    struct span text; /* what was still held back; valid only during the callback */
    int stop;         /* which of the request's stop strings ended it, or -1 */

    uint32_t n_prompt, n_cached; /* the worker already held n_cached of the prompt's tokens */
    uint32_t n_generated;        /* with any end token */
    uint32_t n_passes;           /* of the target, after the first token */
    uint32_t n_preemptions;
    bool had_drafter;

    /* From the start to the prompt's first step, from there to the first token, and from there to
     * the last. Each is 0 if it never finished. */
    uint64_t queue_ns, prefill_ns, decode_ns;
};

/* Start from {0}. All that it points to is copied, but for the grammar, reply and context. */
struct generation_request {
    const int32_t *prompt;
    size_t n_prompt;     /* at least 1, and less than the context's size */
    uint32_t max_tokens; /* or GENERATION_NO_LIMIT; 0 only reads the prompt */
    struct sampler_params sampling;
    const char *const *stops;
    size_t n_stops;
    const struct tokens *stop_tokens; /* or NULL: they end it as the tokenizer's end tokens do */
    uint32_t min_tokens;              /* nothing but a limit ends it before so many */

    bool want_logprobs;
    uint32_t n_top_logprobs; /* more than the vocabulary means all of it */

    /* Or NULL. It must live as long as the handle is valid; on_end may free it. */
    const struct grammar *grammar;
    /* For a chat, or NULL. It is given the answer, so that on_token and on_end can take its deltas,
     * and decides where stop strings apply and which tokens are due. It must live as long as the
     * grammar. */
    struct reply *reply;

    /* As for WORK_OPEN: who may share the prompt's prefixes, and where the next may part from it.
     */
    uint64_t salt;
    const uint32_t *marks;
    uint32_t n_marks; /* at most WORK_MAX_MARKS */

    /* Yields to other frontends' generations, and to those of this generator that are not. */
    bool is_background;
    /* The last token, which is never fed to the model, need not fit the context. */
    bool may_overhang;

    /* Each is optional. on_prefill counts the prompt's tokens that were not cached, from 0 on.
     * on_token returns whether to go on: false is generation_cancel. on_end runs exactly once,
     * unless the generation is abandoned, and the handle is invalid from then on. */
    void (*on_prefill)(void *context, uint64_t done, uint64_t total);
    /* With this, the whole prompt is computed, whatever is cached, and each of its tokens but the
     * first is reported with its log-probabilities. */
    void (*on_prompt_token)(void *context, const struct generation_token *token);
    bool (*on_token)(void *context, const struct generation_token *token);
    void (*on_end)(void *context, const struct generation_end *end);
    void *context;
};

struct generator;
struct generation;

/* A client has at most one generator. The client and the tokenizer must outlive it. Without a
 * tokenizer there is no text, no end token and no grammar. */
struct generator *generator_new(struct client *client, const struct tokenizer *tokenizer);

/* Any thread may call this, to spare the first generation with a grammar tens of milliseconds. */
void generator_prepare_for_grammars(struct generator *generator);

/* In place of the default settings, while every generation has ended. It forgets what was learnt.
 */
void generator_set_speculation(struct generator *generator, struct spec_settings settings);

/* Keeps for later commands how well the worker's draft has guessed. Call it once, at the end. */
void generator_store_acceptance(const struct generator *generator);

/* In place of GENERATOR_MAX_RUNNING: from 1 to WORK_MAX_IN_FLIGHT. */
void generator_set_max_running(struct generator *generator, uint32_t max_running);

/* Drops what is left without callbacks. The worker keeps their sequences until we disconnect. */
void generator_free(struct generator *generator);

struct generator_load {
    uint32_t n_waiting; /* for a call, or on the worker for room */
    uint32_t n_running; /* with a sequence on the worker, be it paused or closing */
    uint64_t n_preemptions;
};
struct generator_load generator_load(const struct generator *generator);

/* Queues a generation; the caller limits how many. Fails only for a fault in the request, which it
 * names: E2BIG if the prompt leaves no room in the context. Runs no callback. */
struct generation *generation_start(struct generator *generator,
                                    const struct generation_request *request, struct err *err);

/* Stops its work. No more tokens come, and on_end follows soon, but not within this call. */
void generation_cancel(struct generation *generation);

/* The same, but no callback runs again, and the handle is invalid at once. */
void generation_abandon(struct generation *generation);

/* For a slow reader: no token comes between the two. A paused generation soon counts as stalled,
 * and gives up its room if another needs it. Either may be repeated. */
void generation_pause(struct generation *generation);
void generation_resume(struct generation *generation);

/* Runs the client's waiter until on_end has run, and fails if the generation does. If the waiter
 * fails, that is the result, and the generation ends at once as cancelled. Either way the handle is
 * invalid afterwards. `end` may be NULL; it gets what on_end got, less the text. A generation
 * that is waited for may be cancelled, but not abandoned. */
int generation_wait(struct generation *generation, struct generation_end *end, struct err *err);

#endif
