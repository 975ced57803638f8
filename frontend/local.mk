noinst_LIBRARIES += frontend/libclient.a
frontend_libclient_a_SOURCES = frontend/client.c frontend/client.h
