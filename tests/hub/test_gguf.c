#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "shared/model/gguf.h"
#include "shared/model/quant.h"
#include "shared/util.h"

enum { VERSION_AT = 4, N_TENSORS_AT = 8, N_KEYS_AT = 16, SAMPLE_DATA_BYTES = 128 + 32 };

/* The file under test. Beyond `size` it reads as zeros, up to `file_bytes` if that is larger. */
static struct {
    uint8_t bytes[4 << 20];
    size_t size;
    uint64_t file_bytes;
    int n_reads;
} file;

/* Where the sample's fields are. */
static struct {
    size_t alignment_type, alignment, key_b, array_type, array_count, string_size;
    size_t n_dims, dims, type, offset, second_name, second_offset, header_end, data;
} at;

static struct err err;

static size_t put(const void *data, size_t size) {
    memcpy(file.bytes + file.size, data, size);
    file.size += size;
    return file.size - size;
}

static size_t put_int(uint64_t value, size_t size) {
    return put(&value, size);
}

static size_t put_string(const char *text) {
    put_int(strlen(text), 8);
    return put(text, strlen(text));
}

static size_t put_key(const char *key, enum gguf_type type) {
    put_string(key);
    return put_int(type, 4);
}

static void start(uint64_t n_tensors, uint64_t n_keys) {
    file.size = file.file_bytes = 0;
    put("GGUF", 4);
    put_int(3, 4);
    put_int(n_tensors, 8);
    put_int(n_keys, 8);
}

static void write_sample(void) {
    start(2, 8);
    at.alignment_type = put_key("general.alignment", GGUF_U32);
    at.alignment = put_int(64, 4);
    put_key("a", GGUF_U16), put_int(65535, 2);
    at.key_b = put_key("b", GGUF_I8) - 1, put_int(0xff, 1);
    put_key("big", GGUF_U64), put_int(UINT64_C(1) << 32, 8);
    put_key("half", GGUF_F32), put(&(float){0.5f}, 4);
    put_key("yes", GGUF_BOOL), put_int(1, 1);
    put_key("name", GGUF_STRING);
    at.string_size = put_string("tiny") - 8;
    put_key("words", GGUF_ARRAY);
    at.array_type = put_int(GGUF_STRING, 4);
    at.array_count = put_int(2, 8);
    put_string(""), put_string("two");

    put_string("y");
    at.n_dims = put_int(2, 4);
    at.dims = put_int(32, 8), put_int(3, 8);
    at.type = put_int(QUANT_Q8_0, 4);
    at.offset = put_int(0, 8);
    at.second_name = put_string("x");
    put_int(1, 4), put_int(8, 8), put_int(QUANT_F32, 4);
    at.second_offset = put_int(128, 8);

    at.header_end = file.size;
    at.data = round_up(file.size, 64);
    while (file.size < at.data + SAMPLE_DATA_BYTES) put_int(0, 1);
}

static int read_file(void *context, void *buffer, uint64_t offset, size_t size, struct err *e) {
    (void)context, (void)e;
    assert_true(offset + size <= max_u64(file.size, file.file_bytes));
    memset(buffer, 0, size);
    if (offset < file.size) memcpy(buffer, file.bytes + offset, min_u64(size, file.size - offset));
    file.n_reads++;
    return 0;
}

static struct gguf *parse(void) {
    file.n_reads = 0;
    return gguf_read(read_file, NULL, max_u64(file.size, file.file_bytes), &err);
}

static void assert_error_has(const char *words) {
    if (!strstr(err.text, words)) fail_msg("'%s' lacks '%s'", err.text, words);
}

static void assert_refused(const char *words) {
    assert_null(parse());
    assert_error_has(words);
}

static void reads_values(void **state) {
    (void)state;
    write_sample();
    struct gguf *gguf = parse();
    uint32_t number = 7;
    assert_int_equal(gguf_get_u32(gguf, "absent", &number, &err), 0);
    assert_int_equal(number, 7);
    assert_int_equal(gguf_get_u32(gguf, "a", &number, &err), 1);
    assert_int_equal(number, 65535);
    float real;
    assert_true(gguf_get_f32(gguf, "half", &real, &err) == 1 && real == 0.5f);
    bool flag;
    assert_true(gguf_get_bool(gguf, "yes", &flag, &err) == 1 && flag);
    struct gguf_str name;
    assert_true(gguf_get_str(gguf, "name", &name, &err) == 1 && gguf_str_is(name, "tiny"));
    struct gguf_array words;
    assert_int_equal(gguf_get_array(gguf, "words", GGUF_STRING, &words, &err), 1);
    assert_true(gguf_str_is(gguf_next_str(&words), ""));
    assert_true(gguf_str_is(gguf_next_str(&words), "two"));
    assert_int_equal(words.count, 0);
    gguf_free(gguf);
}

static void names_a_key_of_the_wrong_type_or_range(void **state) {
    (void)state;
    write_sample();
    struct gguf *gguf = parse();
    uint32_t number;
    assert_int_equal(gguf_get_u32(gguf, "b", &number, &err), -1);
    assert_error_has("key b is negative");
    assert_int_equal(gguf_get_u32(gguf, "big", &number, &err), -1);
    assert_error_has("too large");
    assert_int_equal(gguf_get_u32(gguf, "name", &number, &err), -1);
    assert_error_has("key name has type string");
    assert_int_equal(gguf_get_str(gguf, "words", &(struct gguf_str){0}, &err), -1);
    assert_int_equal(gguf_get_array(gguf, "words", GGUF_F32, &(struct gguf_array){0}, &err), -1);
    assert_error_has("array of string, but should be array of float32");
    gguf_free(gguf);
}

static void places_tensors_alike_from_file_and_header(void **state) {
    (void)state;
    write_sample();
    file.bytes[VERSION_AT] = 2;
    struct gguf *first = parse();
    size_t size, count;
    const void *header = gguf_header(first, &size);
    assert_int_equal(size, at.header_end);
    struct gguf *both[] = {first, gguf_read_header(header, size, &err)};
    for (size_t i = 0; i < 2; i++) {
        const struct gguf_tensor *t = gguf_tensors(both[i], &count);
        assert_int_equal(count, 2);
        assert_memory_equal(t->dims, ((uint64_t[]){32, 3, 1, 1}), sizeof t->dims);
        assert_int_equal(t->size_bytes, 3 * 34);
        assert_int_equal(t[1].offset, at.data + 128);
        assert_ptr_equal(gguf_find_tensor(both[i], "x"), t + 1);
        assert_null(gguf_find_tensor(both[i], "z"));
        gguf_free(both[i]);
    }
}

static void takes_a_file_without_tensors_or_padding(void **state) {
    (void)state;
    start(0, 0);
    struct gguf *gguf = parse();
    assert_non_null(gguf);
    assert_null(gguf_find_tensor(gguf, "x"));
    gguf_free(gguf);
}

static void refuses_every_truncation(void **state) {
    (void)state;
    write_sample();
    while (--file.size > 0) assert_refused("cut short");
    assert_refused("empty");
}

static void names_each_fault(void **state) {
    (void)state;
    write_sample();
    const struct {
        size_t at, size;
        uint64_t value;
        const char *words;
    } faults[] = {
        {VERSION_AT, 4, 1, "version 1 is not supported"},
        {VERSION_AT, 4, 4, "version 4 is not supported"},
        {VERSION_AT, 4, 3 << 24, "big-endian"},
        {N_TENSORS_AT, 8, UINT64_MAX, "tensors are more than the limit of 65536"},
        {N_KEYS_AT, 8, GGUF_MAX_KEYS + 1, "keys are more than the limit of 65536"},
        {at.alignment, 4, 0, "general.alignment is 0"},
        {at.alignment, 4, 48, "not a power of two"},
        {at.alignment_type, 4, GGUF_F32, "general.alignment has type float32"},
        {at.alignment_type, 4, 13, "unknown value type 13"},
        {at.key_b, 1, 'a', "duplicate key a"},
        {at.string_size, 8, UINT64_MAX, "key name: the file ends"},
        {at.array_type, 4, GGUF_ARRAY, "arrays of arrays"},
        {at.array_count, 8, UINT64_C(1) << 61, "limit of 256 MiB"},
        {at.n_dims, 4, 5, "5 dimensions"},
        {at.dims + 8, 8, 0, "tensor y: dimension 1 is zero"},
        {at.dims + 8, 8, UINT64_C(1) << 59, "size overflows"},
        {at.dims, 8, 48, "not whole Q8_0 blocks"},
        {at.type, 4, 999, "unknown type 999 (supported: F32, "},
        {at.type, 4, 139, "tensor y: type IQ4_K needs a fork"},
        {at.second_offset, 8, 64, "tensor y runs into the next"},
        {at.offset, 8, UINT64_MAX - 63, "offset overflows"},
        {at.second_offset, 8, 96, "not a multiple of the alignment, 64"},
        {at.second_name, 1, 'y', "duplicate tensor y"},
        {at.second_name, 1, 0, "NUL"},
        {at.second_name - 8, 8, 128, "limit of 127"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(faults); i++) {
        write_sample();
        memcpy(file.bytes + faults[i].at, &faults[i].value, faults[i].size);
        assert_refused(faults[i].words);
    }
}

static void says_what_another_kind_of_file_is(void **state) {
    (void)state;
    static const struct {
        char start[48];
        const char *words;
    } kinds[] = {
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
        {"\xef\xbb\xbf\n<!DOCTYPE html>", "HTML"},
        {" {\"error\": 1}", "JSON"},
        {"{\1\0\0\0\0\0\0{\"a\"", "safetensors"},
        {"PK\3\4", "PyTorch"},
        {"tjgg\3", "old GGML"},
        {"", "does not start with"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
        file.size = file.file_bytes = 0;
        put(kinds[i].start, sizeof kinds[i].start);
        assert_refused(kinds[i].words);
    }
}

static void refuses_a_header_past_the_limit_without_reading_it(void **state) {
    (void)state;
    start(0, 1);
    put_key("long", GGUF_STRING), put_int(GGUF_MAX_HEADER_BYTES, 8);
    file.file_bytes = 40 * GIB;
    assert_refused("limit of 256 MiB");
    assert_int_equal(file.n_reads, 1);
}

static void reads_the_most_keys_and_tensors_in_a_few_pieces(void **state) {
    (void)state;
    char name[16];
    start(GGUF_MAX_TENSORS, GGUF_MAX_KEYS);
    for (int i = 0; i < GGUF_MAX_KEYS; i++) {
        snprintf(name, sizeof name, "%d", i);
        put_key(name, GGUF_U16), put_int(i, 2);
    }
    for (int i = 0; i < GGUF_MAX_TENSORS; i++) {
        snprintf(name, sizeof name, "%d", i);
        put_string(name), put_int(1, 4), put_int(8, 8), put_int(QUANT_F32, 4), put_int(32 * i, 8);
    }
    file.file_bytes = 40 * GIB;
    struct gguf *gguf = parse();
    assert_int_equal(file.n_reads, 4); /* 64 KiB, then up to 256 KiB, 1 MiB and 4 MiB */
    for (int i = 0; i < GGUF_MAX_KEYS; i++) {
        uint32_t value;
        snprintf(name, sizeof name, "%d", i);
        assert_true(gguf_get_u32(gguf, name, &value, &err) == 1 && value == (uint32_t)i);
        assert_string_equal(gguf_find_tensor(gguf, name)->name, name);
    }
    gguf_free(gguf);
}

static void assert_trustworthy(const struct gguf *gguf) {
    size_t count, header_bytes;
    const char *header = gguf_header(gguf, &header_bytes);
    for (const struct gguf_tensor *t = gguf_tensors(gguf, &count); count > 0; t++, count--) {
        assert_in_range(t->offset, header_bytes, file.size);
        assert_in_range(t->size_bytes, 1, file.size - t->offset);
    }
    struct gguf_array words = {0};
    gguf_get_array(gguf, "words", GGUF_STRING, &words, &err);
    while (words.count > 0) {
        struct gguf_str word = gguf_next_str(&words);
        assert_true(word.size <= (size_t)(header + header_bytes - word.data));
    }
}

static void accepts_only_trustworthy_mutations(void **state) {
    (void)state;
    enum { ROUNDS = 50000 };
    unsigned short seed[3] = {1, 2, 3};
    int n_accepted = 0;
    for (int round = 0; round < ROUNDS; round++) {
        write_sample();
        for (long n = nrand48(seed) % 3; n >= 0; n--)
            file.bytes[nrand48(seed) % at.header_end] = nrand48(seed) % (round % 2 ? 256 : 14);
        struct gguf *gguf = parse();
        if (gguf) assert_trustworthy(gguf);
        n_accepted += gguf != NULL;
        gguf_free(gguf);
    }
    assert_in_range(n_accepted, 1, ROUNDS - 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_values),
        cmocka_unit_test(names_a_key_of_the_wrong_type_or_range),
        cmocka_unit_test(places_tensors_alike_from_file_and_header),
        cmocka_unit_test(takes_a_file_without_tensors_or_padding),
        cmocka_unit_test(refuses_every_truncation),
        cmocka_unit_test(names_each_fault),
        cmocka_unit_test(says_what_another_kind_of_file_is),
        cmocka_unit_test(refuses_a_header_past_the_limit_without_reading_it),
        cmocka_unit_test(reads_the_most_keys_and_tensors_in_a_few_pieces),
        cmocka_unit_test(accepts_only_trustworthy_mutations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
