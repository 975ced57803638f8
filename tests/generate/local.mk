check_PROGRAMS += tests/generate/player
tests_generate_player_SOURCES = tests/generate/player.c
tests_generate_player_LDADD = $(GENERATE_LIBS) $(REPLY_LIBS) $(GRAMMAR_LIBS) \
	frontend/engine/libengine.a $(JANSSON_LIBS) $(TEXT_LIBS) shared/libshared.a -lm
