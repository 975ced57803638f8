#include "frontend/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "frontend/hub/files.h"
#include "frontend/hub/progress.h"
#include "shared/log.h"
#include "shared/util.h"

#define VERSION_FOLDER "v1"
#define DEFAULT_FILE ".default"

enum { LOCK_POLL_MS = 100 };

/* AREA/REPO, or AREA alone if `repo` is NULL. */
static char *cache_folder(const char *area, const char *repo) {
    char *root = path_from_env("NTX_CACHE", "");
    if (!root) root = path_in_user_cache("ntx");
    if (!root) return NULL;
    char *folder = repo ? xasprintf("%s/" VERSION_FOLDER "/%s/%s", root, area, repo)
                        : xasprintf("%s/" VERSION_FOLDER "/%s", root, area);
    free(root);
    return folder;
}

char *cache_models_folder(void) {
    return cache_folder("models", NULL);
}

static int open_lock(struct cache *cache, struct err *err) {
    if (!cache->work) return err_set(err, ENOENT, "HOME is not set");
    char *path = xasprintf("%s/lock", cache->work);
    if (make_parent_folders(path, err) == 0) {
        cache->lock_fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (cache->lock_fd < 0) err_format_errno(err, "cannot create %s", path);
    }
    free(path);
    return cache->lock_fd < 0 ? -1 : 0;
}

/* The kernel drops the lock when its holder dies, so it is never stale. */
static int take_lock(const struct cache *cache, const char *repo, const struct hub_options *options,
                     struct err *err) {
    struct hub_step progress = {options, "waiting for another pull", 0};
    for (bool first = true; flock(cache->lock_fd, LOCK_EX | LOCK_NB) < 0; first = false) {
        if (errno != EWOULDBLOCK) return err_sys(err, "cannot lock %s", cache->work);
        if (first) log_note("waiting for another pull of %s", repo);
        if (progress_wait(&progress, 0, LOCK_POLL_MS, err) < 0) return -1;
    }
    return 0;
}

int cache_open(struct cache *cache, const char *repo, const struct hub_options *options,
               struct err *err) {
    *cache = (struct cache){cache_folder("models", repo), cache_folder("work", repo), -1};
    if (open_lock(cache, err) < 0)
        err_prefix(err, "no usable cache (set NTX_CACHE to a folder that you can write)");
    else if (take_lock(cache, repo, options, err) == 0)
        return 0;
    cache_close(cache);
    return -1;
}

void cache_close(struct cache *cache) {
    if (cache->lock_fd >= 0) close(cache->lock_fd);
    free(cache->work);
    free(cache->models);
}

int cache_check_space(const struct cache *cache, uint64_t needed_bytes, struct err *err) {
    struct statvfs fs;
    /* Some network file systems report no size at all; there, a full disk shows when writing. */
    if (fstatvfs(cache->lock_fd, &fs) < 0 || fs.f_blocks == 0) return 0;
    uint64_t free_bytes = (uint64_t)fs.f_bavail * fs.f_frsize;
    if (needed_bytes <= free_bytes) return 0;
    return err_set(err, ENOSPC,
                   "not enough disk space: %s is needed and %s is free in %s; make room, or set "
                   "NTX_CACHE to a folder on another disk",
                   format_size(needed_bytes).text, format_size(free_bytes).text, cache->work);
}

static int flush_to_disk(const char *path, struct err *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return err_sys(err, "cannot open %s", path);
    int result = fsync(fd) < 0 ? err_sys(err, "cannot write %s", path) : 0;
    close(fd);
    return result;
}

int cache_publish(const struct cache *cache, const char *finished, const char *name,
                  struct err *err) {
    char *path = xasprintf("%s/%s", cache->models, name);
    int result = 0;
    if (flush_to_disk(finished, err) < 0 || make_parent_folders(path, err) < 0)
        result = -1;
    else if (rename(finished, path) < 0)
        result = err_sys(err, "cannot create %s", path);
    free(path);
    return result;
}

struct hub_files cache_list_unfinished(const char *repo) {
    char *work = cache_folder("work", repo);
    struct hub_files names = work ? files_in(work) : (struct hub_files){0}, paths = {0};
    for (size_t i = 0; i < names.count; i++)
        if (path_has_suffix(names.paths[i], ".part"))
            files_add(&paths, xasprintf("%s/%s", work, names.paths[i]));
    hub_files_fini(&names);
    free(work);
    return paths;
}

void cache_set_default(const struct cache *cache, const char *name) {
    char *draft = xasprintf("%s/default", cache->work);
    FILE *file = fopen(draft, "we");
    if (file) {
        struct err err;
        bool written = fputs(name, file) >= 0;
        if (fclose(file) == 0 && written && cache_publish(cache, draft, DEFAULT_FILE, &err) < 0)
            log_debug("%s", err.text);
    }
    free(draft);
}

void cache_forget_default(const struct cache *cache, const char *name) {
    char *path = xasprintf("%s/" DEFAULT_FILE, cache->models);
    char *remembered = read_text(path, &(struct err){0});
    if (remembered && strcmp(remembered, name) == 0) unlink(path);
    free(remembered);
    free(path);
}

char *cache_get_default(const char *repo) {
    char *folder = cache_folder("models", repo);
    if (!folder) return NULL;
    struct err ignored;
    char *path = xasprintf("%s/" DEFAULT_FILE, folder), *name = read_text(path, &ignored);
    if (name && !path_has_suffix(name, ".gguf")) {
        free(name);
        name = NULL;
    }
    free(path);
    free(folder);
    return name;
}
