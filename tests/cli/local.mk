check_PROGRAMS += tests/cli/test_client
TESTS += tests/cli/test_client
tests_cli_test_client_SOURCES = tests/cli/test_client.c
tests_cli_test_client_LDADD = frontend/engine/libengine.a shared/libshared.a $(CMOCKA_LIBS) -lm
