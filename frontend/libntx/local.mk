# To Automake libntx.so.0 is a program, which it links from the libraries that the others use.
libntxexecdir = $(libdir)
libntxexec_PROGRAMS = libntx.so.0
libntx_so_0_SOURCES = \
	frontend/libntx/generate.c \
	frontend/libntx/handle.c frontend/libntx/handle.h \
	frontend/libntx/keeper.c frontend/libntx/keeper.h \
	frontend/libntx/tokenize.c
libntx_so_0_LDFLAGS = $(AM_LDFLAGS) -shared -Wl,-soname,libntx.so.0 -Wl,--no-undefined \
	-Wl,--version-script=$(srcdir)/frontend/libntx/libntx.map
libntx_so_0_LDADD = $(TURN_LIBS) shared/libshared.a $(UV_LIBS) -ldl -lm
EXTRA_libntx_so_0_DEPENDENCIES = frontend/libntx/libntx.map
EXTRA_DIST += frontend/libntx/libntx.map frontend/libntx/ntx.pc.in

include_HEADERS = frontend/libntx/ntx.h
exampledir = $(docdir)/examples
dist_example_DATA = frontend/libntx/example.c

# For -lntx in the build folder.
noinst_DATA = libntx.so
CLEANFILES += libntx.so
libntx.so: libntx.so.0
	$(AM_V_GEN)ln -sf libntx.so.0 $@

# ntx.pc is written as it is installed, since `make install` may be given another prefix.
pkgconfigdir = $(libdir)/pkgconfig
install-exec-hook:
	ln -sf libntx.so.0 "$(DESTDIR)$(libdir)/libntx.so"
	$(MKDIR_P) "$(DESTDIR)$(pkgconfigdir)"
	sed -e 's|[@]prefix@|$(prefix)|' -e 's|[@]version@|$(VERSION)|' \
		-e 's|[@]libdir@|$(libdir)|' -e 's|[@]includedir@|$(includedir)|' \
		-e 's|=$(prefix)/|=$${prefix}/|' \
		$(srcdir)/frontend/libntx/ntx.pc.in >"$(DESTDIR)$(pkgconfigdir)/ntx.pc"
	chmod 644 "$(DESTDIR)$(pkgconfigdir)/ntx.pc"

uninstall-hook:
	rm -f "$(DESTDIR)$(libdir)/libntx.so" "$(DESTDIR)$(pkgconfigdir)/ntx.pc"
