#include "frontend/text/stream.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/text/buffer.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum step { PUSH, PASS, FINISH };

struct stop {
    char *text;
    size_t size;
    size_t n_matched; /* the longest start of it that the output ends with */
};

/* Bytes become characters first, and stop strings are sought among those. Both being UTF-8, a match
 * can only start between characters, so no chunk ends inside one. */
struct stream {
    struct buffer bytes; /* between calls, the start of a character */
    struct buffer text;  /* the last chunk, then what is held back */
    size_t chunk_size;
    bool ignores_stops, stopped;
    int found; /* if it has */
    size_t n_stops;
    struct stop stops[STREAM_MAX_STOPS];
};

int stream_check_stops(const char *const *stops, size_t n_stops, struct err *err) {
    if (n_stops > STREAM_MAX_STOPS)
        return err_set(err, E2BIG, "there are %zu stop strings; the limit is %d", n_stops,
                       STREAM_MAX_STOPS);
    for (size_t i = 0; i < n_stops; i++) {
        struct span stop = span_of(stops[i]);
        if (stop.size == 0) return err_set(err, EINVAL, "stop string %zu is empty", i + 1);
        if (stop.size > STREAM_MAX_STOP_BYTES)
            return err_set(err, E2BIG, "stop string %zu has %zu bytes; the limit is %d", i + 1,
                           stop.size, STREAM_MAX_STOP_BYTES);
        if (utf8_valid_size(stop) < stop.size)
            return err_set(err, EILSEQ, "stop string %zu is not UTF-8", i + 1);
    }
    return 0;
}

struct stream *stream_new(const char *const *stops, size_t n_stops, struct err *err) {
    if (stream_check_stops(stops, n_stops, err) < 0) return NULL;
    struct stream *stream = xcalloc(1, sizeof *stream);
    stream->n_stops = n_stops;
    for (size_t i = 0; i < n_stops; i++)
        stream->stops[i] = (struct stop){.text = xstrdup(stops[i]), .size = strlen(stops[i])};
    return stream;
}

void stream_free(struct stream *stream) {
    if (!stream) return;
    for (size_t i = 0; i < stream->n_stops; i++) free(stream->stops[i].text);
    buffer_fini(&stream->text);
    buffer_fini(&stream->bytes);
    free(stream);
}

static void drop_front(struct buffer *buffer, size_t size) {
    if (size == 0) return;
    buffer->size -= size;
    memmove(buffer->data, buffer->data + size, buffer->size);
}

/* The first stop string to be completed ends the text; of several at once, the longest. */
static void add_character(struct stream *stream, int32_t code) {
    struct buffer *text = &stream->text;
    size_t old_size = text->size, cut_size = 0;
    utf8_append(text, code);
    const char *end = text->data + text->size;

    for (struct stop *stop = stream->stops; stop < stream->stops + stream->n_stops; stop++) {
        size_t n = min_u64(stop->n_matched + text->size - old_size, stop->size);
        while (n > 0 && memcmp(end - n, stop->text, n) != 0) n--;
        stop->n_matched = n;
        if (n < stop->size || n <= cut_size) continue;
        cut_size = n;
        stream->found = (int)(stop - stream->stops);
    }
    text->size -= cut_size;
    stream->stopped = cut_size > 0;
}

static void decode_bytes(struct stream *stream, enum step step) {
    size_t at = 0;
    while (at < stream->bytes.size && !stream->stopped) {
        struct utf8_char next = utf8_decode(buffer_span(&stream->bytes), at);
        if (next.code == UTF8_CUT && step != FINISH) break;
        int32_t code = next.code < 0 ? UTF8_REPLACEMENT : next.code;
        if (step == PASS)
            utf8_append(&stream->text, code);
        else
            add_character(stream, code);
        at += next.size;
    }
    drop_front(&stream->bytes, at);
}

static struct span advance(struct stream *stream, struct span piece, enum step step) {
    if (stream->stopped) return span_of("");
    drop_front(&stream->text, stream->chunk_size);
    buffer_append(&stream->bytes, piece);
    decode_bytes(stream, step);

    size_t held_size = 0;
    for (struct stop *stop = stream->stops; stop < stream->stops + stream->n_stops; stop++) {
        if (step != PUSH || stream->stopped) stop->n_matched = 0;
        held_size = max_u64(held_size, stop->n_matched);
    }
    stream->chunk_size = stream->text.size - held_size;
    return span_slice(buffer_span(&stream->text), 0, stream->chunk_size);
}

struct span stream_push(struct stream *stream, struct span piece) {
    return advance(stream, piece, stream->ignores_stops ? PASS : PUSH);
}

void stream_ignore_stops(struct stream *stream, bool ignores) {
    stream->ignores_stops = ignores;
}

struct span stream_pass(struct stream *stream, struct span piece) {
    return advance(stream, piece, PASS);
}

struct span stream_finish(struct stream *stream) {
    return advance(stream, span_of(""), FINISH);
}

bool stream_stopped(const struct stream *stream) {
    return stream->stopped;
}

int stream_found_stop(const struct stream *stream) {
    return stream->stopped ? stream->found : -1;
}
