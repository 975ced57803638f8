TESTS += tests/vfio/test_driver
check_PROGRAMS += tests/vfio/lose_pages tests/vfio/test_driver tests/vfio/verify_drive

tests_vfio_lose_pages_LDADD = gpuworker/io/libio.a shared/libshared.a
tests_vfio_test_driver_LDADD = $(io_test_libs) $(CMOCKA_LIBS)
tests_vfio_verify_drive_LDADD = gpuworker/io/libio.a shared/libshared.a
