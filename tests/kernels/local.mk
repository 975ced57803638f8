kernel_rig_sources = \
	tests/kernels/attention_case.c tests/kernels/attention_case.h \
	tests/kernels/matmul_case.c tests/kernels/matmul_case.h \
	tests/kernels/rig.c tests/kernels/rig.h
kernel_mixture_sources = \
	tests/kernels/mixture_case.c tests/kernels/mixture_case.h \
	tests/kernels/route_case.c tests/kernels/route_case.h
kernel_delta_sources = \
	tests/kernels/delta_case.c tests/kernels/delta_case.h \
	tests/kernels/delta_reference.c tests/kernels/delta_reference.h
kernel_suite_sources = $(kernel_rig_sources) tests/kernels/suite.c tests/kernels/suite.h
kernel_rig_libs = $(BACKEND_LIBS) shared/libshared.a

kernel_tests = tests/kernels/test_attention tests/kernels/test_cpu tests/kernels/test_delta \
	tests/kernels/test_depth tests/kernels/test_held \
	tests/kernels/test_hyper tests/kernels/test_indexer tests/kernels/test_ngram \
	tests/kernels/test_matmul tests/kernels/test_mixture tests/kernels/test_norm \
	tests/kernels/test_select tests/kernels/test_stack tests/kernels/test_streams tests/kernels/test_top
check_PROGRAMS += $(kernel_tests) tests/kernels/bench tests/kernels/quant_filter
TESTS += $(kernel_tests) tests/kernels/test_cuda.sh
EXTRA_DIST += tests/kernels/test_cuda.sh tests/kernels/test_quant.py

tests_kernels_test_attention_SOURCES = tests/kernels/test_attention.c $(kernel_suite_sources)
tests_kernels_test_attention_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_cpu_SOURCES = tests/kernels/test_cpu.c $(kernel_suite_sources)
tests_kernels_test_cpu_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_delta_SOURCES = tests/kernels/test_delta.c $(kernel_delta_sources) \
	$(kernel_suite_sources)
tests_kernels_test_delta_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_depth_SOURCES = tests/kernels/test_depth.c $(kernel_suite_sources)
tests_kernels_test_depth_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_hyper_SOURCES = tests/kernels/test_hyper.c $(kernel_suite_sources)
tests_kernels_test_hyper_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_indexer_SOURCES = tests/kernels/test_indexer.c $(kernel_suite_sources)
tests_kernels_test_indexer_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_ngram_SOURCES = tests/kernels/test_ngram.c $(kernel_suite_sources)
tests_kernels_test_ngram_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_matmul_SOURCES = tests/kernels/test_matmul.c $(kernel_suite_sources)
tests_kernels_test_matmul_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_held_SOURCES = tests/kernels/test_held.c $(kernel_mixture_sources) \
	$(kernel_suite_sources)
tests_kernels_test_held_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_mixture_SOURCES = tests/kernels/test_mixture.c $(kernel_mixture_sources) \
	$(kernel_suite_sources)
tests_kernels_test_mixture_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_norm_SOURCES = tests/kernels/test_norm.c $(kernel_suite_sources)
tests_kernels_test_norm_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_select_SOURCES = tests/kernels/test_select.c $(kernel_suite_sources)
tests_kernels_test_select_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_stack_SOURCES = tests/kernels/test_stack.c $(kernel_suite_sources)
tests_kernels_test_stack_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_streams_SOURCES = tests/kernels/test_streams.c $(kernel_suite_sources)
tests_kernels_test_streams_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_test_top_SOURCES = tests/kernels/test_top.c $(kernel_suite_sources)
tests_kernels_test_top_LDADD = $(kernel_rig_libs) $(CMOCKA_LIBS)
tests_kernels_bench_SOURCES = tests/kernels/bench.c $(kernel_delta_sources) \
	$(kernel_mixture_sources) $(kernel_rig_sources)
tests_kernels_bench_LDADD = $(kernel_rig_libs)
tests_kernels_quant_filter_SOURCES = tests/kernels/quant_filter.c
tests_kernels_quant_filter_LDADD = shared/libshared.a -lm
