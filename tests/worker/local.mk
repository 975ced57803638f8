worker_tests = tests/worker/test_cost tests/worker/test_cache tests/worker/test_experts \
	tests/worker/test_patience tests/worker/test_pins tests/worker/test_planner \
	tests/worker/test_probe tests/worker/test_prompt_cost tests/worker/test_replay \
	tests/worker/test_staging
check_PROGRAMS += $(worker_tests)
TESTS += $(worker_tests)
EXTRA_DIST += tests/worker/random.h tests/worker/rates.h tests/worker/slow_drive.c \
	tests/worker/small_card.c

tests_worker_test_cost_LDADD = shared/libshared.a $(CMOCKA_LIBS) -lm
tests_worker_test_cache_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
tests_worker_test_experts_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
tests_worker_test_patience_SOURCES = tests/worker/test_patience.c gpuworker/pass/path_choice.c
tests_worker_test_patience_LDADD = $(CMOCKA_LIBS) -lm
tests_worker_test_pins_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
tests_worker_test_planner_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
tests_worker_test_probe_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=now_ns,--wrap=io_sources \
	-Wl,--wrap=io_regions_new,--wrap=io_region_free,--wrap=io_submit,--wrap=io_wait
tests_worker_test_probe_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
tests_worker_test_prompt_cost_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
tests_worker_test_replay_SOURCES = tests/worker/test_replay.c tests/worker/simulator.c \
	tests/worker/simulator.h
tests_worker_test_replay_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=now_ns
tests_worker_test_replay_LDADD = ioserver/libioserver.a $(WORKER_LIBS) $(CMOCKA_LIBS)
tests_worker_test_staging_LDADD = $(WORKER_LIBS) $(CMOCKA_LIBS)
