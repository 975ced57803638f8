check_PROGRAMS += tests/grammar/probe
tests_grammar_probe_SOURCES = tests/grammar/probe.c
tests_grammar_probe_LDADD = $(REPLY_LIBS) $(GRAMMAR_LIBS) $(TEXT_LIBS) shared/libshared.a \
	$(JANSSON_LIBS)
