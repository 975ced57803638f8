/* Takes the generations in turn, as far as the client has calls for them. Who gets room in the KV
 * cache is the worker's business. */
#include <stdlib.h>

#include "frontend/engine/generation/internal.h"
#include "shared/util.h"

#define CONGESTION_RETRY_NS UINT64_C(10000000) /* in case the calls in flight are not ours */

enum { REST_TURNS = 4 }; /* of the loop: enough to accept, read and answer an HTTP request */

#define FOR_EACH(g, generator)                                                                     \
    for (struct generation * (g) = TAILQ_FIRST(&(generator)->generations); (g);                    \
         (g) = TAILQ_NEXT(g, link))

static void sweep(struct generator *generator) {
    for (struct generation *g = TAILQ_FIRST(&generator->generations), *next; g; g = next) {
        next = TAILQ_NEXT(g, link);
        if (!g->is_reported || g->phase != PHASE_WAITING) continue;
        TAILQ_REMOVE(&generator->generations, g, link);
        generation_free(g);
    }
}

/* One that is paused makes no calls, so it keeps nobody out. */
static void open_in_order(struct generator *generator) {
    uint32_t n_calling = 0;
    FOR_EACH(g, generator) n_calling += g->phase != PHASE_WAITING && !g->is_paused;
    FOR_EACH(g, generator) {
        if (generator->is_congested || n_calling >= generator->max_running) return;
        if (g->phase != PHASE_WAITING || g->is_over || g->is_paused) continue;
        generation_open(g);
        n_calling++;
        if (g->is_over) generator_wake(generator);
    }
}

static void schedule(void *context);

void generator_wake_at(struct generator *generator, uint64_t time_ns) {
    client_set_alarm(generator->client, time_ns, schedule, generator);
}

static void schedule(void *context) {
    struct generator *generator = context;
    generator->is_congested = false;
    if (++generator->n_quiet_turns >= REST_TURNS && now_ns() >= generator->rested_ns)
        generator->slow_ns = 0;
    FOR_EACH(g, generator) generation_advance(g);
    sweep(generator);
    open_in_order(generator);
    if (generator->is_congested) generator_wake_at(generator, now_ns() + CONGESTION_RETRY_NS);
}

void generator_wake(struct generator *generator) {
    generator_wake_at(generator, now_ns());
}

void generator_add(struct generator *generator, struct generation *generation) {
    struct generation *before = TAILQ_LAST(&generator->generations, generation_list);
    while (before && before->request.is_background && !generation->request.is_background)
        before = TAILQ_PREV(before, generation_list, link);
    if (before)
        TAILQ_INSERT_AFTER(&generator->generations, before, generation, link);
    else
        TAILQ_INSERT_HEAD(&generator->generations, generation, link);
    generator_wake(generator);
}

struct generator *generator_new(struct client *client, const struct tokenizer *tokenizer) {
    struct generator *generator = xcalloc(1, sizeof *generator);
    *generator = (struct generator){
        .client = client,
        .tokenizer = tokenizer,
        .vocab_lock = PTHREAD_MUTEX_INITIALIZER,
        .max_running = GENERATOR_MAX_RUNNING,
    };
    TAILQ_INIT(&generator->generations);
    generator_set_speculation(generator, (struct spec_settings){0});
    return generator;
}

void generator_free(struct generator *generator) {
    if (!generator) return;
    for (struct generation *g = TAILQ_FIRST(&generator->generations), *next; g; g = next) {
        next = TAILQ_NEXT(g, link);
        generation_free(g);
    }
    client_clear_alarm(generator->client);
    if (generator->grammar_vocab) grammar_vocab_free(generator->grammar_vocab);
    free(generator);
}

void generator_prepare_for_grammars(struct generator *generator) {
    pthread_mutex_lock(&generator->vocab_lock);
    if (!generator->grammar_vocab)
        generator->grammar_vocab = grammar_vocab_new(generator->tokenizer);
    pthread_mutex_unlock(&generator->vocab_lock);
}

void generator_set_speculation(struct generator *generator, struct spec_settings settings) {
    speculator_init(&generator->speculator, client_model(generator->client), settings);
}

void generator_store_acceptance(const struct generator *generator) {
    uint64_t pair_id = client_model(generator->client)->draft_pair_id;
    if (pair_id) acceptance_store(pair_id, generator->speculator.acceptance);
}

void generator_set_max_running(struct generator *generator, uint32_t max_running) {
    generator->max_running = max_running;
}

struct generator_load generator_load(const struct generator *generator) {
    struct generator_load load = {.n_preemptions = generator->n_preemptions};
    FOR_EACH(g, generator) {
        if (g->phase != PHASE_WAITING && (g->is_over || !g->call.is_waiting))
            load.n_running++;
        else if (!g->is_over)
            load.n_waiting++;
    }
    return load;
}
