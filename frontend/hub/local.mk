noinst_LIBRARIES += frontend/hub/libhub.a
frontend_hub_libhub_a_SOURCES = \
	frontend/hub/cache.c frontend/hub/cache.h \
	frontend/hub/catalog.c frontend/hub/catalog.h \
	frontend/hub/companion.c frontend/hub/companion.h \
	frontend/hub/convert/config.c frontend/hub/convert/config.h \
	frontend/hub/convert/convert.c frontend/hub/convert/convert.h \
	frontend/hub/convert/encode.c frontend/hub/convert/encode.h \
	frontend/hub/convert/header.c frontend/hub/convert/header.h \
	frontend/hub/convert/safetensors.c frontend/hub/convert/safetensors.h \
	frontend/hub/convert/sampling.c frontend/hub/convert/sampling.h \
	frontend/hub/convert/scheme.c frontend/hub/convert/scheme.h \
	frontend/hub/convert/shape.h \
	frontend/hub/convert/source.c frontend/hub/convert/source.h \
	frontend/hub/convert/vocab.c frontend/hub/convert/vocab.h \
	frontend/hub/download.c frontend/hub/download.h \
	frontend/hub/files.c frontend/hub/files.h \
	frontend/hub/http.c frontend/hub/http.h \
	frontend/hub/hub.c frontend/hub/hub.h \
	frontend/hub/match.c frontend/hub/match.h \
	frontend/hub/ollama.c frontend/hub/ollama.h \
	frontend/hub/progress.c frontend/hub/progress.h \
	frontend/hub/pull.c frontend/hub/pull.h \
	frontend/hub/remote.c frontend/hub/remote.h \
	frontend/hub/remove.c frontend/hub/remove.h \
	frontend/hub/sha256.c frontend/hub/sha256.h \
	frontend/hub/shards.c frontend/hub/shards.h \
	frontend/hub/stub.c frontend/hub/stub.h \
	frontend/hub/variant.c frontend/hub/variant.h

HUB_LIBS = frontend/hub/libhub.a $(CURL_LIBS) $(JANSSON_LIBS) $(NETTLE_LIBS) -lm
