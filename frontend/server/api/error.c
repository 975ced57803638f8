#include "frontend/server/api/error.h"

#include "frontend/text/field.h"

static const char *openai_type(unsigned status) {
    if (status >= API_SERVER_ERROR) return "server_error";
    return status == 429 ? "rate_limit_error" : "invalid_request_error";
}

static const char *anthropic_type(unsigned status) {
    switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 429: return "rate_limit_error";
    case 503: return "overloaded_error";
    default: return status >= API_SERVER_ERROR ? "api_error" : "invalid_request_error";
    }
}

json_t *api_error_json(const struct api_error *error, enum api_dialect dialect) {
    json_t *message = field_of_bytes(span_of(error->err.text));
    if (dialect == API_ANTHROPIC)
        return json_pack("{s:s,s:{s:s,s:o}}", "type", "error", "error", "type",
                         anthropic_type(error->status), "message", message);
    return json_pack("{s:{s:o,s:s,s:s?,s:s?}}", "error", "message", message, "type",
                     openai_type(error->status), "param", error->param, "code", error->code);
}
