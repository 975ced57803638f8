#include "gpuworker/pass/cpu_job.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/pool.h"
#include "shared/trace/trace_ring.h"
#include "shared/util.h"

struct cpu_job {
    const struct model *model;
    struct backend *cpu, *device;
    struct pool *thread;
    uint32_t n_started;
    _Atomic uint32_t *n_ended; /* where the device can see it */

    struct kern_experts op;
    uint32_t layer, n_experts;
    double work; /* by cost_cpu_work */
    uint64_t given_ns, start_ns, end_ns;
    struct kern_expert table[KERN_MAX_EXPERTS];
};

struct cpu_job *cpu_job_new(const struct model *model, struct backend *cpu, struct backend *device,
                            struct err *err) {
    struct cpu_job *e = xcalloc(1, sizeof *e);
    *e = (struct cpu_job){model, cpu, device, .thread = pool_new(2, err)};
    if (e->thread) e->n_ended = device->ops->host_alloc(device, sizeof *e->n_ended, err);
    if (!e->n_ended) {
        cpu_job_free(e);
        return NULL;
    }
    atomic_init(e->n_ended, 0);
    return e;
}

void cpu_job_free(struct cpu_job *e) {
    if (!e) return;
    pool_free(e->thread);
    if (e->n_ended) e->device->ops->host_free(e->device, (void *)e->n_ended);
    free(e);
}

void cpu_job_add(struct cpu_job *e, const struct expert *expert, uint32_t n_uses) {
    e->table[expert->index] = expert_matrices(expert, WORK_TIER_RAM);
    e->n_experts++;
    e->work += cost_cpu_work(n_uses);
}

static void run(const void *job, uint32_t begin, uint32_t end) {
    (void)begin, (void)end;
    struct cpu_job *e = (struct cpu_job *)job;
    struct err ignored; /* the CPU's operations cannot fail */
    e->start_ns = now_ns();
    e->cpu->ops->experts(e->cpu, &e->op, &ignored);
    e->end_ns = now_ns();
    ++*e->n_ended;
}

void cpu_job_start(struct cpu_job *e, const struct kern_experts *op, uint32_t layer) {
    e->op = *op;
    e->op.host_experts = e->table;
    e->layer = layer;
    e->n_started++;
    e->given_ns = now_ns();
    pool_start(e->thread, run, e);
}

int cpu_job_await(struct cpu_job *e, struct err *err) {
    return e->device->ops->await_host(e->device, e->n_ended, e->n_started, err);
}

void cpu_job_finish(struct cpu_job *e, struct split *split) {
    if (e->n_experts == 0) return;
    pool_finish(e->thread);
    uint64_t expert_bytes = layout_expert_bytes(e->model, e->layer);
    trace_ring_add((struct trace_span){e->start_ns, e->end_ns, e->n_experts * expert_bytes,
                                       TRACE_ON_CPU, TRACE_EXPERTS, e->layer});
    split_note_job(split, 1e-9 * e->work * (double)expert_bytes,
                   1e-9 * (double)(e->start_ns - e->given_ns),
                   1e-9 * (double)(e->end_ns - e->start_ns));
    memset(e->table, 0, e->op.n_experts * sizeof *e->table);
    e->work = e->n_experts = 0;
}
