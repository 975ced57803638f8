#include "tests/kernels/delta_case.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

enum { OTHER_LAYERS_BYTES = 3 * KERN_ALIGN, DRAFTED_DEPTH = 6 };

#define HUGE_SIZE 0x1p20f
#define TINY_SIZE 0x1p-12f

static uint32_t count_checkpoints(const struct delta_span_spec *s) {
    uint32_t count = 0;
    while (count < DELTA_MAX_CHECKPOINTS && s->checkpoints[count]) count++;
    return count;
}

static uint32_t draw_parent(const struct delta_span_spec *s, uint32_t guess, uint64_t *seed) {
    uint32_t width = (uint32_t)div_up(s->n_guesses, DRAFTED_DEPTH), draw = random_next(seed) >> 32;
    uint32_t back = 1;
    if (s->tree == TREE_DRAFTED) back = guess % width + 1 + draw % width;
    if (s->tree == TREE_DEEP) back = 1 + draw % (guess % 16 == 9 ? 2 * guess : 3);
    if (s->tree == TREE_BINARY) back = guess / 2 + 1;
    return back <= guess ? guess - back : DELTA_NO_PARENT;
}

static void lay_out_spans(struct delta_case *c, uint64_t *seed) {
    for (const struct delta_span_spec *s = c->spec.spans;
         c->n_spans < DELTA_MAX_SPANS && s->n_certain + s->n_guesses; s++) {
        uint32_t *parents = xcalloc(s->n_guesses + 1, sizeof *parents);
        for (uint32_t i = 0; i < s->n_guesses; i++) parents[i] = draw_parent(s, i, seed);
        c->spans[c->n_spans++] = (struct delta_sequence){
            *s, c->n_tokens, s->n_certain + s->n_guesses, c->n_frames, c->n_pages, parents};
        c->n_tokens += s->n_certain + s->n_guesses;
        c->n_frames += 2 + count_checkpoints(s);
        c->n_pages += (uint32_t)div_up(s->n_guesses, KERN_DELTA_PAGE_GUESSES);
    }
}

static uint32_t input_size(const struct delta_case *c, int input) {
    return input < INPUT_BETA || (input == INPUT_ALPHA && c->spec.heads.is_kda) ? DELTA_SIZE : 1;
}

static void lay_out_row(struct delta_case *c) {
    uint32_t n_keys = c->spec.heads.n_keys, group_size = c->spec.heads.n_values / n_keys, at = 0;
    for (int input = 0; input < N_INPUTS; input++) {
        uint32_t size = input_size(c, input) * (input < DELTA_V ? 1 : group_size);
        if (size % DELTA_SIZE == 0) at = (uint32_t)round_up(at, 4);
        c->inputs[input].first = at;
        c->inputs[input].group_stride = size;
        at += size * (c->spec.is_joined ? 1 : n_keys);
    }
    at = (uint32_t)round_up(at, 4);
    for (int input = 0; c->spec.is_joined && input < N_INPUTS; input++)
        c->inputs[input].group_stride = at;
    c->row_size = at * (c->spec.is_joined ? n_keys : 1);
}

float *delta_case_input(const struct delta_case *c, uint32_t token, int input, uint32_t head) {
    struct kern_delta_heads heads = c->spec.heads;
    uint32_t group_size = heads.n_values / heads.n_keys;
    uint32_t group = head / group_size, place = head % group_size;
    if (input < DELTA_V) place = 0;
    if (input < DELTA_V && heads.is_tiled) group = head % heads.n_keys;
    return c->rows + (size_t)token * c->row_size + c->inputs[input].first +
           (size_t)group * c->inputs[input].group_stride + (size_t)place * input_size(c, input);
}

static float size_of(enum delta_values values, int input) {
    if (values == VALUES_HUGE && input == DELTA_V) return HUGE_SIZE;
    if (values == VALUES_HUGE && input >= INPUT_BETA) return 60;
    return values == VALUES_TINY && input < DELTA_V ? TINY_SIZE : 1;
}

static void fill_input(struct delta_case *c, uint32_t token, int input, uint32_t head,
                       uint64_t *seed) {
    enum delta_values values = c->spec.values;
    float *x = delta_case_input(c, token, input, head), size = size_of(values, input);
    const float *first = delta_case_input(c, 0, input, head);
    if (values == VALUES_TINY && token % 16 >= 11) size = 0;
    for (uint32_t i = 0; i < input_size(c, input); i++) {
        x[i] = size * random_normal(seed);
        if (values == VALUES_REPEATED && token > 0) x[i] = first[i] + x[i] / 8;
        if (values == VALUES_REPEATED && input == INPUT_BETA) x[i] = 3 + random_normal(seed);
    }
}

static void make_weights(struct delta_case *c, uint64_t *seed) {
    static const float decays[] = {-0.05f, -1e-4f, -0.5f, -12, -0.004f};
    struct kern_delta_heads heads = c->spec.heads;
    size_t n_taps = (size_t)kern_delta_n_channels(heads) * KERN_DELTA_TAPS;
    float *taps = xcalloc(n_taps, sizeof *taps);
    float *decay = xcalloc(heads.n_values, sizeof *decay);
    size_t n_alphas = input_size(c, INPUT_ALPHA);
    float *bias = xcalloc(heads.n_values * n_alphas, sizeof *bias);
    for (size_t i = 0; i < n_taps; i++) taps[i] = random_uniform(seed);
    for (uint32_t h = 0; h < heads.n_values; h++) {
        decay[h] = decays[h % ARRAY_SIZE(decays)];
        for (size_t i = 0; i < n_alphas; i++) bias[h * n_alphas + i] = 2 * random_uniform(seed);
    }
    for (int i = 0; i < DELTA_SIZE; i++) c->norm[i] = 1 + random_uniform(seed) / 2;
    c->layer = (struct kern_delta_layer){
        heads, taps, decay, bias, .norm_eps = 1e-6f, .least_g = c->spec.least_g};
    c->layer.states.stride_bytes = kern_delta_state_bytes(heads) + OTHER_LAYERS_BYTES;
    c->layer.pages.stride_bytes = kern_delta_page_bytes(heads) + OTHER_LAYERS_BYTES;
}

static void make_state(const struct delta_case *c, struct delta_state *state, uint64_t *seed) {
    float size = size_of(c->spec.values, DELTA_V) / 8;
    for (int i = 0; i < DELTA_SIZE * DELTA_SIZE; i++)
        state->s
            .strips[i / DELTA_STRIP / DELTA_SIZE][i / DELTA_STRIP % DELTA_SIZE][i % DELTA_STRIP] =
            size * random_normal(seed);
    for (int row = 0; row < DELTA_HISTORY * DELTA_PARTS; row++)
        for (int i = 0, part = row % DELTA_PARTS; i < DELTA_SIZE; i++)
            state->history[row / DELTA_PARTS][part][i] =
                size_of(c->spec.values, part) * random_normal(seed);
}

static void make_name(struct delta_case *c) {
    static const char *const values[] = {"normal", "repeated", "huge", "tiny"};
    const struct delta_spec *spec = &c->spec;
    int at = snprintf(c->name, sizeof c->name, "%u%s heads on %u keys, %s%s; certain+guesses/tree",
                      spec->heads.n_values, spec->heads.is_tiled ? " tiled" : "",
                      spec->heads.n_keys, values[spec->values], spec->is_joined ? ", joined" : "");
    for (const struct delta_span_spec *s = spec->spans; s < spec->spans + c->n_spans; s++)
        at += snprintf(c->name + at, sizeof c->name - (size_t)at, " %s%u+%u/%d",
                       s->is_empty ? "empty:" : "", s->n_certain, s->n_guesses, s->tree);
}

struct delta_case *delta_case_new(const struct delta_spec *spec) {
    struct delta_case *c = xcalloc(1, sizeof *c);
    uint64_t seed = (uint64_t)spec->spans->n_certain << 32 | spec->spans->n_guesses;
    uint64_t weights_seed = spec->heads.n_values;
    c->spec = *spec;
    lay_out_spans(c, &seed);
    lay_out_row(c);
    make_weights(c, &weights_seed);
    make_name(c);

    c->rows = xcalloc((size_t)c->n_tokens * c->row_size + 1, sizeof *c->rows);
    for (uint32_t token = 0; token < c->n_tokens; token++)
        for (uint32_t i = 0; i < N_INPUTS * spec->heads.n_values; i++)
            fill_input(c, token, (int)(i % N_INPUTS), i / N_INPUTS, &seed);

    size_t size = delta_case_store_bytes(c);
    c->layer.states.data = memset(xcalloc(size + 1, 1), RIG_POISON, size);
    for (const struct delta_sequence *s = c->spans; s < c->spans + c->n_spans; s++)
        for (uint32_t h = 0; h < spec->heads.n_values && !s->spec.is_empty; h++)
            make_state(c, delta_case_frame(c, c->layer.states.data, s->first_frame) + h, &seed);
    return c;
}

void delta_case_free(struct delta_case *c) {
    for (uint32_t i = 0; i < c->n_spans; i++) free(c->spans[i].parents);
    free(c->layer.states.data);
    free((void *)c->layer.alpha_bias);
    free((void *)c->layer.decay);
    free((void *)c->layer.taps);
    free(c->rows);
    free(c);
}

uint32_t delta_path(const struct delta_sequence *s, uint32_t guess, uint32_t *path) {
    uint32_t depth = 0;
    for (uint32_t at = guess; at != DELTA_NO_PARENT; at = s->parents[at]) depth++;
    for (uint32_t at = guess, i = depth; i--; at = s->parents[at]) path[i] = at;
    return depth;
}

struct delta_case *delta_case_of_path(const struct delta_case *c, uint32_t span, uint32_t guess) {
    const struct delta_sequence *s = &c->spans[span];
    uint32_t path[KERN_DELTA_MAX_GUESSES] = {0}, n_certain = s->spec.n_certain;
    uint32_t n_tokens = n_certain + delta_path(s, guess, path);
    struct delta_case *chain = delta_case_new(&(struct delta_spec){
        c->spec.heads, {{n_tokens, .is_empty = s->spec.is_empty}}, .is_joined = c->spec.is_joined});
    for (size_t i = 0; i < n_tokens; i++) {
        size_t token = s->first_token + (i < n_certain ? i : n_certain + path[i - n_certain]);
        memcpy(chain->rows + i * c->row_size, c->rows + token * c->row_size,
               c->row_size * sizeof *c->rows);
    }
    memcpy(chain->layer.states.data, delta_case_frame(c, c->layer.states.data, s->first_frame),
           kern_delta_state_bytes(c->spec.heads));
    return chain;
}

struct kern_delta_net delta_case_place(const struct delta_case *c, struct rig *rig) {
    struct kern_delta_heads heads = c->spec.heads;
    struct kern_limits limits = {
        .n_tokens = 1, .n_delta_keys = heads.n_keys, .n_delta_values = heads.n_values};
    struct kern_delta_net op = {.layer = c->layer};
    struct kern_delta_layer *l = &op.layer;
    l->taps = rig_put(rig, l->taps, sizeof(float) * kern_delta_n_channels(heads) * KERN_DELTA_TAPS);
    l->decay = rig_put(rig, l->decay, sizeof(float) * heads.n_values);
    l->alpha_bias =
        rig_put(rig, l->alpha_bias, sizeof(float) * heads.n_values * input_size(c, INPUT_ALPHA));
    l->states.data = rig_put(rig, l->states.data, delta_case_store_bytes(c));
    l->pages.data = rig_put(rig, NULL, c->n_pages * l->pages.stride_bytes);
    op.norm = rig_put(rig, c->norm, sizeof c->norm);
    op.scratch = rig_put(rig, NULL, rig->backend->ops->scratch_bytes(&limits));
    return op;
}

/* Pages run backwards through their store. */
static uint32_t page_of(const struct delta_case *c, const struct delta_sequence *s,
                        uint32_t guess) {
    return c->n_pages - 1 - s->first_page - guess / KERN_DELTA_PAGE_GUESSES;
}

/* Appends the sequence's tokens from `first` to `end`. Returns the new end of the tables. */
static uint32_t add_span(struct delta_pass *pass, const struct delta_case *c,
                         const struct delta_sequence *s, uint32_t first, uint32_t end,
                         uint32_t at) {
    uint32_t n_certain = s->spec.n_certain, n_guesses = (uint32_t)sub_or_zero(end, n_certain);
    struct kern_delta_span *span = &pass->spans[pass->op.n_spans++];
    *span = (struct kern_delta_span){
        .first_token = pass->op.n_tokens,
        .n_tokens = end - first,
        .state = s->first_frame,
        .is_empty = s->spec.is_empty && (first == 0 || n_certain == 0),
        .n_certain = (uint32_t)sub_or_zero(min_u64(end, n_certain), first),
        .n_earlier = (uint32_t)sub_or_zero(first, n_certain),
        .checkpoints_at = at,
    };
    for (uint32_t i = first; i < end; i++) pass->tokens[pass->op.n_tokens++] = s->first_token + i;
    for (uint32_t i = 0; i < count_checkpoints(&s->spec); i++) {
        if (s->spec.checkpoints[i] <= first || s->spec.checkpoints[i] > end) continue;
        pass->tables[at++] = s->spec.checkpoints[i] - first;
        pass->tables[at++] = s->first_frame + 1 + i;
        span->n_checkpoints++;
    }
    span->parents_at = at;
    for (uint32_t i = 0; i < n_guesses; i++) pass->tables[at++] = s->parents[i];
    span->pages_at = at;
    for (uint32_t i = 0; i < n_guesses; i += KERN_DELTA_PAGE_GUESSES)
        pass->tables[at++] = page_of(c, s, i);
    return at;
}

static void place_inputs(struct delta_pass *pass, const struct delta_case *c, struct rig *rig) {
    struct kern_delta_net *op = &pass->op;
    size_t row_bytes = c->row_size * sizeof(float);
    char *rows = xcalloc(op->n_tokens + 1, row_bytes);
    for (size_t i = 0; i < op->n_tokens; i++)
        memcpy(rows + i * row_bytes, (char *)c->rows + pass->tokens[i] * row_bytes, row_bytes);
    const float *device = rig_put(rig, rows, op->n_tokens * row_bytes);
    struct kern_delta_input *inputs[] = {&op->q, &op->k, &op->v, &op->z, &op->beta, &op->alpha};
    for (int i = 0; i < N_INPUTS; i++)
        *inputs[i] = (struct kern_delta_input){device + c->inputs[i].first, c->row_size,
                                               c->inputs[i].group_stride};
    free(rows);
}

struct delta_pass *delta_pass_new(const struct delta_case *c, struct rig *rig,
                                  const struct kern_delta_net *placed, uint32_t first,
                                  uint32_t count) {
    size_t most_words = 2 * (size_t)(c->n_tokens + c->n_frames);
    struct delta_pass *pass = xcalloc(1, sizeof *pass + most_words * sizeof *pass->tables);
    struct kern_delta_net *op = &pass->op;
    *op = *placed;
    pass->tokens = xcalloc(c->n_tokens, sizeof *pass->tokens);
    uint32_t n_words = 0;
    for (const struct delta_sequence *s = c->spans; s < c->spans + c->n_spans; s++)
        if (first < s->n_tokens)
            n_words = add_span(pass, c, s, first,
                               (uint32_t)min_u64((uint64_t)first + count, s->n_tokens), n_words);
    place_inputs(pass, c, rig);
    op->out = rig_put(rig, NULL, op->n_tokens * delta_case_width(c) * sizeof(float));
    op->host_spans = pass->spans;
    op->spans = rig_put(rig, pass->spans, op->n_spans * sizeof *pass->spans);
    op->host_tables = pass->tables;
    op->tables = rig_put(rig, pass->tables, n_words * sizeof *pass->tables);
    return pass;
}

void delta_pass_free(struct delta_pass *pass) {
    free(pass->tokens);
    free(pass);
}

struct kern_delta_commit delta_case_commit(const struct delta_case *c, struct rig *rig,
                                           const struct kern_delta_net *placed, uint32_t span,
                                           uint32_t guess) {
    const struct delta_sequence *s = &c->spans[span];
    uint32_t cells[KERN_DELTA_MAX_GUESSES] = {0}, depth = delta_path(s, guess, cells);
    for (uint32_t i = 0; i < depth; i++)
        cells[i] =
            page_of(c, s, cells[i]) * KERN_DELTA_PAGE_GUESSES + cells[i] % KERN_DELTA_PAGE_GUESSES;
    return (struct kern_delta_commit){placed->layer, s->first_frame,
                                      s->spec.is_empty && s->spec.n_certain == 0, depth,
                                      rig_put(rig, cells, depth * sizeof *cells)};
}

static void collect_outputs(const struct delta_case *c, struct rig *rig,
                            const struct delta_pass *pass, float *all) {
    size_t width = delta_case_width(c);
    float *out = rig_get(rig, pass->op.out, pass->op.n_tokens * width * sizeof *out);
    for (size_t i = 0; i < pass->op.n_tokens; i++)
        memcpy(all + pass->tokens[i] * width, out + i * width, width * sizeof *out);
    free(out);
}

struct delta_results delta_case_run(const struct delta_case *c, struct rig *rig,
                                    const struct kern_delta_net *placed, uint32_t step) {
    uint32_t n_passes = 0;
    for (uint32_t i = 0; i < c->n_spans; i++)
        n_passes = (uint32_t)max_u64(n_passes, div_up(c->spans[i].n_tokens, step));
    struct delta_pass **passes = xcalloc(n_passes + 1, sizeof(struct delta_pass *));
    for (uint32_t i = 0; i < n_passes; i++)
        passes[i] = delta_pass_new(c, rig, placed, i * step, step);
    for (uint32_t i = 0; i < n_passes; i++) RIG_DO(rig, delta_net, &passes[i]->op);

    struct delta_results results = {.out =
                                        xcalloc(c->n_tokens * delta_case_width(c), sizeof(float))};
    for (uint32_t i = 0; i < n_passes; i++) {
        collect_outputs(c, rig, passes[i], results.out);
        delta_pass_free(passes[i]);
    }
    free(passes);

    results.states = rig_get(rig, placed->layer.states.data, delta_case_store_bytes(c));
    for (uint32_t i = 0; i < c->n_spans; i++) {
        uint32_t n_guesses = c->spans[i].spec.n_guesses;
        if (n_guesses == 0) continue;
        struct kern_delta_commit commit = delta_case_commit(c, rig, placed, i, n_guesses - 1);
        RIG_DO(rig, delta_commit, &commit);
    }
    results.committed = rig_get(rig, placed->layer.states.data, delta_case_store_bytes(c));
    return results;
}

void delta_results_free(struct delta_results *results) {
    free(results->committed);
    free(results->states);
    free(results->out);
}
