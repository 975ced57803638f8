noinst_LIBRARIES += frontend/engine/generation/libgenerate.a
frontend_engine_generation_libgenerate_a_SOURCES = \
	frontend/engine/generation/chooser.c frontend/engine/generation/chooser.h \
	frontend/engine/generation/generate.h \
	frontend/engine/generation/generation.c \
	frontend/engine/generation/generator.c \
	frontend/engine/generation/internal.h \
	frontend/engine/generation/scorer.c frontend/engine/generation/scorer.h

# Link $(GRAMMAR_LIBS), frontend/engine/libengine.a and $(TEXT_LIBS) after these.
GENERATE_LIBS = frontend/engine/generation/libgenerate.a frontend/engine/speculation/libspec.a
