#include "gpuworker/model/model.h"

#include <stdlib.h>

void model_free(struct model *model) {
    if (!model) return;
    for (struct vector *vector; (vector = model->vectors); free(vector))
        model->vectors = vector->next;
    for (uint32_t i = 0; i < model->n_blocks; i++) {
        free(model->blocks[i]->inner);
        free(model->blocks[i]);
    }
    free(model->blocks);
    free(model->experts);
    free(model->units);
    free(model);
}

void model_limit_vocabulary(struct model *model, uint32_t n_vocab) {
    if (model->n_vocab <= n_vocab) return;
    model->n_vocab = model->units[model->layers.head->first_unit].tensors[0].n_rows = n_vocab;
}

uint64_t model_vector_bytes(const struct model *model) {
    uint64_t total = model->rope.divisors.extent.size_bytes;
    for (const struct vector *vector = model->vectors; vector; vector = vector->next)
        total += vector->tensor.extent.size_bytes;
    return total;
}

uint64_t model_device_bytes(const struct model *model) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < model->n_units; i++) total += model->units[i].device_bytes;
    return total;
}

uint64_t unit_weight_bytes(const struct unit *unit) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < unit->n_tensors; i++) total += unit->tensors[i].extent.size_bytes;
    return total;
}

uint64_t unit_ram_bytes(const struct unit *unit) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < unit->n_tensors; i++)
        total += io_extent_aligned(unit->tensors[i].extent).size_bytes;
    return total;
}
