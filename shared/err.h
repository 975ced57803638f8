/* The one error mechanism. A fallible function takes `struct err *` last and returns -1 or NULL.
 * The struct has a fixed size and no pointers, so it crosses a ring unchanged. */
#ifndef NTX_SHARED_ERR_H
#define NTX_SHARED_ERR_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ERR_TEXT_BYTES = 764 };

struct err {
    int32_t code;              /* errno-style */
    char text[ERR_TEXT_BYTES]; /* one line: the object, the cause and, if known, the cure */
};

#define ERR_PRINTF(at) __attribute__((cold, nonnull(1), format(printf, (at), (at) + 1)))

/* Text that does not fit loses its middle, and control characters become '?'. */
void err_format(struct err *err, int code, const char *format, ...) ERR_PRINTF(3);
void err_format_errno(struct err *err, const char *format, ...) ERR_PRINTF(2);
void err_prefix(struct err *err, const char *format, ...) ERR_PRINTF(2);

static inline int err_failed(void) {
    return -1;
}

/* Each yields -1, in a way that compilers and analysers can see. */
#define err_set(err, code, ...) (err_format(err, code, __VA_ARGS__), err_failed())
#define err_sys(err, ...) (err_format_errno(err, __VA_ARGS__), err_failed()) /* "text: errno's" */
#define err_wrap(err, ...) (err_prefix(err, __VA_ARGS__), err_failed())      /* "text: earlier" */

/* Takes over an error that a peer sent, whose text may be unterminated or hold anything. */
int err_adopt(struct err *err, const struct err *from_peer);

#ifdef __cplusplus
}
#endif

#endif
