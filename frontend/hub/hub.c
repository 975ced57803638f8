#include "frontend/hub/hub.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/hub/catalog.h"
#include "frontend/hub/files.h"
#include "frontend/hub/match.h"
#include "frontend/hub/ollama.h"
#include "frontend/hub/pull.h"
#include "frontend/hub/shards.h"
#include "frontend/hub/variant.h"
#include "shared/log.h"
#include "shared/util.h"

static int explain_folder(const char *path, struct err *err) {
    struct hub_files names = files_in(path);
    const char *chosen = NULL;
    bool has_safetensors = false;
    for (size_t i = 0; i < names.count; i++) {
        if (!chosen && variant_is_model(names.paths[i])) chosen = names.paths[i];
        has_safetensors |= path_has_suffix(names.paths[i], ".safetensors");
    }
    if (chosen)
        err_format(err, EISDIR, "%s is a folder; name a GGUF file in it, such as %s", path, chosen);
    else if (has_safetensors)
        err_format(err, EISDIR,
                   "%s is a folder of safetensors files; 'ntx pull hf:ORG/REPO' converts the "
                   "repository that they came from",
                   path);
    else
        err_format(err, EISDIR, "%s is a folder, not a GGUF file", path);
    hub_files_fini(&names);
    return -1;
}

static int resolve_path(const char *path, const struct hub_options *options,
                        struct hub_files *files, struct err *err) {
    if (!*path) return err_set(err, EINVAL, "the model's name is empty");
    if (path_is_folder(path)) return explain_folder(path, err);
    if (shards_find(path, files, err) == 0) return 0;
    if (err->code != EACCES || !options->is_for_root) return -1;
    shards_name(path, files);
    return 0;
}

static int resolve_hf(const char *name, const struct hub_options *options, struct hub_files *files,
                      struct err *err) {
    char *repo = xstrdup(name), *wanted = strchr(repo, ':');
    if (wanted) *wanted++ = '\0';
    int result = catalog_is_repo(repo) && (!wanted || *wanted)
                     ? pull_model(repo, wanted, options, files, err)
                     : err_set(err, EINVAL, "not a name of the form hf:ORG/REPO[:QUANT]");
    free(repo);
    return result;
}

bool hub_has_prefix(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

static int resolve_whole(const char *name, const struct hub_options *options,
                         struct hub_files *files, struct err *err) {
    int result;
    if (hub_has_prefix(name, HF_PREFIX))
        result = resolve_hf(name + strlen(HF_PREFIX), options, files, err);
    else if (hub_has_prefix(name, OLLAMA_PREFIX))
        result = ollama_find(name + strlen(OLLAMA_PREFIX), files, err);
    else
        return resolve_path(name, options, files, err);
    return result < 0 ? err_wrap(err, "%s", name) : 0;
}

bool hub_may_be_part(const char *name) {
    return *name && !strchr("/.~", *name) && !hub_has_prefix(name, HF_PREFIX) &&
           !hub_has_prefix(name, OLLAMA_PREFIX) && access(name, F_OK) < 0 && errno == ENOENT;
}

/* From Ollama's "hf.co/ORG/REPO:QUANT", or the address of a repository's page. */
static const char *guess_repo(const char *name) {
    static const char *const sites[] = {"hf.co/", "huggingface.co/", "https://huggingface.co/"};
    for (size_t i = 0; i < ARRAY_SIZE(sites); i++) {
        const char *repo = hub_has_prefix(name, sites[i]) ? name + strlen(sites[i]) : "";
        if (strchr(repo, '/') && strchr(repo, '/') == strrchr(repo, '/')) return repo;
    }
    return "ORG/REPO[:QUANT]";
}

static int resolve_part(const char *part, const struct hub_options *options,
                        struct hub_files *files, struct err *err) {
    struct hub_models models;
    hub_list(&models);
    const struct hub_model *model = match_model(&models, part, err);
    int result = model ? resolve_whole(model->name, options, files, err) : -1;
    if (result == 0) log_note("using %s", model->name);
    hub_models_fini(&models);
    if (model || err->code != ENOENT) return result;
    if (path_has_suffix(part, ".gguf")) return resolve_path(part, options, files, err);
    return err_set(err, ENOENT,
                   "%s: No such file, nor a part of a name in `ntx list`; to download a model, "
                   "name it as " HF_PREFIX "%s",
                   part, guess_repo(part));
}

int hub_resolve(const char *name, const struct hub_options *options, struct hub_files *files,
                struct err *err) {
    *files = (struct hub_files){0};
    return hub_may_be_part(name) ? resolve_part(name, options, files, err)
                                 : resolve_whole(name, options, files, err);
}

/* Takes over `name`. Two caches may be one folder, and two of Ollama's stores may share a name. */
static void add_model(struct hub_models *models, char *name, const char *path,
                      uint64_t size_bytes) {
    for (size_t i = 0; i < models->count; i++) {
        const struct hub_model *m = &models->items[i];
        if (strcmp(m->path, path) == 0 && (strcmp(m->name, name) == 0 || strcmp(name, path) == 0)) {
            free(name);
            return;
        }
    }
    models->items = xrealloc(models->items, models->count + 1, sizeof *models->items);
    models->items[models->count++] = (struct hub_model){name, xstrdup(path), size_bytes};
}

/* The shortest name that leads to this very file, and not to a namesake in an earlier cache. */
static char *name_entry(const struct catalog *catalog, const struct catalog_entry *entry) {
    char *label = variant_label(entry->name), *name = NULL;
    const char *candidates[] = {label, entry->name};
    for (size_t i = 0; !name && i < ARRAY_SIZE(candidates) && catalog_is_repo(entry->repo); i++)
        if (catalog_choose(catalog, entry->repo, candidates[i]) == entry)
            name = xasprintf(HF_PREFIX "%s:%s", entry->repo, candidates[i]);
    free(label);
    return name ? name : xstrdup(entry->path);
}

static void list_ollama(struct hub_models *models) {
    struct hub_files names = ollama_names();
    for (size_t n = 0; n < names.count; n++) {
        struct hub_files files;
        struct err ignored;
        if (ollama_find(names.paths[n], &files, &ignored) < 0) continue;
        uint64_t size_bytes = 0;
        for (size_t i = 0; i < files.count; i++) size_bytes += path_size(files.paths[i]);
        add_model(models, xasprintf(OLLAMA_PREFIX "%s", names.paths[n]), files.paths[0],
                  size_bytes);
        hub_files_fini(&files);
    }
    hub_files_fini(&names);
}

static int compare_models(const void *left, const void *right) {
    return strcmp(((const struct hub_model *)left)->name, ((const struct hub_model *)right)->name);
}

void hub_list(struct hub_models *models) {
    *models = (struct hub_models){0};
    struct catalog catalog;
    catalog_init(&catalog, NULL);
    for (size_t i = 0; i < catalog.count; i++) {
        const struct catalog_entry *entry = &catalog.entries[i];
        add_model(models, name_entry(&catalog, entry), entry->path, entry->size_bytes);
    }
    catalog_fini(&catalog);
    list_ollama(models);
    if (models->count) qsort(models->items, models->count, sizeof *models->items, compare_models);
}

void hub_models_fini(struct hub_models *models) {
    for (size_t i = 0; i < models->count; i++) {
        free(models->items[i].path);
        free(models->items[i].name);
    }
    free(models->items);
    *models = (struct hub_models){0};
}
