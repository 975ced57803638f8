#include "gpuworker/pass/schedule.h"

#include <stdlib.h>

#include "gpuworker/pass/batch.h"
#include "shared/trace/trace.h"
#include "shared/trace/trace_ring.h"

struct step {
    enum {
        STEP_MATMUL,
        STEP_ATTENTION,
        STEP_NORM,
        STEP_SOFTCAP,
        STEP_DELTA_NET,
        STEP_DELTA_COMMIT,
        STEP_HYPER_READ,
        STEP_HYPER_WRITE,
        STEP_NGRAM,
        STEP_NGRAM_ROWS,
        STEP_HISTORY_COMMIT,
        STEP_CLIP,
        STEP_CONVOLUTION,
        STEP_DEPTH_MIX,
        STEP_DEPTH_UPDATE,
        STEP_GATE,
        STEP_TURN,
        STEP_COMPRESS,
        STEP_SELECT,
        STEP_MHC,
        STEP_INDEXER,
        STEP_ROUTE,
        STEP_MIX,
        STEP_TO_HOST,
        STEP_TO_DEVICE,
        STEP_MOVE,
        STEP_JOINED, /* a product that an earlier step takes along */
    } kind;
    struct activity activity;
    struct backend *cpu;         /* if it runs there */
    const struct unit *streamed; /* whose address is known only when the step's turn comes */
    union {
        struct kern_matmul matmul;
        struct kern_attention attention;
        struct kern_norm norm;
        struct kern_softcap softcap;
        struct kern_delta_net delta_net;
        struct kern_delta_commit delta_commit;
        struct kern_hyper_read hyper_read; /* starts with a matmul */
        struct kern_hyper_write hyper_write;
        struct kern_ngram ngram;
        struct ngram_rows *ngram_rows;
        struct kern_history_commit history_commit;
        struct kern_clip clip;
        struct kern_convolution convolution;
        struct kern_depth_mix depth_mix;
        struct kern_depth_update depth_update;
        struct kern_gate gate;
        struct kern_turn turn;
        struct kern_compress compress;
        struct kern_select select;
        struct kern_mhc mhc;
        struct kern_indexer indexer;
        struct mixture mixture;
        struct {
            void *to;
            const void *from;
            size_t size;
        } hand_off;
    };
};

struct schedule {
    struct weights *weights;
    struct backend *backend;
    struct dispatch *dispatch;
    uint32_t n_steps, n_run, capacity;
    struct step *steps;
    struct schedule_tally tally;
};

struct schedule *schedule_new(struct weights *weights, struct backend *backend,
                              struct dispatch *dispatch) {
    struct schedule *s = xcalloc(1, sizeof *s);
    *s = (struct schedule){.weights = weights, .backend = backend, .dispatch = dispatch};
    return s;
}

void schedule_free(struct schedule *s) {
    if (!s) return;
    free(s->steps);
    free(s);
}

/* Appending */

/* The caller fills in the operation. */
static struct step *append(struct schedule *s, int kind, enum trace_kind activity, uint32_t layer) {
    if (s->n_steps == s->capacity) {
        s->capacity = 2 * s->capacity + 16;
        s->steps = xrealloc(s->steps, s->capacity, sizeof *s->steps);
    }
    struct step *step = &s->steps[s->n_steps++];
    step->kind = kind;
    step->activity = (struct activity){activity, layer, 0};
    step->cpu = NULL;
    step->streamed = NULL;
    return step;
}

/* Points the product at a unit that starts at `data`, and lies there as it does in `tier`. */
static void bind_unit(struct kern_matmul *op, const struct residency *where, enum work_tier tier,
                      const uint8_t *data) {
    for (uint32_t i = 0; i < op->n_matrices; i++)
        op->w[i].data = data + where->at[tier][where->n_tensors - op->n_matrices + i];
}

void schedule_matmul(struct schedule *s, struct backend *cpu, const struct unit *unit,
                     struct kern_matmul op) {
    struct step *step = append(s, STEP_MATMUL, unit->product, unit->layer);
    const struct tensor *tensors = unit->tensors + (unit->n_tensors - op.n_matrices);
    op.n_cols = tensors->n_cols;
    for (uint32_t i = 0; i < op.n_matrices; i++) {
        op.w[i] = (struct kern_matrix){NULL, tensors[i].type, tensors[i].n_rows};
        step->activity.size_bytes += tensors[i].extent.size_bytes;
    }

    const struct residency *where = weights_where(s->weights, unit);
    enum work_tier tier = cpu ? WORK_TIER_RAM : WORK_TIER_VRAM;
    if (residency_is_in(where, tier))
        bind_unit(&op, where, tier, where->data[tier]);
    else
        step->streamed = unit;
    step->cpu = cpu;
    step->matmul = op;
}

void schedule_attention(struct schedule *s, uint32_t layer, struct kern_attention op) {
    append(s, STEP_ATTENTION, TRACE_ATTENTION, layer)->attention = op;
}

void schedule_norm(struct schedule *s, uint32_t layer, struct kern_norm op) {
    uint32_t last = s->n_steps - 1;
    if (s->n_steps && s->steps[last].kind == STEP_HYPER_WRITE &&
        kern_hyper_can_precede(&s->steps[last].hyper_write, &op))
        s->steps[last].hyper_write.next = op;
    else
        append(s, STEP_NORM, TRACE_NORM, layer)->norm = op;
}

void schedule_softcap(struct schedule *s, struct kern_softcap op) {
    append(s, STEP_SOFTCAP, TRACE_OUTPUT, 0)->softcap = op;
}

void schedule_delta_net(struct schedule *s, uint32_t layer, struct kern_delta_net op) {
    append(s, STEP_DELTA_NET, TRACE_DELTA_NET, layer)->delta_net = op;
}

void schedule_delta_commit(struct schedule *s, uint32_t layer, struct kern_delta_commit op) {
    append(s, STEP_DELTA_COMMIT, TRACE_DELTA_NET, layer)->delta_commit = op;
}

void schedule_hyper_read(struct schedule *s, const struct unit *up, struct kern_hyper_read op) {
    schedule_matmul(s, NULL, up, op.up);
    struct step *step = &s->steps[s->n_steps - 1];
    op.up = step->matmul;
    step->kind = STEP_HYPER_READ;
    step->hyper_read = op;
}

void schedule_hyper_write(struct schedule *s, uint32_t layer, struct kern_hyper_write op) {
    append(s, STEP_HYPER_WRITE, TRACE_HYPER, layer)->hyper_write = op;
}

void schedule_ngram(struct schedule *s, uint32_t layer, struct kern_ngram op) {
    append(s, STEP_NGRAM, TRACE_NGRAM, layer)->ngram = op;
}

void schedule_ngram_rows(struct schedule *s, uint32_t layer, struct ngram_rows *rows) {
    append(s, STEP_NGRAM_ROWS, TRACE_WAIT_STORAGE, layer)->ngram_rows = rows;
}

void schedule_history_commit(struct schedule *s, uint32_t layer, struct kern_history_commit op) {
    append(s, STEP_HISTORY_COMMIT, TRACE_CONVOLUTION, layer)->history_commit = op;
}

void schedule_clip(struct schedule *s, uint32_t layer, struct kern_clip op) {
    append(s, STEP_CLIP, TRACE_NORM, layer)->clip = op;
}

void schedule_convolution(struct schedule *s, uint32_t layer, struct kern_convolution op) {
    append(s, STEP_CONVOLUTION, TRACE_CONVOLUTION, layer)->convolution = op;
}

void schedule_depth_mix(struct schedule *s, uint32_t layer, struct kern_depth_mix op) {
    append(s, STEP_DEPTH_MIX, TRACE_DEPTH, layer)->depth_mix = op;
}

void schedule_depth_update(struct schedule *s, uint32_t layer, struct kern_depth_update op) {
    append(s, STEP_DEPTH_UPDATE, TRACE_DEPTH, layer)->depth_update = op;
}

void schedule_gate(struct schedule *s, uint32_t layer, struct kern_gate op) {
    append(s, STEP_GATE, TRACE_GATE_UP, layer)->gate = op;
}

void schedule_turn(struct schedule *s, uint32_t layer, struct kern_turn op) {
    append(s, STEP_TURN, TRACE_NORM, layer)->turn = op;
}

void schedule_compress(struct schedule *s, uint32_t layer, struct kern_compress op) {
    append(s, STEP_COMPRESS, TRACE_INDEXER, layer)->compress = op;
}

void schedule_select(struct schedule *s, uint32_t layer, struct kern_select op) {
    append(s, STEP_SELECT, TRACE_INDEXER, layer)->select = op;
}

void schedule_mhc(struct schedule *s, uint32_t layer, struct kern_mhc op) {
    append(s, STEP_MHC, TRACE_HYPER, layer)->mhc = op;
}

void schedule_indexer(struct schedule *s, uint32_t layer, struct kern_indexer op) {
    append(s, STEP_INDEXER, TRACE_INDEXER, layer)->indexer = op;
}

void schedule_route(struct schedule *s, const struct mixture *mixture) {
    struct step *step = append(s, STEP_ROUTE, TRACE_ROUTE, mixture->layer);
    step->mixture = *mixture;
    const struct kern_route *op = &mixture->route;
    for (int distance = 0; step > s->steps;) {
        if ((--step)->kind != STEP_ROUTE || ++distance < KERN_GUESS_DISTANCE) continue;
        step->mixture.later_router = (struct kern_guess){
            op->norm, op->router, op->bias, op->rank_bias, op->listed_experts, NULL};
        step->mixture.later_layer = mixture->layer;
        return;
    }
}

void schedule_mix(struct schedule *s, const struct mixture *mixture) {
    append(s, STEP_MIX, TRACE_MIX, mixture->layer)->mixture = *mixture;
}

static void append_hand_off(struct schedule *s, int kind, void *to, const void *from, size_t size) {
    struct step *step = append(s, kind, TRACE_HAND_OFF, 0);
    step->hand_off.to = to;
    step->hand_off.from = from;
    step->hand_off.size = size;
}

void schedule_to_host(struct schedule *s, void *host, const void *device, size_t size) {
    append_hand_off(s, STEP_TO_HOST, host, device, size);
}

void schedule_to_device(struct schedule *s, void *device, const void *host, size_t size) {
    append_hand_off(s, STEP_TO_DEVICE, device, host, size);
}

void schedule_move(struct schedule *s, void *to, const void *from, size_t size) {
    append_hand_off(s, STEP_MOVE, to, from, size);
}

/* Running */

static int mark(struct schedule *s, struct activity activity, struct err *err) {
    return stopwatch_mark(s->backend->stopwatch, BACKEND_COMPUTE, activity, err);
}

/* In slices of a usual pass: see batch_cut. */
static int multiply(struct backend *b, struct kern_matmul op, struct err *err) {
    size_t n_x_floats = op.n_heads ? (size_t)op.n_heads * op.x_stride : op.n_cols;
    for (uint32_t n_left = op.n_tokens;; n_left -= op.n_tokens) {
        op.n_tokens = batch_cut(n_left, b->ops->batch_tokens, b->ops->batch_tokens);
        if (b->ops->matmul(b, &op, err) < 0) return -1;
        if (op.n_tokens == n_left) return 0;
        op.x += op.n_tokens * n_x_floats;
        for (uint32_t i = 0; i < op.n_matrices; i++)
            if (op.y[i]) op.y[i] += (size_t)op.n_tokens * op.w[i].n_rows;
    }
}

static int read_streams(struct backend *b, struct kern_hyper_read op, struct err *err) {
    for (uint32_t n_left = op.up.n_tokens;; n_left -= op.up.n_tokens) {
        size_t count = op.up.n_tokens =
            batch_cut(n_left, b->ops->batch_tokens, b->ops->batch_tokens);
        if (b->ops->hyper_read(b, &op, err) < 0) return -1;
        if (count == n_left) return 0;
        op.up.x += count * op.up.n_cols;
        op.normed += count * op.n_streams * op.n_cols;
        op.input += count * op.n_cols;
        op.update += count * op.n_cols;
    }
}

static int launch(struct schedule *s, const struct step *step, struct err *err) {
    struct backend *b = s->backend;
    /* A mixture marks the several things that it may do before it mixes. */
    if (step->kind != STEP_MIX && step->kind != STEP_JOINED && mark(s, step->activity, err) < 0)
        return -1;
    switch (step->kind) {
    case STEP_MATMUL: return multiply(b, step->matmul, err);
    case STEP_ATTENTION: return b->ops->attention(b, &step->attention, err);
    case STEP_NORM: return b->ops->norm(b, &step->norm, err);
    case STEP_SOFTCAP: return b->ops->softcap(b, &step->softcap, err);
    case STEP_DELTA_NET: return b->ops->delta_net(b, &step->delta_net, err);
    case STEP_DELTA_COMMIT: return b->ops->delta_commit(b, &step->delta_commit, err);
    case STEP_HYPER_READ: return read_streams(b, step->hyper_read, err);
    case STEP_HYPER_WRITE: return b->ops->hyper_write(b, &step->hyper_write, err);
    case STEP_NGRAM: return b->ops->ngram(b, &step->ngram, err);
    case STEP_NGRAM_ROWS: /* its mark was an event, so the device has the steps before it */
        return ngram_rows_finish(step->ngram_rows, err);
    case STEP_HISTORY_COMMIT: return b->ops->history_commit(b, &step->history_commit, err);
    case STEP_CLIP: return b->ops->clip(b, &step->clip, err);
    case STEP_CONVOLUTION: return b->ops->convolution(b, &step->convolution, err);
    case STEP_DEPTH_MIX: return b->ops->depth_mix(b, &step->depth_mix, err);
    case STEP_DEPTH_UPDATE: return b->ops->depth_update(b, &step->depth_update, err);
    case STEP_GATE: return b->ops->gate(b, &step->gate, err);
    case STEP_TURN: return b->ops->turn(b, &step->turn, err);
    case STEP_COMPRESS: return b->ops->compress(b, &step->compress, err);
    case STEP_SELECT: return b->ops->select(b, &step->select, err);
    case STEP_MHC: return b->ops->mhc(b, &step->mhc, err);
    case STEP_INDEXER: return b->ops->indexer(b, &step->indexer, err);
    case STEP_ROUTE: return dispatch_route(s->dispatch, &step->mixture, err);
    case STEP_MIX: return dispatch_mix(s->dispatch, &step->mixture, err);
    case STEP_TO_DEVICE:
        return b->ops->upload(b, step->hand_off.to, step->hand_off.from, step->hand_off.size, err);
    case STEP_MOVE:
        return b->ops->move(b, step->hand_off.to, step->hand_off.from, step->hand_off.size, err);
    case STEP_JOINED: return 0;
    case STEP_TO_HOST: break;
    }
    s->tally.n_hand_offs++;
    if (b->ops->download(b, step->hand_off.to, step->hand_off.from, step->hand_off.size, err) < 0)
        return -1;
    return weights_sync(s->weights, err);
}

static int run_on_cpu(struct schedule *s, const struct step *step, struct err *err) {
    const struct activity *job = &step->activity;
    if (mark(s, (struct activity){TRACE_WAIT_CPU, job->layer, 0}, err) < 0) return -1;
    uint64_t start_ns = now_ns();
    int result = step->cpu->ops->matmul(step->cpu, &step->matmul, err);
    s->tally.cpu.gb += 1e-9 * (double)job->size_bytes;
    s->tally.cpu.seconds += 1e-9 * (double)(now_ns() - start_ns);
    trace_ring_add((struct trace_span){start_ns, now_ns(), job->size_bytes, TRACE_ON_CPU, job->kind,
                                       job->layer});
    return result;
}

static int acquire(struct schedule *s, struct step *step, struct err *err) {
    if (mark(s, (struct activity){TRACE_WAIT_LINK, step->streamed->layer, 0}, err) < 0) return -1;
    const uint8_t *device = weights_acquire(s->weights, step->streamed, err);
    if (!device) return -1;
    bind_unit(&step->matmul, weights_where(s->weights, step->streamed), WORK_TIER_VRAM, device);
    return 0;
}

static bool is_resident_product(const struct step *step) {
    return step->kind == STEP_MATMUL && !step->streamed && !step->cpu;
}

/* A shared expert's products come right after the route. For a few tokens they join the other
 * experts, unless the host waits for the router: then they keep the device busy meanwhile. */
static void join_shared_expert(struct schedule *s, struct step *route) {
    struct kern_experts *experts = &route->mixture.experts;
    if (experts->n_tokens > KERN_FETCH_MAX_TOKENS || dispatch_waits(s->dispatch) ||
        !is_resident_product(route + 1) || !is_resident_product(route + 2))
        return;
    for (int i = 0; i < 2; i++) {
        experts->shared[i] = &route[1 + i].matmul;
        route[1 + i].kind = STEP_JOINED;
    }
}

static int run_step(struct schedule *s, struct step *step, struct err *err) {
    if ((step->streamed ? acquire(s, step, err) : weights_pump(s->weights, err)) < 0) return -1;
    if (step->kind == STEP_ROUTE) join_shared_expert(s, step);
    trace_push(step->activity.kind, step->activity.layer);
    int result = step->cpu ? run_on_cpu(s, step, err) : launch(s, step, err);
    trace_pop();
    return result < 0 || !step->streamed ? result : weights_release(s->weights, err);
}

static bool needs_host(const struct schedule *s) {
    for (const struct step *step = s->steps; step < s->steps + s->n_steps; step++)
        if (step->streamed || step->cpu || (step->kind == STEP_MIX && dispatch_waits(s->dispatch)))
            return true;
    return false;
}

/* On the CPU back end a launch is the work itself, so each step is a chance to stop. */
static int run_until(struct schedule *s, uint32_t end, const struct progress *progress,
                     struct err *err) {
    for (; s->n_run < end; s->n_run++)
        if ((progress && progress_report(progress, s->n_run, s->n_steps, err) < 0) ||
            run_step(s, &s->steps[s->n_run], err) < 0)
            return -1;
    return 0;
}

/* Takes the result so far, and returns the schedule's. */
static int finish(struct schedule *s, int result, struct err *err) {
    s->n_steps = s->n_run = 0;
    struct err later;
    return s->backend->ops->submit(s->backend, result < 0 ? &later : err) < 0 ? -1 : result;
}

/* Appending may yet change the last step, and the routes that have no later router. */
static uint32_t count_settled(const struct schedule *s) {
    uint32_t count = 0;
    for (const struct step *step = s->steps; count + 1 < s->n_steps; step++, count++)
        if (step->kind == STEP_ROUTE && !step->mixture.later_router.router) break;
    return count;
}

int schedule_start(struct schedule *s, struct err *err) {
    if (needs_host(s)) return 0;
    s->backend->ops->hold(s->backend);
    return run_until(s, count_settled(s), NULL, err) < 0 ? finish(s, -1, err) : 0;
}

int schedule_run(struct schedule *s, const struct progress *progress, struct err *err) {
    struct backend *b = s->backend;
    s->tally = (struct schedule_tally){0};
    if (!needs_host(s))
        b->ops->hold(b);
    else if (b->ops->submit(b, err) < 0) /* what schedule_start has held */
        return finish(s, -1, err);
    return finish(s, run_until(s, s->n_steps, progress, err), err);
}

struct schedule_tally schedule_tally(const struct schedule *s) {
    return s->tally;
}
