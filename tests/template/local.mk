check_PROGRAMS += tests/template/mutate tests/template/probe

template_test_libs = $(JINJA_LIBS) $(TEXT_LIBS) shared/libshared.a $(JANSSON_LIBS)
tests_template_mutate_SOURCES = tests/template/mutate.c tests/template/fuzz.c tests/template/fuzz.h
tests_template_mutate_LDADD = $(template_test_libs)
tests_template_probe_SOURCES = tests/template/probe.c
tests_template_probe_LDADD = $(PROMPT_LIBS) $(template_test_libs)
