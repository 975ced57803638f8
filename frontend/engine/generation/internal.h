/* What the generator's two halves share. generation.c takes one generation through its calls to
 * the worker, and generator.c takes them in turn.
 *
 * The public functions only set flags and wake the generator, and only its schedule frees a
 * generation. That is what lets a callback do anything to any of them. */
#ifndef NTX_FRONTEND_ENGINE_GENERATION_INTERNAL_H
#define NTX_FRONTEND_ENGINE_GENERATION_INTERNAL_H

#include <pthread.h>
#include <sys/queue.h>

#include "frontend/engine/generation/chooser.h"
#include "frontend/engine/generation/generate.h"
#include "frontend/engine/generation/scorer.h"
#include "frontend/engine/speculation/speculation.h"
#include "frontend/text/stream.h"

enum phase {
    PHASE_WAITING,   /* it has no sequence */
    PHASE_OPENING,   /* a call is in flight */
    PHASE_TO_STEP,   /* the next step is yet to be submitted */
    PHASE_DRAFTING,  /* a call of the speculation's is in flight, on the way to that step */
    PHASE_RELEASING, /* the same, but it must not be cancelled */
    PHASE_STEPPING,  /* a call is in flight */
    PHASE_TO_CHOOSE,
    PHASE_SETTLING, /* a call is in flight, which commits before the close */
    PHASE_CLOSING,  /* a call is in flight */
};

struct generation {
    struct generator *generator;
    TAILQ_ENTRY(generation) link;
    struct generation_request request; /* its arrays are no longer good */
    struct client_opening opening;
    struct chooser *chooser;
    struct scorer *scorer; /* while the prompt's own log-probabilities are due; else NULL */
    struct speculation *speculation;
    struct stream *stream;
    struct tokens tokens; /* the prompt, then the answer */
    struct tokens ends;   /* the tokens that end it */

    enum phase phase;
    struct client_call call;
    uint32_t sequence;
    uint32_t n_held;   /* of the tokens, by the sequence with the path to last_node */
    int32_t last_node; /* what the next step commits, or WORK_ROOT */
    bool has_guesses;  /* among the sequence's pending nodes */

    bool may_be_slow;     /* a choice of its may need the whole row */
    uint64_t choice_ns;   /* how long its last choice took */
    uint64_t deferred_ns; /* since when it has waited to make a slow one, or 0 */

    bool is_paused;
    bool is_evicted;  /* by the worker: it is to let go of its sequences, and open one again */
    bool is_over;     /* `end` has its reason */
    bool is_reported; /* the caller has heard the last of it */
    uint64_t start_ns, prefill_start_ns, decode_start_ns;
    struct generation_end end;
};

TAILQ_HEAD(generation_list, generation);

struct generator {
    struct client *client;
    const struct tokenizer *tokenizer;
    pthread_mutex_t vocab_lock;
    struct grammar_vocab *grammar_vocab; /* made under that, when first needed */
    uint32_t max_running;
    struct speculator speculator;

    struct generation_list generations; /* in order of arrival, but the background ones last */
    uint64_t n_preemptions;
    bool is_congested; /* the client has refused a call since the last schedule */

    uint64_t slow_ns;       /* spent on slow choices since the loop's last rest */
    uint64_t rested_ns;     /* when the next has been long enough, */
    uint32_t n_quiet_turns; /* if it has had enough of these: schedules without a slow choice */

    /* For generation_wait: NULL again once it has ended, when it may be freed at any time. */
    struct generation *awaited;
    struct generation_end awaited_end;
};

/* generation.c */

/* Asks for a sequence, for one that is waiting. */
void generation_open(struct generation *generation);

/* Does all that the generation can do now, which may be nothing. */
void generation_advance(struct generation *generation);

void generation_free(struct generation *generation);

/* generator.c */

void generator_add(struct generator *generator, struct generation *generation);

/* Has the schedule run before the present or the next client_dispatch returns. */
void generator_wake(struct generator *generator);
void generator_wake_at(struct generator *generator, uint64_t time_ns);

#endif
