#include "gpuworker/model/model.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/model/shape.h"
#include "gpuworker/model/tensors.h"
#include "shared/util.h"

static int read_model(struct model *model, struct shards *shards, struct err *err) {
    const struct gguf *meta = shards_metadata(shards);
    const struct keys keys = {meta, architecture_find(meta, err)};
    if (!keys.architecture) return -1;
    if (!shards_untaken(shards))
        return err_set(err, EINVAL, "it holds no tensors, so it can only be used to tokenize");
    if (shape_read(model, &keys, err) < 0) return -1;
    return tensors_take(model, keys.architecture, shards, err);
}

struct model *model_new(struct shards *shards, struct err *err) {
    struct model *model = xcalloc(1, sizeof *model);
    if (read_model(model, shards, err) == 0) return model;
    model_free(model);
    return NULL;
}

void model_free(struct model *model) {
    if (!model) return;
    free(model->experts);
    free(model->vectors);
    free(model->units);
    free(model);
}

void model_limit_vocabulary(struct model *model, uint32_t n_vocab) {
    if (model->n_vocab <= n_vocab) return;
    model->n_vocab = model->units[model_output_unit(model)].tensors[0].n_rows = n_vocab;
}

uint64_t model_vector_bytes(const struct model *model) {
    uint64_t total = model->rope.divisors.extent.size_bytes;
    for (uint32_t layer = 0; layer <= model->n_layers; layer++)
        for (int i = 0; i < N_VECTORS; i++) total += model->vectors[layer][i].extent.size_bytes;
    return total;
}

uint64_t unit_weight_bytes(const struct unit *unit) {
    uint64_t total = 0;
    for (uint32_t i = 0; i < unit->n_tensors; i++) total += unit->tensors[i].extent.size_bytes;
    return total;
}
