/* Which of a layer's misses in VRAM the link should carry, and which the CPU should compute where
 * they lie, so that both finish as early as they can. The CPU's jobs update its rates. */
#ifndef NTX_GPUWORKER_PASS_SPLIT_H
#define NTX_GPUWORKER_PASS_SPLIT_H

#include <stdbool.h>

#include "kernels/fetch.h"
#include "shared/ipc/cost.h"

struct split {
    struct rates *rates; /* the machine's */
    double fraction;     /* of the misses for the CPU, or negative to follow the rates */
    double owed;         /* to the CPU under that rule, in experts */
    double stalled_s;    /* lately lost to jobs whose threads had to wait for a core */
    double surplus_s;    /* a running mean of what the CPU could spare a pass, beyond its price */
};

/* Returns how many of the first misses go over the link, which is still busy for `backlog_s`. Each
 * is `expert_gb` large, and those with most uses should come first. */
uint32_t split_misses(struct split *split, const uint32_t *n_uses, uint32_t count, double expert_gb,
                      double backlog_s);

void split_note_job(struct split *split, double work_gb, double lead_s, double seconds);

/* For a device that splits by itself. It tells of each layer's misses afterwards, and of any time
 * for which a thread of the CPU's did not answer; the last returns whether that was a stall. */
bool split_may_use_cpu(const struct split *split);
void split_offer(const struct split *split, struct kern_terms *terms);
void split_note_layer(struct split *split, double missed_gb, bool has_job);
bool split_note_delay(struct split *split, double seconds);

/* It also tells of each pass: the misses of the layers that read nothing, and what the others read.
 * The second function says whether the CPU is then worth starting for the next. */
void split_note_pass(struct split *split, double shareable_gb, double read_gb);
bool split_is_worthwhile(const struct split *split);

#endif
