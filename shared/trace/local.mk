shared_libshared_a_SOURCES += \
	shared/trace/trace_ring.c shared/trace/trace_ring.h \
	shared/trace/span.c shared/trace/span.h \
	shared/trace/trace.c shared/trace/trace.h
