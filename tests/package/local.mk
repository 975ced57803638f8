# With MODEL=FILE, it also asks that model a question.
installcheck-local:
	CC="$(CC) $(LDFLAGS)" $(srcdir)/tests/package/installed.sh \
		"$(bindir)" "$(libdir)" "$(docdir)" "$(MODEL)"
