noinst_LIBRARIES += frontend/batch/libbatch.a
frontend_batch_libbatch_a_SOURCES = \
	frontend/batch/input.c frontend/batch/input.h \
	frontend/batch/job.c frontend/batch/job.h \
	frontend/batch/line.c frontend/batch/line.h \
	frontend/batch/results.c frontend/batch/results.h

# Of the hub it takes only SHA-256.
BATCH_LIBS = frontend/batch/libbatch.a frontend/hub/libhub.a
