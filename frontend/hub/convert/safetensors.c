#include "frontend/hub/convert/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/hub/files.h"
#include "shared/util.h"

enum { MAX_TABLE_BYTES = 16 << 20 };

struct file {
    int fd;
    json_t *table;
    uint64_t data_offset, data_bytes;
};

struct safetensors {
    struct file *files;
    size_t count;
};

struct safetensors *safetensors_new(void) {
    return xcalloc(1, sizeof(struct safetensors));
}

void safetensors_free(struct safetensors *set) {
    if (!set) return;
    for (size_t i = 0; i < set->count; i++) {
        json_decref(set->files[i].table);
        close(set->files[i].fd);
    }
    free(set->files);
    free(set);
}

static int read_at(int fd, void *buffer, size_t size, uint64_t offset, struct err *err) {
    ssize_t n = pread(fd, buffer, size, (off_t)offset);
    if (n < 0) return err_sys(err, "cannot read");
    return (size_t)n < size ? err_set(err, EIO, "the file is cut short") : 0;
}

static int read_table(struct file *file, uint64_t file_bytes, struct err *err) {
    uint64_t size;
    if (read_at(file->fd, &size, sizeof size, 0, err) < 0) return -1;
    if (size > MAX_TABLE_BYTES)
        return err_set(err, EINVAL, "not a safetensors file, or its table exceeds the limit of %s",
                       format_size(MAX_TABLE_BYTES).text);
    char *text = xcalloc(size, 1);
    int result = read_at(file->fd, text, size, sizeof size, err);
    if (result == 0) file->table = json_loadb(text, size, JSON_REJECT_DUPLICATES, NULL);
    free(text);
    if (result < 0) return -1;
    if (!json_is_object(file->table))
        return err_set(err, EINVAL, "its table of tensors is damaged");
    json_object_del(file->table, "__metadata__");
    file->data_offset = sizeof size + size;
    file->data_bytes = sub_or_zero(file_bytes, file->data_offset);
    return 0;
}

int safetensors_add_file(struct safetensors *set, const char *path, struct err *err) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return err_sys(err, "cannot open it");
    set->files = xrealloc(set->files, set->count + 1, sizeof *set->files);
    set->files[set->count] = (struct file){.fd = fd};
    return read_table(&set->files[set->count++], path_size(path), err);
}

static int parse_type(const char *dtype, enum quant_type *type, struct err *err) {
    static const enum quant_type supported[] = {QUANT_BF16, QUANT_F16, QUANT_F32};
    for (size_t i = 0; i < ARRAY_SIZE(supported); i++) {
        *type = supported[i];
        if (strcmp(dtype, quant_info(*type)->name) == 0) return 0;
    }
    return err_set(err, ENOTSUP, "type '%s' is not supported (supported: BF16, F16, F32)", dtype);
}

/* Safetensors lists the slowest dimension first. */
static bool has_shape(const json_t *listed, struct tensor_shape shape) {
    uint32_t n_dims = shape_n_dims(shape);
    for (uint32_t i = 0; i < n_dims; i++)
        if ((uint64_t)json_integer_value(json_array_get(listed, n_dims - 1 - i)) != shape.dims[i])
            return false;
    return json_array_size(listed) == n_dims;
}

static int parse_entry(const struct file *file, const json_t *entry, struct tensor_shape shape,
                       struct safetensor *tensor, struct err *err) {
    if (parse_type(json_text(entry, "dtype"), &tensor->type, err) < 0) return -1;
    if (!has_shape(json_given(entry, "shape"), shape))
        return err_set(err, EINVAL,
                       "its shape is not the %" PRIu64 " rows of %" PRIu64
                       " that config.json implies",
                       shape_n_rows(shape), shape.dims[0]);
    const json_t *offsets = json_given(entry, "data_offsets");
    uint64_t start, end;
    tensor->row_bytes = quant_bytes(tensor->type, shape.dims[0]);
    if (!json_whole(json_array_get(offsets, 0), file->data_bytes, &start) ||
        !json_whole(json_array_get(offsets, 1), file->data_bytes, &end) ||
        end != start + tensor->row_bytes * shape_n_rows(shape))
        return err_set(err, EINVAL, "its data lies outside the file or has the wrong size");
    tensor->fd = file->fd;
    tensor->offset = file->data_offset + start;
    return 0;
}

int safetensors_take(struct safetensors *set, const char *name, struct tensor_shape shape,
                     struct safetensor *tensor, struct err *err) {
    for (size_t i = 0; i < set->count; i++) {
        const json_t *entry = json_object_get(set->files[i].table, name);
        if (!entry) continue;
        if (parse_entry(&set->files[i], entry, shape, tensor, err) < 0)
            return err_wrap(err, "tensor %s", name);
        json_object_del(set->files[i].table, name);
        return 0;
    }
    return err_set(err, ENOENT, "tensor %s is missing", name);
}

void safetensors_drop(struct safetensors *set, const char *suffix) {
    for (size_t i = 0; i < set->count; i++) {
        const char *name;
        json_t *entry;
        void *next;
        json_object_foreach_safe(set->files[i].table, next, name, entry) {
            if (path_has_suffix(name, suffix)) json_object_del(set->files[i].table, name);
        }
    }
}

const char *safetensors_any_left(const struct safetensors *set) {
    for (size_t i = 0; i < set->count; i++)
        if (json_object_size(set->files[i].table) > 0)
            return json_object_iter_key(json_object_iter(set->files[i].table));
    return NULL;
}

int safetensors_read_row(const struct safetensor *tensor, uint64_t row, void *bytes,
                         struct err *err) {
    return read_at(tensor->fd, bytes, tensor->row_bytes, tensor->offset + row * tensor->row_bytes,
                   err);
}
