#include "gpuworker/placement/weights.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/placement/ceilings.h"
#include "gpuworker/placement/move.h"
#include "gpuworker/placement/stream.h"
#include "shared/util.h"

struct weights {
    const struct model *model;
    struct pool *pool;
    struct link *link;
    struct reader *reader;
    struct backend_event *finished;

    struct unit embedding;
    struct home *homes; /* the model's units, then the embedding table */

    struct balance_load load;
    struct pool_block staging;
    struct link_region ring; /* if units are on storage */
    struct stream *stream;   /* started by the first pass that needs it */
};

static struct home *embedding_home(const struct weights *w) {
    return &w->homes[w->model->n_units];
}

struct weights *weights_new(const struct model *model, struct pool *pool, struct link *link,
                            struct err *err) {
    struct weights *w = xcalloc(1, sizeof *w);
    w->model = model;
    w->pool = pool;
    w->link = link;
    w->embedding = (struct unit){.n_tensors = 1, .tensors = {model->embedding}};
    w->homes = xcalloc(model->n_units + 1, sizeof *w->homes);
    embedding_home(w)->unit = &w->embedding;
    for (uint32_t i = 0; i < model->n_units; i++) {
        w->homes[i].unit = &model->units[i];
        if (pool_reserve(pool, &w->homes[i].vram, model->units[i].device_bytes, err) < 0) goto fail;
    }
    w->finished = link->backend->ops->event_new(link->backend, err);
    if (!w->finished) goto fail;
    w->reader = reader_new(link->io, err);
    if (w->reader) return w;
fail:
    weights_free(w);
    return NULL;
}

void weights_free(struct weights *w) {
    if (!w) return;
    weights_rewind(w);
    pool_release(w->pool, &w->staging);
    link_region_free(w->link, &w->ring);
    reader_free(w->reader);
    if (w->finished) w->link->backend->ops->event_free(w->link->backend, w->finished);
    for (uint32_t i = 0; i <= w->model->n_units; i++) {
        pool_release(w->pool, &w->homes[i].vram);
        link_region_free(w->link, &w->homes[i].ram);
    }
    free(w->homes);
    free(w);
}

void weights_rewind(struct weights *w) {
    struct err ignored; /* a failed device has nothing under way */
    link_drain(w->link, &ignored);
    stream_free(w->stream);
    w->stream = NULL;
}

static double unit_gb(const struct weights *w, uint32_t unit) {
    return 1e-9 * (double)unit_weight_bytes(&w->model->units[unit]);
}

bool weights_is_shareable(const struct weights *w, uint32_t unit) {
    const struct home *layer = &w->homes[round_down(unit, UNITS_PER_LAYER)];
    return unit % UNITS_PER_LAYER >= UNIT_GATE_UP && home_is_in_ram(&layer[UNIT_GATE_UP]) &&
           home_is_in_ram(&layer[UNIT_DOWN]);
}

static struct balance_load add_up_load(const struct weights *w) {
    struct balance_load load = {0};
    for (uint32_t i = 0; i < w->model->n_units; i++) {
        bool is_resident = w->homes[i].vram.is_filled;
        load.total += unit_gb(w, i);
        if (!is_resident) load.streamed += unit_gb(w, i);
        if (!is_resident && !home_is_in_ram(&w->homes[i])) load.stored += unit_gb(w, i);
        if (weights_is_shareable(w, i)) load.shareable += unit_gb(w, i);
    }
    return load;
}

struct balance_load weights_load(const struct weights *w) {
    return w->load;
}

void weights_share(struct weights *w, double gb) {
    double fraction = gb > 0 ? fmin(gb / w->load.shareable, 1) : 0, owed_gb = 0;
    for (uint32_t unit = UNIT_GATE_UP; unit < w->model->n_units; unit += UNITS_PER_LAYER) {
        double block_gb =
            weights_is_shareable(w, unit) ? unit_gb(w, unit) + unit_gb(w, unit + 1) : 0;
        owed_gb += fraction * block_gb;
        bool is_on_cpu = block_gb > 0 && owed_gb > block_gb / 2;
        if (is_on_cpu) owed_gb -= block_gb;
        if (is_on_cpu == w->homes[unit].is_on_cpu) continue;
        if (w->stream) weights_rewind(w); /* what it fetched ahead was for another schedule */
        w->homes[unit].is_on_cpu = w->homes[unit + 1].is_on_cpu = is_on_cpu;
    }
}

bool weights_is_on_cpu(const struct weights *w, uint32_t unit) {
    return w->homes[unit].is_on_cpu;
}

const uint8_t *weights_in_ram(const struct weights *w, uint32_t unit, uint32_t tensor) {
    return home_tensor_in_ram(&w->homes[unit], tensor);
}

int weights_apply(struct weights *w, const struct plan *plan, const struct progress *progress,
                  struct err *err) {
    weights_rewind(w);
    weights_share(w, 0);
    pool_release(w->pool, &w->staging);
    link_region_free(w->link, &w->ring);

    uint32_t n_units = w->model->n_units;
    enum work_tier *tiers = xcalloc(n_units + 1, sizeof *tiers);
    memcpy(tiers, plan->tiers, n_units * sizeof *tiers);
    tiers[n_units] = plan->embedding_tier;
    struct move move = {w->pool, w->link, n_units + 1, w->homes, tiers, plan->ring_bytes, progress};
    int result = move_run(&move, err);
    free(tiers);
    w->load = add_up_load(w);

    if (result < 0 || plan->staging_bytes == 0) return result;
    if (pool_alloc(w->pool, &w->staging, plan->staging_bytes, err) < 0) return -1;
    return w->load.stored > 0 ? link_region_new(w->link, &w->ring, plan->ring_bytes, err) : 0;
}

const uint8_t *weights_resident(const struct weights *w, uint32_t unit) {
    return w->homes[unit].vram.is_filled ? w->homes[unit].vram.data : NULL;
}

const uint8_t *weights_acquire(struct weights *w, uint32_t unit, struct err *err) {
    if (!w->stream)
        w->stream = stream_new(w->link, w->homes, w->model->n_units, &w->staging, &w->ring.io, err);
    return w->stream ? stream_acquire(w->stream, &w->homes[unit], err) : NULL;
}

int weights_release(struct weights *w, struct err *err) {
    return stream_release(w->stream, err);
}

int weights_pump(struct weights *w, struct err *err) {
    return w->stream ? stream_pump(w->stream, err) : 0;
}

int weights_sync(struct weights *w, struct err *err) {
    struct backend *b = w->link->backend;
    if (b->ops->record(b, BACKEND_COMPUTE, w->finished, err) < 0) return -1;
    return w->stream ? stream_sync(w->stream, w->finished, err)
                     : link_sync(w->link, w->finished, err);
}

int weights_measure(struct weights *w, struct work_ceilings *ceilings, struct err *err) {
    *ceilings = (struct work_ceilings){0};
    if (!w->staging.is_filled) return 0;
    weights_rewind(w);
    if (w->load.stored == 0)
        return ceiling_h2d(w->link, NULL, &w->staging, 0.25, &ceilings->h2d_gb_s, err);
    if (ceiling_storage(w->link->io, &w->ring.io, 3, &ceilings->storage_gb_s, err) < 0) return -1;
    return ceiling_h2d(w->link, &w->ring.io, &w->staging, 0.25, &ceilings->h2d_gb_s, err);
}

int weights_time_link(struct weights *w, double *gb,
                      int (*meanwhile)(void *context, struct err *err), void *context,
                      double *seconds, struct err *err) {
    enum { MAX_UNITS = 128 }; /* the driver's queue must hold them all */
    struct backend *b = w->link->backend;
    weights_rewind(w);
    uint64_t start_ns = now_ns();
    double wanted_gb = *gb;
    *gb = 0;
    /* From the far end, so as not to fill the CPU's caches with what `meanwhile` is about to read.
     */
    for (uint32_t unit = 0, count = 0; *gb < wanted_gb && count < MAX_UNITS;) {
        unit = (unit ? unit : w->model->n_units) - 1;
        if (!home_is_in_ram(&w->homes[unit])) continue;
        if (home_copy(&w->homes[unit], w->link, w->staging.data, err) < 0) return -1;
        *gb += unit_gb(w, unit);
        count++;
    }
    int is_done = b->ops->record(b, BACKEND_COPY, w->finished, err);
    while (is_done == 0)
        is_done = meanwhile(context, err) < 0 ? -1 : b->ops->query(b, w->finished, err);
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

int weights_embed(struct weights *w, const int32_t *tokens, uint32_t n_tokens, float *rows,
                  struct err *err) {
    const struct tensor *table = &w->model->embedding;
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
    int result = weights_decode(w, wanted, n_tokens, rows, err);
    free(wanted);
    return result;
}
