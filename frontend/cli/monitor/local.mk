noinst_LIBRARIES += frontend/cli/monitor/libmonitor.a
frontend_cli_monitor_libmonitor_a_SOURCES = \
	frontend/cli/monitor/daemons.c frontend/cli/monitor/daemons.h \
	frontend/cli/monitor/hits.c frontend/cli/monitor/hits.h \
	frontend/cli/monitor/plan.c frontend/cli/monitor/plan.h \
	frontend/cli/monitor/process.c frontend/cli/monitor/process.h \
	frontend/cli/monitor/recorder.c frontend/cli/monitor/recorder.h \
	frontend/cli/monitor/report.c frontend/cli/monitor/report.h \
	frontend/cli/monitor/snapshot.c frontend/cli/monitor/snapshot.h \
	frontend/cli/monitor/trace_file.c frontend/cli/monitor/trace_file.h \
	frontend/cli/monitor/usage.c frontend/cli/monitor/usage.h \
	frontend/cli/monitor/verdict.c frontend/cli/monitor/verdict.h
MONITOR_LIBS = frontend/cli/monitor/libmonitor.a
