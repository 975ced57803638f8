#include "gpuworker/pass/cpu_service.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/pool.h"
#include "shared/trace/trace_ring.h"
#include "shared/util.h"

enum { GREEDY_NS = 200000 }; /* a few layers without a job, before it offers its core to others */

struct expected_job {
    struct kern_experts op;
    struct kern_layer layer;
    const struct kern_need *needs;
    struct trace_span span;
};

struct cpu_service {
    struct backend *cpu;
    struct split *split;
    struct kern_terms *terms;
    struct kern_report *reports;
    struct pool *thread;
    bool is_started;
    atomic_bool is_over;
    _Atomic uint32_t n_expected;
    struct expected_job jobs[];
};

struct cpu_service *cpu_service_new(struct backend *cpu, struct split *split,
                                    struct kern_terms *terms, struct kern_report *reports,
                                    uint32_t most_steps, struct err *err) {
    struct pool *thread = pool_new(2, err);
    if (!thread) return NULL;
    struct cpu_service *s = xcalloc(1, sizeof *s + most_steps * sizeof *s->jobs);
    *s = (struct cpu_service){cpu, split, terms, reports, .thread = thread};
    return s;
}

void cpu_service_free(struct cpu_service *s) {
    if (s) pool_free(s->thread);
    free(s);
}

/* The job came at some time after `looked_ns`. */
static void run_job(struct cpu_service *s, uint32_t step, uint64_t looked_ns) {
    struct expected_job *job = &s->jobs[step];
    struct kern_expert table[KERN_MAX_EXPERTS];
    double work = 0;
    job->span.start_ns = now_ns();
    for (uint32_t i = 0; i < job->op.n_experts; i++) table[i] = (struct kern_expert){0};
    for (const struct kern_need *need = job->needs; need < job->needs + s->reports[step].n_needs;
         need++) {
        if (!need->for_cpu) continue;
        table[need->expert] = kern_expert_in(&job->layer, need->expert, need->for_cpu);
        work += cost_cpu_work(need->n_uses);
        for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
            job->span.amount += job->layer.stacks[i].size_bytes;
    }

    /* A device that gives up on the job goes on to overwrite them. */
    struct kern_choice choices[KERN_MAX_NEEDS];
    job->op.choices =
        memcpy(choices, job->op.choices, sizeof *choices * job->op.n_tokens * job->op.n_choices);

    struct err ignored; /* the CPU's operations cannot fail */
    job->op.host_experts = table;
    s->cpu->ops->experts(s->cpu, &job->op, &ignored);
    __atomic_store_n(&s->reports[step].is_job_done, 1, __ATOMIC_RELEASE); /* for mix */
    job->span.end_ns = now_ns();
    split_note_job(s->split, 1e-9 * work * (double)job->layer.slot_bytes,
                   1e-9 * (double)(job->span.start_ns - looked_ns),
                   1e-9 * (double)(job->span.end_ns - job->span.start_ns));
    split_offer(s->split, s->terms);
}

static void serve(const void *context, uint32_t begin, uint32_t end) {
    (void)begin, (void)end;
    struct cpu_service *s = (struct cpu_service *)context;
    split_offer(s->split, s->terms);
    uint64_t looked_ns = now_ns(), worked_ns = looked_ns;
    for (uint32_t step = 0; !s->is_over;) {
        const struct kern_report *report = &s->reports[step];
        if (__atomic_load_n(&report->has_job, __ATOMIC_ACQUIRE) && step < s->n_expected) {
            run_job(s, step++, looked_ns);
            looked_ns = worked_ns = now_ns();
            continue;
        }
        step += __atomic_load_n(&report->is_complete, __ATOMIC_ACQUIRE);
        uint64_t time_ns = now_ns();
        if (split_note_delay(s->split, 1e-9 * (double)(time_ns - looked_ns)))
            split_offer(s->split, s->terms);
        looked_ns = time_ns;
        if (time_ns - worked_ns > GREEDY_NS) sched_yield();
    }
}

void cpu_service_start(struct cpu_service *s) {
    s->is_started = split_may_use_cpu(s->split);
    s->is_over = false;
    if (s->split->fraction >= 0)
        split_offer(s->split, s->terms); /* a share that was asked for is kept, at any cost */
    if (s->is_started) pool_start(s->thread, serve, s);
}

void cpu_service_expect(struct cpu_service *s, const struct kern_fetch *step, uint32_t layer,
                        const struct kern_experts *op) {
    s->jobs[step->step] = (struct expected_job){
        *op, step->layer, step->needs, {0, 0, 0, TRACE_ON_CPU, TRACE_EXPERTS, layer}};
    s->n_expected = step->step + 1;
}

void cpu_service_finish(struct cpu_service *s) {
    uint64_t start_ns = now_ns();
    s->is_over = true;
    if (s->is_started) pool_finish(s->thread);
    split_note_delay(s->split, 1e-9 * (double)(now_ns() - start_ns));
    for (uint32_t step = 0; step < s->n_expected; step++)
        if (s->jobs[step].span.end_ns) trace_ring_add(s->jobs[step].span);
    s->terms->is_cpu_ready = s->is_started = false;
    s->n_expected = 0;
}
