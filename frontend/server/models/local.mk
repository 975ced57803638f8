noinst_LIBRARIES += frontend/server/models/libmodels.a
frontend_server_models_libmodels_a_SOURCES = \
	frontend/server/models/instance.c frontend/server/models/instance.h \
	frontend/server/models/launch.c frontend/server/models/launch.h \
	frontend/server/models/model_list.c frontend/server/models/model_list.h \
	frontend/server/models/registry.c frontend/server/models/registry.h \
	frontend/server/models/status_socket.c frontend/server/models/status_socket.h
MODELS_LIBS = frontend/server/models/libmodels.a
