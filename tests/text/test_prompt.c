#include "frontend/text/input.h"

#include <fcntl.h>
#include <iconv.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shared/util.h"
#include "tests/text/check.h"

#define MARK "\xEF\xBB\xBF"

typedef char *read_fn(const char *path, size_t *size, struct err *err);

static char *read_from_file(read_fn *read_prompt, struct span bytes, size_t *size,
                            struct err *err) {
    char path[] = "prompt-XXXXXX";
    int fd = mkstemp(path);
    assert_int_equal(write(fd, bytes.data, bytes.size), bytes.size);
    close(fd);
    char *text = read_prompt(path, size, err);
    unlink(path);
    if (!text) assert_says(err, path);
    return text;
}

static void assert_reads(read_fn *read_prompt, struct span bytes, struct span expected) {
    size_t size;
    struct err err;
    char *text = read_from_file(read_prompt, bytes, &size, &err);
    assert_string_equal(text ? "" : err.text, "");
    if (text)
        assert_span((struct span){text, size + 1}, span_slice(expected, 0, expected.size + 1));
    free(text);
}

static void assert_refused(struct span bytes, const char *words) {
    size_t size;
    struct err err;
    char *text = read_from_file(prompt_read, bytes, &size, &err);
    assert_null(text);
    assert_says(&err, words);
    free(text);
}

/* By the C library. The result lasts until the next call. */
static struct span encode(const char *encoding, const char *text) {
    static char bytes[512];
    char *in = (char *)text, *out = bytes;
    size_t in_left = strlen(text), out_left = sizeof bytes;
    iconv_t converter = iconv_open(encoding, "UTF-8");
    assert_int_equal(iconv(converter, &in, &in_left, &out, &out_left), 0);
    iconv_close(converter);
    return (struct span){bytes, sizeof bytes - out_left};
}

static void utf8_loses_only_its_mark_and_crlf(void **state) {
    (void)state;
    assert_reads(prompt_read, BYTES(""), BYTES(""));
    assert_reads(prompt_read, BYTES(MARK), BYTES(""));
    assert_reads(prompt_read, BYTES(MARK "é\r\nb\rc\n" MARK "\r"), BYTES("é\nb\rc\n" MARK "\r"));
    assert_reads(prompt_read, BYTES("\t\n\t\n"), BYTES("\t\n\t\n"));
    assert_reads(prompt_read, BYTES("\x1B[1mbold\f\n"), BYTES("\x1B[1mbold\f\n"));
    assert_reads(prompt_read, BYTES("GGUF is a format"), BYTES("GGUF is a format"));
}

static void utf16_is_converted(void **state) {
    (void)state;
    const char *const encodings[] = {"UTF-16LE", "UTF-16BE"};
    for (size_t i = 0; i < ARRAY_SIZE(encodings); i++) {
        assert_reads(prompt_read, encode(encodings[i], MARK), BYTES(""));
        assert_reads(prompt_read, encode(encodings[i], MARK "\n"), BYTES("\n"));
        assert_reads(prompt_read, encode(encodings[i], MARK "一🦙\r\n"), BYTES("一🦙\n"));
    }
}

static void damaged_utf16_is_refused(void **state) {
    (void)state;
    assert_refused(BYTES("\xFF\xFEx\0y"), "UTF-16, but damaged at offset 4");
    assert_refused(BYTES("\xFE\xFF\0x\xD8\x3E"), "damaged at offset 4");
    assert_refused(BYTES("\xFE\xFF\xDD\x99\xDD\x99"), "damaged at offset 2");
    assert_refused(BYTES("\xFF\xFEx\0\0\0"), "binary");
}

static void other_encodings_are_refused_with_a_cure(void **state) {
    (void)state;
    assert_refused(encode("UTF-32LE", MARK "hi"), "UTF-32");
    assert_refused(encode("UTF-32BE", MARK "hi"), "UTF-32");
    assert_refused(encode("UTF-16LE", "hi\n"), "without a byte order mark; save it as UTF-8");
    assert_refused(encode("UTF-16BE", "Привет\n"), "without a byte order mark");
    assert_refused(BYTES("caf\xE9 noir"), "byte 0xE9 at offset 3");
    assert_refused(BYTES("caf\xE9"), "Latin-1");
    assert_refused(BYTES("ab\xE6\xAD"), "ends inside a UTF-8 character, at offset 2");
}

static void what_is_not_text_is_named(void **state) {
    (void)state;
    assert_refused(BYTES("xyz\0"), "binary");
    assert_refused(BYTES("\1\0\2\0\3\0\4\0"), "binary");
    assert_refused(BYTES("GGUF\3\0\0\0"), "a GGUF model");
    assert_refused(BYTES("%PDF-1.7\n"), "a PDF document");

    size_t size;
    struct err err;
    assert_null(prompt_read(".", &size, &err));
    assert_says(&err, "folder");
    assert_null(prompt_read("no-such-prompt", &size, &err));
    assert_says(&err, "no-such-prompt: cannot open it: No such file");
    assert_null(prompt_read("/dev/zero", &size, &err));
    assert_says(&err, "limit of 64");
}

static void raw_input_is_untouched(void **state) {
    (void)state;
    assert_reads(prompt_read_raw, BYTES(MARK "a\r\n\0\xFF"), BYTES(MARK "a\r\n\0\xFF"));
}

/* Some parents, such as Node.js, leave their pipes non-blocking. */
static void standard_input_is_read_to_its_end_even_if_non_blocking(void **state) {
    (void)state;
    enum { N_LINES = 100000 };
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    pid_t writer = fork();
    if (writer == 0) {
        for (int i = 0; i < 2 * N_LINES; i++)
            if (write(ends[1], &"\r\n"[i % 2], 1) != 1) _exit(1);
        _exit(0);
    }
    close(ends[1]);
    dup2(ends[0], STDIN_FILENO);
    fcntl(STDIN_FILENO, F_SETFL, O_NONBLOCK);

    size_t size = 0;
    struct err err;
    char *text = prompt_read("-", &size, &err);
    assert_int_equal(size, N_LINES);
    assert_int_equal(strspn(text, "\n"), N_LINES);
    free(text);
    waitpid(writer, NULL, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(utf8_loses_only_its_mark_and_crlf),
        cmocka_unit_test(utf16_is_converted),
        cmocka_unit_test(damaged_utf16_is_refused),
        cmocka_unit_test(other_encodings_are_refused_with_a_cure),
        cmocka_unit_test(what_is_not_text_is_named),
        cmocka_unit_test(raw_input_is_untouched),
        cmocka_unit_test(standard_input_is_read_to_its_end_even_if_non_blocking),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
