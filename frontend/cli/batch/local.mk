noinst_LIBRARIES += frontend/cli/batch/libbatch.a
frontend_cli_batch_libbatch_a_SOURCES = \
	frontend/cli/batch/input.c frontend/cli/batch/input.h \
	frontend/cli/batch/job.c frontend/cli/batch/job.h \
	frontend/cli/batch/line.c frontend/cli/batch/line.h \
	frontend/cli/batch/matching.c frontend/cli/batch/matching.h \
	frontend/cli/batch/records.c frontend/cli/batch/records.h \
	frontend/cli/batch/results.c frontend/cli/batch/results.h

# Link $(TURN_LIBS) after this.
BATCH_LIBS = frontend/cli/batch/libbatch.a
