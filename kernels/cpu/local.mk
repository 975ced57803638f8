noinst_LIBRARIES += kernels/cpu/libcpu.a
kernels_cpu_libcpu_a_SOURCES = \
	kernels/kernels.h
