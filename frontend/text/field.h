/* Small helpers for JSON that users wrote. Its strings may hold NUL, and a member that is null
 * counts as absent. Every function takes NULL, and a value of any type. */
#ifndef NTX_FRONTEND_TEXT_FIELD_H
#define NTX_FRONTEND_TEXT_FIELD_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/buffer.h"

/* NULL if it is absent, or if `object` is no object. */
static inline json_t *field_get(const json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

/* Empty unless it is a string. */
static inline struct span field_span(const json_t *value) {
    const char *text = json_string_value(value);
    return text ? (struct span){text, json_string_length(value)} : span_of("");
}

static inline bool field_is(const json_t *value, const char *text) {
    return json_is_string(value) && span_equals(field_span(value), span_of(text));
}

/* NULL unless it is a string without NUL. */
static inline const char *field_text(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

/* A new string. Bytes that are not UTF-8 become U+FFFD. */
json_t *field_of_bytes(struct span bytes);

/* A new number, or null for one that is not finite. */
json_t *field_of_number(double number);

/* Appends the value without white space, and releases it. */
void field_write(struct buffer *out, json_t *value);

/* The same for an object that is left open, for the caller to add a comma and more members. */
void field_write_open(struct buffer *out, json_t *object);

#endif
