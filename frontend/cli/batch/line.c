#include "frontend/cli/batch/line.h"

#include "frontend/text/input.h"
#include "shared/util.h"

/* Null counts as absent. */
static json_t *get(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* NULL unless it is a string that C can hold. */
static const char *text_of(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

static json_t *parse(const struct input_line *line, struct openai_error *error) {
    if (line->is_too_long) {
        openai_fail(error, OPENAI_BAD_REQUEST, "request_too_large", NULL,
                    "the line is longer than the limit of %s",
                    format_size(INPUT_MAX_LINE_BYTES).text);
        return NULL;
    }
    if (prompt_check_utf8(line->text.data, line->text.size, &error->err) < 0) {
        openai_error_mark(error, OPENAI_BAD_REQUEST, "invalid_json", NULL);
        return NULL;
    }
    return openai_parse(line->text, error);
}

static int route_by_content(const json_t *body, enum openai_route *route,
                            struct openai_error *error) {
    bool is_chat = get(body, "messages"), is_text = get(body, "prompt");
    *route = is_chat ? OPENAI_CHAT : OPENAI_COMPLETIONS;
    if (is_chat != is_text) return 0;
    return openai_refuse(error, NULL, "a request needs either prompt or messages, and this has %s",
                         is_chat ? "both" : "neither");
}

static int route_envelope(const json_t *envelope, enum openai_route *route,
                          struct openai_error *error) {
    const json_t *method = get(envelope, "method"), *url = get(envelope, "url");
    const json_t *body = get(envelope, "body");
    if (method && (!text_of(method) || strcasecmp(text_of(method), "POST") != 0))
        return openai_refuse(error, "method", "method must be POST");
    if (!json_is_object(body)) return openai_refuse(error, "body", "body must be an object");
    if (!url) return route_by_content(body, route, error);
    if (text_of(url) && openai_find_route(text_of(url), route)) return 0;
    return openai_fail(error, OPENAI_BAD_REQUEST, "invalid_url", "url",
                       "url must be /v1/chat/completions or /v1/completions");
}

struct openai_request *line_to_request(struct openai *openai, const struct input_line *line,
                                       json_t **custom_id, struct openai_error *error) {
    json_t *object = parse(line, error);
    *custom_id = json_incref(get(object, "custom_id"));
    if (!object) return NULL;
    json_object_del(object, "custom_id");

    /* A bare request made from a table may well have a column called url or body. */
    bool is_bare = get(object, "prompt") || get(object, "messages") ||
                   !(get(object, "body") || get(object, "url"));
    enum openai_route route;
    struct openai_request *request = NULL;
    if ((is_bare ? route_by_content : route_envelope)(object, &route, error) == 0)
        request = openai_request_new(openai, route, is_bare ? object : get(object, "body"), error);
    json_decref(object);
    return request;
}
