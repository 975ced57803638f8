check_PROGRAMS += tests/fuzz/api tests/fuzz/gguf tests/fuzz/ioserver tests/fuzz/worker

fuzz_sources = tests/fuzz/target.h
fuzz_ldflags = $(AM_LDFLAGS)
if HAVE_LIBFUZZER
fuzz_ldflags += -fsanitize=fuzzer -Wl,--no-as-needed -lm
else
fuzz_sources += tests/fuzz/replay.c
endif

tests_fuzz_api_SOURCES = tests/fuzz/api.c $(fuzz_sources)
tests_fuzz_api_LDFLAGS = $(fuzz_ldflags) -Wl,--wrap=turn_start -Wl,--wrap=turn_free
tests_fuzz_api_LDADD = $(API_LIBS) $(TURN_LIBS) shared/libshared.a

tests_fuzz_gguf_SOURCES = tests/fuzz/gguf.c $(fuzz_sources)
tests_fuzz_gguf_LDFLAGS = $(fuzz_ldflags) \
	-Wl,--wrap=io_sources,--wrap=reader_new,--wrap=reader_free,--wrap=reader_gather \
	-Wl,--wrap=reader_read_gguf
tests_fuzz_gguf_LDADD = $(TEXT_LIBS) $(ntx_gpuworker_LDADD)

tests_fuzz_ioserver_SOURCES = tests/fuzz/ioserver.c tests/fuzz/peer.c tests/fuzz/peer.h $(fuzz_sources)
tests_fuzz_ioserver_LDFLAGS = $(fuzz_ldflags)
tests_fuzz_ioserver_LDADD = $(ntx_ioserver_LDADD)

tests_fuzz_worker_SOURCES = tests/fuzz/worker.c tests/fuzz/peer.c $(fuzz_sources)
tests_fuzz_worker_LDFLAGS = $(fuzz_ldflags)
tests_fuzz_worker_LDADD = $(ntx_gpuworker_LDADD)

check_PROGRAMS += tests/fuzz/rogue
tests_fuzz_rogue_SOURCES = tests/fuzz/rogue.c tests/fuzz/peer.c
tests_fuzz_rogue_LDADD = shared/libshared.a

check_PROGRAMS += tests/fuzz/reply
tests_fuzz_reply_SOURCES = tests/fuzz/reply.c tests/text/header.c $(fuzz_sources)
tests_fuzz_reply_LDFLAGS = $(fuzz_ldflags)
tests_fuzz_reply_LDADD = $(REPLY_LIBS) $(GRAMMAR_LIBS) $(TEXT_LIBS) shared/libshared.a $(CMOCKA_LIBS)
