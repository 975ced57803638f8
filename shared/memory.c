#include "shared/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shared/util.h"

/* What each version of cgroups calls things. Shared memory is on neither list of file pages. */
struct dialect {
    const char *file_system;
    const char *controller; /* as /proc/self/cgroup and the mount's options name it */
    const char *usage;
    struct {
        const char *file, *key;
    } limits[2];
    const char *file_pages[2]; /* keys in memory.stat */
};

static const struct dialect dialects[] = {
    /* Above memory.high nothing is killed, but memory that cannot be reclaimed is stalled. */
    {"cgroup2",
     "",
     "memory.current",
     {{"memory.max", ""}, {"memory.high", ""}},
     {"active_file ", "inactive_file "}},
    /* The hierarchical limit covers groups above those that a container can see. */
    {"cgroup",
     "memory",
     "memory.usage_in_bytes",
     {{"memory.limit_in_bytes", ""}, {"memory.stat", "hierarchical_memory_limit "}},
     {"total_active_file ", "total_inactive_file "}},
};

struct lines {
    FILE *file;
    char *line;
    size_t capacity;
};

/* A file that cannot be opened has no lines. */
static struct lines lines_open(const char *dir, const char *name) {
    char *path = xasprintf("%s/%s", dir, name);
    struct lines lines = {.file = fopen(path, "re")};
    free(path);
    return lines;
}

static char *lines_next(struct lines *lines) {
    if (!lines->file || getline(&lines->line, &lines->capacity, lines->file) < 0) return NULL;
    lines->line[strcspn(lines->line, "\n")] = '\0';
    return lines->line;
}

static void lines_close(struct lines *lines) {
    if (lines->file) fclose(lines->file);
    free(lines->line);
}

/* The number on the first line that starts with `key`. "max" is no number. */
static uint64_t read_number(const char *dir, const char *name, const char *key,
                            uint64_t otherwise) {
    struct lines lines = lines_open(dir, name);
    const char *line;
    while ((line = lines_next(&lines)) && strncmp(line, key, strlen(key)) != 0) continue;
    uint64_t number = otherwise;
    if (line) {
        char *end;
        uint64_t found = strtoull(line + strlen(key), &end, 10);
        if (end > line + strlen(key)) number = found;
    }
    lines_close(&lines);
    return number;
}

/* Uses up the comma-separated `list`. */
static bool is_listed(char *list, const char *word) {
    for (const char *item; (item = strsep(&list, ","));)
        if (strcmp(item, word) == 0) return true;
    return false;
}

/* This process's group, from lines of ID:CONTROLLERS:PATH, or NULL. The caller frees it. */
static char *find_group(const char *root, const struct dialect *dialect) {
    struct lines lines = lines_open(root, "proc/self/cgroup");
    char *group = NULL;
    for (char *rest; !group && (rest = lines_next(&lines));) {
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (rest && is_listed(controllers, dialect->controller)) group = xstrdup(rest);
    }
    lines_close(&lines);
    return group;
}

static uint64_t room_in_group(const char *dir, const struct dialect *dialect) {
    uint64_t limit = UINT64_MAX;
    for (size_t i = 0; i < ARRAY_SIZE(dialect->limits); i++)
        limit = min_u64(limit,
                        read_number(dir, dialect->limits[i].file, dialect->limits[i].key, limit));
    if (limit == UINT64_MAX) return limit;
    uint64_t used = read_number(dir, dialect->usage, "", 0);
    for (size_t i = 0; i < ARRAY_SIZE(dialect->file_pages); i++)
        used = sub_or_zero(used, read_number(dir, "memory.stat", dialect->file_pages[i], 0));
    return sub_or_zero(limit, used);
}

/* The least room from `group` up to the top of the mount at `point`. */
static uint64_t room_in_ancestry(const char *root, const char *point, const char *group,
                                 const struct dialect *dialect) {
    char *dir = xasprintf("%s%s%s", root, point, group);
    char *below_top = dir + strlen(root) + strlen(point);
    uint64_t room = room_in_group(dir, dialect);
    for (char *slash; (slash = strrchr(below_top, '/'));) {
        *slash = '\0';
        room = min_u64(room, room_in_group(dir, dialect));
    }
    free(dir);
    return room;
}

/* mountinfo writes a space, a tab, a newline or a backslash as three octal digits. */
static char *unescape(char *text) {
    char *to = text;
    for (const char *from = text; *from; to++) {
        bool is_escape = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;
        *to =
            (char)(is_escape ? (from[1] - '0') * 64 + (from[2] - '0') * 8 + from[3] - '0' : *from);
        from += is_escape ? 4 : 1;
    }
    *to = '\0';
    return text;
}

/* `line` is "ID PARENT DEVICE TOP POINT OPTIONS... - TYPE SOURCE OPTIONS", as in proc(5). In a
 * container, the mount's top is often the container's own group. */
static uint64_t room_in_mount(const char *root, char *line, const char *group,
                              const struct dialect *dialect) {
    char *rest = strstr(line, " - ");
    if (!rest) return UINT64_MAX;
    rest += strlen(" - ");
    const char *type = strsep(&rest, " ");
    strsep(&rest, " ");
    if (!rest || strcmp(type, dialect->file_system) != 0) return UINT64_MAX;
    if (*dialect->controller && !is_listed(rest, dialect->controller)) return UINT64_MAX;

    for (int i = 0; i < 3; i++) strsep(&line, " ");
    char *top = strsep(&line, " ");
    char *point = strsep(&line, " ");
    if (!point) return UINT64_MAX;
    size_t n_shared = strcmp(unescape(top), "/") == 0 ? 0 : strlen(top);
    if (strncmp(group, top, n_shared) != 0 || (group[n_shared] && group[n_shared] != '/'))
        return UINT64_MAX;
    return room_in_ancestry(root, unescape(point), group + n_shared, dialect);
}

static uint64_t room_in_cgroups(const char *root, const struct dialect *dialect) {
    char *group = find_group(root, dialect);
    if (!group) return UINT64_MAX;
    uint64_t room = UINT64_MAX;
    struct lines lines = lines_open(root, "proc/self/mountinfo");
    for (char *line; (line = lines_next(&lines));)
        room = min_u64(room, room_in_mount(root, line, group, dialect));
    lines_close(&lines);
    free(group);
    return room;
}

struct memory_room memory_room(const char *root) {
    uint64_t free_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)getpagesize() / KIB;
    struct memory_room room = {read_number(root, "proc/meminfo", "MemAvailable:", free_kib) * KIB,
                               false};
    for (size_t i = 0; i < ARRAY_SIZE(dialects); i++) {
        uint64_t size_bytes = room_in_cgroups(root, &dialects[i]);
        if (size_bytes < room.size_bytes) room = (struct memory_room){size_bytes, true};
    }
    return room;
}
