#include "frontend/hub/shards.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/hub/files.h"
#include "shared/model/gguf.h"
#include "shared/util.h"

enum { DIGITS = 5, NUMBER_AT = 1, COUNT_AT = 10, PATTERN_BYTES = COUNT_AT + DIGITS };

struct split {
    uint32_t index, count;
};

static unsigned parse_digits(const char *text) {
    return strspn(text, "0123456789") == DIGITS ? (unsigned)strtoul(text, NULL, 10) : 0;
}

struct shard_name shards_parse_name(const char *path) {
    struct shard_name name = {.number = 1, .count = 1};
    for (const char *at = strchr(path_base(path), '-'); at; at = strchr(at + 1, '-')) {
        unsigned number = parse_digits(at + NUMBER_AT);
        if (number == 0 || strncmp(at + NUMBER_AT + DIGITS, "-of-", 4) != 0) continue;
        unsigned count = parse_digits(at + COUNT_AT);
        if (number <= count) name = (struct shard_name){number, count, at};
    }
    return name;
}

char *shards_sibling(const char *path, unsigned number) {
    struct shard_name name = shards_parse_name(path);
    if (!name.pattern) return xstrdup(path);
    return xasprintf("%.*s-%05u-of-%05u%s", (int)(name.pattern - path), path, number, name.count,
                     name.pattern + PATTERN_BYTES);
}

static int read_split(const char *path, struct split *split, struct err *err) {
    struct gguf *gguf = gguf_read_file(path, err);
    if (!gguf) return -1;
    int result = 0;
    *split = (struct split){.index = 0, .count = 1};
    if (gguf_get_u32(gguf, "split.no", &split->index, err) < 0 ||
        gguf_get_u32(gguf, "split.count", &split->count, err) < 0)
        result = err_wrap(err, "%s", path);
    gguf_free(gguf);
    return result;
}

static int check_shard(const char *path, struct split expected, struct err *err) {
    struct split split;
    if (read_split(path, &split, err) < 0) {
        if (err->code != ENOENT) return -1;
        return err_set(err, ENOENT, "%s is missing: it is shard %" PRIu32 " of %" PRIu32, path,
                       expected.index + 1, expected.count);
    }
    if (split.index != expected.index || split.count != expected.count)
        return err_set(err, EINVAL, "%s is misnamed: it holds shard %" PRIu32 " of %" PRIu32, path,
                       split.index + 1, split.count);
    return 0;
}

static int add_shards(const char *path, struct split split, struct hub_files *files,
                      struct err *err) {
    if (split.count > GGUF_MAX_SHARDS)
        return err_set(err, EFBIG, "%s: %" PRIu32 " shards are more than the limit of %d", path,
                       split.count, GGUF_MAX_SHARDS);
    if (shards_parse_name(path).count != split.count)
        return err_set(err, EINVAL,
                       "%s is one shard of a split model: to find the others, its name must hold "
                       "-%05" PRIu32 "-of-%05" PRIu32,
                       path, split.index + 1, split.count);
    for (split.index = 0; split.index < split.count; split.index++) {
        files_add(files, shards_sibling(path, split.index + 1));
        if (check_shard(files->paths[split.index], split, err) < 0) return -1;
    }
    return 0;
}

int shards_find(const char *path, struct hub_files *files, struct err *err) {
    *files = (struct hub_files){0};
    struct split split;
    if (read_split(path, &split, err) < 0) return -1;
    if (split.count <= 1) { /* merging shards leaves a count of 0 */
        files_add(files, path_absolute(path));
        return 0;
    }
    /* A link may have a plain name and lead to a shard, or a shard's name and lead to a blob. */
    char *named = shards_parse_name(path).pattern ? NULL : realpath(path, NULL);
    if (!named) named = path_absolute(path);
    int result = add_shards(named, split, files, err);
    if (result < 0) hub_files_fini(files);
    free(named);
    return result;
}

void shards_name(const char *path, struct hub_files *files) {
    char *named = path_absolute(path);
    for (unsigned number = 1; number <= shards_parse_name(named).count; number++)
        files_add(files, shards_sibling(named, number));
    free(named);
}
