profile_tests = tests/profile/test_journal tests/profile/test_stopwatch tests/profile/test_verdict
check_PROGRAMS += $(profile_tests)
TESTS += $(profile_tests)

tests_profile_test_journal_LDADD = shared/libshared.a $(CMOCKA_LIBS)
tests_profile_test_stopwatch_LDADD = gpuworker/backend/libbackend.a shared/libshared.a $(CMOCKA_LIBS)
tests_profile_test_verdict_LDADD = $(MONITOR_LIBS) shared/libshared.a $(CMOCKA_LIBS) -lm
