#include "frontend/hub/convert/source.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/hub/files.h"

int source_read_text(const struct convert_source *source, const char *name, char **text,
                     struct err *err) {
    char *path;
    int found = source->fetch(source->context, name, &path, err);
    if (found <= 0) return found;
    *text = read_text(path, err);
    free(path);
    return *text ? 1 : err_wrap(err, "%s", name);
}

int source_read_json(const struct convert_source *source, const char *name, json_t **json,
                     struct err *err) {
    char *path;
    int found = source->fetch(source->context, name, &path, err);
    if (found <= 0) return found;
    *json = read_json(path, err);
    free(path);
    return *json ? 1 : err_wrap(err, "%s", name);
}

int source_require(int found, const char *name, struct err *err) {
    if (found == 0) return err_set(err, ENOENT, "cannot convert a repository without %s", name);
    return found < 0 ? -1 : 0;
}
