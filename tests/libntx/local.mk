# test_library.py runs these, on models that it makes.
check_PROGRAMS += tests/libntx/host
tests_libntx_host_SOURCES = tests/libntx/host.c
tests_libntx_host_LDFLAGS = $(AM_LDFLAGS) -Wl,-rpath,'$$ORIGIN/../..'
tests_libntx_host_LDADD = libntx.so.0 $(CMOCKA_LIBS)

check_PROGRAMS += tests/libntx/example
tests_libntx_example_SOURCES = frontend/libntx/example.c
tests_libntx_example_LDFLAGS = $(tests_libntx_host_LDFLAGS)
tests_libntx_example_LDADD = libntx.so.0
