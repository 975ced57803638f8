#include "gpuworker/pass/dispatch.h"

#include <stdlib.h>

#include "gpuworker/backend/memory.h"
#include "gpuworker/pass/device_dispatch.h"
#include "gpuworker/pass/host_dispatch.h"
#include "gpuworker/pass/synthetic_routing.h"
#include "shared/util.h"

struct dispatch {
    struct expert_cache *x;
    struct backend *device;
    struct dispatch_options options;
    struct host_dispatch *on_host;
    struct device_dispatch *on_device;
    struct synthetic_routing *synthetic; /* or NULL */
    struct kern_choice *choices; /* the host's copy; if they are synthetic, one for each layer */

    /* In this pass. */
    bool is_shifted, is_on_device;
    uint32_t n_short_tokens;     /* its tokens, if the device might have taken it; else 0 */
    uint64_t earlier_read_bytes; /* of needed experts, before it */
};

static size_t n_layer_choices(const struct dispatch *d) {
    return (size_t)d->options.n_tokens * d->x->layout.model->n_choices;
}

struct dispatch *dispatch_new(struct expert_cache *x, const struct dispatch_options *options,
                              struct err *err) {
    const struct model *model = x->layout.model;
    struct backend *b = x->transfers->backend;
    struct dispatch *d = xcalloc(1, sizeof *d);
    *d = (struct dispatch){.x = x, .device = b, .options = *options};
    if (options->routing != WORK_ROUTING_MODEL)
        d->synthetic = synthetic_routing_new(model, options->routing);
    size_t n_choices = (d->synthetic ? model->n_expert_rows : 1) * n_layer_choices(d);
    d->choices = memory_host_alloc(b, n_choices * sizeof *d->choices, err);
    if (d->choices) d->on_host = host_dispatch_new(x, &d->options, err);
    if (d->on_host) d->on_device = device_dispatch_new(x, &d->options, err);
    if (d->on_device) return d;
    dispatch_free(d);
    return NULL;
}

void dispatch_free(struct dispatch *d) {
    if (!d) return;
    device_dispatch_free(d->on_device);
    host_dispatch_free(d->on_host);
    memory_host_free(d->device, d->choices);
    free(d->synthetic);
    free(d);
}

int dispatch_begin_pass(struct dispatch *d, uint32_t n_tokens, uint32_t position, uint8_t *memory,
                        struct err *err) {
    d->is_shifted = position >= d->options.shift_position;
    d->n_short_tokens = memory && n_tokens <= KERN_FETCH_MAX_TOKENS ? n_tokens : 0;
    d->earlier_read_bytes = d->options.stats->missed_storage_bytes;
    experts_begin_pass(d->x, n_tokens);
    /* The device's passes hide a review behind their work, but this one cannot wait a pass. */
    if (forecast_is_refuted(&d->x->forecast)) experts_review_if_due(d->x);
    int is_taken =
        memory && !d->x->is_whole ? device_dispatch_begin(d->on_device, n_tokens, memory, err) : 0;
    d->is_on_device = is_taken > 0;
    if (is_taken == 0) experts_review_if_due(d->x);
    if (is_taken < 0) experts_end_pass(d->x, false);
    return is_taken < 0 ? -1 : 0;
}

static void note_reads(struct dispatch *d) {
    double gb = 1e-9 * (double)(d->options.stats->missed_storage_bytes - d->earlier_read_bytes);
    double layer_s = cost_read_s(d->options.split.rates, gb) / d->x->layout.model->n_layers;
    path_note_reads(&d->options.path, d->n_short_tokens, layer_s);
}

int dispatch_end_pass(struct dispatch *d, bool is_complete, struct err *err) {
    int result = 0;
    if (d->is_on_device)
        result = device_dispatch_end(d->on_device, is_complete, err);
    else
        host_dispatch_end(d->on_host);
    experts_end_pass(d->x, is_complete && result == 0);
    if (d->n_short_tokens) note_reads(d);
    return result;
}

bool dispatch_waits(const struct dispatch *d) {
    return !d->x->is_whole && !d->is_on_device;
}

static struct kern_choice *host_choices(const struct dispatch *d, uint32_t layer) {
    return d->choices + (d->synthetic ? layer * n_layer_choices(d) : 0);
}

/* Unless the device has every expert, host_choices are good once it is idle. */
static int route(struct dispatch *d, const struct mixture *m, struct err *err) {
    struct backend *b = d->device;
    struct kern_choice *choices = host_choices(d, m->layer);
    struct kern_route op = m->route;
    if (!d->x->is_whole && (m->cpu_x || !d->is_on_device)) {
        op.host_choices = d->synthetic ? NULL : choices;
        op.host_x = m->cpu_x;
    }
    if (d->is_on_device) device_dispatch_guess(d->on_device, m, &op);
    if (b->ops->route(b, &op, err) < 0) return -1;
    if (!d->synthetic) return 0;
    synthetic_routing_choose(d->synthetic, m->layer, d->is_shifted, op.n_tokens, choices);
    return b->ops->upload(b, op.choices, choices, sizeof *choices * op.n_tokens * op.n_choices,
                          err);
}

int dispatch_route(struct dispatch *d, const struct mixture *m, struct err *err) {
    if (route(d, m, err) < 0) return -1;
    if (!d->is_on_device) return host_dispatch_hits(d->on_host, m, err);
    return device_dispatch_experts(d->on_device, m, host_choices(d, m->layer), err);
}

int dispatch_mix(struct dispatch *d, const struct mixture *m, struct err *err) {
    const struct kern_experts *op = &m->experts;
    struct kern_mix mix = {op->n_tokens,
                           op->n_embd,
                           op->n_choices,
                           op->choices,
                           op->outputs,
                           .y = m->y,
                           .shared = m->shared,
                           .shared_weights = m->route.shared_weights,
                           .overwrites = m->overwrites};
    if (d->is_on_device)
        device_dispatch_mix(d->on_device, m, &mix);
    else if (host_dispatch_misses(d->on_host, m, host_choices(d, m->layer), &mix, err) < 0)
        return -1;
    struct activity mixing = {TRACE_MIX, m->layer, 0};
    if (stopwatch_mark(d->device->stopwatch, BACKEND_COMPUTE, mixing, err) < 0) return -1;
    return d->device->ops->mix(d->device, &mix, err);
}
