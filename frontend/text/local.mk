noinst_LIBRARIES += frontend/text/libtext.a
frontend_text_libtext_a_SOURCES = \
	frontend/text/span.h \
	frontend/text/tokenizer/alphabet.c frontend/text/tokenizer/alphabet.h \
	frontend/text/buffer.c frontend/text/buffer.h \
	frontend/text/json.c frontend/text/json.h \
	frontend/text/field.c frontend/text/field.h \
	frontend/text/marker.h \
	frontend/text/tokenizer/merge.c frontend/text/tokenizer/merge.h \
	frontend/text/tokenizer/pretokenizer.c frontend/text/tokenizer/pretokenizer.h \
	frontend/text/input.c frontend/text/input.h \
	frontend/text/tokenizer/specials.c frontend/text/tokenizer/specials.h \
	frontend/text/stream.c frontend/text/stream.h \
	frontend/text/tokenizer/tokenizer.c frontend/text/tokenizer/tokenizer.h \
	frontend/text/tokens.c frontend/text/tokens.h \
	frontend/text/utf8.c frontend/text/utf8.h \
	frontend/text/tokenizer/vocab.c frontend/text/tokenizer/vocab.h

# Link shared/libshared.a after these.
TEXT_LIBS = frontend/text/libtext.a $(PCRE2_LIBS) $(JANSSON_LIBS) -lunistring -lm
