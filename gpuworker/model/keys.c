#include "gpuworker/model/keys.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>

struct key_name keys_name(const struct keys *keys, const char *key) {
    struct key_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", keys->architecture->name, key);
    return name;
}

int keys_get_u32(const struct keys *keys, const char *key, uint32_t *value, struct err *err) {
    return gguf_get_u32(keys->meta, keys_name(keys, key).text, value, err) < 0 ? -1 : 0;
}

int keys_get_bool(const struct keys *keys, const char *key, bool *value, struct err *err) {
    return gguf_get_bool(keys->meta, keys_name(keys, key).text, value, err) < 0 ? -1 : 0;
}

int keys_get_count(const struct keys *keys, const char *key, uint32_t most, uint32_t *value,
                   struct err *err) {
    struct key_name name = keys_name(keys, key);
    int found = gguf_get_u32(keys->meta, name.text, value, err);
    if (found < 0) return -1;
    if (!found && *value == 0) return err_set(err, EINVAL, "%s is missing", name.text);
    if (*value == 0 || *value > most)
        return err_set(err, ERANGE, "%s is %u; ntx takes 1 to %u", name.text, *value, most);
    return 0;
}

int keys_get_real(const struct keys *keys, const char *key, float *value, struct err *err) {
    struct key_name name = keys_name(keys, key);
    int found = gguf_get_f32(keys->meta, name.text, value, err);
    if (found < 0) return -1;
    if (isfinite(*value) && *value >= 0) return 0;
    return found ? err_set(err, ERANGE, "%s is %g, which makes no sense", name.text, *value)
                 : err_set(err, EINVAL, "%s is missing", name.text);
}
