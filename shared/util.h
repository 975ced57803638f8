/* Arithmetic, allocation, time and sizes: the small things that every module needs. */
#ifndef NTX_SHARED_UTIL_H
#define NTX_SHARED_UTIL_H

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include "shared/err.h"

#define KIB (UINT64_C(1) << 10)
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

#define ARRAY_SIZE(array) (sizeof(array) / sizeof *(array))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

/* a - b, or 0 if that would be negative. */
static inline uint64_t sub_or_zero(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

static inline uint64_t div_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step;
}

static inline uint64_t round_up(uint64_t value, uint64_t step) {
    return div_up(value, step) * step;
}

static inline uint64_t round_down(uint64_t value, uint64_t step) {
    return value / step * step;
}

/* These abort when memory runs out, so they are for small or already bounded sizes. */
void *xcalloc(size_t count, size_t size) __attribute__((malloc, returns_nonnull));
void *xrealloc(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
char *xstrdup(const char *text) __attribute__((malloc, returns_nonnull));
char *xasprintf(const char *format, ...)
    __attribute__((malloc, returns_nonnull, format(printf, 1, 2)));

static inline uint64_t timespec_ns(struct timespec time) {
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* CLOCK_MONOTONIC, which all processes share. */
uint64_t now_ns(void);

/* A whole decimal number from `least` to `most`. */
int parse_int(const char *text, int64_t least, int64_t most, int64_t *value, struct err *err);

/* A binary size in any letter case: "24G", "24GiB", "1.5g", "512M", "0". */
int parse_size(const char *text, uint64_t *size_bytes, struct err *err);

/* A size for people, such as "1.5 GiB". The result lives to the end of the calling expression. */
struct size_text {
    char text[24];
};
struct size_text format_size(uint64_t size_bytes);

#endif
