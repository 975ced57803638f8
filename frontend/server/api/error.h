/* A failure as an API reports it: an HTTP status, a code and the parameter at fault. */
#ifndef NTX_FRONTEND_SERVER_API_ERROR_H
#define NTX_FRONTEND_SERVER_API_ERROR_H

#include <jansson.h>

#include "shared/err.h"

enum { API_BAD_REQUEST = 400, API_SERVER_ERROR = 500 };

struct api_error {
    unsigned status;   /* below 500 the request is at fault; from there on, the engine */
    const char *code;  /* a constant, or NULL */
    const char *param; /* likewise */
    struct err err;    /* its text is the message */
};

/* Classifies the message that is already in error->err. Returns -1. */
static inline int api_error_mark(struct api_error *error, unsigned status, const char *code,
                                 const char *param) {
    error->status = status;
    error->code = code;
    error->param = param;
    return -1;
}

/* Each yields -1. The arguments end with the message, as for printf. */
#define api_fail(error, status, code, param, ...)                                                  \
    (err_format(&(error)->err, 0, __VA_ARGS__), api_error_mark(error, status, code, param))
#define api_refuse(error, param, ...)                                                              \
    api_fail(error, API_BAD_REQUEST, "invalid_value", param, __VA_ARGS__)
#define api_unsupported(error, param, ...)                                                         \
    api_fail(error, API_BAD_REQUEST, "unsupported_parameter", param, __VA_ARGS__)

enum api_dialect {
    API_OPENAI,    /* {"error": {"message", "type", "param", "code"}} */
    API_ANTHROPIC, /* {"type": "error", "error": {"type", "message"}} */
};

/* The caller releases it. */
json_t *api_error_json(const struct api_error *error, enum api_dialect dialect);

#endif
