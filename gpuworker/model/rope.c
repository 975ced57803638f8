#include "gpuworker/model/rope.h"

#include <errno.h>
#include <math.h>

#include "gpuworker/model/keys.h"

/* YaRN (arXiv:2309.00071) leaves alone the pairs that go round this often in the original context,
 * scales those that go round this seldom, and blends between them. The paper calls them beta and
 * alpha. */
enum { YARN_FAST_ROUNDS = 32, YARN_SLOW_ROUNDS = 1 };

static uint32_t original_ctx_size(struct builder *b) {
    uint32_t size = key_u32(b, "rope.scaling.original_context_length", 0);
    return size ? size : b->model->train_ctx_size;
}

static void read_scaling(struct builder *b, struct rope *rope) {
    struct gguf_str type = key_str(b, "rope.scaling.type", "linear");
    float old_scale = key_real(b, "rope.scale_linear", 0);
    rope->scale = key_real(b, "rope.scaling.factor", old_scale);
    rope->magnitude = key_real(b, "rope.scaling.attn_factor", 1);
    if (rope->scale == 0 || gguf_str_is(type, "none")) rope->scale = 1;
    if (gguf_str_is(type, "none") || gguf_str_is(type, "linear")) return;
    if (!gguf_str_is(type, "yarn"))
        build_fail(b, ENOTSUP,
                   "RoPE scaling '%.*s' is not supported (supported: none, linear, yarn)",
                   (int)min_u64(type.size, 64), type.data);

    rope->yarn_ctx_size = original_ctx_size(b);
    rope->fast_rounds = YARN_FAST_ROUNDS;
    rope->slow_rounds = YARN_SLOW_ROUNDS;
    if (rope->scale > 1) rope->magnitude *= 1 + 0.1F * logf(rope->scale); /* its temperature */
}

static struct rope read_unscaled(struct builder *b, const char *size_key, const char *base_key,
                                 uint32_t head_size, enum rope_pairing pairing) {
    uint32_t n_dims = key_count(b, size_key, head_size, head_size);
    float base = key_real(b, base_key, 10000);
    if (n_dims % 2) build_fail(b, EINVAL, "%s.%s is odd", b->architecture, size_key);
    if (base == 0) build_fail(b, EINVAL, "%s.%s is 0", b->architecture, base_key);
    return (struct rope){n_dims / 2, pairing, base, .scale = 1, .magnitude = 1};
}

void rope_read(struct builder *b, uint32_t head_size, enum rope_pairing pairing) {
    b->model->rope = read_unscaled(b, "rope.dimension_count", "rope.freq_base", head_size, pairing);
    read_scaling(b, &b->model->rope);
}

void rope_read_window(struct builder *b, uint32_t head_size) {
    struct model *m = b->model;
    m->window_rope = read_unscaled(b, "rope.dimension_count_swa", "rope.freq_base_swa", head_size,
                                   m->rope.pairing);
    if (m->rope.magnitude != 1)
        key_refuse(b, m->rope.yarn_ctx_size ? "rope.scaling.type" : "rope.scaling.attn_factor",
                   "a temperature beside a second RoPE");
}

void rope_take_divisors(struct builder *b) {
    struct rope *rope = &b->model->rope;
    if (build_has(b, "rope_freqs.weight"))
        rope->divisors = build_take(b, "rope_freqs.weight", rope->n_pairs, 1);
}

void rope_read_yarn_keys(struct builder *b) {
    struct rope *rope = &b->model->rope;
    if (!rope->yarn_ctx_size) return;
    rope->fast_rounds = key_real(b, "rope.scaling.yarn_beta_fast", YARN_FAST_ROUNDS);
    rope->slow_rounds = key_real(b, "rope.scaling.yarn_beta_slow", YARN_SLOW_ROUNDS);
    if (rope->slow_rounds == 0 || rope->fast_rounds < rope->slow_rounds)
        build_fail(b, EINVAL,
                   "%s.rope.scaling.yarn_beta_slow must be above 0, and at most yarn_beta_fast",
                   b->architecture);
    /* A multiplier of 1 takes YaRN's own temperature back. */
    float multiplier = key_real(b, "rope.scaling.yarn_log_multiplier", 0);
    if (rope->scale > 1) rope->magnitude /= 1 + 0.1F * multiplier * logf(rope->scale);
}

void rope_read_compressed(struct builder *b, uint32_t head_size) {
    static const char size_key[] = "rope.dimension_count",
                      base_key[] = "attention.compress_rope_freq_base";
    struct model *m = b->model;
    key_real(b, base_key, NAN); /* it has no default */
    m->window_rope = read_unscaled(b, size_key, "rope.freq_base", head_size, ROPE_ADJACENT);
    m->rope = read_unscaled(b, size_key, base_key, head_size, ROPE_ADJACENT);
    read_scaling(b, &m->rope);
    rope_read_yarn_keys(b);
    m->rope.magnitude = 1;
}

float rope_move_temperature(struct builder *b) {
    struct rope *rope = &b->model->rope;
    if (rope->scale < 1 || (rope->scale > 1 && !rope->yarn_ctx_size))
        key_refuse(b, "rope.scaling.factor", "scaling RoPE other than with YaRN");
    float multiplier = key_real(b, "rope.scaling.yarn_log_multiplier", 0); /* has the 0.1 in it */
    if (multiplier != 0) rope->magnitude /= 1 + 0.1F * logf(rope->scale);
    float of_each = rope->magnitude * (1 + multiplier * logf(rope->scale));
    return of_each * of_each;
}

void rope_read_temperature(struct builder *b) {
    b->model->rope.query_growth = key_real(b, "attention.temperature_scale", 0);
    b->model->rope.query_step = original_ctx_size(b);
}

float rope_query_scale(const struct rope *rope, uint32_t position) {
    if (rope->grows_smoothly)
        return (float)(1 + rope->query_growth * log(fmax(1, (position + 1.0) / rope->query_step)));
    uint32_t n_steps = position / rope->query_step;
    return (float)(1 + rope->query_growth * log1p(n_steps));
}

/* Which pair, as a fraction, goes round so often in the original context. */
static double pair_with_rounds(const struct rope *rope, double n_rounds) {
    return rope->n_pairs * log(rope->yarn_ctx_size / (2 * M_PI * n_rounds)) /
           log((double)rope->base);
}

/* From 0 for a pair that keeps its speed to 1 for one that is scaled in full. The ends of the ramp
 * are rounded outwards, as in llama.cpp. */
static double scaled_part(const struct rope *rope, uint32_t pair) {
    if (!rope->yarn_ctx_size) return 1;
    double first = fmax(floor(pair_with_rounds(rope, rope->fast_rounds)), 0);
    double last = fmin(ceil(pair_with_rounds(rope, rope->slow_rounds)), 2.0 * rope->n_pairs - 1);
    if (pair <= first) return 0;
    return pair >= last ? 1 : (pair - first) / (last - first);
}

double rope_turn(const struct rope *rope, uint32_t pair) {
    double turn = pow(rope->base, -(double)pair / rope->n_pairs), part = scaled_part(rope, pair);
    return (1 - part) * turn + part * turn / rope->scale;
}
