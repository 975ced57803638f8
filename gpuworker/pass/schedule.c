#include "gpuworker/pass/schedule.h"

#include <stdlib.h>

#include "shared/util.h"

struct step {
    enum { STEP_MATMUL, STEP_ATTENTION } kind;
    union {
        struct kern_matmul matmul;
        struct kern_attention attention;
    };
};

struct segment {
    uint32_t first_step, n_steps;
    bool is_streamed;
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

static void append(struct schedule *s, const struct step *step, bool is_streamed, uint32_t unit) {
    if (s->n_steps == s->capacity) {
        s->capacity = 2 * s->capacity + 16;
        s->steps = xrealloc(s->steps, s->capacity, sizeof *s->steps);
        s->segments = xrealloc(s->segments, s->capacity, sizeof *s->segments);
    }
    if (s->n_segments == 0 || is_streamed || s->segments[s->n_segments - 1].is_streamed)
        s->segments[s->n_segments++] = (struct segment){s->n_steps, 0, is_streamed, unit};
    s->segments[s->n_segments - 1].n_steps++;
    s->steps[s->n_steps++] = *step;
}

static void bind_unit(struct kern_matmul *op, const struct unit *unit, const uint8_t *device) {
    op->n_cols = unit->tensors[0].n_cols;
    op->n_matrices = unit->n_tensors;
    for (uint32_t i = 0; i < unit->n_tensors; i++)
        op->w[i] = (struct kern_matrix){device + unit->device_at[i], unit->tensors[i].type,
                                        unit->tensors[i].n_rows};
}

void schedule_matmul(struct schedule *s, uint32_t unit, struct kern_matmul op) {
    const uint8_t *device = weights_resident(s->weights, unit);
    if (device) bind_unit(&op, &s->model->units[unit], device);
    append(s, &(struct step){STEP_MATMUL, .matmul = op}, !device, unit);
}

void schedule_attention(struct schedule *s, struct kern_attention op) {
    append(s, &(struct step){STEP_ATTENTION, .attention = op}, false, 0);
}

static int launch(struct backend *b, const struct step *step, struct err *err) {
    return step->kind == STEP_MATMUL ? b->ops->matmul(b, &step->matmul, err)
                                     : b->ops->attention(b, &step->attention, err);
}

static int run_segment(struct schedule *s, const struct segment *segment,
                       const struct progress *progress, struct err *err) {
    if (segment->is_streamed) {
        const uint8_t *device = weights_acquire(s->weights, segment->unit, err);
        if (!device) return -1;
        bind_unit(&s->steps[segment->first_step].matmul, &s->model->units[segment->unit], device);
    }
    /* On the CPU a launch is the work itself, and a segment may take minutes. */
    for (uint32_t i = segment->first_step; i < segment->first_step + segment->n_steps; i++)
        if ((progress && progress_report(progress, i, s->n_steps, err) < 0) ||
            weights_pump(s->weights, err) < 0 || launch(s->backend, &s->steps[i], err) < 0)
            return -1;
    return segment->is_streamed ? weights_release(s->weights, err) : 0;
}

int schedule_run(struct schedule *s, const struct progress *progress, struct err *err) {
    int result = 0;
    for (uint32_t i = 0; result == 0 && i < s->n_segments; i++)
        result = run_segment(s, &s->segments[i], progress, err);
    s->n_steps = s->n_segments = 0;
    return result;
}
