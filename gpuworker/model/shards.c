#include "gpuworker/model/shards.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

struct shard {
    struct gguf *gguf;
    bool *is_taken; /* for each of its tensors */
};

struct shards {
    uint32_t first_source, count;
    struct shard shard[];
};

static int check_position(const struct gguf *gguf, uint32_t index, uint32_t count,
                          struct err *err) {
    uint32_t own_index = 0, own_count = 1;
    if (gguf_get_u32(gguf, "split.no", &own_index, err) < 0 ||
        gguf_get_u32(gguf, "split.count", &own_count, err) < 0)
        return -1;
    if (own_count == 0) own_count = 1; /* as llama-gguf-split leaves a merged file */
    if (own_index == index && own_count == count) return 0;
    return err_set(err, EINVAL,
                   "it is shard %u of %u, but was found as %u of %u; a split model's files must "
                   "keep their names, such as NAME-00001-of-%05u.gguf",
                   own_index + 1, own_count, index + 1, count, own_count);
}

static int add_shard(struct shards *shards, struct reader *reader, uint32_t count,
                     struct err *err) {
    struct gguf *gguf = reader_read_gguf(reader, shards->first_source + shards->count, err);
    if (!gguf) return -1;

    size_t n_tensors;
    const struct gguf_tensor *tensors = gguf_tensors(gguf, &n_tensors);
    int result = check_position(gguf, shards->count, count, err);
    for (size_t i = 0; result == 0 && i < n_tensors; i++)
        if (shards_find(shards, tensors[i].name))
            result = err_set(err, EINVAL, "tensor %s is in an earlier shard too", tensors[i].name);
    shards->shard[shards->count++] = (struct shard){gguf, xcalloc(n_tensors, sizeof(bool))};
    return result;
}

struct shards *shards_read(struct io_client *io, uint32_t first, uint32_t count, struct err *err) {
    uint32_t n_sources;
    const struct io_source *sources = io_sources(io, &n_sources) + first;
    struct shards *shards = xcalloc(1, sizeof *shards + count * sizeof *shards->shard);
    shards->first_source = first;
    struct reader *reader = reader_new(io, err);
    int result = reader ? 0 : -1;
    for (uint32_t i = 0; result == 0 && i < count; i++)
        if (add_shard(shards, reader, count, err) < 0)
            result = err_wrap(err, "%s", sources[i].name);
    reader_free(reader);
    if (result == 0) return shards;
    shards_free(shards);
    return NULL;
}

void shards_free(struct shards *shards) {
    if (!shards) return;
    for (uint32_t i = 0; i < shards->count; i++) {
        gguf_free(shards->shard[i].gguf);
        free(shards->shard[i].is_taken);
    }
    free(shards);
}

const struct gguf *shards_metadata(const struct shards *shards) {
    return shards->shard[0].gguf;
}

static const struct gguf_tensor *locate(const struct shards *shards, const char *name,
                                        uint32_t *index) {
    for (*index = 0; *index < shards->count; ++*index) {
        const struct gguf_tensor *found = gguf_find_tensor(shards->shard[*index].gguf, name);
        if (found) return found;
    }
    return NULL;
}

const struct gguf_tensor *shards_find(const struct shards *shards, const char *name) {
    uint32_t index;
    return locate(shards, name, &index);
}

struct shape_text {
    char text[GGUF_MAX_DIMS * sizeof " x 18446744073709551615"];
};

static struct shape_text format_shape(const uint64_t *dims) {
    struct shape_text shape;
    int n_dims = GGUF_MAX_DIMS;
    while (n_dims > 2 && dims[n_dims - 1] == 1) n_dims--;
    for (int i = 0, at = 0; i < n_dims; i++)
        at += snprintf(shape.text + at, sizeof shape.text - (size_t)at, "%s%" PRIu64,
                       i ? " x " : "", dims[i]);
    return shape;
}

static int take(struct shards *shards, const char *name, uint32_t n_cols, uint32_t n_rows,
                uint32_t count, struct tensor *tensor, struct err *err) {
    uint32_t index;
    const struct gguf_tensor *found = locate(shards, name, &index);
    if (!found) return err_set(err, ENOENT, "tensor %s is missing", name);

    const uint64_t dims[GGUF_MAX_DIMS] = {n_cols, n_rows, count, 1};
    if (memcmp(found->dims, dims, sizeof dims) != 0)
        return err_set(err, EINVAL, "tensor %s has shape %s, but the metadata calls for %s", name,
                       format_shape(found->dims).text, format_shape(dims).text);

    size_t n_tensors;
    struct shard *shard = &shards->shard[index];
    shard->is_taken[found - gguf_tensors(shard->gguf, &n_tensors)] = true;
    struct io_extent first = {shards->first_source + index, found->offset,
                              found->size_bytes / count};
    *tensor = (struct tensor){found->type, n_cols, n_rows, first, NULL};
    return 0;
}

int shards_take(struct shards *shards, const char *name, uint32_t n_cols, uint32_t n_rows,
                uint32_t count, struct tensor *tensor, struct err *err) {
    const struct gguf_tensor *found = shards_find(shards, name);
    if (found && !quant_info(found->type)->decode_block)
        return err_set(err, ENOTSUP,
                       "tensor %s has type %s, which is not supported (supported: %s)", name,
                       quant_info(found->type)->name, quant_supported_names());
    return take(shards, name, n_cols, n_rows, count, tensor, err);
}

int shards_take_indices(struct shards *shards, const char *name, uint32_t n_cols, uint32_t n_rows,
                        struct tensor *tensor, struct err *err) {
    const struct gguf_tensor *found = shards_find(shards, name);
    if (found && strcmp(quant_info(found->type)->name, "I32") != 0)
        return err_set(err, EINVAL, "tensor %s has type %s, and not I32", name,
                       quant_info(found->type)->name);
    if (take(shards, name, n_cols, n_rows, 1, tensor, err) < 0) return -1;
    tensor->type = QUANT_F32;
    return 0;
}

/* Counts the tensors that fit the pattern, and if `takes`, marks them. */
static size_t match(const struct shards *shards, const char *pattern, bool takes) {
    size_t count = 0, n_tensors;
    for (const struct shard *shard = shards->shard; shard < shards->shard + shards->count;
         shard++) {
        const struct gguf_tensor *tensors = gguf_tensors(shard->gguf, &n_tensors);
        for (size_t i = 0; i < n_tensors; i++) {
            bool fits = fnmatch(pattern, tensors[i].name, 0) == 0;
            count += fits;
            shard->is_taken[i] |= fits && takes;
        }
    }
    return count;
}

bool shards_has(const struct shards *shards, const char *pattern) {
    return match(shards, pattern, false) > 0;
}

void shards_ignore(struct shards *shards, const char *pattern) {
    match(shards, pattern, true);
}

const char *shards_untaken(const struct shards *shards) {
    for (const struct shard *shard = shards->shard; shard < shards->shard + shards->count;
         shard++) {
        size_t n_tensors;
        const struct gguf_tensor *tensors = gguf_tensors(shard->gguf, &n_tensors);
        for (size_t i = 0; i < n_tensors; i++)
            if (!shard->is_taken[i]) return tensors[i].name;
    }
    return NULL;
}
