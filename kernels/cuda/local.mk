cuda_headers = \
	kernels/cuda/attention.cuh \
	kernels/cuda/attention_relative.cuh \
	kernels/cuda/cuda.h \
	kernels/cuda/delta.cuh \
	kernels/cuda/delta_tiles.cuh \
	kernels/cuda/device.cuh \
	kernels/cuda/expert_gemv.cuh \
	kernels/cuda/expert_strips.cuh \
	kernels/cuda/experts.cuh \
	kernels/cuda/format.cuh \
	kernels/cuda/formats.cuh \
	kernels/cuda/formats_coded.cuh \
	kernels/cuda/gemm.cuh \
	kernels/cuda/gemm_tile.cuh \
	kernels/cuda/gemv.cuh \
	kernels/cuda/gemv_input.cuh \
	kernels/cuda/gemv_long.cuh \
	kernels/cuda/graphs.cuh \
	kernels/cuda/history.cuh \
	kernels/cuda/int8.cuh \
	kernels/cuda/launch.cuh \
	kernels/cuda/mailbox.cuh \
	kernels/cuda/matmul.cuh \
	kernels/cuda/norm.cuh \
	kernels/cuda/polling.cuh \
	kernels/cuda/route.cuh

SUFFIXES = .cu

if HAVE_CUDA
noinst_LIBRARIES += kernels/cuda/libcuda_kernels.a
kernels_cuda_libcuda_kernels_a_SOURCES = $(cuda_headers) \
	kernels/cuda/attention.cu \
	kernels/cuda/attention_short.cu \
	kernels/cuda/attention_sparse.cu \
	kernels/cuda/attention_wide.cu \
	kernels/cuda/capped_gating.cu \
	kernels/cuda/clip.cu \
	kernels/cuda/compress.cu \
	kernels/cuda/convolution.cu \
	kernels/cuda/copy.cu \
	kernels/cuda/delta_channels.cu \
	kernels/cuda/delta_chunks.cu \
	kernels/cuda/delta_steps.cu \
	kernels/cuda/depth.cu \
	kernels/cuda/expert_gemv.cu \
	kernels/cuda/expert_strips.cu \
	kernels/cuda/expert_token.cu \
	kernels/cuda/experts.cu \
	kernels/cuda/fetch.cu \
	kernels/cuda/gemm.cu \
	kernels/cuda/gemm_int8.cu \
	kernels/cuda/gemm_narrow.cu \
	kernels/cuda/gemm_stack.cu \
	kernels/cuda/gemv.cu \
	kernels/cuda/gemv_long.cu \
	kernels/cuda/graphs.cu \
	kernels/cuda/hyper.cu \
	kernels/cuda/indexer.cu \
	kernels/cuda/launch.cu \
	kernels/cuda/matmul.cu \
	kernels/cuda/mhc.cu \
	kernels/cuda/mix.cu \
	kernels/cuda/ngram.cu \
	kernels/cuda/norm.cu \
	kernels/cuda/route.cu \
	kernels/cuda/select.cu \
	kernels/cuda/softcap.cu \
	kernels/cuda/top.cu

# Automake does not track what .cu files include.
$(kernels_cuda_libcuda_kernels_a_OBJECTS): $(cuda_headers) kernels/kernels.h kernels/mixture.h \
	kernels/compress.h kernels/mhc.h kernels/path.h kernels/select.h kernels/turn.h \
	kernels/convolution.h kernels/depth.h kernels/history.h \
	kernels/fetch.h kernels/fetch_plan.h shared/ipc/io_ring.h \
	kernels/delta_layout.h kernels/delta_net.h kernels/hyper.h kernels/indexer.h kernels/ngram.h \
	shared/err.h shared/model/half.h shared/model/quant.h shared/model/quant_codes.h shared/util.h

.cu.o:
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(NVCC) -std=c++17 -O2 -I$(srcdir) -Xcompiler -Wall,-Wextra \
		--threads 0 $(CUDA_GENCODE) $(NVCC_WERROR) $(NVCCFLAGS) -c -o $@ $<
endif
