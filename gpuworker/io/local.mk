noinst_LIBRARIES += gpuworker/io/libio.a
gpuworker_io_libio_a_SOURCES = gpuworker/io/client.c gpuworker/io/client.h
