/* The target's prefixes beyond the life of its KV cache: where they go, which do, and how much of
 * the engine's time that may take. With --cache-disk they are saved as they are computed. With
 * --keep-fd, which is memory too, they are saved only when the cache is about to go.
 *
 * Every call accepts NULL for the tier, which then keeps nothing. */
#ifndef NTX_GPUWORKER_SERVE_DISK_TIER_H
#define NTX_GPUWORKER_SERVE_DISK_TIER_H

#include "gpuworker/serve/job.h"
#include "gpuworker/serve/kv_budget.h"

struct disk_tier;

/* Leaves `*tier` NULL if the settings ask for none, or the disk is full. */
int disk_tier_open(struct disk_tier **tier, const struct settings *settings, struct err *err);
void disk_tier_close(struct disk_tier *tier);

/* After each loading, and before any sequence. */
int disk_tier_attach(struct disk_tier *tier, struct kv_budget *target, struct err *err);

/* When disk_tier_restore or disk_tier_save next has something to do, or UINT64_MAX. */
uint64_t disk_tier_due_ns(const struct disk_tier *tier);
bool disk_tier_has_jobs(const struct disk_tier *tier);
void disk_tier_note_pass(struct disk_tier *tier, uint64_t pass_ns);
void disk_tier_stats(const struct disk_tier *tier, struct work_stats *stats);

/* Restoring */

/* Takes a WORK_OPEN whose prompt may have been saved, or returns false. */
bool disk_tier_take(struct disk_tier *tier, struct job *open);

/* Works for a while. Returns an open whose prefix is in the tree by now, or NULL. Its pages are
 * held until the next call of disk_tier_let_go, which should follow the opening. */
struct job *disk_tier_restore(struct disk_tier *tier);

/* Returns whether it held pages. An open that was being restored goes on with what it has. */
bool disk_tier_let_go(struct disk_tier *tier);

/* Saving */

/* After each pass of a sequence of the target's, and before it is closed. */
void disk_tier_offer(struct disk_tier *tier, struct sequence *seq, bool is_closing);

/* Takes a step that has its reply, if that ends a long prompt which is not all on disk yet. So a
 * prompt that has been answered outlasts a crash, unless the drive is slow or the engine busy: the
 * steps must be released before a pass, which could keep them for long. */
bool disk_tier_hold(struct disk_tier *tier, struct job *step);
void disk_tier_release(struct disk_tier *tier, struct job_list *finished);

/* Works for as long as it may, and adds the steps that it need no longer hold to `finished`.
 * Returns false if it was not due. */
bool disk_tier_save(struct disk_tier *tier, struct job_list *finished);

/* Saves the rest, for a few seconds at most. */
void disk_tier_flush(struct disk_tier *tier);

/* After a failure of the device or a pass, which may have spoiled the state: it saves no more.
 * Returns the jobs that it had. */
struct job_list disk_tier_abandon(struct disk_tier *tier);

#endif
