shared_libshared_a_SOURCES += \
	shared/draft/acceptance.c shared/draft/acceptance.h \
	shared/draft/fit.c shared/draft/fit.h \
	shared/draft/speed.c shared/draft/speed.h
