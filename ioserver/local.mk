bin_PROGRAMS += ntx-ioserver
ntx_ioserver_SOURCES = ioserver/main.c
ntx_ioserver_LDADD = ioserver/libioserver.a shared/libshared.a $(UV_LIBS) $(URING_LIBS) \
	$(SECCOMP_LIBS)

noinst_LIBRARIES += ioserver/libioserver.a
ioserver_libioserver_a_SOURCES = \
	ioserver/device_ring.c ioserver/device_ring.h \
	ioserver/file.c ioserver/file.h \
	ioserver/file_source.c ioserver/file_source.h \
	ioserver/gather.c ioserver/gather.h \
	ioserver/options.c ioserver/options.h \
	ioserver/pace.c ioserver/pace.h \
	ioserver/page_cache.c ioserver/page_cache.h \
	ioserver/queue.h \
	ioserver/region.c ioserver/region.h \
	ioserver/sandbox.c ioserver/sandbox.h \
	ioserver/server.c ioserver/server.h \
	ioserver/source.h \
	ioserver/thread_pool.c ioserver/thread_pool.h \
	ioserver/uring.c ioserver/uring.h \
	ioserver/watch.c ioserver/watch.h

include ioserver/nvme/local.mk
