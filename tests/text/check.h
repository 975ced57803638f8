/* cmocka, and what the tests of this folder add to it. */
#ifndef NTX_TESTS_TEXT_CHECK_H
#define NTX_TESTS_TEXT_CHECK_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "frontend/text/span.h"
#include "shared/err.h"

/* A string literal, with any NULs inside it. */
#define BYTES(literal) ((struct span){literal, sizeof(literal) - 1})

static inline void assert_span(struct span actual, struct span expected) {
    if (!span_equals(actual, expected))
        fail_msg("\"%.*s\" is not \"%.*s\"", (int)actual.size, actual.data, (int)expected.size,
                 expected.data);
}

static inline void assert_says(const struct err *err, const char *words) {
    if (!strstr(err->text, words)) fail_msg("\"%s\" does not say \"%s\"", err->text, words);
}

/* From 0 to bound - 1, by Knuth's MMIX generator. */
static inline uint32_t random_below(uint64_t *state, uint32_t bound) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)((*state >> 32) * bound >> 32);
}

#endif
