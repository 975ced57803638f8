#include "gpuworker/weights/weights.h"

#include <math.h>
#include <stdlib.h>

#include "gpuworker/weights/ceilings.h"
#include "gpuworker/weights/move.h"
#include "gpuworker/weights/ring.h"
#include "shared/util.h"

/* What a target and its draft have in common. */
struct depot {
    struct vram *vram;
    struct link *link;
    struct reader *reader;
    struct backend_event *finished;

    uint32_t n_homes;
    struct home *homes; /* in the order of a plan's units */

    struct vram_block staging;
    struct host_region ring; /* if units are on storage */
    struct stream *stream;   /* the target's, started by the first pass that needs it */
};

struct weights {
    const struct model *model;
    struct depot *depot;
    struct home *homes; /* the model's units, then its embedding table */
    struct balance_load load;
    struct weights *draft;
};

static struct home *embedding_home(const struct weights *w) {
    return &w->homes[w->model->n_units];
}

static struct weights *add_model(struct depot *d, const struct model *model) {
    struct weights *w = xcalloc(1, sizeof *w);
    *w = (struct weights){.model = model, .depot = d, .homes = d->homes + d->n_homes};
    for (uint32_t i = 0; i < model->n_units; i++) d->homes[d->n_homes++].unit = &model->units[i];
    d->homes[d->n_homes++].unit = &model->embedding;
    return w;
}

struct weights *weights_new(const struct model *model, const struct model *draft, struct vram *vram,
                            struct link *link, struct err *err) {
    struct depot *d = xcalloc(1, sizeof *d);
    d->vram = vram;
    d->link = link;
    d->homes = xcalloc(model->n_units + 1 + (draft ? draft->n_units + 1 : 0), sizeof *d->homes);
    struct weights *w = add_model(d, model);
    if (draft) w->draft = add_model(d, draft);
    for (struct home *home = d->homes; home < d->homes + d->n_homes; home++)
        if (home->unit->device_bytes &&
            vram_reserve(vram, &home->vram, home->unit->device_bytes, err) < 0)
            goto fail;
    d->finished = link->backend->ops->event_new(link->backend, err);
    if (!d->finished) goto fail;
    d->reader = reader_new(link->io, err);
    if (d->reader) return w;
fail:
    weights_free(w);
    return NULL;
}

void weights_free(struct weights *w) {
    if (!w) return;
    struct depot *d = w->depot;
    weights_rewind(w);
    vram_release(d->vram, &d->staging);
    link_region_free(d->link, &d->ring);
    reader_free(d->reader);
    if (d->finished) d->link->backend->ops->event_free(d->link->backend, d->finished);
    for (uint32_t i = 0; i < d->n_homes; i++) {
        vram_release(d->vram, &d->homes[i].vram);
        link_region_free(d->link, &d->homes[i].ram);
    }
    free(d->homes);
    free(d);
    free(w->draft);
    free(w);
}

struct weights *weights_of_draft(struct weights *w) {
    return w->draft ? w->draft : w;
}

void weights_rewind(struct weights *w) {
    struct depot *d = w->depot;
    struct err ignored; /* a failed device has nothing under way */
    link_drain(d->link, &ignored);
    stream_free(d->stream);
    d->stream = NULL;
}

static double unit_gb(const struct weights *w, uint32_t unit) {
    return 1e-9 * (double)unit_weight_bytes(&w->model->units[unit]);
}

bool weights_is_shareable(const struct weights *w, uint32_t unit) {
    const struct home *layer = &w->homes[round_down(unit, UNITS_PER_LAYER)];
    return unit % UNITS_PER_LAYER >= UNIT_GATE_UP && home_is_only_in_ram(&layer[UNIT_GATE_UP]) &&
           home_is_only_in_ram(&layer[UNIT_DOWN]);
}

static struct balance_load add_up_load(const struct weights *w, const struct plan *plan) {
    struct balance_load load = {.staging = 1e-9 * (double)plan->staging_bytes};
    for (uint32_t i = 0; i < w->model->n_units; i++) {
        if (w->homes[i].is_unused) continue;
        bool is_resident = w->homes[i].vram.is_filled;
        load.total += unit_gb(w, i);
        if (!is_resident) load.streamed += unit_gb(w, i);
        if (!is_resident && !home_is_in_ram(&w->homes[i])) load.stored += unit_gb(w, i);
        if (!weights_is_shareable(w, i)) continue;
        load.shareable += unit_gb(w, i);
        load.job = fmax(load.job, unit_gb(w, i));
    }
    return load;
}

struct balance_load weights_load(const struct weights *w) {
    return w->load;
}

/* Gives the CPU up to `gb` of the units at one place in their layers, and returns what is left. */
static double share_units(struct weights *w, uint32_t first, double gb) {
    double all_gb = 0, owed_gb = 0;
    for (uint32_t unit = first; unit < w->model->n_units; unit += UNITS_PER_LAYER)
        if (weights_is_shareable(w, unit)) all_gb += unit_gb(w, unit);
    for (uint32_t unit = first; unit < w->model->n_units; unit += UNITS_PER_LAYER) {
        bool is_on_cpu = false;
        if (weights_is_shareable(w, unit)) {
            owed_gb += fmin(gb / all_gb, 1) * unit_gb(w, unit);
            is_on_cpu = owed_gb > unit_gb(w, unit) / 2;
        }
        if (is_on_cpu) owed_gb -= unit_gb(w, unit);
        if (is_on_cpu != w->homes[unit].is_on_cpu && w->depot->stream)
            weights_rewind(w); /* what it fetched ahead was for another schedule */
        w->homes[unit].is_on_cpu = is_on_cpu;
    }
    return fmax(gb - all_gb, 0);
}

/* The link can work during a job only until the staging ring is full, so jobs are kept short: a
 * second product is added only when the CPU has every first one. */
void weights_share(struct weights *w, double gb) {
    share_units(w, UNIT_DOWN, share_units(w, UNIT_GATE_UP, gb));
}

bool weights_is_on_cpu(const struct weights *w, uint32_t unit) {
    return w->homes[unit].is_on_cpu;
}

const uint8_t *weights_in_ram(const struct weights *w, uint32_t unit, uint32_t tensor) {
    return home_tensor_in_ram(&w->homes[unit], tensor);
}

int weights_apply(struct weights *w, const struct plan *plan, const struct progress *progress,
                  struct err *err) {
    struct depot *d = w->depot;
    struct move move = {d->vram, d->link, plan, w->homes, &d->ring, progress};
    size_t staging_bytes = d->staging.is_filled ? d->staging.size_bytes : 0;
    if (staging_bytes == plan->staging_bytes && !move_is_needed(&move)) return 0;

    weights_rewind(w);
    weights_share(w, 0);
    if (staging_bytes != plan->staging_bytes) vram_release(d->vram, &d->staging);
    int result = move_run(&move, err);
    w->load = add_up_load(w, plan);
    if (result < 0 || plan->staging_bytes == 0 || d->staging.is_filled) return result;
    return vram_alloc(d->vram, &d->staging, plan->staging_bytes, err);
}

const uint8_t *weights_resident(const struct weights *w, uint32_t unit) {
    return w->homes[unit].vram.is_filled ? w->homes[unit].vram.data : NULL;
}

const uint8_t *weights_acquire(struct weights *w, uint32_t unit, struct err *err) {
    struct depot *d = w->depot;
    if (!d->stream)
        d->stream = stream_new(d->link, w->homes, w->model->n_units, &d->staging, &d->ring.io, err);
    return d->stream ? stream_acquire(d->stream, &w->homes[unit], err) : NULL;
}

int weights_release(struct weights *w, struct err *err) {
    return stream_release(w->depot->stream, err);
}

int weights_pump(struct weights *w, struct err *err) {
    struct depot *d = w->depot;
    return d->stream ? stream_pump(d->stream, err) : 0;
}

int weights_sync(struct weights *w, struct err *err) {
    struct depot *d = w->depot;
    struct backend *b = d->link->backend;
    if (b->ops->record(b, BACKEND_COMPUTE, d->finished, err) < 0) return -1;
    return d->stream ? stream_sync(d->stream, d->finished, err)
                     : link_sync(d->link, d->finished, err);
}

int weights_measure(struct weights *w, struct work_ceilings *ceilings, struct err *err) {
    struct depot *d = w->depot;
    *ceilings = (struct work_ceilings){0};
    if (!d->staging.is_filled) return 0;
    weights_rewind(w);
    if (w->load.stored == 0)
        return ceiling_h2d(d->link, NULL, &d->staging, CEILING_H2D_S, &ceilings->h2d_gb_s, err);
    if (ceiling_storage(d->link->io, &d->ring.io, &ceilings->storage_gb_s, err) < 0) return -1;
    return ceiling_h2d(d->link, &d->ring.io, &d->staging, CEILING_H2D_S, &ceilings->h2d_gb_s, err);
}

int weights_time_link(struct weights *w, double *gb,
                      int (*meanwhile)(void *context, struct err *err), void *context,
                      double *seconds, struct err *err) {
    struct depot *d = w->depot;
    enum { MAX_UNITS = 128 }; /* the driver's queue must hold them all */
    struct backend *b = d->link->backend;
    weights_rewind(w);
    uint64_t start_ns = now_ns();
    double wanted_gb = *gb;
    *gb = 0;
    /* From the far end, so as not to fill the CPU's caches with what `meanwhile` is about to read.
     */
    for (uint32_t unit = 0, count = 0; *gb < wanted_gb && count < MAX_UNITS;) {
        unit = (unit ? unit : w->model->n_units) - 1;
        if (!home_is_in_ram(&w->homes[unit])) continue;
        if (home_copy(&w->homes[unit], d->link, d->staging.data, err) < 0) return -1;
        *gb += unit_gb(w, unit);
        count++;
    }
    int is_done = b->ops->record(b, BACKEND_COPY, d->finished, err);
    while (is_done == 0)
        is_done = meanwhile(context, err) < 0 ? -1 : b->ops->query(b, d->finished, err);
    *seconds = 1e-9 * (double)(now_ns() - start_ns);
    return is_done < 0 ? -1 : 0;
}

int weights_decode(struct weights *w, const struct tensor *tensors, size_t count, float *out,
                   struct err *err) {
    struct io_extent *extents = xcalloc(count, sizeof *extents);
    size_t total_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        extents[i] = tensors[i].extent;
        total_bytes += extents[i].size_bytes;
    }
    uint8_t *blocks = xcalloc(total_bytes, 1);
    int result = reader_gather(w->depot->reader, extents, count, blocks, err);
    for (size_t i = 0, at = 0; result == 0 && i < count; at += extents[i++].size_bytes) {
        size_t n_weights = (size_t)tensors[i].n_cols * tensors[i].n_rows;
        quant_decode(tensors[i].type, blocks + at, out, n_weights);
        out += n_weights;
    }
    free(blocks);
    free(extents);
    return result;
}

int weights_embed(struct weights *w, const int32_t *tokens, uint32_t n_tokens, float *rows,
                  struct err *err) {
    const struct tensor *table = w->model->embedding.tensors;
    size_t row_bytes = table->extent.size_bytes / table->n_rows;
    if (home_is_in_ram(embedding_home(w))) {
        const uint8_t *blocks = home_tensor_in_ram(embedding_home(w), 0);
        for (size_t i = 0; i < n_tokens; i++)
            quant_decode(table->type, blocks + (size_t)tokens[i] * row_bytes,
                         rows + i * table->n_cols, table->n_cols);
        return 0;
    }

    struct tensor *wanted = xcalloc(n_tokens, sizeof *wanted);
    for (uint32_t i = 0; i < n_tokens; i++) {
        wanted[i] = *table;
        wanted[i].n_rows = 1;
        wanted[i].extent.offset += (size_t)tokens[i] * row_bytes;
        wanted[i].extent.size_bytes = row_bytes;
    }
    uint64_t start_ns = stopwatch_begin_read(w->depot->link->backend->stopwatch);
    int result = weights_decode(w, wanted, n_tokens, rows, err);
    stopwatch_end_read(start_ns);
    free(wanted);
    return result;
}
