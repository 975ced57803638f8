shared_libshared_a_SOURCES += \
	shared/ipc/channel.c shared/ipc/channel.h \
	shared/ipc/daemon.c shared/ipc/daemon.h \
	shared/ipc/cost.c shared/ipc/cost.h \
	shared/ipc/io_proto.h shared/ipc/io_ring.h \
	shared/ipc/launch_proto.h \
	shared/ipc/notify.c shared/ipc/notify.h \
	shared/ipc/ring.c shared/ipc/ring.h \
	shared/ipc/shm.c shared/ipc/shm.h \
	shared/ipc/socket.c shared/ipc/socket.h \
	shared/ipc/trust.c shared/ipc/trust.h \
	shared/ipc/busy_poll.c shared/ipc/busy_poll.h \
	shared/ipc/work_proto.h \
	shared/ipc/yield.c shared/ipc/yield.h
