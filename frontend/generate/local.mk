noinst_LIBRARIES += frontend/generate/libgenerate.a
frontend_generate_libgenerate_a_SOURCES = \
	frontend/generate/chooser.c frontend/generate/chooser.h \
	frontend/generate/generate.h \
	frontend/generate/generation.c \
	frontend/generate/generator.c \
	frontend/generate/internal.h

# Link $(GRAMMAR_LIBS), frontend/libclient.a and $(TEXT_LIBS) after these.
GENERATE_LIBS = frontend/generate/libgenerate.a frontend/spec/libspec.a
