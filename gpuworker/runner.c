#include "gpuworker/runner.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpuworker/placement/ceilings.h"
#include "shared/util.h"

enum { AUTOMATIC_CTX_SIZE = 4096 };

#ifdef HAVE_CUDA
static const struct backend_ops *const gpu_ops = &backend_cuda_ops;
#else
static const struct backend_ops *const gpu_ops = &backend_cpu_ops;

static struct backend *backend_cuda_open(unsigned device, struct err *err) {
    (void)device;
    err_format(err, ENODEV, "this ntx was built without CUDA");
    return NULL;
}
#endif

static int open_backend(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    if (settings->backend != SETTINGS_CPU) {
        r->backend = backend_cuda_open(settings->device, err);
        if (r->backend) return 0;
        bool can_imagine = settings->plan_only && settings->budgets.vram_bytes != WORK_SIZE_AUTO;
        if (err->code != ENODEV || (settings->backend == SETTINGS_CUDA && !can_imagine)) return -1;
        if (!can_imagine) log_note("%s; running on the CPU", err->text);
    }
    r->backend = backend_cpu_open(settings->n_threads, err);
    return r->backend ? 0 : -1;
}

/* A few milliseconds of copying tell a PCIe 3 x8 link from a PCIe 5 x16. */
static double probe_link_gb_s(struct runner *r) {
    struct pool_block block = {0};
    struct err ignored; /* only the expected speed depends on it */
    double gb_s;
    r->pool.limit_bytes = 16 * MIB;
    if (pool_alloc(&r->pool, &block, r->pool.limit_bytes, &ignored) < 0 ||
        ceiling_h2d(&r->link, NULL, &block, 0, &gb_s, &ignored) < 0)
        gb_s = MACHINE_TYPICAL_LINK_GB_S;
    pool_release(&r->pool, &block);
    return gb_s;
}

static int plan_for(struct runner *r, const struct backend *device, const struct backend_ops *ops,
                    struct err *err) {
    r->machine.device = device;
    bool may_share = machine_has_gpu(&r->machine) && r->settings->cpu_share != 0;
    r->machine.cpu_share = r->settings->cpu_share;
    r->machine.cpu_gb_s = may_share ? backend_cpu_gb_s(r->settings->n_threads) : 0;
    r->actors[WORK_TARGET].ws = workspace_lay_out(r->actors[WORK_TARGET].model, r->ctx_size, ops);
    r->plan = machine_plan(&r->machine, r->actors[WORK_TARGET].model,
                           r->actors[WORK_TARGET].ws.size_bytes, r->budgets, err);
    return r->plan ? 0 : -1;
}

static int make_first_plan(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    r->machine = (struct machine){.device = r->backend,
                                  .ram_available_bytes = io_memory_available(r->link.io),
                                  .vram_reserve_bytes = settings->vram_reserve_bytes,
                                  .link_gb_s = MACHINE_TYPICAL_LINK_GB_S,
                                  .is_imagined = settings->plan_only};
    if (machine_has_gpu(&r->machine)) {
        r->machine.link_gb_s = probe_link_gb_s(r);
    } else if (settings->plan_only && settings->backend != SETTINGS_CPU &&
               r->budgets.vram_bytes != WORK_SIZE_AUTO) {
        /* The question is about a GPU elsewhere, unless the budget is too small for any. */
        if (plan_for(r, &machine_typical_gpu, gpu_ops, err) == 0) return 0;
        struct err
            ignored; /* a least budget would be taken as a GPU's, so that is the one to name */
        if (settings->backend == SETTINGS_CUDA ||
            r->budgets.vram_bytes >= machine_typical_gpu.overhead_bytes)
            return -1;
        return plan_for(r, r->backend, r->backend->ops, &ignored);
    }
    return plan_for(r, r->backend, r->backend->ops, err);
}

static uint32_t choose_ctx_size(const struct model *model, uint32_t wanted) {
    if (wanted > model->train_ctx_size)
        log_note("the model was trained on a context of %u; beyond that its output gets worse",
                 model->train_ctx_size);
    return wanted ? wanted : (uint32_t)min_u64(AUTOMATIC_CTX_SIZE, model->train_ctx_size);
}

struct runner *runner_open(const struct settings *settings, struct io_client *io,
                           const struct model *model, struct err *err) {
    struct runner *r = xcalloc(1, sizeof *r);
    r->settings = settings;
    r->actors[WORK_TARGET].model = model;
    r->budgets = settings->budgets;
    r->ctx_size = choose_ctx_size(model, settings->ctx_size);
    r->n_vocab = model->n_vocab;
    r->kv_tokens = (uint32_t)round_up(r->ctx_size, KERN_PAGE_SLOTS);
    r->actors[WORK_TARGET].kv = workspace_kv(model, NULL);
    if (open_backend(r, err) < 0) goto fail;
    r->pool.backend = r->backend;
    if (link_init(&r->link, r->backend, io, settings->pin_limit_bytes, err) == 0 &&
        make_first_plan(r, err) == 0)
        return r;
fail:
    runner_close(r);
    return NULL;
}

void runner_unload(struct runner *r) {
    if (r->weights) weights_rewind(r->weights);
    pass_free(r->actors[WORK_TARGET].pass);
    share_free(r->share);
    weights_free(r->weights);
    r->actors[WORK_TARGET].pass = NULL;
    r->share = NULL;
    r->weights = NULL;
}

void runner_close(struct runner *r) {
    if (!r) return;
    runner_unload(r);
    link_fini(&r->link);
    if (r->backend) r->backend->ops->close(r->backend);
    free(r->plan);
    free(r);
}

static int apply(struct runner *r, const struct plan *plan, const struct progress *progress,
                 struct err *err) {
    uint64_t start_ns = now_ns();
    r->pool.limit_bytes =
        round_up(r->actors[WORK_TARGET].ws.size_bytes, r->backend->page_bytes) + plan->device_bytes;
    if (weights_apply(r->weights, plan, progress, err) < 0) return -1;
    log_debug("placed the weights in %.2f s: %s on %s, %s streamed from RAM, %s from storage",
              (double)(now_ns() - start_ns) * 1e-9,
              format_size(plan->weight_bytes[WORK_TIER_VRAM]).text, r->backend->device_name,
              format_size(plan->weight_bytes[WORK_TIER_RAM]).text,
              format_size(plan->weight_bytes[WORK_TIER_STORAGE]).text);
    struct balance_rates rates = machine_rates(&r->machine);
    return r->share ? share_calibrate(r->share, r->weights, &rates, err) : 0;
}

int runner_load(struct runner *r, const struct progress *progress, struct err *err) {
    const struct settings *settings = r->settings;
    r->weights = weights_new(r->actors[WORK_TARGET].model, &r->pool, &r->link, err);
    if (!r->weights) goto fail;
    /* Where the CPU stands for the device too, a share gains nothing and has to be asked for. */
    if (r->machine.cpu_gb_s > 0 || settings->cpu_share > 0) {
        r->share = share_new(r->actors[WORK_TARGET].model, r->backend, settings->cpu_share,
                             settings->n_threads, err);
        if (!r->share) goto fail;
    }
    r->pool.limit_bytes = round_up(r->actors[WORK_TARGET].ws.size_bytes, r->backend->page_bytes);
    r->actors[WORK_TARGET].pass =
        pass_new(r->actors[WORK_TARGET].model, &r->actors[WORK_TARGET].ws,
                 &r->actors[WORK_TARGET].kv, &r->pool, r->weights, r->share, err);
    if (r->actors[WORK_TARGET].pass && apply(r, r->plan, progress, err) == 0) return 0;
fail:
    runner_unload(r);
    return -1;
}

int runner_replan(struct runner *r, struct budgets budgets, const struct progress *progress,
                  bool *is_broken, struct err *err) {
    if (budgets.vram_bytes == WORK_SIZE_AUTO) budgets.vram_bytes = r->budgets.vram_bytes;
    if (budgets.ram_bytes == WORK_SIZE_AUTO) budgets.ram_bytes = r->budgets.ram_bytes;
    struct plan *plan = machine_plan(&r->machine, r->actors[WORK_TARGET].model,
                                     r->actors[WORK_TARGET].ws.size_bytes, budgets, err);
    if (!plan) return -1;
    if (r->weights && apply(r, plan, progress, err) < 0) {
        struct err again;
        free(plan);
        *is_broken = apply(r, r->plan, progress, &again) < 0;
        return -1;
    }
    free(r->plan);
    r->plan = plan;
    r->budgets = budgets;
    return 0;
}

int runner_resize_kv(struct runner *r, enum work_role role, uint64_t size_bytes, bool *is_broken,
                     struct err *err) {
    (void)r, (void)role, (void)size_bytes, (void)is_broken, (void)err;
    return 0;
}

struct runner_kv_room runner_kv_room(const struct runner *r, enum work_role role) {
    return (struct runner_kv_room){r->actors[role].ws.kv_bytes, 0,
                                   machine_is_one_memory(&r->machine, r->budgets)};
}

void runner_describe(const struct runner *r, struct work_model *out) {
    const struct model *m = r->actors[WORK_TARGET].model;
    const struct plan *plan = r->plan;
    out->n_vocab = m->n_vocab;
    out->n_layers = m->n_layers;
    out->ctx_size = r->ctx_size;
    out->kv_tokens = r->kv_tokens;
    out->train_ctx_size = m->train_ctx_size;
    out->vram_total_bytes = plan->vram_total_bytes;
    out->ram_total_bytes = plan->ram_total_bytes;
    out->kv_bytes = r->actors[WORK_TARGET].ws.kv_bytes;
    out->staging_bytes = plan->staging_bytes;
    out->expected_decode_tok_s = 1 / plan->pass_s;
    snprintf(out->backend, sizeof out->backend, "%s",
             machine_has_gpu(&r->machine) ? "cuda" : "cpu");
    snprintf(out->device, sizeof out->device, "%s", r->machine.device->device_name);

    uint64_t on_device_bytes =
        plan->weight_bytes[WORK_TIER_VRAM] + m->rope_divisors.extent.size_bytes;
    for (uint32_t i = 0; i < m->n_norms; i++) on_device_bytes += m->norms[i].extent.size_bytes;
    out->weight_bytes[WORK_TIER_VRAM] = 0;
    out->weight_bytes[WORK_TIER_RAM] = plan->weight_bytes[WORK_TIER_RAM];
    out->weight_bytes[WORK_TIER_STORAGE] = plan->weight_bytes[WORK_TIER_STORAGE];
    out->weight_bytes[machine_is_one_memory(&r->machine, r->budgets) ? WORK_TIER_RAM
                                                                     : WORK_TIER_VRAM] +=
        on_device_bytes;
    if (!m->is_tied) out->weight_bytes[plan->embedding_tier] += m->embedding.extent.size_bytes;
}
