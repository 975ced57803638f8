/* The gated delta net, a token at a time, with the threads sharing out heads. Certain tokens,
 * guesses and commits all go through `advance`, which is why they get the same bits. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/ops.h"
#include "kernels/delta_layout.h"

enum { LANES = 8 };

struct delta_job {
    const struct isa *isa;
    const struct kern_delta_layer *layer;
    const struct kern_delta_net *op;        /* or NULL, */
    const struct kern_delta_commit *commit; /* and then this */
};

/* A value head at work. */
struct value_head {
    const struct delta_job *job;
    struct delta_head id;
    float taps[KERN_DELTA_TAPS][DELTA_PARTS][DELTA_SIZE];
    float ones[ISA_ROWS];
};

static void open_head(struct value_head *h, const struct delta_job *job, uint32_t index) {
    h->job = job;
    h->id = delta_head_of(job->layer->heads, index);
    for (uint32_t part = 0; part < DELTA_PARTS; part++) {
        size_t first = delta_first_channel(job->layer->heads, h->id, part);
        const float *taps = job->layer->taps + first * KERN_DELTA_TAPS;
        for (int i = 0; i < DELTA_SIZE; i++)
            for (int tap = 0; tap < KERN_DELTA_TAPS; tap++) h->taps[tap][part][i] = *taps++;
    }
    for (int i = 0; i < ISA_ROWS; i++) h->ones[i] = 1;
}

static float dot(const float *a, const float *b) {
    float sums[LANES] = {0}, sum = 0;
    for (size_t at = 0; at < DELTA_SIZE; at += LANES)
        for (size_t i = 0; i < LANES; i++) sums[i] += a[at + i] * b[at + i];
    for (size_t i = 0; i < LANES; i++) sum += sums[i];
    return sum;
}

static void set_length(float *x, float length, float eps) {
    float factor = length / sqrtf(dot(x, x) + eps);
    for (int i = 0; i < DELTA_SIZE; i++) x[i] *= factor;
}

static void convolve(const struct value_head *h, const struct delta_state *state, uint32_t part,
                     const float *input, float *restrict out) {
    for (int i = 0; i < DELTA_SIZE; i++) out[i] = h->taps[DELTA_HISTORY][part][i] * input[i];
    for (int tap = 0; tap < DELTA_HISTORY; tap++)
        for (int i = 0; i < DELTA_SIZE; i++)
            out[i] += h->taps[tap][part][i] * state->history[tap][part][i];
    for (int at = 0; at < DELTA_SIZE; at += ISA_ROWS)
        h->job->isa->swiglu(out + at, h->ones, ISA_ROWS);
}

static struct delta_inputs cell_inputs(const struct kern_delta_layer *layer, struct delta_head head,
                                       uint32_t cell) {
    return (layer->heads.is_kda ? kda_cell_inputs : delta_cell_inputs)(layer, head, cell);
}

static void decay_rows(const struct value_head *h, const float *alpha,
                       const struct delta_matrix *from, struct delta_matrix *restrict to) {
    for (size_t row = 0; row < DELTA_SIZE; row++) {
        float decay = kda_decay(h->job->layer, h->id.index, row, alpha[row]);
        for (size_t i = 0; i < DELTA_STRIPS; i++)
            for (size_t col = 0; col < DELTA_STRIP; col++)
                to->strips[i][row][col] = decay * from->strips[i][row][col];
    }
}

/* Takes one token from a state to the next, which may be the same one or NULL. `read` gets S^T q.
 */
static void advance(const struct value_head *h, const struct delta_state *from,
                    struct delta_state *to, struct delta_inputs inputs, float read[DELTA_SIZE]) {
    const struct kern_delta_layer *layer = h->job->layer;
    float x[DELTA_PARTS][DELTA_SIZE];
    for (uint32_t part = 0; part < DELTA_PARTS; part++)
        convolve(h, from, part, inputs.parts[part], x[part]);
    float eps = layer->heads.is_kda ? KERN_KDA_EPS : layer->norm_eps;
    set_length(x[DELTA_Q], 1 / sqrtf(DELTA_SIZE), eps);
    set_length(x[DELTA_K], 1, eps);

    uint32_t index = h->id.index;
    struct delta_step step = {
        .q = x[DELTA_Q],
        .k = x[DELTA_K],
        .decay = 1,
        .beta = kern_sigmoid(*inputs.beta),
        .overlap = dot(x[DELTA_Q], x[DELTA_K]),
    };
    struct delta_matrix decayed;
    const struct delta_matrix *s = layer->heads.is_kda ? &decayed : &from->s;
    if (layer->heads.is_kda)
        decay_rows(h, inputs.alpha, &from->s, &decayed);
    else
        step.decay =
            expf(layer->decay[index] * kern_softplus(*inputs.alpha + layer->alpha_bias[index]));
    for (size_t i = 0; i < DELTA_STRIPS; i++)
        h->job->isa->delta_step(&step, s->strips[i][0], to ? to->s.strips[i][0] : NULL,
                                x[DELTA_V] + i * DELTA_STRIP, read + i * DELTA_STRIP);
    if (!to) return;
    memmove(to->history, from->history + 1, (DELTA_HISTORY - 1) * sizeof *to->history);
    for (uint32_t part = 0; part < DELTA_PARTS; part++)
        memcpy(to->history[DELTA_HISTORY - 1][part], inputs.parts[part], sizeof x[part]);
}

static void write_output(const struct value_head *h, uint32_t token, float read[DELTA_SIZE]) {
    const struct kern_delta_net *op = h->job->op;
    float *out = op->out + ((size_t)token * op->layer.heads.n_values + h->id.index) * DELTA_SIZE;
    h->job->isa->normalize(read, op->norm, op->layer.norm_eps, read, DELTA_SIZE);
    memcpy(out, delta_z_of(op, h->id, token), DELTA_SIZE * sizeof *out);
    if (op->layer.has_sigmoid_gate) {
        for (int i = 0; i < DELTA_SIZE; i++) out[i] = read[i] * kern_sigmoid(out[i]);
        return;
    }
    for (int at = 0; at < DELTA_SIZE; at += ISA_ROWS)
        h->job->isa->swiglu(out + at, read + at, ISA_ROWS);
}

static const struct delta_state *state_or_empty(const struct delta_state *state, bool is_empty) {
    static struct delta_state empty; /* never written; without const it takes no room in the file */
    return is_empty ? &empty : state;
}

/* Returns the state after them. */
static const struct delta_state *run_certain(const struct value_head *h,
                                             const struct kern_delta_span *span) {
    const struct kern_delta_net *op = h->job->op;
    struct delta_state *state = delta_state_at(&op->layer, span->state, h->id.index);
    const struct delta_state *from = state_or_empty(state, span->is_empty);
    for (uint32_t i = 0, n_taken = 0; i < span->n_certain; i++, from = state) {
        float read[DELTA_SIZE];
        advance(h, from, state, delta_token_inputs(op, h->id, span->first_token + i), read);
        write_output(h, span->first_token + i, read);

        for (; n_taken < span->n_checkpoints; n_taken++) {
            const uint32_t *checkpoint = &op->tables[span->checkpoints_at + 2 * n_taken];
            if (checkpoint[0] != i + 1) break;
            *delta_state_at(&op->layer, checkpoint[1], h->id.index) = *state;
        }
    }
    return from;
}

enum { ROOT = KERN_DELTA_MAX_GUESSES, NONE, MAX_STATES = 11 };
static_assert(KERN_DELTA_MAX_GUESSES < 1 << MAX_STATES, "");

/* A span's new guesses and their ancestors. Of siblings, the one with the most descendants is last.
 */
struct guess_tree {
    struct {
        uint16_t size, first_child, last_child, next_sibling;
    } nodes[ROOT + 1];
};

static void add_child(struct guess_tree *t, uint32_t parent, uint16_t child) {
    uint16_t last = t->nodes[parent].last_child;
    t->nodes[parent].size += t->nodes[child].size;
    if (last == NONE) {
        t->nodes[parent].first_child = t->nodes[parent].last_child = child;
    } else if (t->nodes[child].size > t->nodes[last].size) {
        t->nodes[last].next_sibling = t->nodes[parent].last_child = child;
    } else {
        t->nodes[child].next_sibling = t->nodes[parent].first_child;
        t->nodes[parent].first_child = child;
    }
}

static void clear_node(struct guess_tree *t, uint32_t node) {
    t->nodes[node].size = 1;
    t->nodes[node].first_child = t->nodes[node].last_child = t->nodes[node].next_sibling = NONE;
}

static void build_tree(struct guess_tree *t, const struct kern_delta_span *span,
                       const uint32_t *tables) {
    uint32_t n_guesses = delta_n_guesses(span);
    clear_node(t, ROOT);
    for (uint32_t guess = 0; guess < n_guesses; guess++) clear_node(t, guess);
    for (uint32_t guess = n_guesses; guess--;)
        if (guess >= span->n_earlier || t->nodes[guess].first_child != NONE)
            add_child(t, (uint32_t)min_u64(tables[span->parents_at + guess], ROOT),
                      (uint16_t)guess);
}

/* Depth first. A last child overwrites its parent's state, and any other has under half of its
 * parent's descendants, so the stack holds no more states than the tree's size has bits. */
static void run_guesses(const struct value_head *h, const struct kern_delta_span *span,
                        const struct delta_state *root) {
    const struct kern_delta_net *op = h->job->op;
    struct guess_tree tree;
    build_tree(&tree, span, op->tables);

    struct delta_state states[MAX_STATES];
    uint32_t next[MAX_STATES + 1] = {tree.nodes[ROOT].first_child}; /* below root, then `states` */
    for (uint32_t level = 0; next[0] != NONE || level > 0;) {
        uint32_t guess = next[level];
        if (guess == NONE) {
            level--;
            continue;
        }
        const struct delta_state *from = level ? &states[level - 1] : root;
        next[level] = tree.nodes[guess].next_sibling;
        if (level == 0 || next[level] != NONE) level++;
        next[level] = tree.nodes[guess].first_child;

        float read[DELTA_SIZE];
        advance(h, from, next[level] == NONE ? NULL : &states[level - 1],
                cell_inputs(&op->layer, h->id, delta_cell_of(op->tables, span, guess)), read);
        if (guess >= span->n_earlier) write_output(h, delta_token_of(span, guess), read);
    }
}

static void run_heads(const void *argument, uint32_t begin, uint32_t end) {
    const struct delta_job *job = argument;
    uint32_t n_spans = job->op->n_spans;
    struct value_head h;
    for (uint32_t item = begin; item < end; item++) {
        const struct kern_delta_span *span = &job->op->host_spans[item % n_spans];
        if (item == begin || item % n_spans == 0) open_head(&h, job, item / n_spans);
        const struct delta_state *state = run_certain(&h, span);
        if (span->n_certain < span->n_tokens) run_guesses(&h, span, state);
    }
}

static void store_guess(const struct kern_delta_net *op, struct delta_head head, uint32_t token,
                        uint32_t cell) {
    struct delta_inputs from = delta_token_inputs(op, head, token);
    struct delta_inputs to = cell_inputs(&op->layer, head, cell);
    for (uint32_t part = head.leads ? DELTA_Q : DELTA_V; part < DELTA_PARTS; part++)
        memcpy((float *)to.parts[part], from.parts[part], DELTA_SIZE * sizeof(float));
    *(float *)to.beta = *from.beta;
    memcpy((float *)to.alpha, from.alpha,
           (op->layer.heads.is_kda ? DELTA_SIZE : 1) * sizeof(float));
}

static void store_guesses(const void *argument, uint32_t begin, uint32_t end) {
    const struct kern_delta_net *op = argument;
    for (const struct kern_delta_span *span = op->host_spans; span < op->host_spans + op->n_spans;
         span++)
        for (uint32_t guess = span->n_earlier; guess < delta_n_guesses(span); guess++)
            for (uint32_t index = begin; index < end; index++)
                store_guess(op, delta_head_of(op->layer.heads, index), delta_token_of(span, guess),
                            delta_cell_of(op->tables, span, guess));
}

void cpu_delta_net(const struct cpu *cpu, const struct kern_delta_net *op) {
    uint32_t n_values = op->layer.heads.n_values, n_certain = 0;
    for (uint32_t i = 0; i < op->n_spans; i++) n_certain += op->host_spans[i].n_certain;
    if (n_certain < op->n_tokens) pool_run(cpu->pool, n_values, store_guesses, op);
    pool_run(cpu->pool, op->n_spans * n_values, run_heads,
             &(struct delta_job){cpu->isa, &op->layer, op, NULL});
}

static void commit_heads(const void *argument, uint32_t begin, uint32_t end) {
    const struct delta_job *job = argument;
    const struct kern_delta_commit *op = job->commit;
    for (uint32_t index = begin; index < end; index++) {
        struct value_head h;
        open_head(&h, job, index);
        struct delta_state *state = delta_state_at(&op->layer, op->state, index);
        const struct delta_state *from = state_or_empty(state, op->is_empty);
        float read[DELTA_SIZE];
        for (uint32_t i = 0; i < op->n_guesses; i++, from = state)
            advance(&h, from, state, cell_inputs(&op->layer, h.id, op->cells[i]), read);
    }
}

void cpu_delta_commit(const struct cpu *cpu, const struct kern_delta_commit *op) {
    pool_run(cpu->pool, op->layer.heads.n_values, commit_heads,
             &(struct delta_job){cpu->isa, &op->layer, NULL, op});
}
