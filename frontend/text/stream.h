/* Turns the bytes of generated tokens into chunks that are safe to show: each is valid UTF-8, and
 * none holds any part of a stop string that is then completed. Bytes that never become a character
 * come out as U+FFFD. How the bytes are split into pieces never changes the text. */
#ifndef NTX_FRONTEND_TEXT_STREAM_H
#define NTX_FRONTEND_TEXT_STREAM_H

#include <stdbool.h>
#include <stddef.h>

#include "frontend/text/span.h"
#include "shared/err.h"

enum { STREAM_MAX_STOPS = 64, STREAM_MAX_STOP_BYTES = 1024 };

struct stream;

/* Refuses a stop string that is empty, too long or not UTF-8. */
int stream_check_stops(const char *const *stops, size_t n_stops, struct err *err);

/* Checks and copies the stop strings. */
struct stream *stream_new(const char *const *stops, size_t n_stops, struct err *err);
void stream_free(struct stream *stream);

/* Takes a token's bytes and returns the text that is now certain: perhaps none, perhaps with NULs,
 * and valid until the next call. After a stop string it returns nothing more. */
struct span stream_push(struct stream *stream, struct span piece);

/* The same for bytes that no stop string may end or span. It releases what was held for one. */
struct span stream_pass(struct stream *stream, struct span piece);

/* While this is set, stream_push is stream_pass. */
void stream_ignore_stops(struct stream *stream, bool ignores);

/* At the end of generation, for whatever reason: returns what was held back, once. */
struct span stream_finish(struct stream *stream);

/* Whether a stop string was found; all the text before it has then been returned. */
bool stream_stopped(const struct stream *stream);
int stream_found_stop(const struct stream *stream); /* its index, or -1 */

#endif
