#include "gpuworker/pass/vectors.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/backend/memory.h"

/* They go through pinned memory a few at a time: enough to keep many reads in flight, and far less
 * than the 200 MB that the biases and routers of a large mixture come to. */
#define BATCH_BYTES (4 * MIB)

static size_t size_of(const struct vector *vector) {
    return sizeof(float) * tensor_n_weights(&vector->tensor);
}

static int check_indices(const struct vector *vector, const float *values, struct err *err) {
    for (size_t i = 0; i < tensor_n_weights(&vector->tensor); i++) {
        int32_t index;
        memcpy(&index, &values[i], sizeof index);
        if ((uint32_t)index >= vector->index_limit)
            return err_set(err, EINVAL, "ffn_gate_tid2eid names expert %d, but there are %u", index,
                           vector->index_limit);
    }
    return 0;
}

static int put(const struct forward *f, struct backend *device, const struct vector *vector,
               float *values, struct err *err) {
    const struct cpu_share *share = f->share;
    if (vector->index_limit && check_indices(vector, values, err) < 0) return -1;
    for (size_t i = 0; vector->scale != 1 && i < tensor_n_weights(&vector->tensor); i++)
        values[i] *= vector->scale;
    if (share && vector->is_for_cpu)
        memcpy(share->memory + share->ws.vectors_at + vector->cpu_at, values, size_of(vector));
    uint8_t *to = f->memory + f->ws->vectors_at + vector->at;
    for (uint32_t copy = 0; copy <= vector->n_repeats; copy++, to += size_of(vector))
        if (device->ops->upload(device, to, values, size_of(vector), err) < 0) return -1;
    return 0;
}

/* Loads as many from `*next` on as `values` has room for. */
static int load_batch(const struct forward *f, struct backend *device, const struct vector **next,
                      float *values, size_t room_bytes, struct err *err) {
    const struct vector *vector = *next;
    struct tensor *tensors = NULL;
    size_t count = 0;
    for (; *next && size_of(*next) <= room_bytes; *next = (*next)->next) {
        room_bytes -= size_of(*next);
        tensors = xrealloc(tensors, count + 1, sizeof *tensors);
        tensors[count++] = (*next)->tensor;
    }
    int result = weights_decode(f->weights, tensors, count, values, err);
    free(tensors);
    for (; result == 0 && vector != *next; vector = vector->next) {
        result = put(f, device, vector, values, err);
        values += tensor_n_weights(&vector->tensor);
    }
    return result < 0 ? -1 : weights_sync(f->weights, err);
}

int vectors_load(const struct forward *f, struct backend *device, struct err *err) {
    const struct model *model = f->program->model;
    size_t room_bytes = min_u64(BATCH_BYTES, model->vectors_bytes);
    for (const struct vector *vector = model->vectors; vector; vector = vector->next)
        room_bytes = max_u64(room_bytes, size_of(vector));
    float *values = memory_host_alloc(device, room_bytes, err);
    int result = values ? 0 : -1;
    for (const struct vector *next = model->vectors; result == 0 && next;)
        result = load_batch(f, device, &next, values, room_bytes, err);
    memory_host_free(device, values);
    return result;
}
