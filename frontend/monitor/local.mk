noinst_LIBRARIES += frontend/monitor/libmonitor.a
frontend_monitor_libmonitor_a_SOURCES = \
	frontend/monitor/daemons.c frontend/monitor/daemons.h \
	frontend/monitor/hits.c frontend/monitor/hits.h \
	frontend/monitor/plan.c frontend/monitor/plan.h \
	frontend/monitor/process.c frontend/monitor/process.h \
	frontend/monitor/recorder.c frontend/monitor/recorder.h \
	frontend/monitor/report.c frontend/monitor/report.h \
	frontend/monitor/snapshot.c frontend/monitor/snapshot.h \
	frontend/monitor/trace_file.c frontend/monitor/trace_file.h \
	frontend/monitor/usage.c frontend/monitor/usage.h \
	frontend/monitor/verdict.c frontend/monitor/verdict.h
MONITOR_LIBS = frontend/monitor/libmonitor.a
