#include "gpuworker/arch/models.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/arch/load.h"
#include "gpuworker/model/vocabulary.h"
#include "shared/util.h"

static int check_draft(const struct models *models, const struct shards *shards, struct err *err) {
    if (models->draft->n_experts)
        return err_set(err, ENOTSUP,
                       "a mixture of experts cannot be a draft; take a small dense model");
    return vocabulary_check_draft(shards_metadata(models->shards), shards_metadata(shards), err);
}

static int read_draft(struct models *models, struct io_client *io, uint32_t first,
                      struct err *err) {
    uint32_t n_sources;
    const struct io_source *sources = io_sources(io, &n_sources);
    struct shards *shards = shards_read(io, first, n_sources - first, err);
    if (!shards) return err_wrap(err, "the draft model");
    models->draft = model_load(shards, err);
    bool is_usable = models->draft && check_draft(models, shards, err) == 0;
    shards_free(shards);
    if (!is_usable) return err_wrap(err, "the draft model %s", sources[first].name);
    for (uint32_t i = 0; i < models->draft->n_units; i++)
        models->draft->units[i].index += models->target->n_units;
    model_limit_vocabulary(models->draft, models->target->n_vocab);
    return 0;
}

static int read_all(struct models *models, struct io_client *io, uint32_t first_draft,
                    struct err *err) {
    uint32_t n_sources;
    const struct io_source *sources = io_sources(io, &n_sources);
    bool has_draft = first_draft > 0;
    if (has_draft && first_draft >= n_sources)
        return err_set(err, EINVAL,
                       "--draft-source %u leaves the model or the draft none of the ioserver's %u "
                       "sources",
                       first_draft, n_sources);

    models->shards = shards_read(io, 0, has_draft ? first_draft : n_sources, err);
    if (!models->shards) return -1;
    models->target = model_load(models->shards, err);
    if (!models->target) return err_wrap(err, "%s", sources->name);
    return has_draft ? read_draft(models, io, first_draft, err) : 0;
}

struct models *models_read(struct io_client *io, uint32_t first_draft, struct err *err) {
    struct models *models = xcalloc(1, sizeof *models);
    if (read_all(models, io, first_draft, err) == 0) return models;
    models_free(models);
    return NULL;
}

void models_free(struct models *models) {
    if (!models) return;
    model_free(models->draft);
    model_free(models->target);
    shards_free(models->shards);
    free(models);
}
