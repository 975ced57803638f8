shared_libshared_a_SOURCES += shared/ipc/work_proto.h
