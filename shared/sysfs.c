#include "shared/sysfs.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

char *sysfs_read(const char *folder, const char *name) {
    char *path = xasprintf("%s/%s", folder, name), *text = NULL;
    FILE *file = fopen(path, "re");
    free(path);
    bool has_text = file && getdelim(&text, &(size_t){0}, '\0', file) > 0;
    if (file) fclose(file);
    if (has_text) return text;
    free(text);
    return xstrdup("");
}

const char *sysfs_after(const char *text, const char *key) {
    while (strncmp(text, key, strlen(key)) != 0) {
        text = strchr(text, '\n');
        if (!text) return "";
        text++;
    }
    return text + strlen(key);
}

uint64_t sysfs_number(const char *folder, const char *name, const char *key, uint64_t otherwise) {
    char *text = sysfs_read(folder, name);
    const char *value = sysfs_after(text, key);
    value += strspn(value, " \t");
    uint64_t number = isdigit((unsigned char)*value) ? strtoull(value, NULL, 10) : otherwise;
    free(text);
    return number;
}

/* Cgroups */

struct hierarchy {
    const char *root, *file_system;
    const char *controller; /* as /proc/self/cgroup names it, which for version 2 is "" */
    uint64_t (*measure)(const char *folder);
};

/* Uses up the comma-separated `list`. */
static bool is_listed(char *list, const char *word) {
    for (const char *item; (item = strsep(&list, ","));)
        if (strcmp(item, word) == 0) return true;
    return false;
}

/* This process's group, from lines of ID:CONTROLLERS:PATH, or NULL. The caller frees it. */
static char *find_group(const struct hierarchy *hierarchy) {
    char *text = sysfs_read(hierarchy->root, "proc/self/cgroup"), *group = NULL;
    for (char *lines = text, *line; !group && (line = strsep(&lines, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (line && is_listed(controllers, hierarchy->controller)) group = xstrdup(line);
    }
    free(text);
    return group;
}

/* From `group` up to the top of the mount at `point`. */
static uint64_t least_in_ancestry(const struct hierarchy *hierarchy, const char *point,
                                  const char *group) {
    char *folder = xasprintf("%s%s%s", hierarchy->root, point, group);
    char *below_top = folder + strlen(hierarchy->root) + strlen(point);
    uint64_t least = hierarchy->measure(folder);
    for (char *slash; (slash = strrchr(below_top, '/'));) {
        *slash = '\0';
        least = min_u64(least, hierarchy->measure(folder));
    }
    free(folder);
    return least;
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
static uint64_t least_in_mount(const struct hierarchy *hierarchy, char *line, const char *group) {
    char *rest = strstr(line, " - ");
    if (!rest) return UINT64_MAX;
    rest += strlen(" - ");
    const char *type = strsep(&rest, " ");
    strsep(&rest, " ");
    if (!rest || strcmp(type, hierarchy->file_system) != 0) return UINT64_MAX;
    if (*hierarchy->controller && !is_listed(rest, hierarchy->controller)) return UINT64_MAX;

    for (int i = 0; i < 3; i++) strsep(&line, " ");
    char *top = strsep(&line, " ");
    char *point = strsep(&line, " ");
    if (!point) return UINT64_MAX;
    size_t n_shared = strcmp(unescape(top), "/") == 0 ? 0 : strlen(top);
    if (strncmp(group, top, n_shared) != 0 || (group[n_shared] && group[n_shared] != '/'))
        return UINT64_MAX;
    return least_in_ancestry(hierarchy, unescape(point), group + n_shared);
}

static uint64_t least_in_hierarchy(const struct hierarchy *hierarchy) {
    char *group = find_group(hierarchy);
    if (!group) return UINT64_MAX;
    char *mounts = sysfs_read(hierarchy->root, "proc/self/mountinfo");
    uint64_t least = UINT64_MAX;
    for (char *lines = mounts, *line; (line = strsep(&lines, "\n"));)
        least = min_u64(least, least_in_mount(hierarchy, line, group));
    free(mounts);
    free(group);
    return least;
}

uint64_t sysfs_least_in_cgroups(const char *root, const char *controller,
                                uint64_t (*measure)(const char *folder)) {
    return min_u64(least_in_hierarchy(&(struct hierarchy){root, "cgroup2", "", measure}),
                   least_in_hierarchy(&(struct hierarchy){root, "cgroup", controller, measure}));
}
