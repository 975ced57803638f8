check_PROGRAMS += tests/hub/test_gguf tests/hub/test_sha256
TESTS += tests/hub/test_gguf tests/hub/test_sha256
tests_hub_test_gguf_LDADD = shared/libshared.a $(CMOCKA_LIBS)
tests_hub_test_sha256_LDADD = $(HUB_LIBS) shared/libshared.a $(CMOCKA_LIBS)
