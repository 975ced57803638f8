#include "frontend/server/api/error.h"

#include "frontend/cli/output.h"

enum { TOO_MANY_REQUESTS = 429 };

static const char *type_of(unsigned status) {
    if (status >= OPENAI_SERVER_ERROR) return "server_error";
    return status == TOO_MANY_REQUESTS ? "rate_limit_error" : "invalid_request_error";
}

json_t *openai_error_json(const struct openai_error *error) {
    return json_pack("{s:{s:o,s:s,s:s?,s:s?}}", "error", "message",
                     output_json_text(error->err.text), "type", type_of(error->status), "param",
                     error->param, "code", error->code);
}
