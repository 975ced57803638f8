/* Reads a JSON number, byte by byte, against bounds. A digit is taken only if some number within
 * them begins that way. Numbers fit int64_t and have at most 18 decimals; only one without bounds
 * may have an exponent, of two digits. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_NUMBER_H
#define NTX_FRONTEND_TEXT_GRAMMAR_NUMBER_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/scan.h"

/* A long double holds every int64_t and every double exactly. */
struct number_bound {
    long double value; /* infinite if there is none */
    bool exclusive;
};

struct number {
    struct number_bound low, high;
    /* In units of the last decimal: a factor, or 0 for any number; and the bounds, inclusive. */
    __int128 multiple;
    __int128 least, most;
};

/* {0} stands before the number. Without padding, so equal scans have equal bytes. */
struct number_scan {
    uint64_t whole, fraction; /* the digits so far, as integers */
    uint16_t phase, negative;
    uint32_t n_digits; /* of the fraction or the exponent */
};

/* Makes the number a multiple of `factor` too, as a decimal: 0.07 is one of 0.01. False if the
 * factor is not above 0, or if it or the product is beyond our numbers. */
bool number_add_factor(struct number *number, long double factor);

/* Fills in `least` and `most`, and says whether there is any such number. */
bool number_prepare(struct number *number);
enum scan_result number_step(const struct number *number, struct number_scan *scan, uint8_t byte);

/* Needs no preparing. */
bool number_matches(const struct number *number, long double value);

#endif
