io_tests = \
	tests/io/test_channel \
	tests/io/test_daemon \
	tests/io/test_device_ring \
	tests/io/test_memory \
	tests/io/test_peers \
	tests/io/test_regions \
	tests/io/test_ring \
	tests/io/test_sandbox \
	tests/io/test_sources \
	tests/io/test_busy_poll
TESTS += $(io_tests)
check_PROGRAMS += $(io_tests) tests/io/bench_read tests/io/without_uring

noinst_LIBRARIES += tests/io/librig.a
tests_io_librig_a_SOURCES = \
	tests/io/check.c tests/io/check.h \
	tests/io/forbid.c tests/io/forbid.h \
	tests/io/rig.c tests/io/rig.h

io_test_libs = tests/io/librig.a gpuworker/io/libio.a ioserver/libioserver.a shared/libshared.a
tests_io_test_channel_LDADD = $(io_test_libs) $(CMOCKA_LIBS)
tests_io_test_daemon_LDADD = $(io_test_libs) $(CMOCKA_LIBS) $(UV_LIBS)
tests_io_test_device_ring_LDADD = $(io_test_libs) $(CMOCKA_LIBS) $(UV_LIBS)
tests_io_test_memory_LDADD = $(io_test_libs) $(CMOCKA_LIBS)
tests_io_test_peers_LDADD = $(io_test_libs) $(CMOCKA_LIBS)
tests_io_test_regions_LDADD = $(io_test_libs) $(CMOCKA_LIBS)
tests_io_test_ring_LDADD = $(io_test_libs) $(CMOCKA_LIBS)
tests_io_test_sandbox_LDADD = $(io_test_libs) $(CMOCKA_LIBS) $(UV_LIBS) $(URING_LIBS) $(SECCOMP_LIBS)
tests_io_test_sources_LDADD = $(io_test_libs) $(CMOCKA_LIBS)
tests_io_test_busy_poll_LDADD = $(io_test_libs) $(CMOCKA_LIBS) $(UV_LIBS)
tests_io_bench_read_LDADD = gpuworker/io/libio.a shared/libshared.a
tests_io_without_uring_LDADD = tests/io/librig.a
