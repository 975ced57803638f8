#include "frontend/server/api/fields.h"

#include <inttypes.h>
#include <math.h>

int field_bool(const json_t *object, const char *name, bool *value, struct api_error *error) {
    const json_t *field = field_get(object, name);
    if (!field) return 0;
    if (!json_is_boolean(field)) return api_refuse(error, name, "%s must be true or false", name);
    *value = json_is_true(field);
    return 0;
}

int field_real(const json_t *object, const char *name, double least, double most, float *value,
               struct api_error *error) {
    const json_t *field = field_get(object, name);
    if (!field) return 0;
    double number = json_number_value(field);
    if (!json_is_number(field) || number < least || number > most)
        return api_refuse(error, name, "%s must be a number from %g to %g", name, least, most);
    *value = (float)number;
    return 0;
}

int field_integer(const json_t *object, const char *name, int64_t least, int64_t most,
                  int64_t *value, struct api_error *error) {
    const json_t *field = field_get(object, name);
    if (!field) return 0;
    double real = json_real_value(field);
    bool is_whole_real = json_is_real(field) && real == trunc(real) && fabs(real) <= 0x1p53;
    int64_t number = is_whole_real ? (int64_t)real : json_integer_value(field);
    if (!(is_whole_real || json_is_integer(field)) || number < least || number > most)
        return api_refuse(error, name, "%s must be an integer from %" PRId64 " to %" PRId64, name,
                          least, most);
    *value = number;
    return 0;
}

int field_typed(const json_t *object, const char *name, json_type type, json_t **value,
                struct api_error *error) {
    json_t *field = field_get(object, name);
    if (!field) return 0;
    const char *kind = type == JSON_OBJECT  ? "an object"
                       : type == JSON_ARRAY ? "a list"
                                            : "a string";
    if (json_typeof(field) != type) return api_refuse(error, name, "%s must be %s", name, kind);
    *value = field;
    return 0;
}

int field_tokens(const json_t *ids, const char *name, uint32_t n_vocab, struct tokens *tokens,
                 struct api_error *error) {
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        json_int_t token = json_is_integer(id) ? json_integer_value(id) : TOKEN_NONE;
        if (token < 0 || token >= n_vocab)
            return api_refuse(error, name, "item %zu of %s is not a token id from 0 to %u", i, name,
                              n_vocab - 1);
        tokens_push(tokens, (int32_t)token);
    }
    return 0;
}
