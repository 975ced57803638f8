# With MODEL=FILE, it also generates from that model.
installcheck-local:
	$(srcdir)/tests/package/installed.sh "$(bindir)" "$(libdir)" "$(MODEL)"
