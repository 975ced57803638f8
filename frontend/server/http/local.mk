noinst_LIBRARIES += frontend/server/http/libhttp.a
frontend_server_http_libhttp_a_SOURCES = \
	frontend/server/http/access.c frontend/server/http/access.h \
	frontend/server/http/exchange.c frontend/server/http/exchange.h \
	frontend/server/http/health.c frontend/server/http/health.h \
	frontend/server/http/inquiry.c frontend/server/http/inquiry.h \
	frontend/server/http/listener.c frontend/server/http/listener.h \
	frontend/server/http/metrics.c frontend/server/http/metrics.h \
	frontend/server/http/peer.c frontend/server/http/peer.h \
	frontend/server/http/port.h \
	frontend/server/http/queue.c frontend/server/http/queue.h \
	frontend/server/http/server.c frontend/server/http/server.h \
	frontend/server/http/status.c frontend/server/http/status.h \
	frontend/server/http/transport.c frontend/server/http/transport.h \
	frontend/server/http/unloader.c frontend/server/http/unloader.h \
	frontend/server/http/web.c frontend/server/http/web.h
HTTP_LIBS = frontend/server/http/libhttp.a $(MHD_LIBS)
