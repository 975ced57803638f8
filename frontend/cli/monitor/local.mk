noinst_LIBRARIES += frontend/cli/monitor/libreport.a
frontend_cli_monitor_libreport_a_SOURCES = \
	frontend/cli/monitor/plan.c frontend/cli/monitor/plan.h \
	frontend/cli/monitor/recorder.c frontend/cli/monitor/recorder.h \
	frontend/cli/monitor/report.c frontend/cli/monitor/report.h \
	frontend/cli/monitor/trace_file.c frontend/cli/monitor/trace_file.h
REPORT_LIBS = frontend/cli/monitor/libreport.a
