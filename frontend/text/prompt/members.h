/* Checks the members of a request's objects, where null counts as absent. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_MEMBERS_H
#define NTX_FRONTEND_TEXT_PROMPT_MEMBERS_H

#include <errno.h>
#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/field.h"
#include "shared/err.h"

static inline bool member_is(const json_t *object, const char *key, const char *text) {
    return field_is(field_get(object, key), text);
}

/* Passes if the member is absent. JSON_TRUE stands for false too. */
static inline int member_check(const json_t *object, const char *key, json_type type,
                               struct err *err) {
    static const char *const names[] = {[JSON_OBJECT] = "an object",
                                        [JSON_ARRAY] = "a list",
                                        [JSON_STRING] = "a string",
                                        [JSON_TRUE] = "true or false"};
    const json_t *value = field_get(object, key);
    if (!value || (json_is_false(value) ? JSON_TRUE : json_typeof(value)) == type) return 0;
    return err_set(err, EINVAL, "%s must be %s", key, names[type]);
}

static inline int member_require(const json_t *object, const char *key, json_type type,
                                 struct err *err) {
    if (!field_get(object, key)) return err_set(err, EINVAL, "%s is missing", key);
    return member_check(object, key, type, err);
}

#endif
