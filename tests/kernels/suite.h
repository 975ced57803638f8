/* What the test programs share: each runs its cmocka tests on one back end after another.
 *
 *     test_matmul [--quick] [cpu|portable|cuda [PATTERN]]
 *
 * PATTERN selects tests by name, with * and ?. --quick, or NTX_TEST_QUICK=1, keeps to a few small
 * cases, which compute-sanitizer's racecheck gets through. The default is cpu, and then portable.
 */
#ifndef NTX_TESTS_KERNELS_SUITE_H
#define NTX_TESTS_KERNELS_SUITE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "shared/util.h"
#include "tests/kernels/rig.h"

/* `item` points to each element in turn. */
#define foreach(item, array) for (__auto_type(item) = (array); (item) < (&(array))[1]; (item)++)

/* Each test's state is the rig. */
int suite_main(int argc, char **argv, const struct CMUnitTest *tests, size_t n_tests);

/* A test goes on after a case that failed, so that one run shows the pattern, and ends with
 * suite_finish, which fails if any case did. */
void suite_count(bool passed, const char *description);
void suite_finish(void);

#endif
