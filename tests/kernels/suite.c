#include "tests/kernels/suite.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct rig *current;
static unsigned n_cases, n_failed;

void suite_count(bool passed, const char *description) {
    n_cases++;
    n_failed += !passed;
    if (!passed) printf("FAILED on %s: %s\n", current->name, description);
}

void suite_finish(void) {
    unsigned failed = n_failed, all = n_cases;
    n_failed = n_cases = 0;
    if (all == 0) skip();
    if (failed) fail_msg("%u of %u cases failed", failed, all);
}

static int lend_rig(void **state) {
    *state = current;
    return 0;
}

static int run_on(const char *name, bool is_quick, const struct CMUnitTest *tests, size_t n_tests) {
    current = rig_open(name, 0);
    current->is_quick = is_quick;
    printf("%s: %s\n", name, current->backend->device_name);
    int failed = _cmocka_run_group_tests(name, tests, n_tests, lend_rig, NULL);
    rig_close(current);
    return failed != 0;
}

int suite_main(int argc, char **argv, const struct CMUnitTest *tests, size_t n_tests) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    bool is_quick = argc > 1 && strcmp(argv[1], "--quick") == 0;
    argc -= is_quick;
    argv += is_quick;
    const char *wish = getenv("NTX_TEST_QUICK");
    is_quick |= wish && strcmp(wish, "1") == 0;
    if (argc > 2) cmocka_set_test_filter(argv[2]);
    if (argc > 1) return run_on(argv[1], is_quick, tests, n_tests);
    int failed = run_on("cpu", is_quick, tests, n_tests);
    return run_on("portable", is_quick, tests, n_tests) | failed;
}
