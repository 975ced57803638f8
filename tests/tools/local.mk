check_PROGRAMS += tests/tools/driver
tests_tools_driver_SOURCES = tests/tools/driver.c
tests_tools_driver_LDADD = frontend/libclient.a shared/libshared.a $(JANSSON_LIBS) -lm
