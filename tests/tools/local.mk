check_PROGRAMS += tests/tools/driver
tests_tools_driver_SOURCES = tests/tools/driver.c
tests_tools_driver_LDADD = frontend/engine/libengine.a shared/libshared.a $(JANSSON_LIBS) -lm
