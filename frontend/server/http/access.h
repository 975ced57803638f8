/* Who may call the server: the API key, and the guards against web pages in the user's browser. */
#ifndef NTX_FRONTEND_SERVER_HTTP_ACCESS_H
#define NTX_FRONTEND_SERVER_HTTP_ACCESS_H

#include "frontend/cli/options.h"
#include "frontend/server/http/exchange.h"

struct access {
    const char *key;     /* or NULL */
    const char *origins; /* joined by commas; or NULL */
    const char *host;    /* as --host gave it, or NULL */
    bool checks_host;
};

/* Points into the options and the environment. Fails with OUTCOME_USAGE. */
int access_init(struct access *access, const struct options *options, bool is_loopback,
                struct err *err);

/* Checks the Host and Origin headers. An origin that is allowed is named in the response. */
int access_check_source(const struct access *access, struct exchange *exchange,
                        struct openai_error *error);
int access_check_key(const struct access *access, struct exchange *exchange,
                     struct openai_error *error);

/* Answers the OPTIONS request that a browser sends ahead. It never carries the key. */
void access_answer_preflight(struct exchange *exchange);

#endif
