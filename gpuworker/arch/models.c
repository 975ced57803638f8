#include "gpuworker/arch/models.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/arch/load.h"
#include "gpuworker/model/vocabulary.h"
#include "shared/log.h"

static int load_draft(struct models *models, struct shards *shards, struct err *err) {
    struct model *draft = models->draft = model_load(shards, NULL, err);
    if (!draft) return -1;
    if (draft->n_experts)
        return err_set(err, ENOTSUP,
                       "a mixture of experts cannot be a draft; take a small dense model");
    for (uint32_t i = 0; i < draft->n_units; i++) draft->units[i].index += models->target->n_units;
    model_limit_vocabulary(draft, models->target->n_vocab);
    return 0;
}

static int load_companion(struct models *models, struct shards *companion, struct err *err) {
    struct model *target = model_load(models->shards, companion, err);
    if (!target) return -1;
    model_free(models->target);
    models->target = target;
    return 0;
}

static int use_draft(struct models *models, struct shards *shards, bool is_only_offered,
                     struct err *err) {
    bool is_companion = model_is_companion(shards);
    if (is_only_offered && !is_companion)
        return err_set(err, EINVAL, "it holds no MTP layer alone");
    if (!is_companion && load_draft(models, shards, err) < 0) return -1;
    if (vocabulary_check_draft(shards_metadata(models->shards), shards_metadata(shards), err) < 0)
        return -1;
    return is_companion ? load_companion(models, shards, err) : 0;
}

static int read_draft(struct models *models, struct io_client *io, struct model_sources from,
                      struct err *err) {
    uint32_t n_sources;
    const struct io_source *sources = io_sources(io, &n_sources);
    struct shards *shards = shards_read(io, from.first_draft, n_sources - from.first_draft, err);
    if (!shards) return err_wrap(err, "the draft model");
    int result = use_draft(models, shards, from.is_only_offered, err);
    shards_free(shards);
    return result < 0 ? err_wrap(err, "the draft model %s", sources[from.first_draft].name) : 0;
}

static int read_all(struct models *models, struct io_client *io, struct model_sources from,
                    struct err *err) {
    uint32_t n_sources;
    const struct io_source *sources = io_sources(io, &n_sources);
    if (from.first_draft >= n_sources)
        return err_set(err, EINVAL, "the draft cannot start at source %u of the ioserver's %u",
                       from.first_draft, n_sources);
    models->shards = shards_read(io, 0, from.first_draft ? from.first_draft : n_sources, err);
    if (!models->shards) return -1;
    models->target = model_load(models->shards, NULL, err);
    if (!models->target) return err_wrap(err, "%s", sources->name);

    if (!from.first_draft || (from.is_only_offered && models->target->mtp.head)) return 0;
    if (read_draft(models, io, from, err) == 0) return 0;
    if (!from.is_only_offered) return -1;
    log_note("going on without %s", err->text);
    return 0;
}

struct models *models_read(struct io_client *io, struct model_sources sources, struct err *err) {
    struct models *models = xcalloc(1, sizeof *models);
    if (read_all(models, io, sources, err) == 0) return models;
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
