/* GET requests to the Hugging Face endpoint, which survive broken and stalled connections. */
#ifndef NTX_FRONTEND_HUB_HTTP_H
#define NTX_FRONTEND_HUB_HTTP_H

#include "frontend/hub/progress.h"

struct http;

struct http_request {
    const char *path; /* below the endpoint, already escaped */

    /* If its total_bytes is not 0, that is the body's exact size, and attempts resume. */
    struct hub_step progress;
    uint64_t have_bytes; /* the part of the body that `write` already has; kept up to date */
    uint64_t stop_bytes; /* if not 0, only so much of the body is wanted */

    /* `offset` follows on from the last call, or is 0 when the body starts again. */
    int (*write)(void *context, uint64_t offset, const void *data, size_t size, struct err *err);
    void *context;

    char *next_query; /* out: "?..." of the next page, or NULL; the caller frees it */
};

/* Reads HF_ENDPOINT, the token where huggingface_hub looks for it, and the variables that name
 * certificates. */
struct http *http_open(struct err *err);
void http_close(struct http *http);

int http_get(struct http *http, struct http_request *request, struct err *err);

/* Percent-encodes all of a path but its slashes. The caller frees the result. */
char *http_escape(const char *path);

#endif
