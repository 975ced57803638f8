noinst_PROGRAMS += frontend/cli/manual/fill
frontend_cli_manual_fill_SOURCES = frontend/cli/manual/main.c
frontend_cli_manual_fill_LDADD = frontend/cli/libcli.a

filled_pages = ntx.1 ntx-frontend.1
nodist_man_MANS = $(filled_pages)
dist_man_MANS = docs/man/ntx-gpuworker.1 docs/man/ntx-ioserver.1 docs/man/libntx.3
CLEANFILES += $(filled_pages)

ntx.1: docs/man/ntx.1.in
ntx-frontend.1: docs/man/ntx-frontend.1.in
$(filled_pages): frontend/cli/manual/fill$(EXEEXT)
	$(AM_V_GEN)frontend/cli/manual/fill <$(srcdir)/docs/man/$@.in >$@.tmp && mv $@.tmp $@
