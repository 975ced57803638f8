vfio_tests = tests/vfio/test_drive_source tests/vfio/test_parts
TESTS += $(vfio_tests)
check_PROGRAMS += $(vfio_tests) tests/vfio/lose_pages tests/vfio/verify_drive \
    tests/vfio/watch_ring

tests_vfio_test_drive_source_LDADD = $(io_test_libs) $(CMOCKA_LIBS) $(UV_LIBS)
tests_vfio_test_parts_LDADD = $(io_test_libs) $(CMOCKA_LIBS)
tests_vfio_lose_pages_LDADD = gpuworker/io/libio.a shared/libshared.a
tests_vfio_verify_drive_LDADD = gpuworker/io/libio.a shared/libshared.a
tests_vfio_watch_ring_LDADD = shared/libshared.a
