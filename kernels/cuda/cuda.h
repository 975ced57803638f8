/* The operations of the headers in kernels/ on an NVIDIA GPU of compute capability 8.0 or later.
 *
 * Operations queue kernels on the current device, and neither allocate nor wait. */
#ifndef NTX_KERNELS_CUDA_CUDA_H
#define NTX_KERNELS_CUDA_CUDA_H

#include <stdbool.h>
#include <stddef.h>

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

#ifdef __cplusplus
extern "C" {
#endif

/* A stream, and what its kernels need to know of the card.
 *
 * From compute capability 9.0 on, a kernel starts while the one before it still runs, and reads
 * ahead in what no operation writes: weights, spans, tables, first_slots and sinks. So whoever
 * puts anything else into the stream, such as a wait for new weights, must call
 * kern_cuda_fence first. */
struct kern_cuda {
    void *stream;
    bool follows_operation;
    const void *written_states; /* a delta net's, or a KV cache, if the last kernel writes it */
    bool has_just_routed;       /* the last kernel chose or fetched experts, so it wrote no x */
    bool is_holding;
    struct kern_graphs *graphs;

    bool can_overlap;
    bool narrow_in_int8, tiles_in_int8; /* for batches of a few tokens, and for larger ones */
    unsigned n_multiprocessors;
    size_t block_shared_bytes, multiprocessor_shared_bytes;
    size_t stack_bytes; /* the most that a thread of any kernel needs */
};

/* Loads every kernel and allocates their stacks, so that none takes device memory later. */
int kern_cuda_init(struct kern_cuda *gpu, void *stream, struct err *err);
void kern_cuda_fini(struct kern_cuda *gpu);

/* Between these two, operations may be held back. Then neighbours may share a launch, which changes
 * no bit, and launches that recur are replayed as graphs. */
void kern_cuda_hold(struct kern_cuda *gpu);
int kern_cuda_submit(struct kern_cuda *gpu, struct err *err);

/* Gives the stream what is held. No later kernel overlaps an earlier one. */
int kern_cuda_fence(struct kern_cuda *gpu, struct err *err);

/* Once after kern_cuda_init. Timing the card takes less than a millisecond, and waits for it. */
int kern_cuda_choose_matmul(struct kern_cuda *gpu, enum kern_matmul_mode mode, struct err *err);

size_t kern_cuda_scratch_bytes(const struct kern_limits *limits);

int kern_cuda_norm(struct kern_cuda *gpu, const struct kern_norm *op, struct err *err);
int kern_cuda_softcap(struct kern_cuda *gpu, const struct kern_softcap *op, struct err *err);
int kern_cuda_attention(struct kern_cuda *gpu, const struct kern_attention *op, struct err *err);
int kern_cuda_kv_move(struct kern_cuda *gpu, const struct kern_kv_move *op, struct err *err);
int kern_cuda_delta_net(struct kern_cuda *gpu, const struct kern_delta_net *op, struct err *err);
int kern_cuda_delta_commit(struct kern_cuda *gpu, const struct kern_delta_commit *op,
                           struct err *err);
int kern_cuda_hyper_read(struct kern_cuda *gpu, const struct kern_hyper_read *op, struct err *err);
int kern_cuda_hyper_write(struct kern_cuda *gpu, const struct kern_hyper_write *op,
                          struct err *err);
int kern_cuda_ngram(struct kern_cuda *gpu, const struct kern_ngram *op, struct err *err);
int kern_cuda_history_commit(struct kern_cuda *gpu, const struct kern_history_commit *op,
                             struct err *err);
int kern_cuda_clip(struct kern_cuda *gpu, const struct kern_clip *op, struct err *err);
int kern_cuda_convolution(struct kern_cuda *gpu, const struct kern_convolution *op,
                          struct err *err);
int kern_cuda_depth_mix(struct kern_cuda *gpu, const struct kern_depth_mix *op, struct err *err);
int kern_cuda_depth_update(struct kern_cuda *gpu, const struct kern_depth_update *op,
                           struct err *err);
int kern_cuda_gate(struct kern_cuda *gpu, const struct kern_gate *op, struct err *err);
int kern_cuda_turn(struct kern_cuda *gpu, const struct kern_turn *op, struct err *err);
int kern_cuda_compress(struct kern_cuda *gpu, const struct kern_compress *op, struct err *err);
int kern_cuda_select(struct kern_cuda *gpu, const struct kern_select *op, struct err *err);
int kern_cuda_mhc(struct kern_cuda *gpu, const struct kern_mhc *op, struct err *err);
int kern_cuda_indexer(struct kern_cuda *gpu, const struct kern_indexer *op, struct err *err);

/* These have memory that all streams share, so only one stream of a process may use them. */
int kern_cuda_matmul(struct kern_cuda *gpu, const struct kern_matmul *op, struct err *err);
int kern_cuda_top(struct kern_cuda *gpu, const struct kern_top *op, struct err *err);
int kern_cuda_route(struct kern_cuda *gpu, const struct kern_route *op, struct err *err);
int kern_cuda_experts(struct kern_cuda *gpu, const struct kern_experts *op, struct err *err);

int kern_cuda_fetch(struct kern_cuda *gpu, const struct kern_fetch *op, struct err *err);
int kern_cuda_mix(struct kern_cuda *gpu, const struct kern_mix *op, struct err *err);

/* Copies without a copy engine, between device memory and mapped host memory in either direction.
 * Addresses and size are multiples of 4. */
int kern_cuda_copy(struct kern_cuda *gpu, void *to, const void *from, size_t size, struct err *err);

#ifdef __cplusplus
}
#endif

#endif
