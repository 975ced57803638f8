noinst_LIBRARIES += frontend/text/libtext.a
frontend_text_libtext_a_SOURCES = \
	frontend/text/span.h \
	frontend/text/alphabet.c frontend/text/alphabet.h \
	frontend/text/buffer.c frontend/text/buffer.h \
	frontend/text/logits.c frontend/text/logits.h \
	frontend/text/marker.h \
	frontend/text/merge.c frontend/text/merge.h \
	frontend/text/pretokenizer.c frontend/text/pretokenizer.h \
	frontend/text/prompt.c frontend/text/prompt.h \
	frontend/text/sampler.c frontend/text/sampler.h \
	frontend/text/specials.c frontend/text/specials.h \
	frontend/text/stream.c frontend/text/stream.h \
	frontend/text/tokenizer.c frontend/text/tokenizer.h \
	frontend/text/tokens.c frontend/text/tokens.h \
	frontend/text/utf8.c frontend/text/utf8.h \
	frontend/text/vocab.c frontend/text/vocab.h

# Link shared/libshared.a after these.
TEXT_LIBS = frontend/text/libtext.a $(PCRE2_LIBS) -lm
