#include "gpuworker/pass/vectors.h"

#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

/* Layers go through pinned memory a few at a time: enough to keep many reads in flight, and far
 * less than the 200 MB that the biases and routers of a large mixture come to. */
#define BATCH_BYTES (4 * MIB)

static size_t layer_bytes(const struct model *model, uint32_t layer) {
    size_t total = 0;
    for (int i = 0; i < N_VECTORS; i++)
        total += sizeof(float) * tensor_n_weights(&model->vectors[layer][i]);
    return total;
}

static int put(const struct forward *f, struct backend *device, uint32_t layer, enum vector vector,
               const float *values, struct err *err) {
    const struct model *model = f->actor->model;
    const struct share *share = f->share;
    size_t size_bytes = sizeof *values * tensor_n_weights(&model->vectors[layer][vector]);
    if (share && workspace_has_vector(&share->ws, model, layer, vector))
        memcpy(share->memory + workspace_vector_at(&share->ws, layer, vector), values, size_bytes);
    return device->ops->upload(device, f->memory + workspace_vector_at(f->ws, layer, vector),
                               values, size_bytes, err);
}

static int load_layers(const struct forward *f, struct backend *device, uint32_t first,
                       uint32_t end, float *values, struct err *err) {
    const struct model *model = f->actor->model;
    struct tensor *present = xcalloc(end - first, sizeof *model->vectors);
    size_t count = 0;
    for (uint32_t layer = first; layer < end; layer++)
        for (int i = 0; i < N_VECTORS; i++)
            if (model->vectors[layer][i].n_cols) present[count++] = model->vectors[layer][i];
    int result = weights_decode(f->weights, present, count, values, err);
    free(present);

    for (uint32_t layer = first; layer < end; layer++)
        for (int i = 0; result == 0 && i < N_VECTORS; i++) {
            if (model->vectors[layer][i].n_cols) result = put(f, device, layer, i, values, err);
            values += tensor_n_weights(&model->vectors[layer][i]);
        }
    return result < 0 ? -1 : weights_sync(f->weights, err);
}

int vectors_load(const struct forward *f, struct backend *device, struct err *err) {
    const struct model *model = f->actor->model;
    uint32_t n_rows = model->n_layers + 1;
    size_t most_bytes = 1;
    for (uint32_t layer = 0; layer < n_rows; layer++)
        most_bytes = max_u64(most_bytes, layer_bytes(model, layer));
    uint32_t step = (uint32_t)min_u64(div_up(BATCH_BYTES, most_bytes), n_rows);

    float *values = device->ops->host_alloc(device, step * most_bytes, err);
    if (!values) return -1;
    int result = 0;
    for (uint32_t first = 0; result == 0 && first < n_rows; first += step)
        result =
            load_layers(f, device, first, (uint32_t)min_u64(first + step, n_rows), values, err);
    device->ops->host_free(device, values);
    return result;
}
