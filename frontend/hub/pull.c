#include "frontend/hub/pull.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/hub/catalog.h"
#include "frontend/hub/companion.h"
#include "frontend/hub/convert/convert.h"
#include "frontend/hub/download.h"
#include "frontend/hub/files.h"
#include "frontend/hub/shards.h"
#include "frontend/hub/stub.h"
#include "frontend/hub/variant.h"
#include "shared/log.h"
#include "shared/model/gguf.h"
#include "shared/util.h"

enum { WORTH_VETTING_BYTES = 4 << 20 }; /* less than most headers */

struct pull {
    const char *repo, *wanted;
    const struct hub_options *options;
    struct remote remote;
    struct cache cache;
    const char *snapshot;       /* a folder to convert from, instead of `remote` */
    struct hub_files downloads; /* made only to be converted */
    char *path;                 /* the result, */
    struct hub_files stubs;     /* unless it is these */
    bool is_fresh;              /* this pull has downloaded it */
};

static bool is_offline(const struct pull *p) {
    return p->options->offline || env_is_true("HF_HUB_OFFLINE");
}

static bool find_local(struct pull *p, const char *wanted) {
    struct catalog catalog;
    catalog_init(&catalog, p->repo);
    const struct catalog_entry *entry = catalog_choose(&catalog, p->repo, wanted);
    if (entry) p->path = xstrdup(entry->path);
    catalog_fini(&catalog);
    return entry != NULL;
}

/* A name without QUANT must not come to mean whichever variant happens to be here. */
static bool find_exact(struct pull *p) {
    if (p->wanted) return find_local(p, p->wanted);
    char *name = cache_get_default(p->repo);
    bool found = (name && find_local(p, name)) || find_local(p, VARIANT_DEFAULT);
    free(name);
    return found;
}

static bool find_substitute(struct pull *p) {
    if (p->wanted || !find_local(p, NULL)) return false;
    log_note("cannot ask which file hf:%s means; using %s", p->repo, p->path);
    return true;
}

/* Runs `make` under the lock, unless the pull that held it before has made `name` already. */
static int produce(struct pull *p, const char *name,
                   int (*make)(struct pull *, const char *, struct err *), struct err *err) {
    if (cache_open(&p->cache, p->repo, p->options, err) < 0) return -1;
    int result = find_local(p, name) ? 0 : make(p, name, err);
    bool is_made = result == 0 && !p->stubs.count;
    if (is_made && !p->path) p->path = xasprintf("%s/%s", p->cache.models, name);
    if (is_made && !p->wanted) cache_set_default(&p->cache, name);
    cache_close(&p->cache);
    return result;
}

/* A shard of an incomplete model may be of an older version, so it is checked like a download. */
static void reclaim_shard(const struct pull *p, const struct remote_file *file) {
    char *published = xasprintf("%s/%s", p->cache.models, file->name);
    char *path = download_path(&p->cache, file);
    if (*file->sha256.text && path_size(published) == file->size_bytes) rename(published, path);
    free(path);
    free(published);
}

static int fetch_stubs(struct pull *p, const struct remote_file *const *shards, unsigned count,
                       struct err *err) {
    for (unsigned i = 0; i < count; i++)
        if (stub_fetch(&p->remote, &p->cache, shards[i], &p->stubs, err) < 0) return -1;
    return 0;
}

/* Whatever else goes wrong here is left for the download to meet and explain. */
static int vet_shards(struct pull *p, const struct remote_file *const *shards, unsigned count,
                      struct err *err) {
    int result = fetch_stubs(p, shards, count, err) < 0 ? -1 : p->options->vet(&p->stubs, err);
    hub_files_fini(&p->stubs);
    return result < 0 && (err->code == ENOTSUP || err->code == ECANCELED) ? -1 : 0;
}

/* Wherever the repository keeps it, it goes beside the model, where companion_find looks. */
static int download_companion(struct pull *p, const struct remote_file *file, const char *model,
                              struct err *err) {
    char *name = xasprintf("%.*s%s", (int)(path_base(model) - model), model, path_base(file->name));
    char *published = xasprintf("%s/%s", p->cache.models, name);
    char *path = download_path(&p->cache, file);
    bool has_failed =
        path_size(published) != file->size_bytes &&
        (cache_check_space(&p->cache, download_missing_bytes(&p->cache, file), err) < 0 ||
         download_file(&p->remote, &p->cache, file, err) < 0 ||
         cache_publish(&p->cache, path, name, err) < 0);
    free(path);
    free(published);
    free(name);
    return has_failed ? -1 : 0;
}

/* The model runs without it, so only an interruption is a failure. */
static int do_without_companion(const struct err *why) {
    if (why->code == ECANCELED) return -1;
    log_note("going on without the model's MTP layer: %s", why->text);
    return 0;
}

static int bring_companion(struct pull *p, const char *model, struct err *err) {
    struct hub_files names = {0};
    for (size_t i = 0; i < p->remote.count; i++)
        files_add(&names, xstrdup(p->remote.files[i].name));
    const char *chosen = companion_choose(&names, model);
    const struct remote_file *file = chosen ? remote_find(&p->remote, chosen) : NULL;
    hub_files_fini(&names);
    return file && download_companion(p, file, model, err) < 0 ? do_without_companion(err) : 0;
}

/* For a model that is here. Other programs' caches are only ever read. */
static int complete(struct pull *p, const struct hub_files *model, struct err *err) {
    char *root = cache_models_folder(), *folder = root ? xasprintf("%s/%s/", root, p->repo) : NULL;
    bool is_ours = folder && strncmp(p->path, folder, strlen(folder)) == 0;
    const char *name = is_ours ? p->path + strlen(folder) : NULL;
    free(folder);
    free(root);
    if (!name || is_offline(p) || !companion_is_lacking(model)) return 0;
    if (remote_open(&p->remote, p->repo, p->options, err) < 0) return do_without_companion(err);
    int result;
    if (cache_open(&p->cache, p->repo, p->options, err) < 0) {
        result = do_without_companion(err);
    } else {
        result = bring_companion(p, name, err);
        cache_close(&p->cache);
    }
    remote_close(&p->remote);
    return result;
}

static int download_shards(struct pull *p, const char *first, struct err *err) {
    const struct remote_file *shards[GGUF_MAX_SHARDS];
    unsigned count = shards_parse_name(first).count;
    if (count > GGUF_MAX_SHARDS)
        return err_set(err, EFBIG, "%u shards are more than the limit of %d", count,
                       GGUF_MAX_SHARDS);
    uint64_t missing_bytes = 0;
    for (unsigned i = 0; i < count; i++) {
        char *name = shards_sibling(first, i + 1);
        shards[i] = remote_find(&p->remote, name);
        if (!shards[i]) err_format(err, ENOENT, "the repository lacks %s", name);
        free(name);
        if (!shards[i]) return -1;
        if (!p->options->accepts_stubs) reclaim_shard(p, shards[i]);
        missing_bytes += download_missing_bytes(&p->cache, shards[i]);
    }
    if (p->options->accepts_stubs) return fetch_stubs(p, shards, count, err);
    if (p->options->vet && missing_bytes > WORTH_VETTING_BYTES &&
        vet_shards(p, shards, count, err) < 0)
        return -1;
    if (cache_check_space(&p->cache, missing_bytes, err) < 0) return -1;

    for (unsigned i = 0; i < count; i++) {
        if (download_file(&p->remote, &p->cache, shards[i], err) < 0) return -1;
        if (!*shards[i]->sha256.text)
            log_note("the server lists no SHA-256 for %s; only its size was checked",
                     shards[i]->name);
    }
    p->is_fresh = true;
    int result = 0;
    for (unsigned i = 0; result == 0 && i < count; i++) {
        char *path = download_path(&p->cache, shards[i]);
        result = cache_publish(&p->cache, path, shards[i]->name, err);
        free(path);
    }
    return result;
}

static char *snapshot_file(const char *snapshot, const char *name) {
    char *path = xasprintf("%s/%s", snapshot, name);
    if (path_is_contained(name) && path_is_file(path)) return path;
    free(path);
    return NULL;
}

static int fetch_source(void *context, const char *name, char **path, struct err *err) {
    struct pull *p = context;
    if (p->snapshot) {
        *path = snapshot_file(p->snapshot, name);
        return *path != NULL;
    }
    const struct remote_file *file = remote_find(&p->remote, name);
    if (!file) return 0;
    if (file->size_bytes > TEXT_MAX_BYTES && !path_has_suffix(name, ".safetensors"))
        return err_set(err, EFBIG, "%s exceeds the limit of %s", name,
                       format_size(TEXT_MAX_BYTES).text);
    if (download_file(&p->remote, &p->cache, file, err) < 0) return -1;
    *path = download_path(&p->cache, file);
    files_add(&p->downloads, xstrdup(*path));
    return 1;
}

static int check_conversion_space(const struct pull *p, const struct convert *convert,
                                  struct err *err) {
    uint64_t needed_bytes = convert_output_bytes(convert);
    const struct hub_files *weights = convert_weight_files(convert);
    for (size_t i = 0; !p->snapshot && i < weights->count; i++) {
        const struct remote_file *file = remote_find(&p->remote, weights->paths[i]);
        if (!file) return err_set(err, ENOENT, "the repository lacks %s", weights->paths[i]);
        needed_bytes += download_missing_bytes(&p->cache, file);
    }
    return cache_check_space(&p->cache, needed_bytes, err);
}

static int convert_sources(struct pull *p, const char *name, struct err *err) {
    char *draft = xasprintf("%s/converted.part", p->cache.work);
    unlink(draft); /* what a killed conversion left would count as used space */
    struct convert_source source = {path_base(p->repo), fetch_source, p};
    struct convert *convert = convert_open(&source, convert_find_target(p->wanted), err);
    int result = -1;
    if (convert && p->options->accepts_stubs) {
        const struct header *header = convert_header(convert);
        result = stub_write(&p->cache, name, header->bytes, header->size,
                            convert_output_bytes(convert), &p->stubs, err);
    } else if (convert && check_conversion_space(p, convert, err) == 0 &&
               convert_write(convert, draft, p->options, err) == 0) {
        result = cache_publish(&p->cache, draft, name, err);
    }
    convert_close(convert);

    if (result < 0) unlink(draft);
    for (size_t i = 0; result == 0 && i < p->downloads.count; i++) unlink(p->downloads.paths[i]);
    hub_files_fini(&p->downloads);
    free(draft);
    return result;
}

static int pull_converted(struct pull *p, struct err *err) {
    const struct convert_target *target = convert_find_target(p->wanted);
    if (!target)
        return err_set(err, ENOENT, "it has only safetensors, which ntx converts to %s, not to %s",
                       CONVERT_TARGET_NAMES, p->wanted);
    char *name = xasprintf("%s-%s.gguf", path_base(p->repo), target->name);
    int result = produce(p, name, convert_sources, err);
    free(name);
    return result;
}

static bool remote_has_safetensors(const struct remote *remote) {
    for (size_t i = 0; i < remote->count; i++)
        if (path_has_suffix(remote->files[i].name, ".safetensors")) return true;
    return false;
}

static int explain_choice(const struct pull *p, const struct hub_files *names, struct err *err) {
    if (names->count == 0)
        return err_set(err, ENOENT, "the repository has neither a GGUF model nor safetensors");
    char *labels = variant_labels(names);
    if (p->wanted)
        err_format(err, ENOENT, "the repository has no %s; it has %s", p->wanted, labels);
    else
        err_format(err, ENOENT, "choose a file with hf:%s:QUANT; there are %s", p->repo, labels);
    free(labels);
    return -1;
}

static int pull_listed(struct pull *p, struct err *err) {
    struct hub_files names = {0};
    for (size_t i = 0; i < p->remote.count; i++)
        if (variant_is_model(p->remote.files[i].name))
            files_add(&names, xstrdup(p->remote.files[i].name));
    const char *chosen = variant_choose(&names, p->wanted);
    int result;
    if (chosen)
        result = produce(p, chosen, download_shards, err);
    else if (names.count == 0 && remote_has_safetensors(&p->remote))
        result = pull_converted(p, err);
    else
        result = explain_choice(p, &names, err);
    hub_files_fini(&names);
    return result;
}

static int pull_remote(struct pull *p, struct err *err) {
    if (is_offline(p)) {
        err_format(err, ENOENT,
                   "not on this machine, and %s forbids downloading; 'ntx list' shows what is here",
                   p->options->offline ? "--offline" : "HF_HUB_OFFLINE");
    } else if (remote_open(&p->remote, p->repo, p->options, err) == 0) {
        int result = pull_listed(p, err);
        remote_close(&p->remote);
        return result;
    }
    return err->code != ECANCELED && find_substitute(p) ? 0 : -1;
}

/* Converts the safetensors that huggingface_hub has downloaded, if it has them all. */
static int pull_snapshot_or_remote(struct pull *p, struct err *err) {
    struct catalog catalog;
    catalog_init(&catalog, p->repo);
    struct convert_source source = {path_base(p->repo), fetch_source, p};
    for (size_t i = 0; convert_find_target(p->wanted) && i < catalog.snapshots.count; i++) {
        p->snapshot = catalog.snapshots.paths[i];
        if (convert_is_complete(&source)) break;
        p->snapshot = NULL;
    }
    int result = p->snapshot ? pull_converted(p, err) : pull_remote(p, err);
    catalog_fini(&catalog);
    return result;
}

int pull_model(const char *repo, const char *wanted, const struct hub_options *options,
               struct hub_files *files, struct err *err) {
    struct pull p = {.repo = repo, .wanted = wanted, .options = options};
    int result = find_exact(&p) ? 0 : pull_snapshot_or_remote(&p, err);
    if (result == 0 && p.stubs.count) {
        *files = p.stubs;
        return 0;
    }
    if (result == 0) result = shards_find(p.path, files, err);
    if (result == 0 && (p.is_fresh || options->completes)) result = complete(&p, files, err);
    if (result < 0) hub_files_fini(files);
    hub_files_fini(&p.stubs);
    free(p.path);
    return result;
}
