#include "gpuworker/pass/cpu_job.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/backend/memory.h"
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
    struct cpu_job *job = xcalloc(1, sizeof *job);
    *job = (struct cpu_job){model, cpu, device, .thread = pool_new(2, err)};
    if (job->thread) job->n_ended = memory_host_alloc(device, sizeof *job->n_ended, err);
    if (!job->n_ended) {
        cpu_job_free(job);
        return NULL;
    }
    atomic_init(job->n_ended, 0);
    return job;
}

void cpu_job_free(struct cpu_job *job) {
    if (!job) return;
    pool_free(job->thread);
    memory_host_free(job->device, (void *)job->n_ended);
    free(job);
}

void cpu_job_add(struct cpu_job *job, const struct expert *expert, uint32_t n_uses) {
    job->table[expert->index] = expert_matrices(expert, WORK_TIER_RAM);
    job->n_experts++;
    job->work += cost_cpu_work(n_uses);
}

static void run(const void *context, uint32_t begin, uint32_t end) {
    (void)begin, (void)end;
    struct cpu_job *job = (struct cpu_job *)context;
    struct err ignored; /* the CPU's operations cannot fail */
    job->start_ns = now_ns();
    job->cpu->ops->experts(job->cpu, &job->op, &ignored);
    job->end_ns = now_ns();
    ++*job->n_ended;
}

void cpu_job_start(struct cpu_job *job, const struct kern_experts *op, uint32_t layer) {
    job->op = *op;
    job->op.host_experts = job->table;
    job->layer = layer;
    job->n_started++;
    job->given_ns = now_ns();
    pool_start(job->thread, run, job);
}

int cpu_job_await(struct cpu_job *job, struct err *err) {
    return job->device->ops->await_host(job->device, job->n_ended, job->n_started, err);
}

void cpu_job_finish(struct cpu_job *job, struct split *split) {
    if (job->n_experts == 0) return;
    pool_finish(job->thread);
    uint64_t expert_bytes = layout_expert_bytes(job->model, job->layer);
    trace_ring_add((struct trace_span){job->start_ns, job->end_ns, job->n_experts * expert_bytes,
                                       TRACE_ON_CPU, TRACE_EXPERTS, job->layer});
    split_note_job(split, 1e-9 * job->work * (double)expert_bytes,
                   1e-9 * (double)(job->start_ns - job->given_ns),
                   1e-9 * (double)(job->end_ns - job->start_ns));
    memset(job->table, 0, job->op.n_experts * sizeof *job->table);
    job->work = job->n_experts = 0;
}
