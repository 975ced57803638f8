check_PROGRAMS += tests/io/bench_read
tests_io_bench_read_LDADD = gpuworker/io/libio.a shared/libshared.a
