text_tests = tests/text/test_prompt tests/text/test_sampler tests/text/test_stream \
	tests/text/test_tokenizer
check_PROGRAMS += $(text_tests) tests/text/probe
TESTS += $(text_tests)

text_test_libs = $(TEXT_LIBS) shared/libshared.a $(CMOCKA_LIBS)
tests_text_test_prompt_SOURCES = tests/text/test_prompt.c tests/text/check.h
tests_text_test_prompt_LDADD = $(text_test_libs)
tests_text_test_sampler_SOURCES = tests/text/test_sampler.c tests/text/header.c tests/text/header.h
tests_text_test_sampler_LDADD = frontend/engine/libengine.a $(text_test_libs)
tests_text_test_stream_SOURCES = tests/text/test_stream.c
tests_text_test_stream_LDADD = $(text_test_libs)
tests_text_test_tokenizer_SOURCES = tests/text/test_tokenizer.c tests/text/header.c
tests_text_test_tokenizer_LDADD = $(text_test_libs)
tests_text_probe_SOURCES = tests/text/probe.c
tests_text_probe_LDADD = frontend/engine/libengine.a $(TEXT_LIBS) shared/libshared.a $(JANSSON_LIBS)
