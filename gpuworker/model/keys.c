#include "gpuworker/model/keys.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

struct key_name {
    char text[96];
};

static struct key_name name_of(const struct builder *b, const char *key) {
    struct key_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", b->architecture, key);
    return name;
}

/* Takes what one of gguf.h's readers returned, and says whether the key was there. */
static bool is_found(struct builder *b, int found, const struct err *err) {
    if (found < 0) build_fail(b, err->code, "%s", err->text);
    return found > 0;
}

struct key_numbers {
    struct gguf_array array;
    size_t each_bytes;
};

static bool find_numbers(const struct builder *b, const char *key, struct key_numbers *numbers) {
    static const enum gguf_type types[] = {GGUF_U32, GGUF_I32, GGUF_BOOL};
    struct err ignored;
    for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
        numbers->each_bytes = types[i] == GGUF_BOOL ? 1 : sizeof(uint32_t);
        if (gguf_get_array(b->metadata, name_of(b, key).text, types[i], &numbers->array, &ignored) >
            0)
            return numbers->array.count > 0;
    }
    return false;
}

static uint32_t number_at(const struct key_numbers *numbers, size_t index) {
    uint32_t value = 0;
    memcpy(&value, numbers->array.data + index * numbers->each_bytes, numbers->each_bytes);
    return value;
}

static bool find_u32(struct builder *b, const char *key, uint32_t *value) {
    struct key_numbers numbers;
    struct err err;
    if (!find_numbers(b, key, &numbers))
        return is_found(b, gguf_get_u32(b->metadata, name_of(b, key).text, value, &err), &err);
    *value = number_at(&numbers, 0);
    for (size_t i = 1; i < numbers.array.count; i++)
        if (number_at(&numbers, i) != *value) key_refuse(b, key, "another value in each layer");
    return true;
}

uint32_t key_u32(struct builder *b, const char *key, uint32_t otherwise) {
    find_u32(b, key, &otherwise);
    return otherwise;
}

bool key_bool(struct builder *b, const char *key, bool otherwise) {
    struct err err;
    is_found(b, gguf_get_bool(b->metadata, name_of(b, key).text, &otherwise, &err), &err);
    return otherwise;
}

struct gguf_str key_str(struct builder *b, const char *key, const char *otherwise) {
    struct gguf_str value = {otherwise, strlen(otherwise)};
    struct err err;
    is_found(b, gguf_get_str(b->metadata, name_of(b, key).text, &value, &err), &err);
    return value;
}

uint32_t key_count(struct builder *b, const char *key, uint32_t most, uint32_t otherwise) {
    uint32_t value = otherwise;
    if (!find_u32(b, key, &value) && value == 0)
        build_fail(b, EINVAL, "%s is missing", name_of(b, key).text);
    if (value >= 1 && value <= most) return value;
    build_fail(b, ERANGE, "%s is %u; ntx takes 1 to %u", name_of(b, key).text, value, most);
    return 1;
}

static bool find_real(struct builder *b, const char *key, float *value) {
    struct gguf_array array = {0};
    struct err err;
    if (gguf_get_array(b->metadata, name_of(b, key).text, GGUF_F32, &array, &err) <= 0 ||
        array.count == 0)
        return is_found(b, gguf_get_f32(b->metadata, name_of(b, key).text, value, &err), &err);
    memcpy(value, array.data, sizeof *value);
    if (memcmp(array.data, array.data + sizeof *value, (array.count - 1) * sizeof *value) != 0)
        key_refuse(b, key, "another value in each layer");
    return true;
}

float key_negative(struct builder *b, const char *key) {
    float value = 0;
    if (find_real(b, key, &value) && !(isfinite(value) && value < 0))
        build_fail(b, ERANGE, "%s is %g, which makes no sense", name_of(b, key).text, value);
    return value;
}

float key_real(struct builder *b, const char *key, float otherwise) {
    float value = otherwise;
    bool is_there = find_real(b, key, &value);
    if (isfinite(value) && value >= 0) return value;
    if (!is_there) build_fail(b, EINVAL, "%s is missing", name_of(b, key).text);
    build_fail(b, ERANGE, "%s is %g, which makes no sense", name_of(b, key).text, value);
    return 1;
}

bool key_list(struct builder *b, const char *key, uint32_t *values, uint32_t count) {
    struct key_numbers numbers;
    uint32_t each;
    if (find_numbers(b, key, &numbers)) {
        if (numbers.array.count != count)
            build_fail(b, EINVAL, "%s has %zu values, and not %u", name_of(b, key).text,
                       numbers.array.count, count);
        for (uint32_t i = 0; i < count; i++) values[i] = b->has_failed ? 0 : number_at(&numbers, i);
        return true;
    }
    if (!find_u32(b, key, &each)) return false;
    for (uint32_t i = 0; i < count; i++) values[i] = each;
    return true;
}

void key_list_start(struct builder *b, const char *key, uint32_t *values, uint32_t count) {
    struct key_numbers numbers;
    if (!find_numbers(b, key, &numbers) || numbers.array.count < count)
        build_fail(b, EINVAL, "%s must list a value for each layer", name_of(b, key).text);
    for (uint32_t i = 0; i < count; i++) values[i] = b->has_failed ? 0 : number_at(&numbers, i);
}

void key_each_layer(struct builder *b, const char *key, uint32_t *values) {
    struct key_numbers numbers;
    if (find_numbers(b, key, &numbers))
        key_list(b, key, values, b->model->n_layers);
    else
        build_fail(b, EINVAL, "%s must list a value for each layer", name_of(b, key).text);
}

uint32_t key_of_kind(struct builder *b, const char *key, const uint32_t *kinds, bool kind,
                     uint32_t otherwise) {
    uint32_t n_layers = b->model->n_layers, counts[WORK_MAX_LAYERS], value = 0;
    if (!key_list(b, key, counts, n_layers)) return key_count(b, key, KERN_MAX_COLS, otherwise);
    for (uint32_t layer = 0; layer < n_layers; layer++) {
        if (!kinds[layer] == kind) continue;
        if (value && counts[layer] != value)
            key_refuse(b, key, "another value in layers of one kind");
        value = counts[layer];
        if (value == 0 || value > KERN_MAX_COLS)
            build_fail(b, ERANGE, "%s is %u; ntx takes 1 to %u", name_of(b, key).text, value,
                       KERN_MAX_COLS);
    }
    return value && !b->has_failed ? value : 1;
}

void key_wide_list(struct builder *b, const char *key, uint64_t *values, uint32_t count) {
    struct key_name name = name_of(b, key);
    struct gguf_array array = {0};
    struct err err;
    if (!is_found(b, gguf_get_array(b->metadata, name.text, GGUF_U64, &array, &err), &err))
        build_fail(b, EINVAL, "%s is missing", name.text);
    else if (array.count < count)
        build_fail(b, EINVAL, "%s has %zu values, and not %u", name.text, array.count, count);
    else
        memcpy(values, array.data, count * sizeof *values);
}

void key_refuse(struct builder *b, const char *key, const char *what) {
    build_fail(b, ENOTSUP, "%s, which %s calls for, is not supported", what, name_of(b, key).text);
}
