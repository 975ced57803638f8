noinst_LIBRARIES += frontend/spec/libspec.a
frontend_spec_libspec_a_SOURCES = \
	frontend/spec/costs.c frontend/spec/costs.h \
	frontend/spec/drafter.c frontend/spec/drafter.h \
	frontend/spec/lookup.c \
	frontend/spec/model.c \
	frontend/spec/odds.c frontend/spec/odds.h \
	frontend/spec/settings.h \
	frontend/spec/sizing.c frontend/spec/sizing.h \
	frontend/spec/speculation.c frontend/spec/speculation.h \
	frontend/spec/tree.c frontend/spec/tree.h \
	frontend/spec/trial.c frontend/spec/trial.h
