#include "gpuworker/weights/weights.h"

#include <math.h>
#include <stdlib.h>

#include "gpuworker/weights/cache_resize.h"
#include "gpuworker/weights/ceilings.h"
#include "gpuworker/weights/move.h"
#include "gpuworker/weights/staging.h"
#include "gpuworker/weights/use_counts.h"

struct weights {
    struct vram *vram;
    struct transfers *transfers;
    struct reader *reader;
    struct backend_event *finished;

    struct residency *table; /* the dense units by their index, and then the experts */
    uint32_t n_units;
    struct dense *units;
    struct dense_pack draft_pack;
    struct expert_cache *experts;

    struct vram_block staging;
    struct io_region read_ring; /* if dense units are on storage */
    struct staging *ring;       /* started by the first pass that needs it */
};

static void add_units(struct weights *w, const struct model *model) {
    for (uint32_t i = 0; model && i < model->n_units; i++, w->n_units++)
        w->units[w->n_units] = dense_of(&model->units[i], &w->table[w->n_units]);
}

static int reserve_vram(struct weights *w, uint32_t n_targets, struct err *err) {
    size_t pack_bytes = 0;
    for (uint32_t i = 0; i < w->n_units; i++) {
        struct dense *dense = &w->units[i];
        size_t size_bytes = dense->unit->device_bytes;
        if (i >= n_targets) {
            dense->pack = &w->draft_pack;
            dense->pack_at = pack_bytes;
            pack_bytes += size_bytes;
        } else if (size_bytes && vram_reserve(w->vram, &dense->vram, size_bytes, err) < 0) {
            return -1;
        }
    }
    return pack_bytes ? vram_reserve(w->vram, &w->draft_pack.vram, pack_bytes, err) : 0;
}

struct weights *weights_new(const struct model *target, const struct model *draft,
                            struct vram *vram, struct transfers *transfers, struct err *err) {
    struct weights *w = xcalloc(1, sizeof *w);
    size_t n_units = target->n_units + (draft ? draft->n_units : 0);
    *w = (struct weights){.vram = vram, .transfers = transfers};
    w->table = xcalloc((size_t)n_units + model_n_all_experts(target), sizeof *w->table);
    w->units = xcalloc(n_units, sizeof *w->units);
    add_units(w, target);
    add_units(w, draft);
    if (target->n_experts) w->experts = experts_new(target, w->table + n_units, vram, transfers);

    if (reserve_vram(w, target->n_units, err) < 0) goto fail;
    w->finished = transfers->backend->ops->event_new(transfers->backend, err);
    if (!w->finished) goto fail;
    w->reader = reader_new(transfers->io, err);
    if (w->reader) return w;
fail:
    weights_free(w);
    return NULL;
}

void weights_free(struct weights *w) {
    if (!w) return;
    struct backend *b = w->transfers->backend;
    weights_rewind(w);
    if (w->experts) use_counts_save(w->experts);
    experts_free(w->experts);
    vram_release(w->vram, &w->staging);
    vram_release(w->vram, &w->draft_pack.vram);
    transfers_region_free(w->transfers, &w->read_ring);
    reader_free(w->reader);
    if (w->finished) b->ops->event_free(b, w->finished);
    for (struct dense *dense = w->units; dense < w->units + w->n_units; dense++) {
        vram_release(w->vram, &dense->vram);
        dense_leave_ram(dense, w->transfers);
    }
    free(w->units);
    free(w->table);
    free(w);
}

struct expert_cache *weights_experts(const struct weights *w) {
    return w->experts;
}

const struct residency *weights_where(const struct weights *w, const struct unit *unit) {
    return &w->table[unit->index];
}

void weights_rewind(struct weights *w) {
    struct err ignored; /* a failed device has nothing under way */
    transfers_drain(w->transfers, &ignored);
    staging_free(w->ring);
    w->ring = NULL;
}

/* The CPU's share */

static double unit_gb(const struct unit *unit) {
    return 1e-9 * (double)unit_weight_bytes(unit);
}

bool weights_is_shareable(const struct weights *w, const struct unit *unit) {
    if (unit->share == UNIT_NOT_SHARED) return false;
    const struct residency *pair = weights_where(w, unit) - (unit->share == UNIT_SHARED_SECOND);
    return residency_tier(&pair[0]) == WORK_TIER_RAM && residency_tier(&pair[1]) == WORK_TIER_RAM;
}

/* Gives the CPU up to `gb` of the first or of the second products, and returns what is left. */
static double share_units(struct weights *w, enum unit_share which, double gb) {
    double all_gb = 0, owed_gb = 0;
    for (const struct dense *dense = w->units; dense < w->units + w->n_units; dense++)
        if (dense->unit->share == which && weights_is_shareable(w, dense->unit))
            all_gb += unit_gb(dense->unit);
    for (struct dense *dense = w->units; dense < w->units + w->n_units; dense++) {
        if (dense->unit->share != which) continue;
        bool is_on_cpu = false;
        if (weights_is_shareable(w, dense->unit)) {
            owed_gb += fmin(gb / all_gb, 1) * unit_gb(dense->unit);
            is_on_cpu = owed_gb > unit_gb(dense->unit) / 2;
        }
        if (is_on_cpu) owed_gb -= unit_gb(dense->unit);
        if (is_on_cpu != dense->is_on_cpu && w->ring)
            weights_rewind(w); /* what it fetched ahead was for another schedule */
        dense->is_on_cpu = is_on_cpu;
    }
    return fmax(gb - all_gb, 0);
}

/* The link can work during a job only until the staging ring is full, so jobs are kept short: a
 * second product is added only when the CPU has every first one. */
void weights_share(struct weights *w, double gb) {
    if (w->staging.is_filled)
        share_units(w, UNIT_SHARED_SECOND, share_units(w, UNIT_SHARED_FIRST, gb));
}

bool weights_is_on_cpu(const struct weights *w, const struct unit *unit) {
    return w->units[unit->index].is_on_cpu;
}

/* Plans */

static int move_dense(struct weights *w, const struct plan *plan, const struct progress *progress,
                      struct err *err) {
    struct move move = {w->vram, w->transfers, plan, w->units, &w->read_ring, progress};
    size_t staging_bytes = w->staging.is_filled ? w->staging.size_bytes : 0;
    if (staging_bytes == plan->staging_bytes && !move_is_needed(&move)) return 0;

    weights_rewind(w);
    weights_share(w, 0);
    if (staging_bytes != plan->staging_bytes) vram_release(w->vram, &w->staging);
    int result = move_run(&move, err);
    if (result < 0 || plan->staging_bytes == 0 || w->staging.is_filled) return result;
    return vram_alloc(w->vram, &w->staging, plan->staging_bytes, err);
}

int weights_apply(struct weights *w, const struct plan *plan, const struct progress *progress,
                  struct err *err) {
    if (!w->experts) return move_dense(w, plan, progress, err);
    if (cache_resize_shrink(w->experts, plan->experts.cache_bytes, plan->experts.runs, err) < 0 ||
        move_dense(w, plan, progress, err) < 0)
        return -1;
    return cache_resize_fill(w->experts, progress, err);
}

/* Passes */

const uint8_t *weights_acquire(struct weights *w, const struct unit *unit, struct err *err) {
    if (!w->ring)
        w->ring = staging_new(w->transfers, w->units, w->n_units, &w->staging, &w->read_ring, err);
    return w->ring ? staging_acquire(w->ring, &w->units[unit->index], err) : NULL;
}

int weights_release(struct weights *w, struct err *err) {
    return staging_release(w->ring, err);
}

int weights_pump(struct weights *w, struct err *err) {
    return w->ring ? staging_pump(w->ring, err) : 0;
}

int weights_sync(struct weights *w, struct err *err) {
    struct backend *b = w->transfers->backend;
    if (b->ops->record(b, BACKEND_COMPUTE, w->finished, err) < 0) return -1;
    return w->ring ? staging_sync(w->ring, w->finished, err)
                   : transfers_sync(w->transfers, w->finished, err);
}

/* Measuring */

int weights_measure(struct weights *w, const struct plan *plan, struct work_ceilings *ceilings,
                    struct err *err) {
    const struct io_region *ring = w->read_ring.data ? &w->read_ring : NULL;
    *ceilings = (struct work_ceilings){0};
    weights_rewind(w);
    if (transfers_settle(w->transfers, err) < 0 ||
        (plan_tier_bytes(plan, WORK_TIER_STORAGE) &&
         ceiling_storage(w->transfers->io, w->experts ? NULL : ring, CEILING_STORAGE_S,
                         &ceilings->storage_gb_s, err) < 0))
        return -1;
    if (ceilings->storage_gb_s > 0 && w->experts && w->experts->layout.model->ngrams.size &&
        ceiling_storage_blocks(w->transfers->io, &ceilings->storage_blocks_s, err) < 0)
        return -1;
    if (w->staging.is_filled)
        return ceiling_h2d(w->transfers, ring, &w->staging, CEILING_H2D_S, &ceilings->h2d_gb_s,
                           err);
    return w->experts ? cache_resize_measure(w->experts, &ceilings->h2d_gb_s, err) : 0;
}

int weights_time_link(struct weights *w, double *gb,
                      int (*meanwhile)(void *context, struct err *err), void *context,
                      double *seconds, struct err *err) {
    enum { MAX_UNITS = 128 }; /* the driver's queue must hold them all */
    struct backend *b = w->transfers->backend;
    weights_rewind(w);
    uint64_t start_ns = now_ns();
    double wanted_gb = *gb;
    *gb = 0;
    /* From the far end, so as not to fill the CPU's caches with what `meanwhile` will read. */
    for (uint32_t index = 0, count = 0; *gb < wanted_gb && count < MAX_UNITS;) {
        index = (index ? index : w->n_units) - 1;
        const struct dense *dense = &w->units[index];
        if (dense->unit->kind != UNIT_MOVABLE || !dense_is_in_ram(dense)) continue;
        if (dense_copy(dense, w->transfers, w->staging.data, err) < 0) return -1;
        *gb += unit_gb(dense->unit);
        count++;
    }
    int is_done = b->ops->record(b, BACKEND_COPY, w->finished, err);
    while (is_done == 0)
        is_done = meanwhile(context, err) < 0 ? -1 : b->ops->query(b, w->finished, err);
    *seconds = 1e-9 * (double)(now_ns() - start_ns);
    return is_done < 0 ? -1 : 0;
}

/* Small reads */

int weights_decode(struct weights *w, const struct tensor *tensors, size_t count, float *out,
                   struct err *err) {
    struct io_extent *extents = xcalloc(count, sizeof *extents);
    size_t total_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        extents[i] = tensors[i].extent;
        total_bytes += extents[i].size_bytes;
    }
    uint8_t *blocks = xcalloc(total_bytes, 1);
    int result = reader_gather(w->reader, extents, count, blocks, err);
    for (size_t i = 0, at = 0; result == 0 && i < count; at += extents[i++].size_bytes) {
        size_t n_weights = (size_t)tensors[i].n_cols * tensors[i].n_rows;
        quant_decode(tensors[i].type, blocks + at, out, n_weights);
        out += n_weights;
    }
    free(blocks);
    free(extents);
    return result;
}

int weights_embed(struct weights *w, const struct unit *unit, const int32_t *tokens,
                  uint32_t n_tokens, float *rows, struct err *err) {
    const struct tensor *table = unit->tensors;
    if (residency_is_in(weights_where(w, unit), WORK_TIER_RAM)) {
        const uint8_t *blocks = residency_tensor(weights_where(w, unit), WORK_TIER_RAM, 0);
        size_t row_bytes = table->extent.size_bytes / table->n_rows;
        for (size_t i = 0; i < n_tokens; i++)
            quant_decode(table->type, blocks + (size_t)tokens[i] * row_bytes,
                         rows + i * table->n_cols, table->n_cols);
        return 0;
    }

    struct tensor *wanted = xcalloc(n_tokens, sizeof *wanted);
    for (uint32_t i = 0; i < n_tokens; i++) wanted[i] = tensor_rows(*table, (uint32_t)tokens[i], 1);
    uint64_t start_ns = stopwatch_begin_read(w->transfers->backend->stopwatch);
    int result = weights_decode(w, wanted, n_tokens, rows, err);
    stopwatch_end_read(start_ns);
    free(wanted);
    return result;
}
