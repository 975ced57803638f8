/* The n-gram layer against float64, for one text that comes in steps, as guesses among others, and
 * after a checkpoint. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/suite.h"

enum { N_STREAMS = 4, N_EMBD = 320, N_CHANNELS = N_STREAMS * N_EMBD, DILATION = 3 };
enum { N_ROWS = (KERN_NGRAM_TAPS - 1) * DILATION, N_FRAMES = 4 };
enum { N_TEXT = 48, STRANGER = N_TEXT - 1, MAX_TOKENS = 32 };

#define NORM_EPS 0.125f /* large enough to matter */
/* Floats round s by about 2^-20, and the root makes that up to 2^-10 near 0; but typically 2^-20.
 */
#define TOLERANCE 0x1p-12

struct ngram_case {
    struct rig *rig;
    struct kern_ngram host, op; /* the first has the whole text */
    double wanted[N_TEXT][N_CHANNELS], normed[N_TEXT][N_CHANNELS];
};

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double rms(const float *x, double factor) {
    double squares = 0;
    for (size_t i = 0; i < N_EMBD; i++) squares += pow(factor * x[i], 2);
    return sqrt(squares / N_EMBD + NORM_EPS);
}

static void compute_stream(struct ngram_case *c, size_t token, size_t first) {
    const struct kern_ngram *h = &c->host;
    const float *x = h->x + token * N_CHANNELS + first, *key = h->keys + token * N_CHANNELS + first;
    const float *value = h->value + token * N_EMBD;
    double s = 0;
    for (size_t i = 0; i < N_EMBD; i++)
        s += (double)key[i] * h->key_norm[first + i] * x[i] * h->query_norm[first + i];
    s /= rms(key, 1) * rms(x, 1) * sqrt(N_EMBD);
    double gate = sigmoid(s < 0 ? -sqrt(-s) : sqrt(s)), root = rms(value, gate);
    for (size_t i = 0, channel = first; i < N_EMBD; i++, channel++) {
        c->normed[token][channel] = gate * value[i] / root * h->conv_norm[channel];
        double sum = 0;
        for (size_t back = 0; back < KERN_NGRAM_TAPS && back * DILATION <= token; back++)
            sum += h->taps[(channel + 1) * KERN_NGRAM_TAPS - 1 - back] *
                   c->normed[token - back * DILATION][channel];
        c->wanted[token][channel] = x[i] + gate * value[i] + sum * sigmoid(sum);
    }
}

static struct kern_frames place_frames(struct rig *rig, size_t n_rows) {
    size_t stride_bytes = sizeof(float) * n_rows * N_CHANNELS + KERN_ALIGN;
    return (struct kern_frames){rig_put(rig, NULL, N_FRAMES * stride_bytes), stride_bytes};
}

static struct ngram_case *case_new(struct rig *rig) {
    struct ngram_case *c = xcalloc(1, sizeof *c);
    struct kern_ngram *h = &c->host;
    uint64_t seed = 1;
    c->rig = rig;
    h->x = random_normals((size_t)N_TEXT * N_CHANNELS, 1, &seed);
    h->keys = random_normals((size_t)N_TEXT * N_CHANNELS, 1, &seed);
    h->value = random_normals((size_t)N_TEXT * N_EMBD, 1, &seed);
    h->key_norm = random_normals(N_CHANNELS, 1, &seed);
    h->query_norm = random_normals(N_CHANNELS, 1, &seed);
    h->conv_norm = random_normals(N_CHANNELS, 1, &seed);
    h->taps = random_normals((size_t)N_CHANNELS * KERN_NGRAM_TAPS, 0.5f, &seed);
    for (size_t row = 0; row < (size_t)N_TEXT * N_STREAMS; row++)
        compute_stream(c, row / N_STREAMS, row % N_STREAMS * N_EMBD);

    size_t size = sizeof(float) * N_CHANNELS;
    c->op = (struct kern_ngram){
        .history = {N_ROWS, N_CHANNELS, place_frames(rig, N_ROWS),
                    place_frames(rig, KERN_DELTA_PAGE_GUESSES)},
        .n_streams = N_STREAMS,
        .n_embd = N_EMBD,
        .key_norm = rig_put(rig, h->key_norm, size),
        .query_norm = rig_put(rig, h->query_norm, size),
        .conv_norm = rig_put(rig, h->conv_norm, size),
        .norm_eps = NORM_EPS,
        .taps = rig_put(rig, h->taps, size * KERN_NGRAM_TAPS),
    };
    return c;
}

static void case_finish(struct ngram_case *c) {
    const struct kern_ngram *h = &c->host;
    const float *arrays[] = {h->x,          h->keys,      h->value, h->key_norm,
                             h->query_norm, h->conv_norm, h->taps};
    foreach (array, arrays) free((void *)*array);
    suite_count(rig_clear(c->rig), "nothing is written outside the arrays");
    free(c);
    suite_finish();
}

static float *place_rows(struct rig *rig, const float *text, size_t width, const uint32_t *tokens,
                         size_t count) {
    float *rows = xcalloc(count * width, sizeof *rows);
    for (size_t i = 0; i < count; i++)
        memcpy(rows + i * width, text + tokens[i] * width, width * sizeof *rows);
    float *device = rig_put(rig, rows, count * width * sizeof *rows);
    free(rows);
    return device;
}

/* `tokens` are positions in the text, and all but a STRANGER are checked. */
static void feed(struct ngram_case *c, const char *name, const uint32_t *tokens,
                 const struct kern_delta_span *spans, uint32_t n_spans,
                 const uint32_t tables[MAX_TOKENS]) {
    struct kern_ngram op = c->op;
    op.n_tokens = spans[n_spans - 1].first_token + spans[n_spans - 1].n_tokens;
    op.x = place_rows(c->rig, c->host.x, N_CHANNELS, tokens, op.n_tokens);
    op.keys = place_rows(c->rig, c->host.keys, N_CHANNELS, tokens, op.n_tokens);
    op.value = place_rows(c->rig, c->host.value, N_EMBD, tokens, op.n_tokens);
    op.n_spans = n_spans;
    op.spans = rig_put(c->rig, spans, n_spans * sizeof *spans);
    op.tables = rig_put(c->rig, tables, MAX_TOKENS * sizeof *tables);
    RIG_DO(c->rig, ngram, &op);

    float *got = rig_get(c->rig, op.x, sizeof *got * op.n_tokens * N_CHANNELS);
    struct verdict verdict = {0};
    for (size_t i = 0; i < (size_t)op.n_tokens * N_CHANNELS; i++)
        if (tokens[i / N_CHANNELS] != STRANGER)
            verdict_add(&verdict, i, got[i], c->wanted[tokens[i / N_CHANNELS]][i % N_CHANNELS],
                        TOLERANCE);
    suite_count(verdict_passes(&verdict, "x", N_CHANNELS), name);
    free(got);
}

static void feed_certain(struct ngram_case *c, uint32_t state, uint32_t first, uint32_t count) {
    uint32_t tokens[MAX_TOKENS];
    for (uint32_t i = 0; i < count; i++) tokens[i] = first + i;
    struct kern_delta_span span = {0, count, state, first == 0, .n_certain = count};
    feed(c, "certain tokens", tokens, &span, 1, (uint32_t[MAX_TOKENS]){0});
}

static void steps_of_any_size(void **state) {
    static const uint32_t counts[] = {1, 2, 1, 8, 9, 10, 1, 15};
    struct ngram_case *c = case_new(*state);
    uint32_t first = 0;
    foreach (count, counts) {
        feed_certain(c, 2, first, *count);
        first += *count;
    }
    case_finish(c);
}

static void checkpoints_and_two_spans(void **state) {
    struct ngram_case *c = case_new(*state);
    feed_certain(c, 1, 0, 5);
    const struct kern_delta_span spans[] = {{0, 2, 0, true, .n_certain = 2},
                                            {2, 12, 1, false, 12, 2, .checkpoints_at = 1}};
    feed(c, "two spans", (uint32_t[]){0, 1, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}, spans, 2,
         (uint32_t[MAX_TOKENS]){0, 2, 3, 11, 2});
    feed_certain(c, 0, 2, 10);
    feed_certain(c, 1, 17, 10);
    feed_certain(c, 2, 16, 10);
    feed_certain(c, 3, 7, 10);
    case_finish(c);
}

/* Guess 2i is a stranger, and its younger sibling goes on with the text. They come in two steps. */
static void run_tree(struct ngram_case *c, uint32_t n_certain, uint32_t n_kept) {
    enum { DEPTH = 11, N_GUESSES = 2 * DEPTH, N_FIRST = 9, PAGES_AT = N_GUESSES };
    uint32_t tokens[MAX_TOKENS], cells[DEPTH], tables[MAX_TOKENS] = {[PAGES_AT] = 3, 0, 2};
    for (uint32_t i = 0; i < n_certain; i++) tokens[i] = i;
    for (uint32_t guess = 0; guess < N_GUESSES; guess++) {
        tokens[n_certain + guess] = guess % 2 ? n_certain + guess / 2 : STRANGER;
        tables[guess] = guess / 2 * 2 - 1;
        cells[guess / 2] =
            tables[PAGES_AT + guess / KERN_DELTA_PAGE_GUESSES] * KERN_DELTA_PAGE_GUESSES +
            guess % KERN_DELTA_PAGE_GUESSES;
    }
    struct kern_delta_span first = {0,    n_certain + N_FIRST, 1,
                                    true, n_certain,           .pages_at = PAGES_AT};
    struct kern_delta_span second = {
        0, N_GUESSES - N_FIRST, 1, n_certain == 0, .n_earlier = N_FIRST, .pages_at = PAGES_AT};
    feed(c, "a tree", tokens, &first, 1, tables);
    feed(c, "a tree that grows", tokens + first.n_tokens, &second, 1, tables);

    struct kern_history_commit commit = {c->op.history, 1, n_certain == 0, n_kept,
                                         rig_put(c->rig, cells, sizeof cells)};
    RIG_DO(c->rig, history_commit, &commit);
    feed_certain(c, 1, n_certain + n_kept, 10);
}

static void trees_and_commits(void **state) {
    struct ngram_case *c = case_new(*state);
    run_tree(c, 0, 2);
    run_tree(c, 4, 11);
    run_tree(c, 10, 1);
    case_finish(c);
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {cmocka_unit_test(steps_of_any_size),
                                              cmocka_unit_test(checkpoints_and_two_spans),
                                              cmocka_unit_test(trees_and_commits)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
