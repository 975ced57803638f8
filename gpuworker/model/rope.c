#include "gpuworker/model/rope.h"

#include <errno.h>
#include <math.h>

#include "shared/util.h"

/* YaRN (arXiv:2309.00071) leaves alone the pairs that go round this often in the original context,
 * scales those that go round this seldom, and blends between them. The paper calls them beta and
 * alpha. llama.cpp heeds no key that names others in these architectures, so neither does ntx. */
enum { YARN_FAST_ROUNDS = 32, YARN_SLOW_ROUNDS = 1 };

static int read_scaling(struct rope *rope, const struct keys *keys, uint32_t ctx_size,
                        struct err *err) {
    struct gguf_str type = {"linear", 6};
    uint32_t original_size = 0;
    rope->magnitude = 1;
    if (keys_get_real(keys, "rope.scale_linear", &rope->scale, err) < 0 || /* the old name */
        keys_get_real(keys, "rope.scaling.factor", &rope->scale, err) < 0 ||
        keys_get_real(keys, "rope.scaling.attn_factor", &rope->magnitude, err) < 0 ||
        keys_get_u32(keys, "rope.scaling.original_context_length", &original_size, err) < 0 ||
        gguf_get_str(keys->meta, keys_name(keys, "rope.scaling.type").text, &type, err) < 0)
        return -1;
    if (rope->scale == 0 || gguf_str_is(type, "none")) rope->scale = 1;
    if (gguf_str_is(type, "none") || gguf_str_is(type, "linear")) return 0;
    if (!gguf_str_is(type, "yarn"))
        return err_set(err, ENOTSUP,
                       "RoPE scaling '%.*s' is not supported (supported: none, linear, yarn)",
                       (int)min_u64(type.size, 64), type.data);
    rope->yarn_ctx_size = original_size ? original_size : ctx_size;
    if (rope->scale > 1) rope->magnitude *= 1 + 0.1F * logf(rope->scale); /* its temperature */
    return 0;
}

int rope_read(struct rope *rope, const struct keys *keys, uint32_t head_size, uint32_t ctx_size,
              struct err *err) {
    uint32_t n_dims = head_size;
    *rope = (struct rope){.is_split = keys->architecture->is_rope_split, .base = 10000};
    if (keys_get_count(keys, "rope.dimension_count", head_size, &n_dims, err) < 0 ||
        keys_get_real(keys, "rope.freq_base", &rope->base, err) < 0)
        return -1;
    if (n_dims % 2)
        return err_set(err, EINVAL, "%s is odd", keys_name(keys, "rope.dimension_count").text);
    if (rope->base == 0)
        return err_set(err, EINVAL, "%s is 0", keys_name(keys, "rope.freq_base").text);
    rope->n_pairs = n_dims / 2;
    return read_scaling(rope, keys, ctx_size, err);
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
    double first = fmax(floor(pair_with_rounds(rope, YARN_FAST_ROUNDS)), 0);
    double last = fmin(ceil(pair_with_rounds(rope, YARN_SLOW_ROUNDS)), 2.0 * rope->n_pairs - 1);
    if (pair <= first) return 0;
    return pair >= last ? 1 : (pair - first) / (last - first);
}

double rope_turn(const struct rope *rope, uint32_t pair) {
    double turn = pow(rope->base, -(double)pair / rope->n_pairs), part = scaled_part(rope, pair);
    return (1 - part) * turn + part * turn / rope->scale;
}
