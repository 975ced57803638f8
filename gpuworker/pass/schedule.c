#include "gpuworker/pass/schedule.h"

#include <stdlib.h>

#include "shared/trace/trace.h"
#include "shared/util.h"

struct step {
    enum { STEP_MATMUL, STEP_ATTENTION, STEP_MIXTURE, STEP_TO_HOST, STEP_TO_DEVICE } kind;
    struct backend *backend;
    struct activity activity;
    union {
        struct kern_matmul matmul;
        struct kern_attention attention;
        struct {
            struct dispatch *dispatch;
            struct mixture ops;
        } mixture;
        struct {
            void *to;
            const void *from;
            size_t size;
        } hand_off;
    };
};

enum segment_kind { SEGMENT_RESIDENT, SEGMENT_STREAMED, SEGMENT_CPU };

struct segment {
    enum segment_kind kind;
    uint32_t first_step, n_steps;
    uint32_t unit; /* if it is streamed */
};

struct schedule {
    const struct model *model;
    struct weights *weights;
    struct backend *backend;
    uint32_t n_steps, n_segments, capacity;
    struct step *steps;
    struct segment *segments;
};

struct schedule *schedule_new(const struct model *model, struct weights *weights,
                              struct backend *backend) {
    struct schedule *s = xcalloc(1, sizeof *s);
    *s = (struct schedule){.model = model, .weights = weights, .backend = backend};
    return s;
}

void schedule_free(struct schedule *s) {
    if (!s) return;
    free(s->steps);
    free(s->segments);
    free(s);
}

static void append(struct schedule *s, struct step step, enum segment_kind kind, uint32_t unit) {
    if (s->n_steps == s->capacity) {
        s->capacity = 2 * s->capacity + 16;
        s->steps = xrealloc(s->steps, s->capacity, sizeof *s->steps);
        s->segments = xrealloc(s->segments, s->capacity, sizeof *s->segments);
    }
    if (s->n_segments == 0 || kind == SEGMENT_STREAMED ||
        kind != s->segments[s->n_segments - 1].kind)
        s->segments[s->n_segments++] = (struct segment){kind, s->n_steps, 0, unit};
    s->segments[s->n_segments - 1].n_steps++;
    s->steps[s->n_steps++] = step;
}

static void bind_unit(struct kern_matmul *op, const struct unit *unit, const uint8_t *device) {
    for (uint32_t i = 0; i < unit->n_tensors; i++) op->w[i].data = device + unit->device_at[i];
}

static struct activity product_of(const struct model *model, uint32_t index) {
    static const enum trace_kind kinds[UNITS_PER_LAYER] = {[UNIT_QKV] = TRACE_QKV,
                                                           [UNIT_ATTN_OUT] = TRACE_ATTN_OUT,
                                                           [UNIT_GATE_UP] = TRACE_GATE_UP,
                                                           [UNIT_DOWN] = TRACE_DOWN};
    const struct unit *unit = &model->units[index];
    return (struct activity){index == model_output_unit(model) ? TRACE_OUTPUT
                                                               : kinds[index % UNITS_PER_LAYER],
                             unit->layer, unit_weight_bytes(unit)};
}

void schedule_matmul(struct schedule *s, struct backend *cpu, uint32_t index,
                     struct kern_matmul op) {
    const struct unit *unit = &s->model->units[index];
    op.n_cols = unit->tensors[0].n_cols;
    op.n_matrices = unit->n_tensors;
    for (uint32_t i = 0; i < unit->n_tensors; i++)
        op.w[i] = (struct kern_matrix){cpu ? weights_in_ram(s->weights, index, i) : NULL,
                                       unit->tensors[i].type, unit->tensors[i].n_rows};
    const uint8_t *device = weights_resident(s->weights, index);
    if (device) bind_unit(&op, unit, device);
    struct step step = {STEP_MATMUL, cpu ? cpu : s->backend, product_of(s->model, index),
                        .matmul = op};
    append(s, step, cpu ? SEGMENT_CPU : device ? SEGMENT_RESIDENT : SEGMENT_STREAMED, index);
}

void schedule_attention(struct schedule *s, struct kern_attention op) {
    struct step step = {
        STEP_ATTENTION, s->backend, {TRACE_ATTENTION, op.layer, 0}, .attention = op};
    append(s, step, SEGMENT_RESIDENT, 0);
}

void schedule_mixture(struct schedule *s, struct dispatch *dispatch,
                      const struct mixture *mixture) {
    struct step step = {STEP_MIXTURE,
                        s->backend,
                        {TRACE_ROUTE, mixture->layer, 0},
                        .mixture = {dispatch, *mixture}};
    append(s, step, SEGMENT_RESIDENT, 0);
}

void schedule_to_host(struct schedule *s, void *host, const void *device, size_t size) {
    struct step step = {
        STEP_TO_HOST, s->backend, {.kind = TRACE_HAND_OFF}, .hand_off = {host, device, size}};
    append(s, step, SEGMENT_CPU, 0);
}

void schedule_to_device(struct schedule *s, void *device, const void *host, size_t size) {
    struct step step = {
        STEP_TO_DEVICE, s->backend, {.kind = TRACE_HAND_OFF}, .hand_off = {device, host, size}};
    append(s, step, SEGMENT_CPU, 0);
}

static int launch(struct schedule *s, const struct step *step, struct err *err) {
    struct backend *b = step->backend;
    if (step->kind == STEP_MATMUL) return b->ops->matmul(b, &step->matmul, err);
    if (step->kind == STEP_ATTENTION) return b->ops->attention(b, &step->attention, err);
    if (step->kind == STEP_MIXTURE)
        return dispatch_run(step->mixture.dispatch, step->mixture.ops, err);
    if ((step->kind == STEP_TO_HOST ? b->ops->download : b->ops->upload)(
            b, step->hand_off.to, step->hand_off.from, step->hand_off.size, err) < 0)
        return -1;
    return step->kind == STEP_TO_HOST ? weights_sync(s->weights, err) : 0;
}

static int mark(struct schedule *s, struct activity activity, struct err *err) {
    return stopwatch_mark(s->backend->stopwatch, BACKEND_COMPUTE, activity, err);
}

static int run_on_cpu(struct schedule *s, const struct step *step, struct err *err) {
    const struct activity *job = &step->activity;
    if (mark(s, (struct activity){TRACE_WAIT_CPU, job->layer, 0}, err) < 0) return -1;
    uint64_t start_ns = now_ns();
    int result = launch(s, step, err);
    trace_ring_add((struct trace_span){start_ns, now_ns(), job->size_bytes, TRACE_ON_CPU, job->kind,
                                       job->layer});
    return result;
}

static int run_step(struct schedule *s, const struct step *step, struct err *err) {
    trace_push(step->activity.kind, step->activity.layer);
    int result = step->backend != s->backend        ? run_on_cpu(s, step, err)
                 : mark(s, step->activity, err) < 0 ? -1
                                                    : launch(s, step, err);
    trace_pop();
    return result;
}

static int await_weights(struct schedule *s, const struct segment *segment, struct err *err) {
    const struct unit *unit = &s->model->units[segment->unit];
    if (mark(s, (struct activity){TRACE_WAIT_LINK, unit->layer, 0}, err) < 0) return -1;
    const uint8_t *device = weights_acquire(s->weights, segment->unit, err);
    if (!device) return -1;
    bind_unit(&s->steps[segment->first_step].matmul, unit, device);
    return 0;
}

static int run_segment(struct schedule *s, const struct segment *segment,
                       const struct progress *progress, struct err *err) {
    if (segment->kind == SEGMENT_STREAMED && await_weights(s, segment, err) < 0) return -1;
    /* On the CPU a launch is the work itself, and a segment may take minutes. */
    for (uint32_t i = segment->first_step; i < segment->first_step + segment->n_steps; i++)
        if ((progress && progress_report(progress, i, s->n_steps, err) < 0) ||
            weights_pump(s->weights, err) < 0 || run_step(s, &s->steps[i], err) < 0)
            return -1;
    return segment->kind == SEGMENT_STREAMED ? weights_release(s->weights, err) : 0;
}

int schedule_run(struct schedule *s, const struct progress *progress, struct err *err) {
    int result = 0;
    for (uint32_t i = 0; result == 0 && i < s->n_segments; i++)
        result = run_segment(s, &s->segments[i], progress, err);
    s->n_steps = s->n_segments = 0;
    return result;
}
