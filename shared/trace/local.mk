shared_libshared_a_SOURCES += \
	shared/trace/journal.c shared/trace/journal.h \
	shared/trace/span.c shared/trace/span.h \
	shared/trace/trace.c shared/trace/trace.h
