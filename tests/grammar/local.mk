check_PROGRAMS += tests/grammar/probe
tests_grammar_probe_SOURCES = tests/grammar/probe.c
tests_grammar_probe_LDADD = $(PROMPT_LIBS) $(JINJA_LIBS) $(TEXT_LIBS) shared/libshared.a
