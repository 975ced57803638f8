noinst_LIBRARIES += frontend/engine/speculation/libspec.a
frontend_engine_speculation_libspec_a_SOURCES = \
	frontend/engine/speculation/costs.c frontend/engine/speculation/costs.h \
	frontend/engine/speculation/drafter.c frontend/engine/speculation/drafter.h \
	frontend/engine/speculation/lookup.c \
	frontend/engine/speculation/model.c \
	frontend/engine/speculation/odds.c frontend/engine/speculation/odds.h \
	frontend/engine/speculation/settings.h \
	frontend/engine/speculation/sizing.c frontend/engine/speculation/sizing.h \
	frontend/engine/speculation/speculation.c frontend/engine/speculation/speculation.h \
	frontend/engine/speculation/tree.c frontend/engine/speculation/tree.h \
	frontend/engine/speculation/trial.c frontend/engine/speculation/trial.h
