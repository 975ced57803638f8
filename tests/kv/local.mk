kv_tests = tests/kv/test_batching tests/kv/test_pace
check_PROGRAMS += $(kv_tests)
TESTS += $(kv_tests)

tests_kv_test_batching_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
tests_kv_test_pace_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
