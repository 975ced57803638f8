#include "gpuworker/pass/cpu_share.h"

#include <math.h>
#include <stdlib.h>

#include "gpuworker/backend/cpu.h"
#include "gpuworker/backend/memory.h"
#include "shared/log.h"

#define TRIAL_S 0.06
#define HAND_OFF_S 100e-6 /* for a job: x to the host and back, and waking the threads */

/* Short against a trial, and long against starting the threads. */
#define SLICE_BYTES (64 * MIB)

struct cpu_share *share_new(const struct program *program, struct backend *device, double fraction,
                            unsigned n_threads, struct rates *rates, struct err *err) {
    struct cpu_share *share = xcalloc(1, sizeof *share);
    share->model = program->model;
    share->device = device;
    share->fraction = fraction;
    share->rates = rates;
    share->ws = workspace_lay_out_share(program, SHARE_MAX_TOKENS);
    share->cpu = backend_cpu_open(n_threads, err);
    if (share->cpu) share->memory = memory_host_alloc(device, share->ws.size_bytes, err);
    if (share->memory) return share;
    share_free(share);
    return NULL;
}

void share_free(struct cpu_share *share) {
    if (!share) return;
    memory_host_free(share->device, share->memory);
    if (share->cpu) share->cpu->ops->close(share->cpu);
    free(share);
}

void share_set_load(struct cpu_share *share, struct pass_load load) {
    share->load = load;
    share->load.cpu_share = share->fraction; /* a plan counts on it only beside a GPU */
}

void share_note_pass(struct cpu_share *share, uint32_t n_tokens, struct cpu_work work,
                     uint32_t n_jobs) {
    if (share->fraction >= 0 || n_tokens > SHARE_MAX_TOKENS) return;
    work.seconds += n_jobs * HAND_OFF_S;
    cost_follow_cpu(share->rates, &share->load, n_tokens, work, &share->lateness);
}

void share_run(const struct cpu_share *share, uint32_t n_tokens, uint32_t n_items,
               void (*work)(const void *job, uint32_t begin, uint32_t end), const void *job) {
    if (share && n_tokens > SHARE_MAX_TOKENS)
        pool_run(backend_cpu_pool(share->cpu), n_items, work, job);
    else
        work(job, 0, n_items);
}

/* The CPU's side of a trial: slice after slice of the matrices that it could be given. */
struct trial {
    const struct cpu_share *share;
    const struct weights *weights;
    struct kern_matmul op;
    uint32_t unit, tensor, row;
    double done_gb, n_jobs;
};

static int compute_slice(void *context, struct err *err) {
    struct trial *t = context;
    while (!weights_is_shareable(t->weights, &t->share->model->units[t->unit]))
        t->unit = (t->unit + 1) % t->share->model->n_units;
    const struct unit *unit = &t->share->model->units[t->unit];
    const struct tensor *tensor = &unit->tensors[t->tensor];
    size_t row_bytes = tensor->extent.size_bytes / tensor->n_rows;
    uint32_t n_rows = (uint32_t)min_u64(tensor->n_rows - t->row, SLICE_BYTES / row_bytes);
    const uint8_t *rows =
        residency_tensor(weights_where(t->weights, unit), WORK_TIER_RAM, t->tensor) +
        t->row * row_bytes;
    t->op.n_cols = tensor->n_cols;
    t->op.w[0] = (struct kern_matrix){rows, tensor->type, n_rows};

    t->done_gb += 1e-9 * (double)(n_rows * row_bytes);
    t->n_jobs += n_rows / 2.0 / tensor->n_rows; /* most jobs have two matrices */
    t->row = (t->row + n_rows) % tensor->n_rows;
    if (t->row == 0) t->tensor = (t->tensor + 1) % unit->n_tensors;
    if (t->row == 0 && t->tensor == 0) t->unit = (t->unit + 1) % t->share->model->n_units;
    return t->share->cpu->ops->matmul(t->share->cpu, &t->op, err);
}

static int run_trial(struct trial *t, struct weights *weights, uint32_t n_tokens,
                     struct cpu_rates *cpu, struct err *err) {
    t->op.n_tokens = n_tokens;
    t->done_gb = t->n_jobs = 0;
    double link_gb_s = t->share->rates->link_gb_s, link_gb = TRIAL_S * link_gb_s, seconds;
    if (weights_time_link(weights, &link_gb, compute_slice, t, &seconds, err) < 0) return -1;
    cpu->link_gb_s = fmin(link_gb / seconds, link_gb_s);
    cpu->gb_s = t->done_gb / (seconds + t->n_jobs * HAND_OFF_S);
    log_debug("for %u token%s the CPU reads %.1f GB/s while the link carries %.1f of its %.1f",
              n_tokens, n_tokens == 1 ? "" : "s", cpu->gb_s, cpu->link_gb_s, link_gb_s);
    return 0;
}

int share_calibrate(struct cpu_share *share, struct weights *weights, struct err *err) {
    if (share->fraction >= 0) return 0;
    const struct model *model = share->model;
    size_t widest = model->n_embd;
    for (const struct unit *unit = model->units; unit < model->units + model->n_units; unit++)
        if (unit->share == UNIT_SHARED_FIRST) widest = max_u64(widest, unit->tensors[0].n_rows);
    size_t n_values = SHARE_MAX_TOKENS * widest;
    float *x = xcalloc(2 * n_values, sizeof *x);
    for (size_t i = 0; i < n_values; i++) x[i] = 1;
    struct trial trial = {share, weights,
                          .op = {.x = x,
                                 .n_matrices = 1,
                                 .y = {x + n_values},
                                 .scratch = share->memory + share->ws.scratch_at}};
    /* The one that matters most goes last, when the cores are up to speed. */
    int result = 0;
    for (int i = RATES_N_SIZES - 1; result == 0 && i >= 0; i--)
        result = run_trial(&trial, weights, rates_cpu_tokens[i], &share->rates->cpu[i], err);
    free(x);
    return result;
}
