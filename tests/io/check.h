/* cmocka, and what all the tests in this folder add to it. */
#ifndef NTX_TESTS_IO_CHECK_H
#define NTX_TESTS_IO_CHECK_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/types.h>

#include <cmocka.h>

#include "shared/err.h"

enum { NOBODY = 65534, PATIENCE_MS = 60000 };

/* Where the call under test puts its error. */
extern struct err error;

#define TEST(name) static void name(void **state __attribute__((unused)))

/* cmocka's failures jump out of the test; abort() tells analysers so. */
#define assert_ok(condition)                                                                       \
    ((condition) ? (void)0 : (check_fail(#condition, __FILE__, __LINE__), abort()))
#define assert_error(condition, code_, words)                                                      \
    do {                                                                                           \
        assert_true(condition);                                                                    \
        assert_contains(error.text, words);                                                        \
        assert_int_equal(error.code, code_);                                                       \
    } while (0)
#define assert_contains(text, words) check_contains(text, words, __FILE__, __LINE__)
#define skip_unless(condition, reason)                                                             \
    ((condition) ? (void)0 : (print_message("skipped: %s\n", reason), skip(), abort()))

void check_fail(const char *condition, const char *file, int line);
void check_contains(const char *text, const char *words, const char *file, int line);

/* A test's set-up and teardown: it runs in an empty folder, under a time limit. */
int enter_scratch(void **state);
int leave_scratch(void **state);
#define SCRATCH_TEST(name) cmocka_unit_test_setup_teardown(name, enter_scratch, leave_scratch)

/* Makes the folders on the way too. */
void write_text(const char *path, const char *text);

/* The child is killed if this process ends first. */
pid_t fork_child(void);
int await_exit(pid_t child); /* its status, or 128 plus a signal */

bool is_readable(int fd, int timeout_ms);
int count_descriptors(pid_t process);

#endif
