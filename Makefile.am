AM_CPPFLAGS = -I$(srcdir) -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 $(UV_CFLAGS) $(URING_CFLAGS) \
	$(PCRE2_CFLAGS) $(JANSSON_CFLAGS) $(CURL_CFLAGS) $(MHD_CFLAGS) $(EDIT_CFLAGS) \
	$(CMOCKA_CFLAGS) $(CUDA_CFLAGS)
# Without contraction the compiler never changes a rounding, so every build gives the same logits.
# libntx.so is linked from the programs' own libraries, hence -fPIC. It exports none of their
# functions, so the compiler may still inline them.
AM_CFLAGS = -std=c11 -pthread -ffp-contract=off -fPIC -fno-semantic-interposition \
	-Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes $(WERROR)
AM_LDFLAGS = -pthread -Wl,--as-needed
ARFLAGS = cr

bin_PROGRAMS =
noinst_LIBRARIES =
check_PROGRAMS =
TESTS =
CLEANFILES =
EXTRA_DIST = LICENSE README.md docs scripts

include shared/local.mk
include kernels/cpu/local.mk
include kernels/cuda/local.mk
include ioserver/local.mk
include gpuworker/backend/local.mk
include gpuworker/local.mk
include frontend/text/local.mk
include frontend/hub/local.mk
include frontend/local.mk

if HAVE_CMOCKA
include tests/kernels/local.mk
include tests/io/local.mk
include tests/text/local.mk
include tests/hub/local.mk
include tests/cli/local.mk
include tests/worker/local.mk
include tests/template/local.mk
include tests/grammar/local.mk
include tests/generate/local.mk
include tests/package/local.mk
include tests/tools/local.mk
endif
