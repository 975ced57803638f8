#include "frontend/hub/remove.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "frontend/hub/cache.h"
#include "frontend/hub/catalog.h"
#include "frontend/hub/companion.h"
#include "frontend/hub/files.h"
#include "frontend/hub/match.h"
#include "frontend/hub/ollama.h"
#include "frontend/hub/shards.h"
#include "shared/util.h"

enum { MAX_LINKS = 40 }; /* in a chain, as in Linux */

static char *folder_of(const char *path) {
    return xasprintf("%.*s", (int)(path_base(path) - path), path);
}

/* Where the name that unlink would remove lies: links are followed in all but its last part. */
static char *location_of(const char *path) {
    char *absolute = path_absolute(path), *folder = folder_of(absolute);
    char *real = realpath(folder, NULL);
    char *location = real ? xasprintf("%s/%s", real, path_base(path)) : xstrdup(absolute);
    free(real);
    free(folder);
    free(absolute);
    return location;
}

/* Whether opening `path` needs the name at `location`. */
static bool leads_through(const char *path, const char *location) {
    char *here = location_of(path), target[PATH_MAX];
    for (int i = 0; i < MAX_LINKS && strcmp(here, location) != 0; i++) {
        ssize_t size = readlink(here, target, sizeof target);
        if (size <= 0) break;
        int n_kept = target[0] == '/' ? 0 : (int)(path_base(here) - here);
        char *next = xasprintf("%.*s%.*s", n_kept, here, (int)size, target);
        free(here);
        here = location_of(next);
        free(next);
    }
    bool is_needed = strcmp(here, location) == 0;
    free(here);
    return is_needed;
}

/* Finding it */

/* hub_resolve would choose among several files, or make one. */
static char *find_in_repo(const char *name, struct err *err) {
    char *repo = xstrdup(name + strlen(HF_PREFIX)), *wanted = strchr(repo, ':'), *path = NULL;
    if (wanted) *wanted++ = '\0';
    struct catalog catalog;
    catalog_init(&catalog, repo);
    const struct catalog_entry *entry = wanted && *wanted ? catalog_choose(&catalog, repo, wanted)
                                        : catalog.count   ? catalog.entries
                                                          : NULL;
    if (!(wanted && *wanted) && catalog.count > 1)
        err_format(err, ENOTUNIQ, "%s fits %zu models; give one's whole name from `ntx list`", name,
                   catalog.count);
    else if (entry)
        path = xstrdup(entry->path);
    else
        err_format(err, ENOENT, "%s is not on this machine; `ntx list` shows what is", name);
    catalog_fini(&catalog);
    free(repo);
    return path;
}

static char *find_whole(const char *name, struct err *err) {
    if (hub_has_prefix(name, HF_PREFIX)) return find_in_repo(name, err);
    if (hub_has_prefix(name, OLLAMA_PREFIX))
        err_format(err, EPERM, "%s is Ollama's, so ntx leaves it alone; `ollama rm %s` removes it",
                   name, name + strlen(OLLAMA_PREFIX));
    else if (lstat(name, &(struct stat){0}) < 0)
        err_format_errno(err, "cannot remove %s", name);
    else if (path_is_folder(name))
        err_format(err, EISDIR, "%s is a folder, not a model", name);
    else
        return xstrdup(name);
    return NULL;
}

static char *find_path(const char *name, struct err *err) {
    if (!hub_may_be_part(name)) return find_whole(name, err);
    struct hub_models models;
    hub_list(&models);
    const struct hub_model *model = match_model(&models, name, err);
    char *path = model ? find_whole(model->name, err) : NULL;
    hub_models_fini(&models);
    return path;
}

/* The ORG/REPO of a GGUF file in the cache's folder `root`, or NULL. */
static char *repo_of(const char *location, const char *root) {
    size_t size = strlen(root);
    if (strncmp(location, root, size) != 0 || location[size] != '/') return NULL;
    const char *org = location + size + 1, *slash = strchr(org, '/');
    const char *end = slash ? strchr(slash + 1, '/') : NULL;
    return end && path_has_suffix(end, ".gguf") ? xasprintf("%.*s", (int)(end - org), org) : NULL;
}

/* What other models need */

/* The first file of each listed model but the one at `location`. The catalog starts with our cache,
 * so a second entry there is another program's, whose folder this is too. */
static struct hub_files find_others(const char *location) {
    struct hub_files others = {0};
    struct catalog catalog;
    catalog_init(&catalog, NULL);
    bool is_own_seen = false;
    for (size_t i = 0; i < catalog.count; i++) {
        char *each = location_of(catalog.entries[i].path);
        bool is_own = !is_own_seen && strcmp(each, location) == 0;
        if (!is_own) files_add(&others, xstrdup(catalog.entries[i].path));
        is_own_seen |= is_own;
        free(each);
    }
    catalog_fini(&catalog);
    ollama_add_weights(&others);
    return others;
}

/* The one of `others` that needs the name at `location`, or NULL. */
static const char *find_user(const struct hub_files *others, const char *location) {
    const char *user = NULL;
    for (size_t i = 0; !user && i < others->count; i++) {
        struct hub_files files = {0};
        shards_name(others->paths[i], &files);
        files_add(&files, companion_find(others->paths[i]));
        for (size_t f = 0; f < files.count; f++)
            if (leads_through(files.paths[f], location)) user = others->paths[i];
        hub_files_fini(&files);
    }
    return user;
}

static int choose_files(const char *location, struct hub_files *files, struct err *err) {
    shards_name(location, files);
    struct hub_files others = find_others(files->paths[0]);
    int status = 0;
    for (size_t i = 0; status == 0 && i < files->count; i++) {
        const char *user = find_user(&others, files->paths[i]);
        if (user)
            status = err_set(err, EBUSY, "nothing was removed, since the model at %s needs %s too",
                             user, files->paths[i]);
    }
    char *companion = companion_find(files->paths[0]);
    if (companion && !find_user(&others, companion)) files_add(files, xstrdup(companion));
    free(companion);
    hub_files_fini(&others);
    return status;
}

/* Deleting */

static int remove_file(const char *path, struct removal *removal, struct err *err) {
    struct stat file;
    if (lstat(path, &file) < 0 && errno == ENOENT) return 0; /* a model may lack a shard */
    if (unlink(path) < 0) return err_sys(err, "cannot remove %s", path);
    files_add(&removal->files, xstrdup(path));
    if (S_ISREG(file.st_mode) && file.st_nlink == 1) removal->freed_bytes += (uint64_t)file.st_size;
    return 0;
}

/* Up to the repository's. A pull of another repository may be about to use that one's parent. */
static void remove_empty_folders(const char *location, size_t repo_size) {
    char *path = xstrdup(location);
    for (char *slash; (slash = strrchr(path, '/')) && slash >= path + repo_size;) {
        *slash = '\0';
        rmdir(path);
    }
    free(path);
}

static int remove_at(const char *location, const char *root, const char *repo,
                     const struct hub_options *options, struct removal *removal, struct err *err) {
    struct cache cache;
    if (cache_open(&cache, repo, options, err) < 0) return -1;
    struct hub_files files = {0};
    int status = choose_files(location, &files, err);
    for (size_t i = 0; status == 0 && i < files.count; i++)
        status = remove_file(files.paths[i], removal, err);
    if (status == 0) {
        size_t repo_size = strlen(root) + 1 + strlen(repo);
        cache_forget_default(&cache, files.paths[0] + repo_size + 1);
        remove_empty_folders(location, repo_size);
    }
    hub_files_fini(&files);
    cache_close(&cache);
    return status;
}

static int remove_finished(const char *name, const struct hub_options *options,
                           struct removal *removal, struct err *err) {
    char *path = find_path(name, err);
    if (!path) return -1;
    char *folder = cache_models_folder(), *root = folder ? realpath(folder, NULL) : NULL;
    char *location = location_of(path), *repo = root ? repo_of(location, root) : NULL;
    int status =
        repo ? remove_at(location, root, repo, options, removal, err)
             : err_set(err, EPERM, "%s is not a model in ntx's own cache, so ntx leaves it alone",
                       location);
    free(repo);
    free(location);
    free(root);
    free(folder);
    free(path);
    return status;
}

/* Without any, it makes no folder for a lock. */
static int remove_unfinished(const char *repo, const struct hub_options *options,
                             struct removal *removal, struct err *err) {
    struct hub_files files = cache_list_unfinished(repo);
    struct cache cache;
    int status = files.count ? cache_open(&cache, repo, options, err) : 0;
    if (files.count && status == 0) {
        for (size_t i = 0; status == 0 && i < files.count; i++)
            status = remove_file(files.paths[i], removal, err);
        cache_close(&cache);
    }
    hub_files_fini(&files);
    return status;
}

/* The ORG/REPO of a well-formed hf: name, or NULL. */
static char *repo_named(const char *name) {
    if (!hub_has_prefix(name, HF_PREFIX)) return NULL;
    name += strlen(HF_PREFIX);
    char *repo = xasprintf("%.*s", (int)strcspn(name, ":"), name);
    if (catalog_is_repo(repo)) return repo;
    free(repo);
    return NULL;
}

int remove_model(const char *name, const struct hub_options *options, struct removal *removal,
                 struct err *err) {
    *removal = (struct removal){0};
    char *repo = repo_named(name);
    int status = remove_finished(name, options, removal, err);
    bool is_absent = status < 0 && err->code == ENOENT;
    bool is_whole_repo = status == 0 && repo && strcmp(name + strlen(HF_PREFIX), repo) == 0;
    if (repo && (is_absent || is_whole_repo)) {
        status = remove_unfinished(repo, options, removal, err);
        if (removal->files.count == 0) status = -1; /* and `err` still says that it is absent */
    }
    free(repo);
    return status;
}
