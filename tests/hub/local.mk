check_PROGRAMS += tests/hub/test_gguf
TESTS += tests/hub/test_gguf
tests_hub_test_gguf_LDADD = shared/libshared.a $(CMOCKA_LIBS)
