/* A pass as data: its steps, in order.
 *
 * Most of them wait for nothing. Before a product whose unit is streamed, the compute stream waits
 * for that unit's copy, and after it the unit's room in the staging ring is given back. The host
 * itself waits only before a job of the CPU's, for a router whose misses it has to see to, and for
 * the n-grams' rows. */
#ifndef NTX_GPUWORKER_PASS_SCHEDULE_H
#define NTX_GPUWORKER_PASS_SCHEDULE_H

#include "gpuworker/pass/dispatch.h"
#include "gpuworker/pass/ngram_rows.h"
#include "gpuworker/weights/weights.h"

struct schedule;

/* Only a mixture has a `dispatch`. */
struct schedule *schedule_new(struct weights *weights, struct backend *backend,
                              struct dispatch *dispatch);
void schedule_free(struct schedule *schedule);

/* Appends a product with the unit's matrices, which are filled in here: the last op.n_matrices of
 * them. With `cpu` it runs there, on the matrices in RAM. */
void schedule_matmul(struct schedule *schedule, struct backend *cpu, const struct unit *unit,
                     struct kern_matmul op);
void schedule_attention(struct schedule *schedule, uint32_t layer, struct kern_attention op);
void schedule_norm(struct schedule *schedule, uint32_t layer, struct kern_norm op);
void schedule_softcap(struct schedule *schedule, struct kern_softcap op);
void schedule_delta_net(struct schedule *schedule, uint32_t layer, struct kern_delta_net op);
void schedule_delta_commit(struct schedule *schedule, uint32_t layer, struct kern_delta_commit op);
void schedule_hyper_read(struct schedule *schedule, const struct unit *up,
                         struct kern_hyper_read op);
void schedule_hyper_write(struct schedule *schedule, uint32_t layer, struct kern_hyper_write op);
void schedule_ngram(struct schedule *schedule, uint32_t layer, struct kern_ngram op);
void schedule_history_commit(struct schedule *schedule, uint32_t layer,
                             struct kern_history_commit op);
void schedule_clip(struct schedule *schedule, uint32_t layer, struct kern_clip op);
void schedule_convolution(struct schedule *schedule, uint32_t layer, struct kern_convolution op);
void schedule_depth_mix(struct schedule *schedule, uint32_t layer, struct kern_depth_mix op);
void schedule_depth_update(struct schedule *schedule, uint32_t layer, struct kern_depth_update op);
void schedule_gate(struct schedule *schedule, uint32_t layer, struct kern_gate op);
void schedule_turn(struct schedule *schedule, uint32_t layer, struct kern_turn op);
void schedule_compress(struct schedule *schedule, uint32_t layer, struct kern_compress op);
void schedule_select(struct schedule *schedule, uint32_t layer, struct kern_select op);
void schedule_mhc(struct schedule *schedule, uint32_t layer, struct kern_mhc op);
void schedule_indexer(struct schedule *schedule, uint32_t layer, struct kern_indexer op);

/* As ngram_rows_finish. */
void schedule_ngram_rows(struct schedule *schedule, uint32_t layer, struct ngram_rows *rows);

/* As dispatch_route and dispatch_mix. */
void schedule_route(struct schedule *schedule, const struct mixture *mixture);
void schedule_mix(struct schedule *schedule, const struct mixture *mixture);

/* The first waits for the device. */
void schedule_to_host(struct schedule *schedule, void *host, const void *device, size_t size);
void schedule_to_device(struct schedule *schedule, void *device, const void *host, size_t size);
void schedule_move(struct schedule *schedule, void *to, const void *from, size_t size);

/* Launches the first steps, unless they need the host, so that the device is at work while the
 * others are appended. A failure leaves the schedule empty. */
int schedule_start(struct schedule *schedule, struct err *err);

/* Gives it all to the compute stream, and leaves the schedule empty. Progress, which may be NULL,
 * counts steps. */
int schedule_run(struct schedule *schedule, const struct progress *progress, struct err *err);

/* Of the latest run. */
struct schedule_tally {
    struct cpu_work cpu;
    uint32_t n_hand_offs; /* to the host */
};
struct schedule_tally schedule_tally(const struct schedule *schedule);

#endif
