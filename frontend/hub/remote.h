/* A repository on the server: the files of its main branch. */
#ifndef NTX_FRONTEND_HUB_REMOTE_H
#define NTX_FRONTEND_HUB_REMOTE_H

#include "frontend/hub/http.h"
#include "frontend/hub/sha256.h"

struct remote_file {
    char *name; /* passes path_is_contained */
    uint64_t size_bytes;
    struct sha256_hex sha256; /* empty for the small files that Git itself stores */
    struct sha256_hex key;    /* differs between files and between versions of one */
};

struct remote {
    const char *repo;
    const struct hub_options *options;
    struct http *http;
    struct remote_file *files;
    size_t count;
};

/* `repo` and `options` must outlive it. After a failure there is nothing to close. */
int remote_open(struct remote *remote, const char *repo, const struct hub_options *options,
                struct err *err);
void remote_close(struct remote *remote);

const struct remote_file *remote_find(const struct remote *remote, const char *name);

/* http_get for a file, whose path it fills in. */
int remote_get(const struct remote *remote, const struct remote_file *file,
               struct http_request *request, struct err *err);

#endif
