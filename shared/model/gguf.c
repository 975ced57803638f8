#include "shared/model/gguf.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/model/gguf_sniff.h"
#include "shared/model/quant.h"
#include "shared/util.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "values are copied as they are stored");

enum {
    FIRST_PIECE_BYTES = 64 << 10,
    PIECE_GROWTH = 4, /* so the largest header takes seven reads */
    DEFAULT_ALIGNMENT = 32,
    MAX_KEY_BYTES = 65535,
    SHOWN_KEY_BYTES = 128,
};

static const struct {
    const char *name;
    size_t size; /* the least, for a string */
} types[] = {
    [GGUF_U8] = {"uint8", 1},    [GGUF_I8] = {"int8", 1},    [GGUF_U16] = {"uint16", 2},
    [GGUF_I16] = {"int16", 2},   [GGUF_U32] = {"uint32", 4}, [GGUF_I32] = {"int32", 4},
    [GGUF_F32] = {"float32", 4}, [GGUF_BOOL] = {"bool", 1},  [GGUF_STRING] = {"string", 8},
    [GGUF_ARRAY] = {"array", 0}, [GGUF_U64] = {"uint64", 8}, [GGUF_I64] = {"int64", 8},
    [GGUF_F64] = {"float64", 8},
};

/* Places are offsets, because the header moves while it grows. */
struct gguf_entry {
    struct gguf_str key; /* `data` is set once the header is whole */
    size_t key_at, value_at;
    bool is_array;
    enum gguf_type type; /* of an array's elements */
    uint64_t count;
};

struct gguf {
    uint8_t *header;
    size_t header_bytes;
    struct gguf_entry *entries; /* sorted by key */
    size_t n_entries;
    struct gguf_tensor *tensors; /* in the file's order */
    struct gguf_tensor **by_name;
    size_t n_tensors;
};

struct gguf_parser {
    struct gguf *gguf;
    gguf_read_fn *read;
    void *context;
    uint64_t file_bytes;
    size_t at, loaded;
};

/* Makes the next `size` bytes of the header available. */
static int load(struct gguf_parser *p, uint64_t size, struct err *err) {
    if (size <= p->loaded - p->at) return 0;
    if (size > p->file_bytes - p->at)
        return err_set(err, EINVAL,
                       "the file ends inside its header, after %" PRIu64
                       " bytes: it is cut short or damaged",
                       p->file_bytes);
    if (size > GGUF_MAX_HEADER_BYTES - p->at)
        return err_set(err, EFBIG, "the header is larger than the limit of %s",
                       format_size(GGUF_MAX_HEADER_BYTES).text);

    size_t end = max_u64(p->at + size, max_u64(p->loaded * PIECE_GROWTH, FIRST_PIECE_BYTES));
    end = min_u64(end, min_u64(p->file_bytes, GGUF_MAX_HEADER_BYTES));
    uint8_t *header = realloc(p->gguf->header, end);
    if (!header) return err_sys(err, "cannot hold a header of %s", format_size(end).text);
    p->gguf->header = header;
    if (p->read(p->context, header + p->loaded, p->loaded, end - p->loaded, err) < 0) return -1;
    p->loaded = end;
    return 0;
}

static int skip(struct gguf_parser *p, uint64_t size, struct err *err) {
    if (load(p, size, err) < 0) return -1;
    p->at += size;
    return 0;
}

static int take(struct gguf_parser *p, void *value, size_t size, struct err *err) {
    if (skip(p, size, err) < 0) return -1;
    memcpy(value, p->gguf->header + p->at - size, size);
    return 0;
}

static int take_count(struct gguf_parser *p, const char *what, size_t limit, size_t *count,
                      struct err *err) {
    uint64_t value;
    if (take(p, &value, sizeof value, err) < 0) return -1;
    if (value > limit)
        return err_set(err, EFBIG, "%" PRIu64 " %s are more than the limit of %zu", value, what,
                       limit);
    *count = value;
    return 0;
}

static int take_type(struct gguf_parser *p, enum gguf_type *type, struct err *err) {
    uint32_t number;
    if (take(p, &number, sizeof number, err) < 0) return -1;
    if (number >= ARRAY_SIZE(types))
        return err_set(err, EINVAL, "unknown value type %" PRIu32, number);
    *type = number;
    return 0;
}

static int parse_magic(struct gguf_parser *p, struct err *err) {
    if (p->file_bytes == 0) return err_set(err, EINVAL, "not a GGUF file: it is empty");
    if (load(p, 1, err) < 0) return -1;
    if (memcmp(p->gguf->header, "GGUF", min_u64(p->loaded, 4)) == 0) return skip(p, 4, err);
    const char *what = gguf_sniff(p->gguf->header, p->loaded);
    if (what) return err_set(err, EINVAL, "not a GGUF file: this is %s", what);
    return err_set(err, EINVAL, "not a GGUF file: it does not start with \"GGUF\"");
}

static int parse_version(struct gguf_parser *p, struct err *err) {
    uint32_t version;
    if (take(p, &version, sizeof version, err) < 0) return -1;
    if (version == 2 || version == 3) return 0;
    if (version && version << 8 == 0)
        return err_set(err, ENOTSUP, "a big-endian GGUF file; ntx reads little-endian ones");
    return err_set(err, ENOTSUP, "GGUF version %" PRIu32 " is not supported (supported: 2, 3)",
                   version);
}

static int parse_value(struct gguf_parser *p, struct gguf_entry *e, struct err *err) {
    if (take_type(p, &e->type, err) < 0) return -1;
    e->is_array = e->type == GGUF_ARRAY;
    e->count = 1;
    if (e->is_array) {
        if (take_type(p, &e->type, err) < 0 || take(p, &e->count, sizeof e->count, err) < 0)
            return -1;
        if (e->type == GGUF_ARRAY)
            return err_set(err, ENOTSUP, "arrays of arrays are not supported");
        if (e->count > GGUF_MAX_HEADER_BYTES / types[e->type].size)
            return err_set(err, EFBIG, "%" PRIu64 " elements exceed the header's limit of %s",
                           e->count, format_size(GGUF_MAX_HEADER_BYTES).text);
    }
    e->value_at = p->at;
    if (e->type != GGUF_STRING) return skip(p, e->count * types[e->type].size, err);
    for (uint64_t i = 0, size; i < e->count; i++)
        if (take(p, &size, sizeof size, err) < 0 || skip(p, size, err) < 0) return -1;
    return 0;
}

static int shown_bytes(struct gguf_str key) {
    return (int)min_u64(key.size, SHOWN_KEY_BYTES);
}

static int parse_entry(struct gguf_parser *p, struct gguf_entry *e, struct err *err) {
    if (take_count(p, "bytes in a key", MAX_KEY_BYTES, &e->key.size, err) < 0) return -1;
    if (e->key.size == 0) return err_set(err, EINVAL, "a key is empty: the header is damaged");
    e->key_at = p->at;
    if (skip(p, e->key.size, err) < 0) return -1;
    if (parse_value(p, e, err) < 0)
        return err_wrap(err, "key %.*s", shown_bytes(e->key), p->gguf->header + e->key_at);
    return 0;
}

static int measure_tensor(struct gguf_tensor *t, struct err *err) {
    const struct quant_info *info = quant_info(t->type);
    if (!info && quant_fork_name(t->type))
        return err_set(err, ENOTSUP,
                       "type %s needs a fork of llama.cpp; take a file in another (supported: %s)",
                       quant_fork_name(t->type), quant_supported_names());
    if (!info)
        return err_set(err, ENOTSUP, "unknown type %" PRIu32 " (supported: %s)", t->type,
                       quant_supported_names());
    /* No type takes over 8 bytes a weight, so sizes stay far from overflow when they are added. */
    const uint64_t max_weights = UINT64_C(1) << 56;
    uint64_t n_weights = 1;
    for (int d = 0; d < GGUF_MAX_DIMS; d++) {
        if (t->dims[d] == 0) return err_set(err, EINVAL, "dimension %d is zero", d);
        if (t->dims[d] > max_weights / n_weights) return err_set(err, EINVAL, "its size overflows");
        n_weights *= t->dims[d];
    }
    if (t->dims[0] % info->block_weights)
        return err_set(err, EINVAL,
                       "rows of %" PRIu64 " weights are not whole %s blocks of %" PRIu32,
                       t->dims[0], info->name, info->block_weights);
    t->size_bytes = n_weights / info->block_weights * info->block_bytes;
    return 0;
}

static int parse_layout(struct gguf_parser *p, struct gguf_tensor *t, struct err *err) {
    if (take(p, &t->n_dims, sizeof t->n_dims, err) < 0) return -1;
    if (t->n_dims > GGUF_MAX_DIMS)
        return err_set(err, EINVAL, "%" PRIu32 " dimensions are more than the limit of %d",
                       t->n_dims, GGUF_MAX_DIMS);
    for (int d = 0; d < GGUF_MAX_DIMS; d++) t->dims[d] = 1;
    if (take(p, t->dims, t->n_dims * sizeof *t->dims, err) < 0 ||
        take(p, &t->type, sizeof t->type, err) < 0 ||
        take(p, &t->offset, sizeof t->offset, err) < 0)
        return -1;
    return measure_tensor(t, err);
}

static int parse_tensor(struct gguf_parser *p, struct gguf_tensor *t, struct err *err) {
    size_t size;
    if (take_count(p, "bytes in a tensor's name", GGUF_MAX_NAME_BYTES, &size, err) < 0 ||
        take(p, t->name, size, err) < 0)
        return -1;
    if (size == 0 || strlen(t->name) != size)
        return err_set(err, EINVAL, "a tensor's name is empty or holds a NUL byte");
    return parse_layout(p, t, err) < 0 ? err_wrap(err, "tensor %s", t->name) : 0;
}

static int parse_header(struct gguf_parser *p, struct err *err) {
    struct gguf *g = p->gguf;
    if (parse_magic(p, err) < 0 || parse_version(p, err) < 0 ||
        take_count(p, "tensors", GGUF_MAX_TENSORS, &g->n_tensors, err) < 0 ||
        take_count(p, "keys", GGUF_MAX_KEYS, &g->n_entries, err) < 0)
        return -1;

    g->entries = xcalloc(g->n_entries, sizeof *g->entries);
    for (size_t i = 0; i < g->n_entries; i++)
        if (parse_entry(p, &g->entries[i], err) < 0) return -1;
    g->tensors = xcalloc(g->n_tensors, sizeof *g->tensors);
    for (size_t i = 0; i < g->n_tensors; i++)
        if (parse_tensor(p, &g->tensors[i], err) < 0) return -1;

    g->header_bytes = p->at;
    g->header = xrealloc(g->header, g->header_bytes, 1);
    return 0;
}

static int compare_entries(const void *left, const void *right) {
    struct gguf_str a = ((const struct gguf_entry *)left)->key,
                    b = ((const struct gguf_entry *)right)->key;
    return a.size == b.size ? memcmp(a.data, b.data, a.size) : a.size < b.size ? -1 : 1;
}

static int index_entries(struct gguf *g, struct err *err) {
    for (size_t i = 0; i < g->n_entries; i++)
        g->entries[i].key.data = (const char *)g->header + g->entries[i].key_at;
    qsort(g->entries, g->n_entries, sizeof *g->entries, compare_entries);
    for (size_t i = 1; i < g->n_entries; i++) {
        const struct gguf_entry *e = &g->entries[i];
        if (compare_entries(e - 1, e) == 0)
            return err_set(err, EINVAL, "duplicate key %.*s", shown_bytes(e->key), e->key.data);
    }
    return 0;
}

static int compare_name(const void *name, const void *tensor) {
    return strcmp(name, (*(struct gguf_tensor *const *)tensor)->name);
}

static int compare_tensors(const void *left, const void *right) {
    return compare_name((*(struct gguf_tensor *const *)left)->name, right);
}

static int index_tensors(struct gguf *g, struct err *err) {
    g->by_name = xcalloc(g->n_tensors, sizeof(struct gguf_tensor *));
    for (size_t i = 0; i < g->n_tensors; i++) g->by_name[i] = &g->tensors[i];
    qsort(g->by_name, g->n_tensors, sizeof(struct gguf_tensor *), compare_tensors);
    for (size_t i = 1; i < g->n_tensors; i++)
        if (compare_tensors(&g->by_name[i - 1], &g->by_name[i]) == 0)
            return err_set(err, EINVAL, "duplicate tensor %s", g->by_name[i]->name);
    return 0;
}

static const struct gguf_entry *find_entry(const struct gguf *g, const char *key) {
    struct gguf_entry wanted = {.key = {key, strlen(key)}};
    return bsearch(&wanted, g->entries, g->n_entries, sizeof wanted, compare_entries);
}

static bool holds(const struct gguf_entry *e, enum gguf_type type) {
    return !e->is_array && e->type == type;
}

static int wrong_type(const struct gguf_entry *e, const char *wanted, struct err *err) {
    return err_set(err, EINVAL, "key %.*s has type %s%s, but should be %s", shown_bytes(e->key),
                   e->key.data, e->is_array ? "array of " : "", types[e->type].name, wanted);
}

static int get_alignment(const struct gguf *g, uint32_t *alignment, struct err *err) {
    const struct gguf_entry *e = find_entry(g, "general.alignment");
    *alignment = DEFAULT_ALIGNMENT;
    if (!e) return 0;
    if (!holds(e, GGUF_U32)) return wrong_type(e, "uint32", err);
    memcpy(alignment, g->header + e->value_at, sizeof *alignment);
    if (*alignment == 0 || (*alignment & (*alignment - 1)))
        return err_set(err, EINVAL, "general.alignment is %" PRIu32 ", not a power of two",
                       *alignment);
    return 0;
}

/* The file counts offsets from the end of the padded header; we count them from its start. */
static int place_tensors(struct gguf *g, uint64_t file_bytes, struct err *err) {
    uint32_t alignment;
    if (get_alignment(g, &alignment, err) < 0) return -1;
    uint64_t start = round_up(g->header_bytes, alignment), end = 0;
    for (size_t i = 0; i < g->n_tensors; i++) {
        struct gguf_tensor *t = &g->tensors[i];
        if (t->offset > INT64_MAX - start - t->size_bytes)
            return err_set(err, EINVAL, "tensor %s: its offset overflows", t->name);
        if (t->offset % alignment)
            return err_set(err, EINVAL,
                           "tensor %s: offset %" PRIu64
                           " is not a multiple of the alignment, %" PRIu32,
                           t->name, t->offset, alignment);
        t->offset += start;
        if (i > 0 && t->offset > t[-1].offset && t->offset < t[-1].offset + t[-1].size_bytes)
            return err_set(
                err, EINVAL,
                "tensor %s runs into the next: the file is damaged, or its %s is that of "
                "a fork of llama.cpp",
                t[-1].name, quant_info(t[-1].type)->name);
        end = max_u64(end, t->offset + t->size_bytes);
    }
    if (end > file_bytes)
        return err_set(err, EINVAL,
                       "the file is cut short: it has %" PRIu64
                       " bytes and its tensors need %" PRIu64 "; download it again",
                       file_bytes, end);
    return 0;
}

static struct gguf *parse(struct gguf_parser p, uint64_t data_end, struct err *err) {
    p.gguf = xcalloc(1, sizeof *p.gguf);
    if (parse_header(&p, err) == 0 && index_entries(p.gguf, err) == 0 &&
        index_tensors(p.gguf, err) == 0 && place_tensors(p.gguf, data_end, err) == 0)
        return p.gguf;
    gguf_free(p.gguf);
    return NULL;
}

struct gguf *gguf_read(gguf_read_fn *read, void *context, uint64_t file_bytes, struct err *err) {
    struct gguf_parser p = {.read = read, .context = context, .file_bytes = file_bytes};
    return parse(p, file_bytes, err);
}

static int read_memory(void *context, void *buffer, uint64_t offset, size_t size, struct err *err) {
    (void)err;
    memcpy(buffer, *(const uint8_t **)context + offset, size);
    return 0;
}

struct gguf *gguf_read_header(const void *header, size_t size, struct err *err) {
    const uint8_t *bytes = header;
    struct gguf_parser p = {.read = read_memory, .context = &bytes, .file_bytes = size};
    return parse(p, UINT64_MAX, err);
}

static int read_fd(void *context, void *buffer, uint64_t offset, size_t size, struct err *err) {
    for (size_t done = 0; done < size;) {
        ssize_t n =
            pread(*(int *)context, (char *)buffer + done, size - done, (off_t)(offset + done));
        if (n == 0) return err_set(err, EIO, "the file is shorter than its size says");
        if (n < 0 && errno != EINTR) return err_sys(err, "cannot read");
        if (n > 0) done += (size_t)n;
    }
    return 0;
}

static int measure_file(int fd, uint64_t *file_bytes, struct err *err) {
    struct stat st;
    if (fstat(fd, &st) < 0) return err_sys(err, "cannot examine it");
    if (S_ISDIR(st.st_mode)) return err_set(err, EISDIR, "not a GGUF file: this is a folder");
    if (!S_ISREG(st.st_mode) && !S_ISBLK(st.st_mode))
        return err_set(err, EINVAL, "not a GGUF file: this is %s",
                       S_ISFIFO(st.st_mode) ? "a pipe (FIFO); save the model to a file first"
                                            : "a character device");
    off_t end = lseek(fd, 0, SEEK_END); /* st_size is 0 for a block device */
    if (end < 0) return err_sys(err, "cannot find its size");
    *file_bytes = (uint64_t)end;
    return 0;
}

struct gguf *gguf_read_file(const char *path, struct err *err) {
    /* Without O_NONBLOCK, opening a FIFO waits for a writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) {
        err_format_errno(err, "cannot open %s", path);
        return NULL;
    }
    uint64_t file_bytes;
    struct gguf *gguf = NULL;
    if (measure_file(fd, &file_bytes, err) == 0) gguf = gguf_read(read_fd, &fd, file_bytes, err);
    if (!gguf) err_prefix(err, "%s", path);
    close(fd);
    return gguf;
}

void gguf_free(struct gguf *gguf) {
    if (!gguf) return;
    free(gguf->by_name);
    free(gguf->tensors);
    free(gguf->entries);
    free(gguf->header);
    free(gguf);
}

const void *gguf_header(const struct gguf *gguf, size_t *size) {
    *size = gguf->header_bytes;
    return gguf->header;
}

static bool is_signed(enum gguf_type type) {
    return type == GGUF_I8 || type == GGUF_I16 || type == GGUF_I32 || type == GGUF_I64;
}

static bool is_unsigned(enum gguf_type type) {
    return type == GGUF_U8 || type == GGUF_U16 || type == GGUF_U32 || type == GGUF_U64;
}

int gguf_get_u32(const struct gguf *gguf, const char *key, uint32_t *value, struct err *err) {
    const struct gguf_entry *e = find_entry(gguf, key);
    if (!e) return 0;
    if (e->is_array || !(is_signed(e->type) || is_unsigned(e->type)))
        return wrong_type(e, "an integer", err);
    uint64_t bits = 0;
    size_t size = types[e->type].size;
    memcpy(&bits, gguf->header + e->value_at, size);
    if (is_signed(e->type) && bits >> (8 * size - 1))
        return err_set(err, ERANGE, "key %s is negative", key);
    if (bits > UINT32_MAX)
        return err_set(err, ERANGE, "key %s is %" PRIu64 ", which is too large", key, bits);
    *value = (uint32_t)bits;
    return 1;
}

int gguf_get_f32(const struct gguf *gguf, const char *key, float *value, struct err *err) {
    const struct gguf_entry *e = find_entry(gguf, key);
    if (!e) return 0;
    if (holds(e, GGUF_F32)) {
        memcpy(value, gguf->header + e->value_at, sizeof *value);
    } else if (holds(e, GGUF_F64)) {
        double wide;
        memcpy(&wide, gguf->header + e->value_at, sizeof wide);
        *value = (float)wide;
    } else {
        uint32_t whole = 0;
        if (gguf_get_u32(gguf, key, &whole, err) < 0) return wrong_type(e, "float32", err);
        *value = (float)whole;
    }
    return 1;
}

int gguf_get_bool(const struct gguf *gguf, const char *key, bool *value, struct err *err) {
    const struct gguf_entry *e = find_entry(gguf, key);
    if (!e) return 0;
    if (!holds(e, GGUF_BOOL)) return wrong_type(e, "bool", err);
    *value = gguf->header[e->value_at] != 0;
    return 1;
}

int gguf_get_str(const struct gguf *gguf, const char *key, struct gguf_str *value,
                 struct err *err) {
    const struct gguf_entry *e = find_entry(gguf, key);
    if (!e) return 0;
    if (!holds(e, GGUF_STRING)) return wrong_type(e, "string", err);
    *value = gguf_next_str(&(struct gguf_array){1, gguf->header + e->value_at});
    return 1;
}

int gguf_get_array(const struct gguf *gguf, const char *key, enum gguf_type element,
                   struct gguf_array *value, struct err *err) {
    const struct gguf_entry *e = find_entry(gguf, key);
    if (!e) return 0;
    if (!e->is_array || e->type != element) {
        char *wanted = xasprintf("array of %s", types[element].name);
        wrong_type(e, wanted, err);
        free(wanted);
        return -1;
    }
    *value = (struct gguf_array){e->count, gguf->header + e->value_at};
    return 1;
}

struct gguf_str gguf_next_str(struct gguf_array *rest) {
    if (rest->count == 0) return (struct gguf_str){"", 0};
    uint64_t size;
    memcpy(&size, rest->data, sizeof size);
    struct gguf_str str = {(const char *)rest->data + sizeof size, size};
    rest->data += sizeof size + size;
    rest->count--;
    return str;
}

bool gguf_str_is(struct gguf_str str, const char *text) {
    return str.size == strlen(text) && (str.size == 0 || memcmp(str.data, text, str.size) == 0);
}

const struct gguf_tensor *gguf_tensors(const struct gguf *gguf, size_t *count) {
    *count = gguf->n_tensors;
    return gguf->tensors;
}

const struct gguf_tensor *gguf_find_tensor(const struct gguf *gguf, const char *name) {
    struct gguf_tensor **found =
        bsearch(name, gguf->by_name, gguf->n_tensors, sizeof(struct gguf_tensor *), compare_name);
    return found ? *found : NULL;
}
