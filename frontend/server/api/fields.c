#include "frontend/server/api/fields.h"

#include <inttypes.h>
#include <math.h>

json_t *field_get(const json_t *object, const char *name) {
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

int field_bool(const json_t *object, const char *name, bool *value, struct openai_error *error) {
    const json_t *field = field_get(object, name);
    if (!field) return 0;
    if (!json_is_boolean(field))
        return openai_refuse(error, name, "%s must be true or false", name);
    *value = json_is_true(field);
    return 0;
}

int field_real(const json_t *object, const char *name, double least, double most, float *value,
               struct openai_error *error) {
    const json_t *field = field_get(object, name);
    if (!field) return 0;
    double number = json_number_value(field);
    if (!json_is_number(field) || number < least || number > most)
        return openai_refuse(error, name, "%s must be a number from %g to %g", name, least, most);
    *value = (float)number;
    return 0;
}

int field_integer(const json_t *object, const char *name, int64_t least, int64_t most,
                  int64_t *value, struct openai_error *error) {
    const json_t *field = field_get(object, name);
    if (!field) return 0;
    double real = json_real_value(field);
    bool is_whole_real = json_is_real(field) && real == trunc(real) && fabs(real) <= 0x1p53;
    int64_t number = is_whole_real ? (int64_t)real : json_integer_value(field);
    if (!(is_whole_real || json_is_integer(field)) || number < least || number > most)
        return openai_refuse(error, name, "%s must be an integer from %" PRId64 " to %" PRId64,
                             name, least, most);
    *value = number;
    return 0;
}

const char *field_text(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}
