check_PROGRAMS += tests/kv/test_company
TESTS += tests/kv/test_company
tests_kv_test_company_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
