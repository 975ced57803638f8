noinst_LIBRARIES += frontend/http/libhttp.a
frontend_http_libhttp_a_SOURCES = \
	frontend/http/access.c frontend/http/access.h \
	frontend/http/completions.c frontend/http/completions.h \
	frontend/http/exchange.c frontend/http/exchange.h \
	frontend/http/listener.c frontend/http/listener.h \
	frontend/http/metrics.c frontend/http/metrics.h \
	frontend/http/port.h \
	frontend/http/server.c frontend/http/server.h \
	frontend/http/transport.c frontend/http/transport.h \
	frontend/http/unloader.c frontend/http/unloader.h
HTTP_LIBS = frontend/http/libhttp.a $(MHD_LIBS)
