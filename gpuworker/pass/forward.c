#include "gpuworker/pass/forward.h"

#include <assert.h>

float *forward_take(struct forward *f, size_t n_floats) {
    float *room = (float *)(f->memory + f->ws->activations_at + f->taken_bytes);
    f->taken_bytes += round_up(sizeof(float) * n_floats * f->n_tokens, KERN_ALIGN);
    assert(f->taken_bytes <= f->ws->activations_bytes); /* as the block measured */
    return room;
}

const float *forward_vector(const struct forward *f, const struct vector *vector) {
    if (!vector) return NULL;
    assert(!f->cpu || vector->is_for_cpu);
    return (const float *)(f->memory + f->ws->vectors_at + (f->cpu ? vector->cpu_at : vector->at));
}

struct kern_frames forward_recurrent_frames(const struct forward *f, enum state_kind kind,
                                            uint32_t slot) {
    const struct state_layout *layout = &f->program->state;
    return (struct kern_frames){f->frames[kind] + state_part_at(layout, kind, slot),
                                state_page_bytes(layout, kind)};
}

struct kern_matmul forward_from_residual(const struct forward *f, const struct vector *norm) {
    return (struct kern_matmul){
        .x = f->x, .norm = forward_vector(f, norm), .norm_eps = f->program->model->norm_eps};
}

struct kern_matmul forward_into_residual(const struct forward *f, const float *x) {
    return (struct kern_matmul){.x = x, .epilogue = KERN_ADD, .y = {forward_output(f)}};
}

struct kern_norm forward_norm(const struct forward *f, const float *x, const struct vector *gain,
                              float *y) {
    return (struct kern_norm){.n_rows = f->n_tokens,
                              .n_cols = gain->tensor.n_cols,
                              .x = x,
                              .gain = forward_vector(f, gain),
                              .norm_eps = f->program->model->norm_eps,
                              .y = y,
                              .y_stride = gain->tensor.n_cols};
}

struct kern_matmul forward_block_result(struct forward *f, const float *x,
                                        const struct vector *post_norm) {
    if (!post_norm) return forward_into_residual(f, x);
    return (struct kern_matmul){.x = x, .y = {forward_take(f, post_norm->tensor.n_cols)}};
}

void forward_add_normed(const struct forward *f, uint32_t layer, const float *x,
                        const struct vector *gain, const struct vector *scale) {
    struct kern_norm op = forward_norm(f, x, gain, forward_output(f));
    op.adds = true;
    op.scale = forward_vector(f, scale);
    schedule_norm(f->schedule, layer, op);
}

struct kern_matmul forward_product(const struct forward *f, uint32_t unit, struct kern_matmul op) {
    op.n_tokens = f->n_tokens;
    op.scratch = forward_scratch(f);
    const struct unit *matrices = &f->program->model->units[unit];
    if (op.n_matrices == 0) op.n_matrices = matrices->n_tensors;
    const struct tensor *tensors = matrices->tensors + (matrices->n_tensors - op.n_matrices);
    for (uint32_t i = 0; i < op.n_matrices; i++) op.scales[i] = forward_vector(f, tensors[i].scale);
    return op;
}

void forward_matmul(const struct forward *f, uint32_t unit, struct kern_matmul op) {
    schedule_matmul(f->schedule, f->cpu, &f->program->model->units[unit],
                    forward_product(f, unit, op));
}

struct forward forward_on_cpu(const struct forward *f) {
    struct forward host = *f;
    host.ws = &f->share->ws;
    host.memory = f->share->memory;
    host.x = (float *)(host.memory + host.ws->input_at);
    host.update = NULL;
    host.taken_bytes = 0;
    host.cpu = f->share->cpu;
    return host;
}
