/* Who may call the server: the API key, and the guards against web pages in the user's browser. */
#ifndef NTX_FRONTEND_SERVER_HTTP_ACCESS_H
#define NTX_FRONTEND_SERVER_HTTP_ACCESS_H

#include "frontend/server/http/exchange.h"

struct access {
    const char *key;     /* or NULL */
    const char *origins; /* joined by commas; or NULL */
    const char *host;    /* as --host gave it, or NULL */
    bool is_loopback;    /* only this machine can reach the server */
};

/* These fail with EINVAL. `source` names where the key came from. */
int access_vet_key(const char *key, const char *source, struct err *err);
int access_vet_origins(const char *list, struct err *err);

/* Sets a request's prefixes apart from those of other users and hosts (server/api/salt.h). */
uint64_t access_salt(const struct access *access, const struct exchange *exchange);

/* Checks the Host and Origin headers. An origin that is allowed is named in the response. */
int access_check_source(const struct access *access, struct exchange *exchange,
                        struct api_error *error);
int access_check_key(const struct access *access, struct exchange *exchange,
                     struct api_error *error);

/* Answers the OPTIONS request that a browser sends ahead. It never carries the key. */
void access_answer_preflight(struct exchange *exchange);

#endif
