/* A device to compute on: its memory, two streams with events between them, and its kernels.
 *
 * The CPU back end has the same shape, with plain memory as device memory and a thread as its copy
 * engine, so the weight pipeline is the same code with and without a GPU. One thread uses a back
 * end, from its opening on. Work on a stream may still be running when the call returns. */
#ifndef NTX_GPUWORKER_BACKEND_BACKEND_H
#define NTX_GPUWORKER_BACKEND_BACKEND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/convolution.h"
#include "kernels/delta_net.h"
#include "kernels/depth.h"
#include "kernels/fetch.h"
#include "kernels/hyper.h"
#include "kernels/indexer.h"
#include "kernels/kernels.h"
#include "kernels/mhc.h"
#include "kernels/mixture.h"
#include "kernels/ngram.h"
#include "kernels/select.h"
#include "shared/err.h"

enum backend_stream { BACKEND_COMPUTE, BACKEND_COPY, BACKEND_N_STREAMS };

struct backend_event;

struct backend {
    const struct backend_ops *ops;
    struct stopwatch *stopwatch;
    char device_name[80];
    size_t page_bytes;       /* addresses and sizes of reserve and map are multiples of it */
    uint64_t free_bytes;     /* device memory on opening; 0 if that is the host's */
    uint64_t overhead_bytes; /* device memory that this process holds without mapping any */
    double memory_gb_s;      /* at which a GPU's decoding pass should read weights; 0 for a CPU */
    bool pins_read_only;
    bool reaches_pinned;                /* kernels can use a pinned range, at the host's address */
    bool narrow_in_int8, tiles_in_int8; /* a GPU multiplies batches so: of a few tokens; all */

    /* For memory.h. */
    uint64_t mapped_bytes;
    uint64_t refused_bytes; /* that would be mapped but for the last refusal; 0 once dealt with */
    struct {
        uint64_t limit_bytes, total_bytes; /* whoever opens the back end sets the first */
        struct pin *buffers, *ranges;      /* lists, the latest first */
        bool has_explained;
    } pins;
};

struct backend_ops {
    uint32_t batch_tokens; /* a larger pass would gain little */
    void (*close)(struct backend *b);

    /* Device memory is addresses, reserved once, with memory mapped behind them as needed. unmap
     * takes exactly a range that map got, and no stream may still be using it. */
    void *(*reserve)(struct backend *b, size_t size, struct err *err);
    void (*unreserve)(struct backend *b, void *device, size_t size);
    int (*map)(struct backend *b, void *device, size_t size, struct err *err);
    void (*unmap)(struct backend *b, void *device, size_t size);

    /* Host memory for upload and download, aligned to KERN_ALIGN. */
    void *(*host_alloc)(struct backend *b, size_t size, struct err *err);
    void (*host_free)(struct backend *b, void *host);

    /* Makes copies from whole host pages fast. Copies work without it, and failing does no harm.
     * Kernels may write there only if it `is_written`. */
    int (*pin)(struct backend *b, const void *host, size_t size, bool is_written, struct err *err);
    void (*unpin)(struct backend *b, const void *host);

    /* On the copy stream, with any alignment. */
    int (*copy)(struct backend *b, void *device, const void *host, size_t size, struct err *err);

    /* On the compute stream, without queueing behind the copy stream's transfers. Addresses and
     * sizes are multiples of 4, and `host` lies in memory from host_alloc. */
    int (*upload)(struct backend *b, void *device, const void *host, size_t size, struct err *err);
    int (*download)(struct backend *b, void *host, const void *device, size_t size,
                    struct err *err);

    /* The same, between ranges of device memory that do not overlap. */
    int (*move)(struct backend *b, void *to, const void *from, size_t size, struct err *err);

    /* An event stands for what its stream had been given at the latest record; a new one is done.
     * `wait` holds back the stream's later work, `query` returns 1 when done, and `sync` blocks. */
    struct backend_event *(*event_new)(struct backend *b, struct err *err);
    void (*event_free)(struct backend *b, struct backend_event *event);
    int (*record)(struct backend *b, enum backend_stream stream, struct backend_event *event,
                  struct err *err);
    int (*wait)(struct backend *b, enum backend_stream stream, struct backend_event *event,
                struct err *err);
    int (*query)(struct backend *b, struct backend_event *event, struct err *err);
    int (*sync)(struct backend *b, struct backend_event *event, struct err *err);

    /* The work between these two may reach the compute stream only at the second, or with an event.
     * That is faster for work that recurs, and that the host need not attend to meanwhile. */
    void (*hold)(struct backend *b);
    int (*submit)(struct backend *b, struct err *err);

    /* Holds back the compute stream until another thread has stored `value` there, and shows it
     * what that thread wrote before. `flag` lies in memory from host_alloc. */
    int (*await_host)(struct backend *b, const _Atomic uint32_t *flag, uint32_t value,
                      struct err *err);

    /* An event that also takes the time at which it is done, by now_ns. Read it once it is. */
    struct backend_event *(*timer_new)(struct backend *b, struct err *err);
    int (*read_timer)(struct backend *b, struct backend_event *timer, uint64_t *time_ns,
                      struct err *err);

    /* On the compute stream. scratch_bytes needs no device. */
    size_t (*scratch_bytes)(const struct kern_limits *limits);
    int (*matmul)(struct backend *b, const struct kern_matmul *op, struct err *err);
    int (*norm)(struct backend *b, const struct kern_norm *op, struct err *err);
    int (*softcap)(struct backend *b, const struct kern_softcap *op, struct err *err);
    int (*attention)(struct backend *b, const struct kern_attention *op, struct err *err);
    int (*delta_net)(struct backend *b, const struct kern_delta_net *op, struct err *err);
    int (*delta_commit)(struct backend *b, const struct kern_delta_commit *op, struct err *err);
    int (*hyper_read)(struct backend *b, const struct kern_hyper_read *op, struct err *err);
    int (*hyper_write)(struct backend *b, const struct kern_hyper_write *op, struct err *err);
    int (*ngram)(struct backend *b, const struct kern_ngram *op, struct err *err);
    int (*history_commit)(struct backend *b, const struct kern_history_commit *op, struct err *err);
    int (*clip)(struct backend *b, const struct kern_clip *op, struct err *err);
    int (*convolution)(struct backend *b, const struct kern_convolution *op, struct err *err);
    int (*depth_mix)(struct backend *b, const struct kern_depth_mix *op, struct err *err);
    int (*depth_update)(struct backend *b, const struct kern_depth_update *op, struct err *err);
    int (*indexer)(struct backend *b, const struct kern_indexer *op, struct err *err);
    int (*gate)(struct backend *b, const struct kern_gate *op, struct err *err);
    int (*turn)(struct backend *b, const struct kern_turn *op, struct err *err);
    int (*compress)(struct backend *b, const struct kern_compress *op, struct err *err);
    int (*select)(struct backend *b, const struct kern_select *op, struct err *err);
    int (*mhc)(struct backend *b, const struct kern_mhc *op, struct err *err);
    int (*route)(struct backend *b, const struct kern_route *op, struct err *err);
    int (*fetch)(struct backend *b, const struct kern_fetch *op, struct err *err);
    int (*experts)(struct backend *b, const struct kern_experts *op, struct err *err);
    int (*mix)(struct backend *b, const struct kern_mix *op, struct err *err);
    int (*top)(struct backend *b, const struct kern_top *op, struct err *err);
    int (*kv_move)(struct backend *b, const struct kern_kv_move *op, struct err *err);
};

/* One for each physical core that this process may use. It is what 0 threads means below. */
unsigned backend_cpu_threads(void);
unsigned backend_cpu_spare_threads(void); /* fewer, if those would leave the caller no processor */
struct backend *backend_cpu_open(unsigned n_threads, struct err *err);
extern const struct backend_ops backend_cpu_ops;

#ifdef HAVE_CUDA
/* Fails with ENODEV if the machine has no usable GPU at all. */
struct backend *backend_cuda_open(unsigned device, enum kern_matmul_mode matmul, struct err *err);
extern const struct backend_ops backend_cuda_ops;
#endif

#endif
