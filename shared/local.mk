noinst_LIBRARIES += shared/libshared.a
shared_libshared_a_SOURCES = \
	shared/err.c shared/err.h \
	shared/log.c shared/log.h \
	shared/memory.c shared/memory.h \
	shared/sha256.h \
	shared/sysfs.c shared/sysfs.h \
	shared/user_state.c shared/user_state.h \
	shared/util.c shared/util.h

include shared/draft/local.mk
include shared/ipc/local.mk
include shared/model/local.mk
include shared/trace/local.mk
