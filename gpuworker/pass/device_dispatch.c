#include "gpuworker/pass/device_dispatch.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/backend/memory.h"
#include "gpuworker/pass/cpu_service.h"
#include "gpuworker/weights/device_table.h"
#include "gpuworker/weights/prefetch.h"
#include "shared/ipc/yield.h"
#include "shared/log.h"
#include "shared/trace/trace_ring.h"

enum {
    WARMED_A_PASS = 4,   /* experts: about what a drive reads in that time */
    STALL_NS = 50000000, /* a wait for the drive is counted as it goes once it is so long */
};

_Static_assert((int)RATES_MAX_FETCH_TOKENS == KERN_FETCH_MAX_TOKENS, "the costs are of this");

struct launched_step {
    uint32_t layer;
    enum trace_kind activity; /* that the stopwatch takes its fetch for */
};

struct device_dispatch {
    struct expert_cache *x;
    struct backend *device;
    struct dispatch_options *options;
    struct device_table *table;
    struct cpu_service *service; /* or NULL */
    struct backend_event *idle;
    struct io_ring *ring; /* once a pass has needed it */
    struct yield_backoff backoff;

    /* One piece of host memory that the device can reach. */
    struct kern_terms *terms;
    uint32_t *has_given_up; /* on the CPU or the drive, in this pass or the last */
    struct kern_report *reports;
    struct kern_need *needs; /* [step][most_needs] */
    uint32_t most_needs;

    struct kern_fetch op; /* what all steps of the pass share */
    uint32_t n_launched, n_followed;
    uint64_t news_ns, stalled_ns; /* the second is counted, but in no report yet */
    struct launched_step steps[];
};

struct device_dispatch *device_dispatch_new(struct expert_cache *x,
                                            struct dispatch_options *options, struct err *err) {
    const struct model *model = x->layout.model;
    struct backend *b = x->transfers->backend;
    uint32_t most_steps = model->n_blocks;
    struct device_dispatch *d = xcalloc(1, sizeof *d + most_steps * sizeof *d->steps);
    *d = (struct device_dispatch){.x = x, .device = b, .options = options};
    d->most_needs = min_u64((uint64_t)KERN_FETCH_MAX_TOKENS * model->n_choices, model->n_experts);

    size_t reports_at = 2 * (size_t)KERN_ALIGN;
    size_t needs_at = reports_at + (most_steps + 1) * sizeof *d->reports;
    uint8_t *memory =
        memory_host_alloc(b, needs_at + sizeof *d->needs * most_steps * d->most_needs, err);
    if (!memory) goto fail;
    d->terms = memset(memory, 0, needs_at);
    d->has_given_up = (uint32_t *)(memory + KERN_ALIGN);
    d->reports = (struct kern_report *)(memory + reports_at);
    d->needs = (struct kern_need *)(memory + needs_at);
    if (!(d->table = device_table_new(x, err)) || !(d->idle = b->ops->event_new(b, err))) goto fail;
    if (!options->cpu) return d;
    d->service =
        cpu_service_new(options->cpu, &options->split, d->terms, d->reports, most_steps, err);
    if (d->service) return d;
fail:
    device_dispatch_free(d);
    return NULL;
}

void device_dispatch_free(struct device_dispatch *d) {
    if (!d) return;
    cpu_service_free(d->service);
    if (d->ring) memory_unpin(d->device, d->ring);
    if (d->idle) d->device->ops->event_free(d->device, d->idle);
    device_table_free(d->table);
    memory_host_free(d->device, d->terms);
    free(d);
}

/* Beginning */

/* If all of a layer's choices miss. */
static double longest_wait_ns(const struct device_dispatch *d, uint32_t n_tokens) {
    const struct expert_layout *layout = &d->x->layout;
    uint64_t slot_bytes = 0;
    for (uint32_t size = 0; size < layout->n_sizes; size++)
        if (layout->sizes[size].n_experts)
            slot_bytes = max_u64(slot_bytes, layout->sizes[size].slot_bytes);
    uint64_t count = min_u64((uint64_t)n_tokens * layout->model->n_choices, d->most_needs);
    return 1e9 * cost_read_s(d->options->split.rates, 1e-9 * (double)(count * slot_bytes));
}

/* A kernel that gives up wastes its pass. And the CPU back end gains more by computing its hits
 * while the drive reads. */
static bool may_start_reads(const struct device_dispatch *d, uint32_t n_tokens) {
    if (d->options->reads != DISPATCH_READS_AUTO) return d->options->reads == DISPATCH_READS_DEVICE;
    return d->device->memory_gb_s > 0 && longest_wait_ns(d, n_tokens) <= KERN_PATIENCE_NS / 2.0 &&
           path_is_device_quicker(&d->options->path, n_tokens, d->x->is_sweep);
}

static int open_ring(struct device_dispatch *d, struct err *err) {
    if (d->ring) return 0;
    if (!(d->ring = io_ring_of(d->x->transfers->io, err))) return -1;
    memory_pin(d->device, d->ring, IO_RING_BYTES, true);
    return 0;
}

static int leave_to_host(const struct device_dispatch *d, struct err *err) {
    if (d->options->reads != DISPATCH_READS_DEVICE || memory_reaches_all(d->device)) return 0;
    return err_set(err, ENOTSUP, "--reads device needs RAM that is pinned for the GPU to read; %s",
                   d->device->reaches_pinned ? "lower --ram" : "this driver offers none");
}

int device_dispatch_begin(struct device_dispatch *d, uint32_t n_tokens, uint8_t *memory,
                          struct err *err) {
    if (*d->has_given_up) path_note_give_up(&d->options->path);
    *d->has_given_up = false;
    if (path_rests_device(&d->options->path)) return 0; /* the host's waits have no limit */
    bool may_read = !experts_are_all_in_ram(d->x);
    if (n_tokens > KERN_FETCH_MAX_TOKENS || (may_read && !may_start_reads(d, n_tokens))) return 0;
    if (may_read && memory_reaches_all(d->device) && open_ring(d, err) < 0) return -1;
    if (!memory_reaches_all(d->device)) return leave_to_host(d, err);
    if (may_read && (transfers_poll(d->x->transfers, 0, err) < 0 ||
                     prefetch_warm(d->x, WARMED_A_PASS, err) < 0))
        return -1;
    if (!device_table_list_spares(d->table, n_tokens, may_read)) return 0;

    const struct model *model = d->x->layout.model;
    const struct rates *rates = d->options->split.rates;
    d->op = (struct kern_fetch){.n_tokens = n_tokens,
                                .n_experts = model->n_experts,
                                .n_choices = model->n_choices,
                                .terms = d->terms,
                                .has_given_up = d->has_given_up};
    *d->terms = (struct kern_terms){.link_s = (float)(1 / rates->misses.link_gb_s),
                                    .device_s = (float)(1 / rates->experts_gb_s)};
    if (device_table_upload(d->table, memory, may_read ? d->ring : NULL, &d->op, err) < 0 ||
        (may_read && io_ring_start(d->x->transfers->io, err) < 0))
        return -1;
    if (d->service && split_is_worthwhile(&d->options->split)) cpu_service_start(d->service);
    return 1;
}

/* Launching */

static bool has_guesses(const struct device_dispatch *d, const struct mixture *m) {
    return m->later_router.router && d->options->routing == WORK_ROUTING_MODEL;
}

void device_dispatch_guess(const struct device_dispatch *d, const struct mixture *m,
                           struct kern_route *op) {
    if (!has_guesses(d, m)) return;
    op->guess = m->later_router;
    op->guess.choices = d->op.plan->guesses;
}

/* If the ioserver fails, so does the ring: the device runs on, and the pass's end reports it. */
static int keep_transfers_going(struct device_dispatch *d, struct err *err) {
    struct err ignored;
    if (d->op.ring) transfers_poll(d->x->transfers, 0, &ignored);
    int n_started = device_table_start_copies(d->table, err);
    if (n_started > (int)d->terms->n_started)
        __atomic_store_n(&d->terms->n_started, n_started, __ATOMIC_RELEASE);
    return n_started < 0 ? -1 : 0;
}

static int mark(struct device_dispatch *d, enum trace_kind kind, uint32_t layer,
                uint64_t size_bytes, struct err *err) {
    return stopwatch_mark(d->device->stopwatch, BACKEND_COMPUTE,
                          (struct activity){kind, layer, size_bytes}, err);
}

int device_dispatch_experts(struct device_dispatch *d, const struct mixture *m,
                            const struct kern_choice *host_choices, struct err *err) {
    struct backend *b = d->device;
    struct kern_fetch fetch = d->op;
    fetch.step = d->n_launched;
    fetch.choices = m->route.choices;
    fetch.layer = device_table_layer(d->table, m->layer);
    fetch.report = &d->reports[fetch.step];
    fetch.needs = d->needs + (size_t)fetch.step * d->most_needs;
    if (has_guesses(d, m)) {
        fetch.guesses = fetch.plan->guesses;
        fetch.later = device_table_layer(d->table, m->later_layer);
    }
    struct kern_experts experts = m->experts, on_cpu = m->on_cpu;
    experts.device_experts = fetch.plan->experts;
    on_cpu.choices = host_choices;
    if (d->service) cpu_service_expect(d->service, &fetch, m->layer, &on_cpu);

    /* A wait that is marked as one costs two events, so only a trace has that. */
    enum trace_kind wait = fetch.ring ? TRACE_WAIT_STORAGE : TRACE_WAIT_LINK;
    struct launched_step *step = &d->steps[fetch.step];
    *step = (struct launched_step){m->layer, trace_ring_is_detail_wanted() ? wait : TRACE_ROUTE};
    if (mark(d, step->activity, m->layer, 0, err) < 0 || b->ops->fetch(b, &fetch, err) < 0)
        return -1;
    d->n_launched++;
    uint64_t most_used = min_u64((uint64_t)fetch.n_tokens * fetch.n_choices, fetch.n_experts);
    if (keep_transfers_going(d, err) < 0 ||
        mark(d, TRACE_EXPERTS, m->layer,
             most_used * layout_expert_bytes(d->x->layout.model, m->layer), err) < 0)
        return -1;
    return b->ops->experts(b, &experts, err);
}

void device_dispatch_mix(const struct device_dispatch *d, const struct mixture *m,
                         struct kern_mix *op) {
    if (!d->service) return;
    struct kern_report *report = &d->reports[d->n_launched - 1];
    op->host_outputs = m->on_cpu.outputs;
    op->device_experts = d->op.plan->experts;
    op->is_host_done = &report->is_job_done;
    op->waited_ns = &report->cpu_wait_ns;
    op->has_given_up = d->has_given_up;
}

/* Following */

/* So that a stalled drive shows while it lasts. */
static void count_stall(struct device_dispatch *d) {
    const struct io_ring *ring = d->op.ring;
    uint64_t waited_ns = now_ns() - d->news_ns;
    if (!ring || waited_ns < STALL_NS) return;
    d->news_ns += waited_ns;
    uint32_t latest = __atomic_load_n(&ring->n_posted, __ATOMIC_ACQUIRE);
    if (__atomic_load_n(&ring->ended[latest % IO_RING_PLACES], __ATOMIC_ACQUIRE) == latest) return;
    stopwatch_rebook(d->device->stopwatch, d->steps->activity, TRACE_WAIT_STORAGE, waited_ns);
    d->stalled_ns += waited_ns;
}

static void book_time(struct device_dispatch *d, const struct launched_step *step,
                      const struct kern_report *report) {
    struct stopwatch *watch = d->device->stopwatch;
    uint64_t moved_bytes = report->n_moved * layout_slot_bytes(d->x->layout.model, step->layer);
    stopwatch_rebook(watch, step->activity, TRACE_WAIT_LINK, report->link_wait_ns);
    stopwatch_rebook(watch, step->activity, TRACE_WAIT_STORAGE,
                     sub_or_zero(report->read_wait_ns, d->stalled_ns));
    d->stalled_ns = sub_or_zero(d->stalled_ns, report->read_wait_ns);
    d->news_ns = now_ns();
    stopwatch_rebook(watch, TRACE_MIX, TRACE_WAIT_CPU, report->cpu_wait_ns);
    if (moved_bytes) transfers_count_copy(d->x->transfers, moved_bytes, report->link_wait_ns);
}

static void follow_step(struct device_dispatch *d) {
    const struct launched_step *step = &d->steps[d->n_followed];
    const struct kern_report *report = &d->reports[d->n_followed];
    const struct kern_need *needs = d->needs + (size_t)d->n_followed++ * d->most_needs;
    struct work_expert_stats *stats = d->options->stats;
    uint32_t n_uses[KERN_MAX_EXPERTS] = {0};
    for (const struct kern_need *need = needs; need < needs + report->n_needs; need++) {
        n_uses[need->expert] = need->n_uses;
        dispatch_count_need(d->options, d->x, step->layer, need->origin, need->n_uses);
        if (need->origin == KERN_STORAGE) device_table_count_read(d->table, step->layer);
        if (need->for_cpu) stats->cpu_choices += need->n_uses;
    }
    stats->guesses += report->n_guessed;
    stats->right_guesses += report->n_guessed_right;
    experts_count_uses(d->x, step->layer, n_uses);
    book_time(d, step, report);
}

static int follow(struct device_dispatch *d, struct err *err) {
    struct backend *b = d->device;
    int is_idle;
    experts_review_if_due(d->x); /* before the pass, the drive and the device would wait for it */
    d->news_ns = now_ns();
    while ((is_idle = b->ops->query(b, d->idle, err)) == 0) {
        if (keep_transfers_going(d, err) < 0) return -1;
        count_stall(d);
        if (d->n_followed < d->n_launched &&
            __atomic_load_n(&d->reports[d->n_followed].is_complete, __ATOMIC_ACQUIRE)) {
            follow_step(d);
            /* Each copy leaves two marks, which would else be read while the device is idle. */
            if (stopwatch_collect(b->stopwatch, err) < 0) return -1;
        } else {
            yield_or_sleep(&d->backoff, 1000);
        }
    }
    return is_idle < 0 ? -1 : 0;
}

/* Ending */

static void update_rates(struct device_dispatch *d) {
    struct split *split = &d->options->split;
    double measured_gb_s = stopwatch_link_gb_s(d->device->stopwatch);
    if (measured_gb_s > 0) split->rates->misses.link_gb_s = measured_gb_s;
    double shareable_gb = 0, read_gb = 0;
    for (uint32_t i = 0; d->service && i < d->n_launched; i++) {
        const struct kern_need *needs = d->needs + (size_t)i * d->most_needs;
        uint32_t n_from[WORK_N_TIERS] = {0};
        for (uint32_t k = 0; k < d->reports[i].n_needs; k++) n_from[needs[k].origin]++;
        uint32_t n_misses = n_from[KERN_RAM] + n_from[KERN_STORAGE];
        double gb = 1e-9 * (double)layout_expert_bytes(d->x->layout.model, d->steps[i].layer);
        if (n_misses) split_note_layer(split, n_misses * gb, d->reports[i].has_job);
        if (n_from[KERN_STORAGE] == 0) shareable_gb += n_misses * gb;
        read_gb += n_from[KERN_STORAGE] * gb;
    }
    split_note_pass(split, shareable_gb, read_gb);
}

int device_dispatch_end(struct device_dispatch *d, bool is_complete, struct err *err) {
    struct backend *b = d->device;
    struct err later; /* the first failure is the one to tell */
    bool is_good = device_table_download(d->table, err) == 0 &&
                   b->ops->record(b, BACKEND_COMPUTE, d->idle, err) == 0 && follow(d, err) == 0;
    if (!is_good) transfers_drain(d->x->transfers, &later);
    if (d->service) cpu_service_finish(d->service);
    while (is_good && d->n_followed < d->n_launched) follow_step(d);
    if (is_good) update_rates(d);
    if (d->op.ring) is_good &= io_ring_stop(d->x->transfers->io, is_good ? err : &later) == 0;
    if (is_good && *d->has_given_up) {
        err_format(err, ECANCELED, "the GPU gave up waiting for the CPU or the drive");
        log_debug("%s, and the pass is run again", err->text);
        is_good = false;
    }
    /* A pass that was cut short leaves guesses half read. */
    is_good &= device_table_adopt(d->table, is_good && is_complete, is_good ? err : &later) == 0;

    memset(d->reports, 0, d->n_launched * sizeof *d->reports);
    d->n_launched = d->n_followed = d->stalled_ns = 0;
    return is_good ? 0 : -1;
}
