#include "frontend/text/field.h"

#include <math.h>

#include "frontend/text/utf8.h"

json_t *field_of_bytes(struct span bytes) {
    if (utf8_valid_size(bytes) == bytes.size) return json_stringn_nocheck(bytes.data, bytes.size);
    struct buffer valid = {0};
    utf8_append_valid(&valid, bytes);
    json_t *string = json_stringn_nocheck(valid.data, valid.size);
    buffer_fini(&valid);
    return string;
}

json_t *field_of_number(double number) {
    return isfinite(number) ? json_real(number) : json_null();
}

static int append_piece(const char *data, size_t size, void *buffer) {
    buffer_append(buffer, (struct span){data, size});
    return 0;
}

void field_write(struct buffer *out, json_t *value) {
    json_dump_callback(value, append_piece, out, JSON_COMPACT | JSON_ENCODE_ANY);
    json_decref(value);
}

void field_write_open(struct buffer *out, json_t *object) {
    field_write(out, object);
    out->size--;
}
