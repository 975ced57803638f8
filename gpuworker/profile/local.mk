gpuworker_backend_libbackend_a_SOURCES += gpuworker/profile/stopwatch.c gpuworker/profile/stopwatch.h
