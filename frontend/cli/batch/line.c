#include "frontend/cli/batch/line.h"

#include "frontend/text/field.h"
#include "frontend/text/input.h"
#include "shared/util.h"

static json_t *parse(const struct input_line *line, struct api_error *error) {
    if (line->is_too_long) {
        api_fail(error, API_BAD_REQUEST, "request_too_large", NULL,
                 "the line is longer than the limit of %s", format_size(INPUT_MAX_LINE_BYTES).text);
        return NULL;
    }
    if (prompt_check_utf8(line->text.data, line->text.size, &error->err) < 0) {
        api_error_mark(error, API_BAD_REQUEST, "invalid_json", NULL);
        return NULL;
    }
    return api_parse(line->text, error);
}

static int route_by_content(const json_t *body, enum api_route *route, struct api_error *error) {
    bool is_chat = field_get(body, "messages"), is_text = field_get(body, "prompt");
    *route = is_chat ? API_CHAT : API_COMPLETIONS;
    if (is_chat != is_text) return 0;
    return api_refuse(error, NULL, "a request needs either prompt or messages, and this has %s",
                      is_chat ? "both" : "neither");
}

static int route_envelope(const json_t *envelope, enum api_route *route, struct api_error *error) {
    const json_t *method = field_get(envelope, "method"), *url = field_get(envelope, "url");
    const json_t *body = field_get(envelope, "body");
    if (method && (!field_text(method) || strcasecmp(field_text(method), "POST") != 0))
        return api_refuse(error, "method", "method must be POST");
    if (!json_is_object(body)) return api_refuse(error, "body", "body must be an object");
    if (!url) return route_by_content(body, route, error);
    if (field_text(url) && api_find_route(field_text(url), route) &&
        (*route == API_CHAT || *route == API_COMPLETIONS))
        return 0;
    return api_fail(error, API_BAD_REQUEST, "invalid_url", "url",
                    "url must be /v1/chat/completions or /v1/completions");
}

struct api_request *line_to_request(struct model *model, const struct input_line *line,
                                    json_t **custom_id, struct api_error *error) {
    json_t *object = parse(line, error);
    *custom_id = json_incref(field_get(object, "custom_id"));
    if (!object) return NULL;
    json_object_del(object, "custom_id");

    /* A bare request made from a table may well have a column called url or body. */
    bool is_bare = field_get(object, "prompt") || field_get(object, "messages") ||
                   !(field_get(object, "body") || field_get(object, "url"));
    enum api_route route;
    struct api_request *request = NULL;
    if ((is_bare ? route_by_content : route_envelope)(object, &route, error) == 0)
        request = api_request_new(model, route, is_bare ? object : field_get(object, "body"),
                                  &(struct api_caller){0}, error);
    json_decref(object);
    return request;
}
