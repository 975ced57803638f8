#include "gpuworker/pass/host_dispatch.h"

#include <stdlib.h>
#include <string.h>

#include "gpuworker/pass/cpu_job.h"
#include "gpuworker/weights/prefetch.h"
#include "shared/util.h"

/* An expert that the present layer's tokens have chosen, held in the fastest tier that has it. */
struct need {
    struct expert *expert;
    uint32_t n_uses;
    enum { NEED_WAITING, NEED_LAUNCHED, NEED_MET } state;
};

struct host_dispatch {
    struct expert_cache *x;
    struct backend *device;
    struct dispatch_options *options;
    struct backend_event *idle;
    struct cpu_job *cpu_job; /* NULL if the CPU takes nothing */

    uint32_t n_tokens; /* in this pass */
    struct prefetch prefetch;
    uint64_t awaited_ticket; /* the latest that the compute stream was made to wait for */
    uint64_t link_free_ns;   /* when the copies under way should end */

    const struct kern_choice *choices; /* of the present layer */
    struct kern_mix *mix;
    bool is_hit[KERN_MAX_EXPERTS]; /* launched before the choices were known */
    uint32_t n_needs, n_unlaunched;
    struct need needs[KERN_MAX_EXPERTS]; /* most used first, and of those the hottest */
    uint32_t n_to_read, n_read;
    struct expert *to_read[KERN_MAX_EXPERTS]; /* those of them on storage, by their index */
};

struct host_dispatch *host_dispatch_new(struct expert_cache *x, struct dispatch_options *options,
                                        struct err *err) {
    struct backend *b = x->transfers->backend;
    struct host_dispatch *d = xcalloc(1, sizeof *d);
    *d = (struct host_dispatch){x, b, options, .idle = b->ops->event_new(b, err)};
    if (d->idle && options->cpu) d->cpu_job = cpu_job_new(x->layout.model, options->cpu, b, err);
    if (d->cpu_job || (d->idle && !options->cpu)) return d;
    host_dispatch_free(d);
    return NULL;
}

void host_dispatch_free(struct host_dispatch *d) {
    if (!d) return;
    cpu_job_free(d->cpu_job);
    if (d->idle) d->device->ops->event_free(d->device, d->idle);
    free(d);
}

static void finish_cpu_job(struct host_dispatch *d) {
    if (d->cpu_job) cpu_job_finish(d->cpu_job, &d->options->split);
}

static void release_needs(struct host_dispatch *d) {
    finish_cpu_job(d);
    while (d->n_needs > 0) expert_release(d->needs[--d->n_needs].expert);
}

void host_dispatch_end(struct host_dispatch *d) {
    release_needs(d);
    prefetch_release(&d->prefetch, d->x);
}

static int mark(struct host_dispatch *d, enum trace_kind kind, uint32_t layer, uint32_t n_experts,
                struct err *err) {
    uint64_t size_bytes = n_experts * layout_expert_bytes(d->x->layout.model, layer);
    return stopwatch_mark(d->device->stopwatch, BACKEND_COMPUTE,
                          (struct activity){kind, layer, size_bytes}, err);
}

static int sync_device(struct host_dispatch *d, struct err *err) {
    if (d->device->ops->record(d->device, BACKEND_COMPUTE, d->idle, err) < 0 ||
        transfers_poll_guesses(d->x->transfers, d->idle, err) < 0)
        return -1;
    return transfers_sync(d->x->transfers, d->idle, err);
}

static int launch(struct host_dispatch *d, const struct mixture *m, const struct kern_expert *table,
                  uint32_t n_used, struct err *err) {
    struct kern_experts op = m->experts;
    op.host_experts = table;
    if (mark(d, TRACE_EXPERTS, m->layer, n_used, err) < 0) return -1;
    return d->device->ops->experts(d->device, &op, err);
}

static bool is_at_hand(const struct expert_cache *x, const struct expert *expert) {
    enum work_tier near = experts_near(x);
    return expert_is_in(expert, near) &&
           (near == WORK_TIER_VRAM ? expert->where->ticket <= x->transfers->n_landed
                                   : !expert->where->is_being_read);
}

static uint32_t most_used(const struct mixture *m) {
    return min_u64((uint64_t)m->route.n_tokens * m->route.n_choices, m->route.n_experts);
}

static int launch_all(struct host_dispatch *d, const struct mixture *m, struct err *err) {
    const struct expert_cache *x = d->x;
    d->options->stats->choices[experts_near(x)] += (uint64_t)m->route.n_tokens * m->route.n_choices;
    return launch(d, m, x->matrices + (experts_of_layer(x, m->layer) - x->all), most_used(m), err);
}

/* The device knows the choices before the host does, so it is given every expert that it has. */
static int launch_hits(struct host_dispatch *d, const struct mixture *m, struct err *err) {
    const struct expert *row = experts_of_layer(d->x, m->layer);
    uint32_t n_experts = m->experts.n_experts, count = 0;
    struct kern_expert table[KERN_MAX_EXPERTS];
    for (uint32_t i = 0; i < n_experts; i++) {
        count += d->is_hit[i] = is_at_hand(d->x, &row[i]);
        table[i] =
            d->is_hit[i] ? expert_matrices(&row[i], experts_near(d->x)) : (struct kern_expert){0};
    }
    if (count == 0) return 0;
    uint32_t n_used = div_up((uint64_t)most_used(m) * count, n_experts); /* a guess, for traces */
    return launch(d, m, table, n_used, err);
}

int host_dispatch_hits(struct host_dispatch *d, const struct mixture *m, struct err *err) {
    struct backend *b = d->device;
    if (d->x->is_whole) return launch_all(d, m, err);
    d->n_tokens = m->route.n_tokens;
    return b->ops->record(b, BACKEND_COMPUTE, d->idle, err) < 0 ? -1 : launch_hits(d, m, err);
}

static int compare_needs(const void *left, const void *right) {
    const struct need *a = left, *b = right;
    if (a->n_uses != b->n_uses) return a->n_uses > b->n_uses ? -1 : 1;
    if (a->expert->heat != b->expert->heat) return a->expert->heat > b->expert->heat ? -1 : 1;
    return a->expert < b->expert ? -1 : 1;
}

/* The router has run, so the last layer's experts can be let go. */
static void list_needs(struct host_dispatch *d, const struct mixture *m,
                       const struct kern_choice *choices) {
    struct expert *row = experts_of_layer(d->x, m->layer);
    uint32_t n_uses[KERN_MAX_EXPERTS] = {0};
    enum work_tier origins[KERN_MAX_EXPERTS] = {0}; /* of those that were fetched ahead */
    for (size_t i = 0; i < (size_t)d->n_tokens * m->route.n_choices; i++)
        n_uses[choices[i].expert]++;
    for (uint32_t i = 0; i < d->prefetch.count; i++)
        origins[d->prefetch.experts[i]->index] = d->prefetch.origins[i];
    prefetch_release(&d->prefetch, d->x);
    prefetch_judge(&d->prefetch, d->x, m->layer, d->n_tokens, n_uses);
    release_needs(d);
    d->n_unlaunched = d->n_to_read = d->n_read = 0;

    for (uint32_t i = 0; i < m->route.n_experts; i++) {
        if (n_uses[i] == 0) continue;
        enum work_tier tier = expert_tier(&row[i]), origin = max_u64(tier, origins[i]);
        if (tier == WORK_TIER_STORAGE)
            d->to_read[d->n_to_read++] = &row[i];
        else
            expert_hold(&row[i], tier, true);
        d->needs[d->n_needs++] =
            (struct need){&row[i], n_uses[i], d->is_hit[i] ? NEED_LAUNCHED : NEED_WAITING};
        d->n_unlaunched += !d->is_hit[i];
        dispatch_count_need(d->options, d->x, m->layer, origin, n_uses[i]);
    }
    experts_count_uses(d->x, m->layer, n_uses);
    qsort(d->needs, d->n_needs, sizeof *d->needs, compare_needs);
}

static bool is_ready_in(const struct need *need, enum work_tier tier) {
    return need->state == NEED_WAITING && expert_tier(need->expert) == tier &&
           !(tier == WORK_TIER_RAM && need->expert->where->is_being_read);
}

/* In the file's order. Returns 1 if all have a slot. */
static int read_misses(struct host_dispatch *d, struct err *err) {
    for (; d->n_read < d->n_to_read; d->n_read++) {
        int has_slot = experts_read(d->x, d->to_read[d->n_read], READ_NEEDED, err);
        if (has_slot <= 0) return has_slot;
        expert_hold(d->to_read[d->n_read], WORK_TIER_RAM, true);
    }
    return 1;
}

/* Gives how long the link will still be busy. */
static int look_at_link(struct host_dispatch *d, double *backlog_s, struct err *err) {
    int is_idle = transfers_has_landed(d->x->transfers, d->x->transfers->n_sent, err);
    double measured_gb_s = stopwatch_link_gb_s(d->device->stopwatch);
    if (measured_gb_s > 0) d->options->split.rates->misses.link_gb_s = measured_gb_s;
    *backlog_s = is_idle ? 0 : 1e-9 * (double)sub_or_zero(d->link_free_ns, now_ns());
    return is_idle;
}

/* If the CPU took every miss, the cache would never learn. */
static bool deserves_vram(const struct host_dispatch *d, const struct expert *expert) {
    const struct slot_pool *pool = experts_pool(d->x, WORK_TIER_VRAM, expert->layer);
    return slot_pool_cheapest(pool).heat < expert->heat && !d->x->is_fixed;
}

static void give_to_cpu(struct host_dispatch *d, const struct mixture *m,
                        struct need *const *misses, uint32_t count) {
    if (count == 0) return;
    finish_cpu_job(d);
    for (uint32_t i = 0; i < count; i++) {
        cpu_job_add(d->cpu_job, misses[i]->expert, misses[i]->n_uses);
        d->mix->is_on_host[misses[i]->expert->index] = true;
        d->options->stats->cpu_choices += misses[i]->n_uses;
        misses[i]->state = NEED_LAUNCHED;
    }
    d->n_unlaunched -= count;
    d->mix->host_outputs = m->on_cpu.outputs;
    struct kern_experts op = m->on_cpu;
    op.choices = d->choices;
    cpu_job_start(d->cpu_job, &op, m->layer);
}

/* Shares out the misses that RAM has, and starts the CPU and the link on their parts. */
static int split_and_start(struct host_dispatch *d, const struct mixture *m, struct err *err) {
    struct need *misses[KERN_MAX_EXPERTS];
    struct expert *batch[KERN_MAX_EXPERTS];
    uint32_t n_uses[KERN_MAX_EXPERTS], count = 0;
    for (struct need *need = d->needs; need < d->needs + d->n_needs; need++) {
        if (!is_ready_in(need, WORK_TIER_RAM)) continue;
        misses[count] = need;
        batch[count] = need->expert;
        n_uses[count++] = need->n_uses;
    }
    if (count == 0) return 0;

    struct split *split = &d->options->split;
    double backlog_s, gb = 1e-9 * (double)layout_expert_bytes(d->x->layout.model, m->layer);
    if (look_at_link(d, &backlog_s, err) < 0) return -1;
    uint32_t n_for_link = m->cpu_x ? split_misses(split, n_uses, count, gb, backlog_s) : count;
    give_to_cpu(d, m, misses + n_for_link, count - n_for_link);

    bool promotes = n_for_link == 0 && backlog_s == 0 && deserves_vram(d, batch[0]);
    int n_sent = experts_send(d->x, batch, n_for_link + promotes, err);
    if (n_sent < 0) return -1;
    double sending_s = n_sent * gb / split->rates->misses.link_gb_s;
    d->link_free_ns = now_ns() + (uint64_t)(1e9 * (backlog_s + sending_s));
    for (uint32_t i = 0; i < min_u64(n_sent, n_for_link); i++)
        expert_hold(batch[i], WORK_TIER_RAM, false);
    return 0;
}

/* Launches all that the device has or is being sent. */
static int launch_batch(struct host_dispatch *d, const struct mixture *m, struct err *err) {
    enum work_tier near = experts_near(d->x);
    struct kern_expert table[KERN_MAX_EXPERTS];
    memset(table, 0, m->experts.n_experts * sizeof *table);
    uint64_t ticket = 0;
    uint32_t count = 0;
    for (struct need *need = d->needs; need < d->needs + d->n_needs; need++) {
        if (!is_ready_in(need, near)) continue;
        table[need->expert->index] = expert_matrices(need->expert, near);
        ticket = max_u64(ticket, need->expert->where->ticket);
        need->state = NEED_LAUNCHED;
        count++;
    }
    if (count == 0) return 0;
    d->n_unlaunched -= count;
    if (ticket > d->x->transfers->n_landed && (mark(d, TRACE_WAIT_LINK, m->layer, 0, err) < 0 ||
                                               transfers_await(d->x->transfers, ticket, err) < 0))
        return -1;
    d->awaited_ticket = max_u64(d->awaited_ticket, ticket);
    return launch(d, m, table, count, err);
}

/* Between two rounds: frees the slots of what was launched, or else waits for a read. */
static int make_way(struct host_dispatch *d, struct err *err) {
    if (sync_device(d, err) < 0) return -1;
    finish_cpu_job(d);
    bool has_freed = false;
    for (struct need *need = d->needs; need < d->needs + d->n_needs; need++) {
        if (need->state != NEED_LAUNCHED) continue;
        expert_release(need->expert);
        need->state = NEED_MET;
        has_freed = true;
    }
    if (has_freed) return transfers_poll(d->x->transfers, 0, err);
    uint64_t start_ns = stopwatch_begin_read(d->device->stopwatch);
    int result = transfers_poll(d->x->transfers, -1, err);
    stopwatch_end_read(start_ns);
    return result;
}

static int run_round(struct host_dispatch *d, const struct mixture *m, bool is_first,
                     struct err *err) {
    struct expert_cache *x = d->x;
    bool has_link = experts_near(x) == WORK_TIER_VRAM;
    int has_slots = read_misses(d, err);
    if (has_slots < 0 ||
        (has_slots && prefetch_start(&d->prefetch, x, m->layer, WORK_TIER_STORAGE, err) < 0))
        return -1;
    if ((has_link && split_and_start(d, m, err) < 0) || launch_batch(d, m, err) < 0) return -1;
    /* What the link fetched ahead would be lost to the CPU's share. */
    if (!has_link || !is_first || m->cpu_x) return 0;
    return prefetch_start(&d->prefetch, x, m->layer, WORK_TIER_RAM, err);
}

int host_dispatch_misses(struct host_dispatch *d, const struct mixture *m,
                         const struct kern_choice *choices, struct kern_mix *mix, struct err *err) {
    if (d->x->is_whole) return 0;
    d->choices = choices;
    d->mix = mix;
    struct backend *b = d->device;
    struct transfers *transfers = d->x->transfers;
    if (stopwatch_collect(b->stopwatch, err) < 0 ||
        transfers_poll_guesses(transfers, d->idle, err) < 0 || b->ops->sync(b, d->idle, err) < 0 ||
        transfers_poll(transfers, 0, err) < 0)
        return -1;
    transfers->n_landed = max_u64(transfers->n_landed, d->awaited_ticket);
    list_needs(d, m, d->choices);
    if (run_round(d, m, true, err) < 0) return -1;
    while (d->n_unlaunched > 0)
        if (make_way(d, err) < 0 || run_round(d, m, false, err) < 0) return -1;
    if (prefetch_warm(d->x, 1, err) < 0) return -1;
    if (!d->mix->host_outputs) return 0;
    return mark(d, TRACE_WAIT_CPU, m->layer, 0, err) < 0 ? -1 : cpu_job_await(d->cpu_job, err);
}
