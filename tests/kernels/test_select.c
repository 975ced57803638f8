/* The forms of heads, the compressor and the lightning indexer against float64, on attention's
 * random spans, trees and pages. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/model/half.h"
#include "tests/kernels/attention_case.h"
#include "tests/kernels/suite.h"

enum { SIZE = KERN_INDEX_SIZE, N_PAIRS = 16, DEVIATIONS = 6 };

/* An array on the host and its copy on the device. */
struct floats {
    float *host, *device;
};

static struct floats put_normals(struct rig *rig, size_t count, uint64_t *seed) {
    float *host = random_normals(count, 1, seed);
    return (struct floats){host, rig_put(rig, host, count * sizeof *host)};
}

/* Forms */

/* Its arrays are parts of `all`, which has room for two heads and each token's turns. */
static struct kern_head_form form_in(const float *all, enum kern_head_norm norm, uint32_t size) {
    return (struct kern_head_form){norm,
                                   all,
                                   norm == KERN_LAYER_NORM ? all + size : NULL,
                                   0.25f,
                                   size / 2 - N_PAIRS,
                                   N_PAIRS,
                                   all + (size_t)2 * size,
                                   norm == KERN_NO_NORM};
}

static struct floats put_form(struct rig *rig, size_t n_tokens, size_t size, uint64_t *seed) {
    return put_normals(rig, 2 * (size + n_tokens * N_PAIRS), seed);
}

static void apply_form(const struct kern_head_form *form, size_t token, double *x, size_t size) {
    double mean = 0, variance = 0;
    for (size_t d = 0; form->norm == KERN_LAYER_NORM && d < size; d++) mean += x[d] / (double)size;
    for (size_t d = 0; d < size; d++) variance += pow(x[d] - mean, 2) / (double)size;
    for (size_t d = 0; form->norm != KERN_NO_NORM && d < size; d++)
        x[d] = (x[d] - mean) / sqrt(variance + form->norm_eps) * form->gain[d] +
               (form->bias ? form->bias[d] : 0);
    for (size_t i = 0; i < form->n_rope_pairs; i++) {
        const float *turn = form->rope + 2 * (token * N_PAIRS + i);
        double *pair = x + 2 * (form->first_pair + i), a = pair[0], b = pair[1];
        double sine = form->turns_back ? -turn[1] : turn[1];
        pair[0] = a * turn[0] - b * sine;
        pair[1] = a * sine + b * turn[0];
    }
}

static void run_turn(struct rig *rig, struct kern_turn op, enum kern_head_norm norm) {
    uint64_t seed = op.head_size;
    size_t size = op.head_size, n_rows = (size_t)op.n_tokens * op.n_heads;
    struct floats x = put_normals(rig, n_rows * size, &seed),
                  all = put_form(rig, op.n_tokens, size, &seed);
    struct kern_head_form form = form_in(all.host, norm, op.head_size);
    op.x = x.device;
    op.form = form_in(all.device, norm, op.head_size);
    RIG_DO(rig, turn, &op);
    float *got = rig_get(rig, op.x, n_rows * size * sizeof *got);
    struct verdict verdict = {0};
    for (size_t row = 0; row < n_rows; row++) {
        double wanted[KERN_MAX_HEAD_SIZE] = {0};
        for (size_t d = 0; d < size; d++) wanted[d] = x.host[row * size + d];
        apply_form(&form, row / op.n_heads, wanted, size);
        for (size_t d = 0; d < size; d++)
            verdict_add(&verdict, row * size + d, got[row * size + d], wanted[d], 0x1p-15);
    }
    suite_count(verdict_passes(&verdict, "x", size) && rig_clear(rig), "heads");
    free(got);
    free(all.host);
    free(x.host);
}

static void forms_of_heads(void **state) {
    for (enum kern_head_norm norm = KERN_NO_NORM; norm <= KERN_LAYER_NORM; norm++) {
        run_turn(*state, (struct kern_turn){3, 5, .head_size = 512}, norm);
        run_turn(*state, (struct kern_turn){11, 1, .head_size = 40}, norm);
    }
    suite_finish();
}

/* Sequences */

struct sequences {
    struct attention_case *layout;
    uint32_t n_tokens, n_cells;
    const struct kern_span *spans; /* both on the device */
    const uint32_t *tables;
    uint32_t *path; /* the cells from the start of its sequence to the token last asked for */
};

static struct sequences sequences_new(struct rig *rig, struct attention_spec spec) {
    spec.n_kv_heads = spec.group = 1;
    spec.head_size = 2;
    struct attention_case *c = attention_case_new(&spec);
    uint32_t n_cells = (uint32_t)c->n_pages * KERN_PAGE_SLOTS;
    return (struct sequences){c,
                              c->op.n_tokens,
                              n_cells,
                              rig_put(rig, c->spans, sizeof c->spans),
                              rig_put(rig, c->tables, c->n_table_words * sizeof *c->tables),
                              xcalloc(n_cells, sizeof(uint32_t))};
}

static void sequences_finish(struct sequences *s, struct rig *rig, bool passed) {
    suite_count(rig_clear(rig) && passed, s->layout->name);
    free(s->path);
    attention_case_free(s->layout);
}

/* Returns its length. */
static uint32_t find_path(const struct sequences *s, uint32_t token) {
    const struct kern_span *span = s->layout->spans;
    while (token >= span->first_token + span->n_tokens) span++;
    uint32_t i = token - span->first_token, count = 0;
    for (uint32_t slot = 0; slot <= span->first_slot + i; slot++)
        if (attention_case_follows(s->layout, span, i, slot))
            s->path[count++] = attention_case_cell(s->layout, span, slot);
    return count;
}

struct halves {
    uint16_t *host;
    size_t width, size_bytes;
    struct kern_rows device;
};

/* With `n_kinds`, only so many rows differ. */
static struct halves put_halves(struct rig *rig, size_t n_rows, uint32_t width, size_t n_kinds,
                                uint64_t *seed) {
    size_t count = n_rows * width;
    uint16_t *host = xcalloc(count, sizeof *host);
    for (size_t i = 0; i < count; i++)
        host[i] = n_kinds && i >= n_kinds * width ? host[i - n_kinds * width]
                                                  : half_from_float(random_normal(seed));
    return (struct halves){
        host,
        width,
        count * sizeof *host,
        {rig_put(rig, host, count * sizeof *host), (size_t)KERN_PAGE_SLOTS * width, width}};
}

/* The compressor */

struct compress_case {
    struct sequences s;
    struct kern_compress op;
    struct floats values, gates, bias;
    struct kern_head_form form;
    struct halves inputs, keys[KERN_KEY_PLACES];
};

/* From the inputs as the operation left them. The path ends with the block. */
static void true_key(const struct compress_case *c, const uint16_t *inputs, uint32_t end,
                     double *key) {
    size_t size = c->op.size, block = c->op.keys.block_size, width = c->inputs.width / 2;
    for (size_t d = 0; d < size; d++) {
        double sum = 0, total = 0;
        for (size_t back = 1; back <= min_u64(end, block * (1 + c->op.overlaps)); back++) {
            size_t col = d + (c->op.overlaps && back <= block ? size : 0), position = end - back;
            const uint16_t *row = inputs + c->s.path[position] * c->inputs.width;
            double weight = exp((double)half_to_float(row[width + col]) +
                                c->bias.host[position % block * width + col]);
            sum += weight * half_to_float(row[col]);
            total += weight;
        }
        key[d] = sum / total;
    }
}

/* What has been checked is put back, so that nothing else may differ in the end. */
static bool check_compressed(const struct compress_case *c, uint16_t *inputs,
                             uint16_t *const *keys) {
    struct verdict stored = {0}, made = {0};
    size_t size = c->op.size, width = c->inputs.width / 2;
    for (uint32_t token = 0; token < c->s.n_tokens; token++) {
        uint32_t count = find_path(&c->s, token), lag = count % c->op.keys.block_size;
        size_t cell = c->s.path[count - 1];
        for (size_t i = 0, at = cell * 2 * width; i < 2 * width; i++, at++) {
            size_t from = token * width + i;
            float input = i < width ? c->values.host[from] : c->gates.host[from - width];
            verdict_add(&stored, at, half_to_float(inputs[at]), input,
                        0x1p-11 * fabsf(input) + 0x1p-25);
            c->inputs.host[at] = inputs[at];
        }
        if (lag > c->op.keys.delay || lag == count) continue;
        double wanted[KERN_MAX_HEAD_SIZE] = {0};
        true_key(c, inputs, count - lag, wanted);
        apply_form(&c->form, token, wanted, size);
        int place = lag == c->op.keys.delay ? KERN_KEY_STORED : KERN_KEY_PENDING;
        for (size_t d = 0, at = (place == KERN_KEY_STORED ? cell : token) * size; d < size;
             d++, at++) {
            verdict_add(&made, token * size + d, half_to_float(keys[place][at]), wanted[d],
                        0x1p-11 * fabs(wanted[d]) + 0x1p-14);
            c->keys[place].host[at] = keys[place][at];
        }
    }
    bool is_alone = memcmp(inputs, c->inputs.host, c->inputs.size_bytes) == 0;
    for (int i = 0; i < KERN_KEY_PLACES; i++)
        is_alone &= memcmp(keys[i], c->keys[i].host, c->keys[i].size_bytes) == 0;
    if (!is_alone) puts("  other rows changed");
    return verdict_passes(&stored, "inputs", 2 * width) && verdict_passes(&made, "keys", size) &&
           is_alone;
}

static void run_compress(struct rig *rig, struct kern_compress shape, struct attention_spec spec) {
    struct compress_case c = {sequences_new(rig, spec), .op = shape};
    struct kern_compress *op = &c.op;
    uint64_t seed = op->size;
    uint32_t width = op->size * (1 + op->overlaps);
    struct floats form = put_form(rig, c.s.n_tokens, op->size, &seed);
    c.values = put_normals(rig, (size_t)c.s.n_tokens * width, &seed);
    c.gates = put_normals(rig, (size_t)c.s.n_tokens * width, &seed);
    c.bias = put_normals(rig, (size_t)op->keys.block_size * width, &seed);
    c.form = form_in(form.host, KERN_RMS_NORM, op->size);
    c.inputs = put_halves(rig, c.s.n_cells, 2 * width, 0, &seed);
    for (int i = 0; i < KERN_KEY_PLACES; i++) {
        c.keys[i] =
            put_halves(rig, i == KERN_KEY_STORED ? c.s.n_cells : c.s.n_tokens, op->size, 1, &seed);
        op->keys.rows[i] = c.keys[i].device;
    }
    op->n_tokens = c.s.n_tokens;
    op->values = c.values.device;
    op->gates = c.gates.device;
    op->position_bias = c.bias.device;
    op->inputs = c.inputs.device;
    op->input_spans = op->keys.spans = c.s.spans;
    op->tables = c.s.tables;
    op->form = form_in(form.device, KERN_RMS_NORM, op->size);
    RIG_DO(rig, compress, op);

    uint16_t *inputs = rig_get(rig, op->inputs.data, c.inputs.size_bytes), *keys[KERN_KEY_PLACES];
    for (int i = 0; i < KERN_KEY_PLACES; i++)
        keys[i] = rig_get(rig, op->keys.rows[i].data, c.keys[i].size_bytes);
    sequences_finish(&c.s, rig, check_compressed(&c, inputs, keys));
    void *all[] = {inputs,         keys[0],       keys[1],      c.inputs.host, c.keys[0].host,
                   c.keys[1].host, c.values.host, c.gates.host, c.bias.host,   form.host};
    foreach (array, all) free(*array);
}

static void compressed_keys(void **state) {
    static const struct kern_compress shapes[] = {
        {.size = 128, .keys = {.block_size = 4}},
        {.size = 512, .overlaps = true, .keys = {4, .delay = 2}},
        {.size = 64, .overlaps = true, .keys = {.block_size = 4}},
        {.size = 320, .keys = {128, .delay = 5}},
    };
    foreach (shape, shapes) {
        run_compress(*state, *shape, (struct attention_spec){.spans = {{0, 11, 0}, {120, 16, 0}}});
        run_compress(*state, *shape, (struct attention_spec){.spans = {{130, 30, 40}}});
    }
    suite_finish();
}

/* The indexer */

struct select_case {
    struct sequences s;
    struct kern_select op;
    struct floats q, weights;
    struct halves keys[KERN_KEY_PLACES];
    double rounding;
};

struct true_block {
    uint32_t cell; /* the first that stands for it in a list */
    double score, tolerance;
};

static struct true_block rate_block(const struct select_case *c, uint32_t token, uint32_t count,
                                    uint32_t block) {
    const struct kern_select *op = &c->op;
    size_t first = (size_t)block * op->keys.block_size,
           position = first + op->keys.block_size - 1 + op->keys.delay;
    uint32_t place = position < count ? KERN_KEY_STORED : KERN_KEY_PENDING;
    uint32_t row = position < count ? c->s.path[position] : token;
    struct true_block b = {.cell = op->window_size ? (place + 1) << KERN_CELL_BITS | row
                                                   : c->s.path[first]};
    double key[SIZE], squares = 0;
    for (size_t d = 0; d < SIZE; d++)
        key[d] = half_to_float(c->keys[place].host[(size_t)row * SIZE + d]);
    for (size_t head = (size_t)token * op->n_heads, end = head + op->n_heads; head < end; head++) {
        double product = 0, weight = c->weights.host[head];
        for (size_t d = 0; d < SIZE; d++) product += c->q.host[head * SIZE + d] * key[d];
        b.score += weight * fmax(product, 0);
        squares += weight * weight * SIZE;
    }
    b.tolerance = DEVIATIONS * c->rounding * sqrt(squares);
    return b;
}

/* Enough blocks in order, none worse than one that it lacks, nor tied with an earlier one of those;
 * and then the nearest tokens. */
static bool is_best(const struct select_case *c, uint32_t token, const uint32_t *list) {
    const struct kern_select *op = &c->op;
    uint32_t count = find_path(&c->s, token), size = op->keys.block_size, n_whole = count / size;
    uint32_t n_left = (uint32_t)min_u64(n_whole, op->n_best), each = op->window_size ? 1 : size;
    uint32_t n_nearest = op->window_size ? (uint32_t)min_u64(count, op->window_size) : count % size;
    if (*list++ != n_left * each + n_nearest) return false;
    double worst_in = INFINITY, best_out = -INFINITY, tolerance = 0;
    for (uint32_t block = 0; block < n_whole; block++) {
        struct true_block b = rate_block(c, token, count, block);
        tolerance = b.tolerance;
        if (n_left == 0 || *list != b.cell) {
            best_out = fmax(best_out, b.score);
            continue;
        }
        if (b.score == best_out) return false;
        if (!op->window_size &&
            memcmp(list, c->s.path + (size_t)block * size, size * sizeof *list) != 0)
            return false;
        worst_in = fmin(worst_in, b.score);
        list += each;
        n_left--;
    }
    return n_left == 0 && worst_in + 2 * tolerance >= best_out &&
           memcmp(list, c->s.path + count - n_nearest, n_nearest * sizeof *list) == 0;
}

/* An n_best of 0 takes every block. */
static void run_select(struct rig *rig, struct kern_select shape, size_t n_kinds,
                       struct attention_spec spec) {
    struct select_case c = {sequences_new(rig, spec), shape, .rounding = rig->rounding};
    struct kern_select *op = &c.op;
    uint64_t seed = op->n_best;
    for (const struct span_spec *s = spec.spans; s < spec.spans + c.s.layout->op.n_spans; s++)
        op->n_blocks =
            (uint32_t)max_u64(op->n_blocks, (s->depth + s->n_tokens) / op->keys.block_size);
    op->n_tokens = c.s.n_tokens;
    c.q = put_normals(rig, (size_t)op->n_tokens * op->n_heads * SIZE, &seed);
    c.weights = put_normals(rig, (size_t)op->n_tokens * op->n_heads, &seed);
    for (int i = 0; i < KERN_KEY_PLACES; i++) {
        c.keys[i] = put_halves(rig, i == KERN_KEY_STORED ? c.s.n_cells : op->n_tokens, SIZE,
                               n_kinds, &seed);
        op->keys.rows[i] = c.keys[i].device;
    }
    op->q = op->n_best ? c.q.device : NULL;
    if (!op->q) op->n_best = op->n_blocks;
    op->weights = c.weights.device;
    op->token_spans = op->keys.spans = c.s.spans;
    op->tables = c.s.tables;
    size_t row_size = kern_select_row_size(op), size = op->n_tokens * row_size * sizeof *op->cells;
    struct kern_limits limits = {.n_tokens = 1, .n_cols = SIZE, .has_selection = true};
    op->cells = rig_put(rig, NULL, size);
    op->scratch = rig_put(rig, NULL, rig->backend->ops->scratch_bytes(&limits));
    RIG_DO(rig, select, op);

    uint32_t *cells = rig_get(rig, op->cells, size), n_wrong = 0;
    uint32_t step = 1 + (uint32_t)((uint64_t)op->n_tokens * op->n_blocks / 100000);
    for (uint32_t token = (op->n_tokens - 1) % step; token < op->n_tokens; token += step)
        if (!is_best(&c, token, cells + token * row_size) && n_wrong++ == 0)
            printf("  token %u has the wrong cells, of %u blocks of %u\n", token, op->n_best,
                   op->keys.block_size);
    sequences_finish(&c.s, rig, n_wrong == 0);
    void *all[] = {cells, c.keys[0].host, c.keys[1].host, c.weights.host, c.q.host};
    foreach (array, all) free(*array);
}

static void lists_in_chains_and_trees(void **state) {
    static const struct kern_select shapes[] = {
        {.n_heads = 32, .keys = {.block_size = 1}, .n_best = 7},
        {.n_heads = 5, .keys = {.block_size = 4}, .n_best = 3},
        {.n_heads = 64, .keys = {4, .delay = 2}, .n_best = 5, .window_size = 24},
        {.n_heads = 1, .keys = {128, .delay = 5}, .window_size = 128},
        {.n_heads = 1, .keys = {.block_size = UINT32_MAX}, .window_size = 24},
    };
    foreach (shape, shapes) {
        run_select(*state, *shape, 0,
                   (struct attention_spec){.spans = {{0, 2, 0}, {5, 4, 0}, {250, 12, 0}}});
        run_select(*state, *shape, 0, (struct attention_spec){.spans = {{140, 9, 30}}});
    }
    suite_finish();
}

static void lists_of_real_lengths(void **state) {
    struct rig *rig = *state;
    struct kern_select glm = {.n_heads = 8, .keys = {.block_size = 1}, .n_best = 2048};
    run_select(rig, glm, 0, (struct attention_spec){.spans = {{2046, 4, 0}, {9000, 1, 0}}});
    run_select(rig, glm, 7, (struct attention_spec){.spans = {{5000, 2, 0}}}); /* with ties */
    if (!rig->is_cpu && !rig->is_quick) /* more than a GPU has room to score at once */
        run_select(rig, glm, 0, (struct attention_spec){.spans = {{40000, 300, 0}}});
    suite_finish();
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(forms_of_heads), cmocka_unit_test(compressed_keys),
        cmocka_unit_test(lists_in_chains_and_trees), cmocka_unit_test(lists_of_real_lengths)};
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
