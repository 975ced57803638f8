/* A failure as OpenAI's API reports it: an HTTP status, a code and the parameter at fault. */
#ifndef NTX_FRONTEND_SERVER_API_ERROR_H
#define NTX_FRONTEND_SERVER_API_ERROR_H

#include <jansson.h>

#include "shared/err.h"

enum { OPENAI_BAD_REQUEST = 400, OPENAI_SERVER_ERROR = 500 };

struct openai_error {
    unsigned status;   /* below 500 the request is at fault; from there on, the engine */
    const char *code;  /* a constant, or NULL */
    const char *param; /* likewise */
    struct err err;    /* its text is the message */
};

/* Classifies the message that is already in error->err. Returns -1. */
static inline int openai_error_mark(struct openai_error *error, unsigned status, const char *code,
                                    const char *param) {
    error->status = status;
    error->code = code;
    error->param = param;
    return -1;
}

/* Each yields -1. The arguments end with the message, as for printf. */
#define openai_fail(error, status, code, param, ...)                                               \
    (err_format(&(error)->err, 0, __VA_ARGS__), openai_error_mark(error, status, code, param))
#define openai_refuse(error, param, ...)                                                           \
    openai_fail(error, OPENAI_BAD_REQUEST, "invalid_value", param, __VA_ARGS__)
#define openai_unsupported(error, param, ...)                                                      \
    openai_fail(error, OPENAI_BAD_REQUEST, "unsupported_parameter", param, __VA_ARGS__)

/* {"error": {"message", "type", "param", "code"}}. The caller releases it. */
json_t *openai_error_json(const struct openai_error *error);

#endif
