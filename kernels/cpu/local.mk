noinst_LIBRARIES += kernels/cpu/libcpu.a
kernels_cpu_libcpu_a_SOURCES = \
	kernels/compress.h kernels/mhc.h kernels/path.h kernels/select.h kernels/turn.h \
	kernels/convolution.h kernels/depth.h kernels/history.h \
	kernels/delta_layout.h kernels/delta_net.h kernels/hyper.h kernels/indexer.h \
	kernels/fetch.h kernels/fetch_plan.h \
	kernels/kernels.h kernels/mixture.h kernels/ngram.h \
	kernels/cpu/attention.c \
	kernels/cpu/avx2.c kernels/cpu/avx2.h \
	kernels/cpu/avx2_grids.h \
	kernels/cpu/avx2_tiles.c \
	kernels/cpu/avx2_unpack.h \
	kernels/cpu/avx2_weights.h \
	kernels/cpu/avx512.c \
	kernels/cpu/clip.c \
	kernels/cpu/compress.c \
	kernels/cpu/convolution.c \
	kernels/cpu/delta_net.c \
	kernels/cpu/depth.c \
	kernels/cpu/experts.c \
	kernels/cpu/fetch.c \
	kernels/cpu/gate.c \
	kernels/cpu/hyper.c \
	kernels/cpu/indexer.c \
	kernels/cpu/isa.h \
	kernels/cpu/matmul.c \
	kernels/cpu/mhc.c \
	kernels/cpu/ngram.c \
	kernels/cpu/norm.c \
	kernels/cpu/one_lane.h \
	kernels/cpu/ops.h \
	kernels/cpu/pool.c kernels/cpu/pool.h \
	kernels/cpu/portable.c \
	kernels/cpu/product.c kernels/cpu/product.h \
	kernels/cpu/route.c \
	kernels/cpu/select.c \
	kernels/cpu/shortlist.c kernels/cpu/shortlist.h \
	kernels/cpu/softcap.c \
	kernels/cpu/top.c \
	kernels/cpu/turn.c
