#include "gpuworker/arch/models.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/arch/load.h"
#include "shared/log.h"

enum draft_kinds { MAY_BE_COMPANION = 1, MAY_BE_MODEL = 2 };

/* Sizes and dates tell files apart at no cost, and a mistake would only misjudge a draft. A raw
 * drive has no date, so the size of the header counts too. The mix is FNV-1a's, a word at a time.
 */
static uint64_t identify_pair(const struct models *models, const struct io_source *target,
                              const struct io_source *draft) {
    size_t header_bytes;
    gguf_header(shards_metadata(models->shards), &header_bytes);
    const uint64_t facts[] = {header_bytes, target->size_bytes, target->modified_ns,
                              draft->size_bytes, draft->modified_ns};
    uint64_t id = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < ARRAY_SIZE(facts); i++) id = (id ^ facts[i]) * UINT64_C(0x100000001b3);
    return id ? id : 1;
}

static int add_model(struct models *models, struct shards *shards, struct draft_file file,
                     struct err *err) {
    struct model *draft = file.model = model_load(shards, NULL, err);
    if (!draft) return -1;
    if (draft->n_experts) {
        model_free(draft);
        return err_set(err, ENOTSUP,
                       "a mixture of experts cannot be a draft; take a small dense model");
    }
    for (uint32_t i = 0; i < draft->n_units; i++) draft->units[i].index += models->target->n_units;
    model_limit_vocabulary(draft, models->target->n_vocab);
    models->drafts[models->n_drafts++] = file;
    return 0;
}

static int add_companion(struct models *models, struct shards *companion, struct draft_file file,
                         struct err *err) {
    struct model *target = model_load(models->shards, companion, err);
    if (!target) return -1;
    model_free(models->target);
    models->target = target;
    models->mtp = file;
    return 0;
}

static int add_draft(struct models *models, struct shards *shards, struct draft_file file,
                     unsigned kinds, struct err *err) {
    bool is_companion = (kinds & MAY_BE_COMPANION) && model_is_companion(shards);
    if (!is_companion && !(kinds & MAY_BE_MODEL))
        return err_set(err, EINVAL, "it holds no MTP layer alone");
    if (draft_check_vocabulary(shards_metadata(models->shards), shards_metadata(shards), err) < 0)
        return -1;
    return (is_companion ? add_companion : add_model)(models, shards, file, err);
}

static int read_draft(struct models *models, struct io_client *io, uint32_t first, uint32_t count,
                      unsigned kinds, struct err *err) {
    uint32_t n_sources;
    const struct io_source *sources = io_sources(io, &n_sources), *own = &sources[first];
    struct shards *shards = shards_read(io, first, count, err);
    if (!shards) return err_wrap(err, "the draft model");
    struct draft_file file = {.name = own->name, .pair_id = identify_pair(models, sources, own)};
    int result = add_draft(models, shards, file, kinds, err);
    shards_free(shards);
    return result < 0 ? err_wrap(err, "the draft model %s", own->name) : 0;
}

static void read_offers(struct models *models, struct io_client *io, struct model_sources from,
                        uint32_t n_sources) {
    struct err err;
    if (from.companion && !models->target->mtp.head &&
        read_draft(models, io, from.companion, 1, MAY_BE_COMPANION, &err) < 0)
        log_note("going on without %s", err.text);
    for (uint32_t i = from.first_candidate;
         i && i < n_sources && models->n_drafts < DRAFT_MAX_CANDIDATES; i++)
        if (read_draft(models, io, i, 1, MAY_BE_MODEL, &err) < 0)
            log_debug("going on without %s", err.text);
}

static int read_all(struct models *models, struct io_client *io, struct model_sources from,
                    struct err *err) {
    uint32_t n_sources;
    const struct io_source *sources = io_sources(io, &n_sources);
    const uint32_t starts[] = {from.first_draft, from.companion, from.first_candidate};
    uint32_t n_own = n_sources;
    for (size_t i = 0; i < ARRAY_SIZE(starts); i++) {
        if (starts[i] >= n_sources)
            return err_set(err, EINVAL, "the draft cannot start at source %u of the ioserver's %u",
                           starts[i], n_sources);
        if (starts[i] && starts[i] < n_own) n_own = starts[i];
    }
    models->shards = shards_read(io, 0, n_own, err);
    if (!models->shards) return -1;
    models->target = model_load(models->shards, NULL, err);
    if (!models->target) return err_wrap(err, "%s", sources->name);
    for (uint32_t i = 0; i < n_own; i++) models->target_bytes += sources[i].size_bytes;
    models->mtp.pair_id = identify_pair(models, sources, sources);

    if (from.first_draft)
        return read_draft(models, io, from.first_draft, n_sources - from.first_draft,
                          MAY_BE_COMPANION | MAY_BE_MODEL, err);
    read_offers(models, io, from, n_sources);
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
    for (uint32_t i = 0; i < models->n_drafts; i++) model_free(models->drafts[i].model);
    model_free(models->target);
    shards_free(models->shards);
    free(models);
}
