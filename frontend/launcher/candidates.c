#include "frontend/launcher/candidates.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "frontend/hub/catalog.h"
#include "frontend/hub/files.h"
#include "frontend/hub/ollama.h"
#include "frontend/hub/shards.h"
#include "frontend/hub/variant.h"
#include "shared/draft/fit.h"
#include "shared/log.h"
#include "shared/util.h"

/* A header of a large vocabulary takes 10 to 20 ms to read, so files are sifted by their size, and
 * the smallest are read until so many bytes of headers have been. */
#define MOST_FILE_BYTES (2 * GIB) /* a 3B model at 4 bits */
#define MOST_HEADER_BYTES (64 * MIB)

struct candidate {
    const char *path;
    struct stat file;
};

static void add_neighbours(struct hub_files *paths, const char *model_path) {
    char *folder = xasprintf("%.*s", (int)(path_base(model_path) - model_path), model_path);
    struct hub_files names = files_in(folder);
    for (size_t i = 0; i < names.count; i++)
        if (variant_is_model(names.paths[i]))
            files_add(paths, xasprintf("%s%s", folder, names.paths[i]));
    hub_files_fini(&names);
    free(folder);
}

static struct hub_files list_local(const struct hub_files *model) {
    struct hub_files paths = {0};
    if (!model->are_stubs) add_neighbours(&paths, model->paths[0]);
    struct catalog catalog;
    catalog_init_unchecked(&catalog);
    for (size_t i = 0; i < catalog.count; i++) files_add(&paths, xstrdup(catalog.entries[i].path));
    catalog_fini(&catalog);
    ollama_add_weights(&paths);
    return paths;
}

/* Two names of one file compare equal. */
static int compare_candidates(const void *left, const void *right) {
    const struct stat *a = &((const struct candidate *)left)->file;
    const struct stat *b = &((const struct candidate *)right)->file;
    if (a->st_size != b->st_size) return a->st_size < b->st_size ? -1 : 1;
    if (a->st_dev != b->st_dev) return a->st_dev < b->st_dev ? -1 : 1;
    return (a->st_ino > b->st_ino) - (a->st_ino < b->st_ino);
}

/* Fills `small`, the smallest first, and returns their number. */
static size_t sift(const struct hub_files *paths, const struct hub_files *model,
                   struct candidate *small) {
    uint64_t model_bytes = 0;
    for (size_t i = 0; i < model->count; i++) model_bytes += path_size(model->paths[i]);
    uint64_t most_bytes = min_u64(model_bytes / DRAFT_SIZE_DIVISOR, MOST_FILE_BYTES);
    size_t count = 0;
    for (size_t i = 0; i < paths->count; i++) {
        struct candidate each = {.path = paths->paths[i]};
        if (shards_parse_name(each.path).count == 1 && stat(each.path, &each.file) == 0 &&
            S_ISREG(each.file.st_mode) && (uint64_t)each.file.st_size <= most_bytes)
            small[count++] = each;
    }
    qsort(small, count, sizeof *small, compare_candidates);
    return count;
}

/* An embedding model or a reranker may have its family's shapes and vocabulary. Only the key that
 * says how it pools its output tells that it predicts no text. */
static int check_kind(const struct gguf *header, struct err *err) {
    struct gguf_str name = {"", 0};
    uint32_t pooling = 0;
    char key[128];
    if (gguf_get_str(header, "general.architecture", &name, err) < 0) return -1;
    snprintf(key, sizeof key, "%.*s.pooling_type", (int)min_u64(name.size, 64), name.data);
    if (gguf_get_u32(header, key, &pooling, err) < 0) return -1;
    if (pooling) return err_set(err, EINVAL, "it is for embeddings");
    return gguf_find_tensor(header, "token_embd.weight") ? 0
                                                         : err_set(err, EINVAL, "it is no model");
}

/* Some downloaders give a file its whole size at once, and a file that changes under the ioserver
 * ends the run. Linux refuses its owner a read lease while anyone has it open for writing. */
static bool is_being_written(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return false;
    fcntl(fd, F_SETSIG, SIGURG); /* which is ignored, should a writer come while we hold one */
    bool is_refused = fcntl(fd, F_SETLEASE, F_RDLCK) < 0 && errno == EAGAIN;
    close(fd);
    return is_refused;
}

static bool is_suitable(const struct gguf *target, const char *path, uint64_t *read_bytes) {
    struct err err;
    struct gguf *header = gguf_read_file(path, &err);
    size_t header_bytes = 0;
    if (header) gguf_header(header, &header_bytes);
    *read_bytes += header_bytes;
    bool fits = header && check_kind(header, &err) == 0 &&
                draft_check_vocabulary(target, header, &err) == 0;
    if (!fits) log_debug("%s cannot draft: %s", path, err.text);
    gguf_free(header);
    return fits && !is_being_written(path);
}

struct hub_files candidates_find(const struct hub_files *model, size_t max_count) {
    struct hub_files paths = list_local(model), found = {0};
    struct candidate *small = xcalloc(paths.count, sizeof *small);
    size_t n_small = sift(&paths, model, small);
    struct gguf *target = n_small ? gguf_read_file(model->paths[0], &(struct err){0}) : NULL;
    uint64_t read_bytes = 0;
    for (size_t i = 0; target && i < n_small && read_bytes < MOST_HEADER_BYTES &&
                       found.count < min_u64(max_count, DRAFT_MAX_CANDIDATES);
         i++) {
        bool is_repeat = i > 0 && compare_candidates(&small[i - 1], &small[i]) == 0;
        if (!is_repeat && is_suitable(target, small[i].path, &read_bytes))
            files_add(&found, xstrdup(small[i].path));
    }
    gguf_free(target);
    free(small);
    hub_files_fini(&paths);
    return found;
}
