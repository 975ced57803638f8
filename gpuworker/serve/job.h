/* One request on its way from the server's loop to the engine's thread and back. Whoever holds it
 * owns it, but for the atomic fields. */
#ifndef NTX_GPUWORKER_SERVE_JOB_H
#define NTX_GPUWORKER_SERVE_JOB_H

#include <stdatomic.h>
#include <stdbool.h>

#include "gpuworker/state/cache.h"
#include "shared/ipc/work_proto.h"

enum { JOB_RELEASE = 0x100 }; /* a request of the server's own: the owner has gone */

struct job {
    struct job *next;
    struct cache_owner owner;
    struct work_request request;
    struct work_reply reply;
    uint64_t arrived_ns;

    /* Private copies of what the request points at in the arena, so that they can be checked. */
    int32_t *tokens, *rows;
    uint32_t *marks;
    struct work_node *nodes;
    uint8_t *logits; /* in the arena itself, and only written */

    atomic_bool is_cancelled, is_waiting;
    _Atomic uint64_t done, total;

    struct sequence *seq; /* of a step under way */
    struct rank rank;     /* of that, or of an open */
};

struct job_list {
    struct job *first, *last;
};

/* `arena` is NULL for a request that points at nothing. */
struct job *job_new(const struct work_request *request, struct cache_owner owner, uint8_t *arena,
                    uint32_t n_vocab, struct err *err);
void job_free(struct job *job);

/* Makes its reply a failure. */
void job_fail(struct job *job, const struct err *err);

/* What one row of a step's logits takes in the arena. */
size_t job_row_bytes(const struct work_step *step, uint32_t n_vocab);

void job_push(struct job_list *list, struct job *job);
struct job *job_pop(struct job_list *list);

void job_remove(struct job_list *list, const struct job *job);

/* Empties `list`, and returns what it held. */
struct job_list job_take_all(struct job_list *list);

#endif
