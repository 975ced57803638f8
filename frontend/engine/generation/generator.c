/* Which generations have a sequence. The KV cache is shared with other frontends and nobody knows
 * how long an answer will be, so admission is a guess, and preemption puts a wrong guess right.
 * The oldest generation never yields to a younger one, and any one fits the cache alone: so the
 * oldest always finishes. */
#include <stdlib.h>
#include <unistd.h>

#include "frontend/engine/generation/internal.h"
#include "shared/util.h"

enum { HEADROOM_TOKENS = 128 }; /* how much further a generation is expected to go */

#define MS_NS UINT64_C(1000000)
#define LEAST_BACKOFF_NS (10 * MS_NS)
#define MOST_BACKOFF_NS (500 * MS_NS)
#define CONGESTION_RETRY_NS (10 * MS_NS) /* in case the calls in flight are not ours */
#define PAUSE_GRACE_NS (2000 * MS_NS)    /* other frontends cannot ask for a paused one's room */

#define FOR_EACH(g, generator)                                                                     \
    for (struct generation * (g) = TAILQ_FIRST(&(generator)->generations); (g);                    \
         (g) = TAILQ_NEXT(g, link))

static bool keeps_sequence(const struct generation *g) {
    return g->phase != PHASE_WAITING && !g->is_over && !g->is_yielding;
}

/* Its room will be free once the step in flight is back. */
static bool is_about_to_close(const struct generation *g) {
    return g->phase != PHASE_WAITING && g->phase != PHASE_CLOSING && !keeps_sequence(g);
}

static bool is_any_about_to_close(const struct generator *generator) {
    FOR_EACH(g, generator) {
        if (is_about_to_close(g)) return true;
    }
    return false;
}

static uint64_t cache_pages(const struct generator *generator) {
    return div_up(client_model(generator->client)->kv_tokens, GENERATOR_PAGE_TOKENS);
}

static uint64_t expected_pages(const struct generation *g) {
    /* The last token is never fed. */
    uint64_t n_more = sub_or_zero(g->request.max_tokens - g->end.n_generated, 1);
    return div_up(g->tokens.count + min_u64(n_more, HEADROOM_TOKENS), GENERATOR_PAGE_TOKENS);
}

/* Preemption */

/* The youngest that is paused, else the youngest. */
static struct generation *find_victim(const struct generator *generator) {
    struct generation *victim = NULL;
    FOR_EACH(g, generator) {
        if (keeps_sequence(g) && (!victim || g->is_paused || !victim->is_paused)) victim = g;
    }
    return victim;
}

static bool do_ours_overflow(const struct generator *generator) {
    uint64_t n_pages = 0;
    FOR_EACH(g, generator) {
        if (g->phase != PHASE_WAITING) n_pages += div_up(g->tokens.count, GENERATOR_PAGE_TOKENS);
    }
    return n_pages > cache_pages(generator);
}

/* The delay is random, so that two frontends which collided do not collide again. */
static void back_off(struct generator *generator) {
    uint64_t now = now_ns();
    if (now < generator->admit_ns) return;
    uint64_t backoff_ns = max_u64(2 * generator->backoff_ns, LEAST_BACKOFF_NS);
    generator->backoff_ns = min_u64(backoff_ns, MOST_BACKOFF_NS);
    generator->admit_ns =
        now + generator->backoff_ns + (uint64_t)nrand48(generator->random) % generator->backoff_ns;
}

static void end_backoff(struct generator *generator) {
    generator->admit_ns = generator->backoff_ns = 0;
}

void generator_make_room(struct generator *generator, struct generation *needy) {
    struct generation *victim = needy;
    /* A background sequence may have lost its pages, unless it grew and our own fill the cache. */
    bool is_lost = needy->request.is_background &&
                   (needy->n_held == needy->tokens.count || !do_ours_overflow(generator));
    if (needy->phase != PHASE_WAITING && !is_lost) {
        if (needy->n_closes != generator->n_closes) return; /* there may be room by now */
        needy->phase = PHASE_STALLED;
        if (is_any_about_to_close(generator)) return;
        victim = find_victim(generator);
    }
    generation_preempt(victim);
    back_off(generator);
}

/* The schedule */

static void advance_all(struct generator *generator) {
    uint64_t now = now_ns();
    FOR_EACH(g, generator) {
        if (g->is_paused && keeps_sequence(g) && now >= g->pause_ns + PAUSE_GRACE_NS)
            generation_preempt(g);
        generation_advance(g);
    }
    if (is_any_about_to_close(generator)) return;
    FOR_EACH(g, generator) {
        if (g->phase != PHASE_STALLED) continue;
        g->phase = PHASE_TO_STEP;
        generation_advance(g);
    }
}

static void sweep(struct generator *generator) {
    for (struct generation *g = TAILQ_FIRST(&generator->generations), *next; g; g = next) {
        next = TAILQ_NEXT(g, link);
        if (!g->is_reported || g->phase != PHASE_WAITING) continue;
        if (g->prefill_start_ns) end_backoff(generator); /* it has left room */
        TAILQ_REMOVE(&generator->generations, g, link);
        generation_free(g);
    }
}

static bool gives_way_to(const struct generation *g, const struct generation *newcomer) {
    return g->is_paused || (g->request.is_background && !newcomer->request.is_background);
}

static bool is_likely_to_fit(const struct generator *generator, const struct generation *newcomer) {
    uint64_t n_pages = 0;
    FOR_EACH(g, generator) {
        if (keeps_sequence(g) && !gives_way_to(g, newcomer)) n_pages += expected_pages(g);
    }
    return n_pages == 0 || n_pages + expected_pages(newcomer) <= cache_pages(generator);
}

/* Returns whether those behind it may be tried. */
static bool admit(struct generator *generator, struct generation *g) {
    if (generator->is_congested || !is_likely_to_fit(generator, g)) return false;
    if (generator_load(generator).n_running >= generator->max_running) {
        struct generation *victim = find_victim(generator);
        if (victim && gives_way_to(victim, g) && !is_any_about_to_close(generator))
            generation_preempt(victim);
        return false;
    }
    generation_open(g);
    if (g->is_over) generator_wake(generator);
    return true;
}

static void admit_in_order(struct generator *generator) {
    FOR_EACH(g, generator) {
        if (g->is_over || g->is_paused) continue;
        if (g->is_yielding) return; /* it keeps its place in the queue */
        if (g->phase == PHASE_WAITING && !admit(generator, g)) return;
    }
}

static void schedule(void *context);

void generator_wake_at(struct generator *generator, uint64_t time_ns) {
    client_set_alarm(generator->client, time_ns, schedule, generator);
}

static void schedule(void *context) {
    struct generator *generator = context;
    generator->is_congested = false;
    generator->schedule_ns = now_ns();
    advance_all(generator);
    sweep(generator);
    uint64_t now = now_ns();
    if (now >= generator->admit_ns)
        admit_in_order(generator);
    else
        generator_wake_at(generator, generator->admit_ns);
    if (generator->is_congested) generator_wake_at(generator, now + CONGESTION_RETRY_NS);
    FOR_EACH(g, generator) {
        if (g->is_paused && keeps_sequence(g))
            generator_wake_at(generator, g->pause_ns + PAUSE_GRACE_NS);
    }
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
        .max_running = GENERATOR_MAX_RUNNING,
        .random = {(unsigned short)now_ns(), (unsigned short)getpid()},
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

void generator_set_speculation(struct generator *generator, struct spec_settings settings) {
    speculator_init(&generator->speculator, client_model(generator->client), settings);
}

void generator_set_max_running(struct generator *generator, uint32_t max_running) {
    generator->max_running = max_running;
}

struct generator_load generator_load(const struct generator *generator) {
    struct generator_load load = {.n_preemptions = generator->n_preemptions};
    FOR_EACH(g, generator) {
        if (g->phase != PHASE_WAITING)
            load.n_running++;
        else if (!g->is_over)
            load.n_waiting++;
    }
    return load;
}
