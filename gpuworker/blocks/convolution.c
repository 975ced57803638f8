#include "gpuworker/blocks/convolution.h"

#include "gpuworker/pass/forward.h"

struct short_convolution convolution_take(struct builder *b, const char *role,
                                          uint32_t n_channels) {
    struct short_convolution c = {build_vector(b, role, KERN_CONVOLUTION_TAPS, n_channels),
                                  b->model->n_convolved, n_channels};
    b->model->n_convolved += (uint32_t)round_up(n_channels, KERN_ALIGN / sizeof(float));
    return c;
}

void convolution_add_state(const struct short_convolution *c, struct state_layout *layout) {
    uint64_t end = round_up(c->first_channel + c->n_channels, KERN_ALIGN / sizeof(float));
    layout->n_convolved = (uint32_t)max_u64(layout->n_convolved, end);
}

static struct kern_frames frames_of(const struct short_convolution *c, const struct forward *f,
                                    enum state_kind kind) {
    const struct state_layout *layout = &f->program->state;
    return (struct kern_frames){f->frames[kind] + state_history_at(layout, kind, c->first_channel),
                                state_page_bytes(layout, kind)};
}

static struct kern_history history_of(const struct short_convolution *c, const struct forward *f) {
    return (struct kern_history){KERN_CONVOLUTION_TAPS - 1, c->n_channels,
                                 frames_of(c, f, STATE_RECURRENT), frames_of(c, f, STATE_GUESSES)};
}

struct kern_convolution convolution_in(const struct short_convolution *c, const struct forward *f,
                                       const float *x, float *y) {
    return (struct kern_convolution){.history = history_of(c, f),
                                     .n_tokens = f->n_tokens,
                                     .x = x,
                                     .y = y,
                                     .taps = forward_vector(f, c->taps),
                                     .n_spans = f->batch->n_parts,
                                     .spans = forward_input(f, f->batch->spans_at[STATE_RECURRENT]),
                                     .tables = forward_input(f, f->batch->tables_at)};
}

void convolution_replay(const struct short_convolution *c, const struct forward *f, uint32_t layer,
                        const struct replay *path) {
    schedule_history_commit(f->schedule, layer,
                            (struct kern_history_commit){history_of(c, f), path->state,
                                                         path->is_empty, path->n_guesses,
                                                         path->cells});
}
