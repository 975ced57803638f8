noinst_LIBRARIES += gpuworker/backend/libbackend.a
gpuworker_backend_libbackend_a_SOURCES = \
	gpuworker/backend/backend.h \
	gpuworker/backend/cpu.c gpuworker/backend/cpu.h \
	gpuworker/backend/cpu_copier.c gpuworker/backend/cpu_copier.h \
	gpuworker/backend/cpu_cores.c gpuworker/backend/cpu_cores.h \
	gpuworker/backend/memory.c gpuworker/backend/memory.h \
	gpuworker/backend/stopwatch.c gpuworker/backend/stopwatch.h

# What a program that uses a back end links, before shared/libshared.a. cuda.mk adds to both lists.
BACKEND_LIBS = gpuworker/backend/libbackend.a kernels/cpu/libcpu.a
include gpuworker/backend/cuda.mk
BACKEND_LIBS += -lm
