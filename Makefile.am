AM_CPPFLAGS = -I$(srcdir) -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 $(UV_CFLAGS) $(URING_CFLAGS) \
	$(PCRE2_CFLAGS) $(JANSSON_CFLAGS) $(CURL_CFLAGS) $(MHD_CFLAGS) $(EDIT_CFLAGS) \
	$(SECCOMP_CFLAGS) $(NETTLE_CFLAGS) $(CMOCKA_CFLAGS) $(CUDA_CFLAGS) \
	-DSOURCE_FOLDER='"$(srcdir)"'
# Without contraction the compiler never changes a rounding, so every build gives the same logits.
# libntx.so is linked from the programs' own libraries, hence -fPIC. It exports none of their
# functions, so the compiler may still inline them.
AM_CFLAGS = -std=c11 -pthread -ffp-contract=off -fPIC -fno-semantic-interposition \
	-Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes $(WERROR)
AM_LDFLAGS = -pthread -Wl,--as-needed
ARFLAGS = cr

bin_PROGRAMS =
noinst_PROGRAMS =
noinst_LIBRARIES =
check_PROGRAMS =
TESTS =
CLEANFILES =
EXTRA_DIST = .clang-format .clang-tidy .pytest.ini .ruff.toml LICENSE README.md docs scripts

include shared/local.mk
include kernels/cpu/local.mk
include kernels/cuda/local.mk
include ioserver/local.mk
include gpuworker/backend/local.mk
include gpuworker/local.mk
include frontend/text/local.mk
include frontend/hub/local.mk
include frontend/cli/doctor/local.mk
include frontend/local.mk
include frontend/cli/manual/local.mk
include scripts/local.mk

if HAVE_CMOCKA
include tests/kernels/local.mk
include tests/io/local.mk
include tests/text/local.mk
include tests/hub/local.mk
include tests/cli/local.mk
include tests/worker/local.mk
include tests/template/local.mk
include tests/grammar/local.mk
include tests/spec/local.mk
include tests/generate/local.mk
include tests/libntx/local.mk
include tests/fuzz/local.mk
include tests/kv/local.mk
include tests/profile/local.mk
include tests/tools/local.mk
include tests/vfio/local.mk
else
check-local:
	@echo "the C tests need cmocka: install it and configure again" >&2; exit 1
endif

include tests/package/local.mk

# All of tests/ goes into the archive, less what a build in the source folder leaves there.
dist-hook:
	tar -C $(srcdir) -cf - --exclude='.*' --exclude=__pycache__ --exclude='*.[oa]' --exclude='*.log' \
		--exclude='*.trs' $(check_PROGRAMS:%=--exclude=%) tests | tar -C $(distdir) -xf -

# bash-completion loads a command's completion from a file of that command's name.
completiondir = $(datadir)/bash-completion/completions
completed_daemons = ntx-frontend ntx-gpuworker ntx-ioserver

install-data-local: install-units
	$(MKDIR_P) "$(DESTDIR)$(docdir)/docs" "$(DESTDIR)$(completiondir)"
	$(INSTALL_DATA) $(srcdir)/README.md "$(DESTDIR)$(docdir)"
	$(INSTALL_DATA) $(srcdir)/docs/*.* "$(DESTDIR)$(docdir)/docs"
	$(INSTALL_DATA) $(srcdir)/scripts/completion.bash "$(DESTDIR)$(completiondir)/ntx"
	cd "$(DESTDIR)$(completiondir)" && for name in $(completed_daemons); do ln -sf ntx $$name; done

uninstall-local: uninstall-units
	cd $(srcdir) && for page in README.md docs/*.*; do rm -f "$(DESTDIR)$(docdir)/$$page"; done
	for name in ntx $(completed_daemons); do rm -f "$(DESTDIR)$(completiondir)/$$name"; done
