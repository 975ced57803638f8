/* The repository that a conversion reads, whether it is on a server or in a folder. */
#ifndef NTX_FRONTEND_HUB_CONVERT_SOURCE_H
#define NTX_FRONTEND_HUB_CONVERT_SOURCE_H

#include <jansson.h>

#include "shared/err.h"

struct convert_source {
    const char *model_name;
    /* Returns 1 with a local path for the caller to free, 0 if there is no such file, or -1. */
    int (*fetch)(void *context, const char *name, char **path, struct err *err);
    void *context;
};

/* Each returns 1, or 0 if there is no such file, or -1 with an error that names it. */
int source_read_text(const struct convert_source *source, const char *name, char **text,
                     struct err *err);
int source_read_json(const struct convert_source *source, const char *name, json_t **json,
                     struct err *err);

/* Turns a result of 0 into an error, and returns 0 or -1. */
int source_require(int found, const char *name, struct err *err);

#endif
