if HAVE_CUDA
gpuworker_backend_libbackend_a_SOURCES += gpuworker/backend/cuda.c \
	gpuworker/backend/nvml.c gpuworker/backend/nvml.h
BACKEND_LIBS += kernels/cuda/libcuda_kernels.a $(CUDA_LIBS)
endif
