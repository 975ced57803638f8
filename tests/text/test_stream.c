#include "frontend/text/stream.h"

#include "frontend/text/buffer.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"
#include "tests/text/check.h"

#define FFFD "\xEF\xBF\xBD"

/* '|' separates the pieces, and the chunks; the last chunk is that of stream_finish. */
static void assert_chunks(const char *stop, const char *pieces, const char *chunks, bool stopped) {
    struct err err;
    struct stream *stream = stream_new(&stop, stop != NULL, &err);
    struct buffer out = {0};
    for (size_t at = 0, size; at <= strlen(pieces); at += size + 1) {
        size = strcspn(pieces + at, "|");
        buffer_append(&out, stream_push(stream, (struct span){pieces + at, size}));
        buffer_push(&out, '|');
    }
    buffer_append(&out, stream_finish(stream));
    assert_span(buffer_span(&out), span_of(chunks));
    assert_int_equal(stream_stopped(stream), stopped);
    assert_span(stream_finish(stream), BYTES(""));
    buffer_fini(&out);
    stream_free(stream);
}

static void a_stop_string_may_span_tokens_or_end_inside_one(void **state) {
    (void)state;
    assert_chunks("STOP", "one S|TO|P|two", "one ||||", true);
    assert_chunks("STOP", "one ST|OPPER", "one ||", true);
    assert_chunks("STOP", "a STOP b", "a |", true);
    assert_chunks("aab", "a|a|a|b", "||a||", true);
    assert_chunks("歌", "a\xE6|\xAD|\x8C!", "a|||", true);
}

static void held_text_arrives_once(void **state) {
    (void)state;
    assert_chunks("STOP", "a ST|O", "a ||STO", false);
    assert_chunks("STOP", "a ST|AR|T", "a |STAR|T|", false);
    assert_chunks("a歌", "a|\xE6\xAD", "||a" FFFD, false);
}

static void no_stop_string_ends_in_or_spans_bytes_that_pass(void **state) {
    (void)state;
    struct err err;
    struct stream *stream = stream_new(&(const char *){"ab"}, 1, &err);
    assert_span(stream_pass(stream, BYTES("ab\xE6")), BYTES("ab"));
    assert_span(stream_pass(stream, BYTES("\xAD\x8C"
                                          "a")),
                BYTES("歌a"));
    assert_span(stream_push(stream, BYTES("ba")), BYTES("b"));
    assert_span(stream_pass(stream, BYTES("")), BYTES("a"));
    assert_span(stream_push(stream, BYTES("bab")), BYTES("b"));
    assert_true(stream_stopped(stream));
    stream_free(stream);
}

static void a_character_waits_for_its_last_byte(void **state) {
    (void)state;
    assert_chunks(NULL, "a\xF0|\x9F||\xA6|\x99z", "a||||🦙z|", false);
    assert_chunks(NULL, "a\xF0\x9F", "a|" FFFD, false);
    assert_chunks(NULL, "\xE6|z", "|" FFFD "z|", false);
}

/* The examples of "U+FFFD Substitution of Maximal Subparts" in the Unicode Standard, 3.9. */
static void faults_are_replaced_as_unicode_recommends(void **state) {
    (void)state;
#define FOUR FFFD FFFD FFFD FFFD
    assert_chunks(NULL, "\xC0\xAF\xE0\x80\xBF\xF0\x81\x82\x41", FOUR FOUR "A|", false);
    assert_chunks(NULL, "\xED\xA0\x80\xED\xBF\xBF\xED\xAF\x41", FOUR FOUR "A|", false);
    assert_chunks(NULL, "\xF4\x91\x92\x93\xFF\x41\x80\xBF\x42", FOUR FFFD "A" FFFD FFFD "B|",
                  false);
    assert_chunks(NULL, "\xE1\x80\xE2\xF0\x91\x92\xF1\xBF\x41", FOUR "A|", false);
}

static void append_random(uint64_t *seed, uint32_t n_parts, bool valid, struct buffer *out) {
    const struct span parts[] = {BYTES("a"),  BYTES("b"),    BYTES("歌"),  BYTES("é"),
                                 BYTES("\0"), BYTES("\xE6"), BYTES("\xAD")};
    while (n_parts--) buffer_append(out, parts[random_below(seed, valid ? 4 : ARRAY_SIZE(parts))]);
}

/* The plain way, on the whole text: repair it, then cut it at the stop string that ends first. */
static bool expect(struct span bytes, const char *const stops[2], struct buffer *out) {
    for (size_t at = 0; at < bytes.size; at += utf8_decode(bytes, at).size) {
        int32_t code = utf8_decode(bytes, at).code;
        utf8_append(out, code < 0 ? UTF8_REPLACEMENT : code);
    }
    for (size_t end = 1; end <= out->size; end++) {
        for (size_t start = 0; start < end; start++) {
            struct span part = span_slice(buffer_span(out), start, end);
            if (span_equals(part, span_of(stops[0])) || span_equals(part, span_of(stops[1]))) {
                out->size = start;
                return true;
            }
        }
    }
    return false;
}

static void feed_in_random_pieces(struct stream *stream, struct span bytes, uint64_t *seed,
                                  struct buffer *out) {
    for (size_t at = 0; at < bytes.size;) {
        size_t end = min_u64(at + random_below(seed, 6), bytes.size);
        struct span chunk = stream_push(stream, span_slice(bytes, at, end));
        assert_int_equal(utf8_valid_size(chunk), chunk.size);
        buffer_append(out, chunk);
        at = end;
    }
    if (!stream_stopped(stream)) buffer_append(out, stream_finish(stream));
}

static void any_split_gives_the_same_text_in_valid_chunks(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 20000; round++) {
        struct buffer first = {0}, second = {0}, bytes = {0}, expected = {0}, actual = {0};
        append_random(&seed, 1 + random_below(&seed, 4), true, &first);
        append_random(&seed, 2 + random_below(&seed, 3), true, &second);
        buffer_push(&first, '\0');
        buffer_push(&second, '\0');
        append_random(&seed, random_below(&seed, 30), round % 2, &bytes);

        const char *const stops[] = {first.data, second.data};
        struct err err;
        struct stream *stream = stream_new(stops, 2, &err);
        feed_in_random_pieces(stream, buffer_span(&bytes), &seed, &actual);
        assert_int_equal(stream_stopped(stream), expect(buffer_span(&bytes), stops, &expected));
        assert_span(buffer_span(&actual), buffer_span(&expected));

        stream_free(stream);
        struct buffer all[] = {first, second, bytes, expected, actual};
        for (size_t i = 0; i < ARRAY_SIZE(all); i++) buffer_fini(&all[i]);
    }
}

static void bad_stop_strings_are_refused(void **state) {
    (void)state;
    char too_long[STREAM_MAX_STOP_BYTES + 2] = {0};
    memset(too_long, 'x', sizeof too_long - 1);
    const char *stops[STREAM_MAX_STOPS + 1] = {"fine", "", "\xE6", too_long};
    struct err err;
    assert_null(stream_new(stops, 2, &err));
    assert_says(&err, "stop string 2 is empty");
    assert_null(stream_new(stops + 2, 1, &err));
    assert_says(&err, "not UTF-8");
    assert_null(stream_new(stops + 3, 1, &err));
    assert_says(&err, "the limit is 1024");
    assert_null(stream_new(stops, ARRAY_SIZE(stops), &err));
    assert_says(&err, "the limit is 64");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stop_string_may_span_tokens_or_end_inside_one),
        cmocka_unit_test(held_text_arrives_once),
        cmocka_unit_test(no_stop_string_ends_in_or_spans_bytes_that_pass),
        cmocka_unit_test(a_character_waits_for_its_last_byte),
        cmocka_unit_test(faults_are_replaced_as_unicode_recommends),
        cmocka_unit_test(any_split_gives_the_same_text_in_valid_chunks),
        cmocka_unit_test(bad_stop_strings_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
