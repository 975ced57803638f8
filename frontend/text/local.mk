noinst_LIBRARIES += frontend/text/libtext.a
frontend_text_libtext_a_SOURCES = \
	frontend/text/logits.h \
	frontend/text/prompt.h \
	frontend/text/sampler.h \
	frontend/text/span.h \
	frontend/text/stream.h \
	frontend/text/tokenizer.h \
	frontend/text/tokens.c frontend/text/tokens.h

# Link shared/libshared.a after these.
TEXT_LIBS = frontend/text/libtext.a $(PCRE2_LIBS) -lm
