noinst_LIBRARIES += frontend/engine/monitor/libmonitor.a
frontend_engine_monitor_libmonitor_a_SOURCES = \
	frontend/engine/monitor/daemons.c frontend/engine/monitor/daemons.h \
	frontend/engine/monitor/hits.c frontend/engine/monitor/hits.h \
	frontend/engine/monitor/plan.c frontend/engine/monitor/plan.h \
	frontend/engine/monitor/process.c frontend/engine/monitor/process.h \
	frontend/engine/monitor/report.c frontend/engine/monitor/report.h \
	frontend/engine/monitor/snapshot.c frontend/engine/monitor/snapshot.h \
	frontend/engine/monitor/usage.c frontend/engine/monitor/usage.h \
	frontend/engine/monitor/verdict.c frontend/engine/monitor/verdict.h
MONITOR_LIBS = frontend/engine/monitor/libmonitor.a
