#include "frontend/text/grammar/number.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum phase { BEFORE, AFTER_MINUS, IN_WHOLE, IN_FRACTION, AFTER_E, IN_EXPONENT };
enum { MAX_DECIMALS = 18, MAX_EXPONENT_DIGITS = 2 };

#define ONE ((__int128)1000000000000000000)
#define LARGEST (INT64_MAX * ONE)

/* The least count of units that is no less than the shortest decimal that reads back as `value`.
 * Reading is monotonic, so every decimal from there up reads as `value` or more. */
static __int128 decimal_ceiling(double value) {
    char text[32];
    int n_decimals = -1;
    do snprintf(text, sizeof text, "%.*e", ++n_decimals, value);
    while (strtod(text, NULL) != value);

    __int128 units = 0;
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9') units = units * 10 + (*at - '0');
    long shift = strtol(at + 1, NULL, 10) - n_decimals + MAX_DECIMALS;
    for (; shift > 0; shift--) units *= 10;
    for (; shift < 0; shift++) units = (units + (value > 0 ? 9 : 0)) / 10;
    return value < 0 ? -units : units;
}

static __int128 least_units(long double low, bool exclusive, bool whole) {
    if (low < -INT64_MAX) return -LARGEST;
    if (low > INT64_MAX) return LARGEST + 1;
    if (whole) return (__int128)(exclusive ? floorl(low) + 1 : ceill(low)) * ONE;
    /* Whoever reads the number rounds it to a double, which must still be within the bound. */
    double inside = low;
    if (inside < low || (inside == low && exclusive)) inside = nextafter(inside, INFINITY);
    return fabs(inside) < 0x1p53 ? decimal_ceiling(inside) : (__int128)inside * ONE;
}

/* Whether an allowed number has this sign and a magnitude from `first` to `last` units. */
static bool any_between(const struct number *number, bool negative, __int128 first, __int128 last) {
    __int128 least = negative ? -number->most : number->least;
    __int128 most = negative ? -number->least : number->most;
    if (first < least) first = least;
    if (last > most) last = most;
    if (first > last) return false;
    return number->multiple == 0 || last - last % number->multiple >= first;
}

/* False if it has too many digits. */
static bool exact_units(long double value, __int128 *units) {
    if (fabsl(value) > INT64_MAX) return false;
    bool is_whole = value == floorl(value);
    *units = is_whole ? (__int128)value * ONE : decimal_ceiling(value);
    return is_whole || *units == -decimal_ceiling(-value);
}

bool number_add_factor(struct number *number, long double factor) {
    __int128 units;
    if (!exact_units(factor, &units) || units <= 0) return false;
    __int128 divisor = units, known = number->multiple > 0 ? number->multiple : units;
    for (__int128 other = known; other != 0;) {
        __int128 rest = divisor % other;
        divisor = other;
        other = rest;
    }
    if (known / divisor > LARGEST / units) return false;
    number->multiple = known / divisor * units;
    return true;
}

static bool is_integer(const struct number *number) {
    return number->multiple != 0 && number->multiple % ONE == 0;
}

bool number_prepare(struct number *number) {
    bool whole = is_integer(number);
    number->least = least_units(number->low.value, number->low.exclusive, whole);
    number->most = -least_units(-number->high.value, number->high.exclusive, whole);
    return any_between(number, false, 0, LARGEST) || any_between(number, true, 0, LARGEST);
}

static enum scan_result more_and_done_if(const struct number *number, bool negative,
                                         __int128 units) {
    return any_between(number, negative, units, units) ? SCAN_EITHER : SCAN_MORE;
}

static enum scan_result add_whole_digit(const struct number *number, struct number_scan *scan,
                                        int digit) {
    if (scan->phase == IN_WHOLE && (scan->whole == 0 || scan->whole > INT64_MAX / 10))
        return SCAN_REFUSED;
    if (scan->phase == AFTER_MINUS && digit == 0 && is_integer(number)) return SCAN_REFUSED;
    scan->phase = IN_WHOLE;
    scan->whole = scan->whole * 10 + digit;
    /* With k digits to come, the number lies in [whole, whole + 1) times 10^k. */
    for (__int128 first = scan->whole * ONE, width = ONE; first <= LARGEST;
         first *= 10, width *= 10) {
        if (any_between(number, scan->negative, first, first + width - 1))
            return more_and_done_if(number, scan->negative, scan->whole * ONE);
        if (scan->whole == 0) break;
    }
    return SCAN_REFUSED;
}

/* After the point or a decimal. */
static enum scan_result narrow_fraction(const struct number *number,
                                        const struct number_scan *scan) {
    __int128 width = 1;
    for (uint32_t i = scan->n_digits; i < MAX_DECIMALS; i++) width *= 10;
    __int128 first = scan->whole * ONE + scan->fraction * width;
    if (!any_between(number, scan->negative, first, first + width - 1)) return SCAN_REFUSED;
    return scan->n_digits ? more_and_done_if(number, scan->negative, first) : SCAN_MORE;
}

static enum scan_result add_digit(const struct number *number, struct number_scan *scan,
                                  int digit) {
    if (scan->phase <= IN_WHOLE) return add_whole_digit(number, scan, digit);
    if (scan->phase == IN_FRACTION) {
        if (scan->n_digits++ == MAX_DECIMALS) return SCAN_REFUSED;
        scan->fraction = scan->fraction * 10 + digit;
        return narrow_fraction(number, scan);
    }
    scan->phase = IN_EXPONENT;
    return ++scan->n_digits < MAX_EXPONENT_DIGITS ? SCAN_EITHER : SCAN_DONE;
}

enum scan_result number_step(const struct number *number, struct number_scan *scan, uint8_t byte) {
    if (byte >= '0' && byte <= '9') return add_digit(number, scan, byte - '0');
    if (scan->phase == BEFORE && byte == '-' && any_between(number, true, 1, LARGEST)) {
        *scan = (struct number_scan){.phase = AFTER_MINUS, .negative = true};
        return SCAN_MORE;
    }
    if (is_integer(number)) return SCAN_REFUSED;
    if (scan->phase == IN_WHOLE && byte == '.') {
        scan->phase = IN_FRACTION;
        return narrow_fraction(number, scan);
    }
    bool after_digit = scan->phase == IN_WHOLE || (scan->phase == IN_FRACTION && scan->n_digits);
    bool unbounded = !number->multiple && isinf(number->low.value) && isinf(number->high.value);
    if (after_digit && unbounded && (byte == 'e' || byte == 'E')) {
        *scan = (struct number_scan){.phase = AFTER_E};
        return SCAN_MORE;
    }
    if (scan->phase == AFTER_E && (byte == '+' || byte == '-')) {
        scan->phase = IN_EXPONENT;
        return SCAN_MORE;
    }
    return SCAN_REFUSED;
}

bool number_matches(const struct number *number, long double value) {
    __int128 units;
    bool is_multiple =
        number->multiple == 0 ||
        (exact_units(value, &units) ? units % number->multiple == 0
                                    : fabsl(value) > INT64_MAX && ONE % number->multiple == 0);
    return (number->low.exclusive ? value > number->low.value : value >= number->low.value) &&
           (number->high.exclusive ? value < number->high.value : value <= number->high.value) &&
           is_multiple;
}
