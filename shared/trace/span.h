/* A stretch of time in which one part of the system did one thing. */
#ifndef NTX_SHARED_TRACE_SPAN_H
#define NTX_SHARED_TRACE_SPAN_H

#include <stdbool.h>
#include <stdint.h>

/* A row of the timeline. Its spans nest, unless it is one of those that say otherwise. */
enum trace_track {
    TRACE_ON_STORAGE, /* many at once */
    TRACE_ON_ENGINE,
    TRACE_ON_LINK,
    TRACE_ON_DEVICE,
    TRACE_ON_CPU,
    TRACE_ON_FRONTEND,
    TRACE_ON_SPECULATION, /* many at once */
    TRACE_N_TRACKS,
};

enum trace_kind {
    TRACE_NOTHING,
    TRACE_READ, /* bytes */

    TRACE_LOAD,
    TRACE_REQUEST,
    TRACE_PASS,       /* tokens */
    TRACE_DRAFT_PASS, /* tokens */

    TRACE_COPY_FROM_RAM, /* both: bytes */
    TRACE_COPY_FROM_STORAGE,

    TRACE_QKV, /* the products: bytes of weights */
    TRACE_ATTENTION,
    TRACE_ATTN_OUT,
    TRACE_DELTA_IN,
    TRACE_DELTA_NET,
    TRACE_DELTA_OUT,
    TRACE_GATE_UP,
    TRACE_DOWN,
    TRACE_ROUTE,
    TRACE_EXPERTS,
    TRACE_MIX,
    TRACE_NORM,
    TRACE_HYPER,
    TRACE_NGRAM,
    TRACE_CONVOLUTION,
    TRACE_DEPTH,
    TRACE_INDEXER,
    TRACE_MTP_IN,
    TRACE_OUTPUT,
    TRACE_HAND_OFF,

    TRACE_WAIT_LINK,
    TRACE_WAIT_STORAGE,
    TRACE_WAIT_CPU,

    TRACE_SAMPLE, /* tokens */
    TRACE_DRAFT,  /* tokens */
    TRACE_N_KINDS,
};

struct trace_span {
    uint64_t start_ns, end_ns; /* by now_ns */
    uint64_t amount;           /* of what its kind counts */
    uint16_t track, kind;
    uint32_t layer;
};

struct trace_kind_spec {
    const char *name;
    const char *counts; /* or NULL */
    enum trace_track usual_track;
    bool has_layer;
};

extern const struct trace_kind_spec trace_kinds[TRACE_N_KINDS];

#endif
