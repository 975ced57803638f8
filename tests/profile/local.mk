profile_tests = tests/profile/test_trace_ring tests/profile/test_stopwatch tests/profile/test_verdict
check_PROGRAMS += $(profile_tests)
TESTS += $(profile_tests)

tests_profile_test_trace_ring_LDADD = shared/libshared.a $(CMOCKA_LIBS)
tests_profile_test_stopwatch_LDADD = gpuworker/backend/libbackend.a shared/libshared.a $(CMOCKA_LIBS)
tests_profile_test_verdict_LDADD = $(MONITOR_LIBS) $(CLI_LIBS) shared/libshared.a $(UV_LIBS) \
	$(CMOCKA_LIBS) -lm

if HAVE_CUDA
check_PROGRAMS += tests/profile/nvtx_tool.so
tests_profile_nvtx_tool_so_SOURCES = tests/profile/cuda_nvtx_tool.c
tests_profile_nvtx_tool_so_LDFLAGS = -shared
endif
