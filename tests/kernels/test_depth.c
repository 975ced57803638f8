/* Attention over depth, and the clipping of heads, against float64. */
#include <math.h>
#include <stdlib.h>

#include "tests/kernels/suite.h"

#define TOLERANCE 0x1p-15 /* for a sum of thousands of floats, in results up to 8 */

static float *put(struct rig *rig, const float *host, size_t count) {
    return rig_put(rig, host, count * sizeof *host);
}

static bool is_close(struct rig *rig, const char *name, const float *device, const double *wanted,
                     size_t count, size_t width) {
    float *got = rig_get(rig, device, count * sizeof *got);
    struct verdict verdict = {0};
    for (size_t i = 0; i < count; i++) verdict_add(&verdict, i, got[i], wanted[i], TOLERANCE);
    free(got);
    return verdict_passes(&verdict, name, width);
}

static void mix_token(const struct kern_depth_mix *op, size_t token, double *y, double *normed) {
    size_t n = op->n_embd;
    double total = 0, y_squares = 0;
    for (size_t sum = 0; sum < KERN_MAX_SUMS; sum++) {
        if (!(op->chosen >> sum & 1)) continue;
        const float *row = op->sums + (sum * op->n_tokens + token) * n;
        double squares = 0, product = 0;
        for (size_t i = 0; i < n; i++) {
            squares += (double)row[i] * row[i];
            product += (double)row[i] * op->query[i];
        }
        double root = sqrt(squares / (double)n + 1e-6);
        double weight = exp(product / root / sqrt((double)n));
        for (size_t i = 0; i < n; i++) y[i] += weight * row[i] / root;
        total += weight;
    }
    for (size_t i = 0; i < n; i++) y[i] /= total;
    for (size_t i = 0; i < n; i++) y_squares += y[i] * y[i];
    for (size_t i = 0; i < n; i++) normed[i] = y[i] / sqrt(y_squares / (double)n + 1e-6);
}

static void run_mix(struct rig *rig, struct kern_depth_mix op, float size) {
    uint64_t seed = op.n_embd;
    size_t count = (size_t)op.n_tokens * op.n_embd;
    float *sums = random_normals(KERN_MAX_SUMS * count, size, &seed);
    float *query = random_normals(op.n_embd, 1, &seed);
    double *y = xcalloc(2 * count, sizeof *y), *normed = y + count;
    op.sums = sums;
    op.query = query;
    for (size_t token = 0; token < op.n_tokens; token++)
        mix_token(&op, token, y + token * op.n_embd, normed + token * op.n_embd);

    op.sums = put(rig, sums, KERN_MAX_SUMS * count);
    op.query = put(rig, query, op.n_embd);
    op.y = put(rig, NULL, count);
    op.normed = put(rig, NULL, count);
    op.normed_stride = op.n_embd;
    RIG_DO(rig, depth_mix, &op);
    bool passed = is_close(rig, "y", op.y, y, count, op.n_embd) &&
                  is_close(rig, "normed", op.normed, normed, count, op.n_embd);
    suite_count(rig_clear(rig) && passed, "a mix");
    free(y);
    free(query);
    free(sums);
}

static void mixes(void **state) {
    run_mix(*state, (struct kern_depth_mix){1, 2304, .chosen = 0x9c}, 30);
    run_mix(*state, (struct kern_depth_mix){5, 8, .chosen = 4}, 1e-3f); /* epsilon matters */
    run_mix(*state, (struct kern_depth_mix){3, 328, .chosen = UINT64_MAX}, 1);
    suite_finish();
}

static void updates(void **state) {
    const size_t count = 1000;
    struct rig *rig = *state;
    uint64_t seed = 1;
    float *x = random_normals(4 * count, 1, &seed);
    const float *message = x + count, *gain = message + count, *forget = gain + count;
    double *wanted = xcalloc(count, sizeof *wanted);
    for (size_t i = 0; i < count; i++)
        wanted[i] = (1 - tanh((double)forget[i])) * x[i] + tanh((double)gain[i]) * message[i];
    struct kern_depth_update op = {(uint32_t)count, put(rig, x, count), put(rig, message, count),
                                   put(rig, gain, count), put(rig, forget, count)};
    RIG_DO(rig, depth_update, &op);
    bool passed = is_close(rig, "x", op.x, wanted, count, count);
    suite_count(rig_clear(rig) && passed, "an update");
    free(wanted);
    free(x);
    suite_finish();
}

/* About half of the heads are longer than the limit. */
static void run_clip(struct rig *rig, struct kern_clip op, bool has_factors) {
    uint64_t seed = op.head_size;
    size_t size = op.head_size, width = op.n_heads * size, count = op.n_tokens * width;
    float *x = random_normals(count, 1, &seed), *gains = random_normals(width, 1, &seed);
    float *scales = random_normals(op.n_tokens, 1, &seed);
    double *wanted = xcalloc(count, sizeof *wanted);
    op.limit = sqrtf((float)size);
    for (size_t at = 0; at < count; at += size) {
        double length = 0, scale = has_factors ? scales[at / width] : 1;
        for (size_t i = at; i < at + size; i++) {
            wanted[i] = (double)x[i] * (has_factors ? gains[i % width] : 1);
            length = hypot(length, wanted[i]);
        }
        for (size_t i = at; i < at + size; i++) wanted[i] *= fmin(1, op.limit / length) * scale;
    }
    op.x = put(rig, x, count);
    op.gains = has_factors ? put(rig, gains, width) : NULL;
    op.scales = has_factors ? put(rig, scales, op.n_tokens) : NULL;
    RIG_DO(rig, clip, &op);
    bool passed = is_close(rig, "x", op.x, wanted, count, width);
    suite_count(rig_clear(rig) && passed, "a clip");
    free(wanted);
    free(scales);
    free(gains);
    free(x);
}

static void clips(void **state) {
    for (int has_factors = 0; has_factors < 2; has_factors++) {
        run_clip(*state, (struct kern_clip){1, 24, .head_size = 128}, has_factors);
        run_clip(*state, (struct kern_clip){7, 3, .head_size = 13}, has_factors);
    }
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {cmocka_unit_test(mixes), cmocka_unit_test(updates),
                                              cmocka_unit_test(clips)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
