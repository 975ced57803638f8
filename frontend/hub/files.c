#include "frontend/hub/files.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/util.h"

void files_add(struct hub_files *files, char *path) {
    if (!path) return;
    files->paths = xrealloc(files->paths, files->count + 1, sizeof *files->paths);
    files->paths[files->count++] = path;
}

void hub_files_fini(struct hub_files *files) {
    for (size_t i = 0; files->are_stubs && i < files->count; i++) unlink(files->paths[i]);
    free(files->manifest);
    for (size_t i = 0; i < files->count; i++) free(files->paths[i]);
    free(files->paths);
    *files = (struct hub_files){0};
}

struct hub_files files_in(const char *folder) {
    struct hub_files names = {0};
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.') files_add(&names, xstrdup(entries[i]->d_name));
        free(entries[i]);
    }
    free(entries);
    return names;
}

bool path_has_suffix(const char *path, const char *suffix) {
    size_t size = strlen(path), suffix_size = strlen(suffix);
    return size >= suffix_size && strcasecmp(path + size - suffix_size, suffix) == 0;
}

const char *path_base(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *path_absolute(const char *path) {
    char *here = path[0] == '/' ? NULL : getcwd(NULL, 0);
    char *absolute = here ? xasprintf("%s/%s", here, path) : xstrdup(path);
    free(here);
    return absolute;
}

bool path_is_folder(const char *path) {
    struct stat st;
    return stat(path, &st) == 0 && S_ISDIR(st.st_mode);
}

bool path_is_file(const char *path) {
    struct stat st;
    return stat(path, &st) == 0 && S_ISREG(st.st_mode);
}

uint64_t path_size(const char *path) {
    struct stat st;
    return stat(path, &st) == 0 ? (uint64_t)st.st_size : 0;
}

char *path_from_env(const char *variable, const char *below) {
    const char *value = getenv(variable);
    if (!value || !*value) return NULL;
    bool is_in_home = value[0] == '~' && (!value[1] || value[1] == '/') && getenv("HOME");
    char *expanded = xasprintf("%s%s", is_in_home ? getenv("HOME") : "", value + is_in_home);
    char *folder = path_absolute(expanded);
    free(expanded);
    for (size_t end = strlen(folder); end > 1 && folder[end - 1] == '/';) folder[--end] = '\0';
    char *path = xasprintf("%s%s%s", folder, *below ? "/" : "", below);
    free(folder);
    return path;
}

char *path_in_user_cache(const char *below) {
    char *path = path_from_env("XDG_CACHE_HOME", below);
    if (path) return path;
    char *below_home = xasprintf(".cache/%s", below);
    path = path_from_env("HOME", below_home);
    free(below_home);
    return path;
}

bool env_is_true(const char *variable) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = getenv(variable);
    for (size_t i = 0; value && i < ARRAY_SIZE(words); i++)
        if (strcasecmp(value, words[i]) == 0) return true;
    return false;
}

bool path_is_contained(const char *name) {
    for (const char *c = name; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f || *c == '\\') return false;
    for (const char *part = name; part - name < PATH_MAX / 4;) {
        size_t size = strcspn(part, "/");
        if (size == 0 || size > NAME_MAX || part[0] == '.') return false;
        if (part[size] == '\0') return true;
        part += size + 1;
    }
    return false;
}

int make_parent_folders(const char *path, struct err *err) {
    char *folder = xstrdup(path);
    int result = 0;
    for (char *end = strchr(folder + 1, '/'); end && result == 0; end = strchr(end + 1, '/')) {
        *end = '\0';
        if (mkdir(folder, 0777) < 0 && errno != EEXIST)
            result = err_sys(err, "cannot create %s", folder);
        *end = '/';
    }
    free(folder);
    return result;
}

static FILE *open_text(const char *path, size_t *size, struct err *err) {
    struct stat st;
    FILE *file = NULL;
    if (stat(path, &st) < 0) {
        err_format_errno(err, "cannot open it");
    } else if (!S_ISREG(st.st_mode)) {
        err_format(err, EINVAL, "it is not a regular file");
    } else if (st.st_size > TEXT_MAX_BYTES) {
        err_format(err, EFBIG, "it exceeds the limit of %s", format_size(TEXT_MAX_BYTES).text);
    } else {
        *size = (size_t)st.st_size;
        file = fopen(path, "rbe");
        if (!file) err_format_errno(err, "cannot open it");
    }
    return file;
}

char *read_text(const char *path, struct err *err) {
    size_t size;
    FILE *file = open_text(path, &size, err);
    if (!file) return NULL;
    char *text = xcalloc(size + 1, 1);
    if (fread(text, 1, size, file) != size) {
        err_format(err, EIO, "cannot read all of it");
        free(text);
        text = NULL;
    }
    fclose(file);
    return text;
}

json_t *read_json(const char *path, struct err *err) {
    char *text = read_text(path, err);
    if (!text) return NULL;
    json_error_t error;
    json_t *json = json_loads(text, JSON_DECODE_INT_AS_REAL, &error);
    if (!json) err_format(err, EINVAL, "not valid JSON: line %d: %s", error.line, error.text);
    free(text);
    return json;
}

const char *json_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

bool json_text_is(const json_t *object, const char *key, const char *text) {
    return strcmp(json_text(object, key), text) == 0;
}

bool json_whole(const json_t *json, uint64_t most, uint64_t *value) {
    double number = json_is_number(json) ? json_number_value(json) : -1;
    if (number < 0 || number > (double)most || number != (double)(uint64_t)number) return false;
    *value = (uint64_t)number;
    return true;
}

json_t *json_given(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}
