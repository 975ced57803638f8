check_PROGRAMS += tests/spec/scorer tests/spec/test_sizing
TESTS += tests/spec/test_sizing

tests_spec_scorer_SOURCES = tests/spec/scorer.c
tests_spec_scorer_LDADD = frontend/engine/speculation/libspec.a frontend/engine/libengine.a $(JANSSON_LIBS) \
	$(TEXT_LIBS) shared/libshared.a -lm

tests_spec_test_sizing_SOURCES = tests/spec/test_sizing.c
tests_spec_test_sizing_LDADD = frontend/engine/speculation/libspec.a shared/libshared.a $(CMOCKA_LIBS) -lm
