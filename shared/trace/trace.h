/* Spans of a thread's own work, for the trace ring and as NVTX ranges for Nsight. NVTX loads a
 * library that the environment names, so the ioserver, which may be root, uses the trace ring
 * alone. */
#ifndef NTX_SHARED_TRACE_TRACE_H
#define NTX_SHARED_TRACE_TRACE_H

#include <stdint.h>

#include "shared/trace/trace_ring.h"

/* A pair nests in the pairs around it. trace_begin returns what trace_end needs as `start_ns`. */
uint64_t trace_begin(enum trace_kind kind);
void trace_end(enum trace_kind kind, uint64_t start_ns, uint64_t amount);

/* An NVTX range alone, around the launch of work that happens later. */
void trace_push(enum trace_kind kind, uint32_t layer);
void trace_pop(void);

#endif
