/* Who takes part in the next pass, and with how many nodes. This touches no device and no clock. */
#ifndef NTX_GPUWORKER_SERVE_BATCHING_H
#define NTX_GPUWORKER_SERVE_BATCHING_H

#include "gpuworker/pass/batch.h"
#include "gpuworker/plan/prompt_cost.h"
#include "gpuworker/serve/job.h"
#include "shared/ipc/cost.h"

struct batching_rules {
    uint32_t n_nodes;        /* the most in the pass */
    uint32_t n_prompt_nodes; /* and the most of those for prompts, beyond one each */
    bool mixes;              /* the background takes part although the foreground does */
};

struct step_batch {
    uint32_t count, n_foreground, n_nodes;
    struct job *jobs[CACHE_MAX_SEQUENCES];
    struct batch_part parts[CACHE_MAX_SEQUENCES];
};

/* A prompt is a long chain. Other steps decode or verify, and somebody is watching them. */
bool batching_is_prompt(const struct job *job);

/* Every step gets a node, and those that are not prompts get all of theirs if the pass has room.
 * The oldest prompt always has a share, so it cannot starve, and the rest goes to the shortest. */
void batching_form(struct step_batch *batch, const struct job_list *stepping,
                   struct batching_rules rules);

/* What the steps that wait ask of the coming passes. */
struct batching_queue {
    uint32_t n_steps, n_other_nodes; /* the latter are not of prompts */
    struct prompt_left prompts;      /* the foreground's together, or else the background's */
};

struct batching_queue batching_survey(const struct job_list *stepping);

/* For rules.n_prompt_nodes while somebody decodes. */
uint32_t batching_chunk(const struct pass_load *load, uint32_t n_pass_nodes);

/* In one of how many passes of the foreground the background rides, given their nodes. */
uint32_t batching_background_turn(const struct pass_load *load, const struct rates *rates,
                                  uint32_t n_foreground, uint32_t n_background);

/* What one more step like those in `batch` would save by joining it, in passes like its own. */
double batching_saving(const struct pass_load *load, const struct rates *rates,
                       const struct step_batch *batch);

#endif
