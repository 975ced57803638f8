/* The CPU back end's copy engine: a thread that works through a queue. Copies are numbered from 1.
 */
#ifndef NTX_GPUWORKER_BACKEND_CPU_COPIER_H
#define NTX_GPUWORKER_BACKEND_CPU_COPIER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"

struct copier;

struct copier *copier_new(struct err *err);
void copier_free(struct copier *c); /* after finishing its queue */

/* Returns the copy's number. Blocks only while the queue is full. */
uint64_t copier_push(struct copier *c, void *to, const void *from, size_t size);

/* Like a copy, but it writes now_ns() to `*time_ns`. */
uint64_t copier_push_stamp(struct copier *c, uint64_t *time_ns);

/* Whether all copies up to that number are done, and waiting until they are. */
bool copier_reached(struct copier *c, uint64_t number);
void copier_await(struct copier *c, uint64_t number);

#endif
