noinst_LIBRARIES += frontend/engine/turn/libturn.a
frontend_engine_turn_libturn_a_SOURCES = \
	frontend/engine/model.c frontend/engine/model.h \
	frontend/engine/modelfile.c frontend/engine/modelfile.h \
	frontend/engine/turn/form.c frontend/engine/turn/form.h \
	frontend/engine/turn/prompt.c frontend/engine/turn/prompt.h \
	frontend/engine/turn/turn.c frontend/engine/turn/turn.h

# With all that a turn stands on, but shared/libshared.a.
TURN_LIBS = frontend/engine/turn/libturn.a $(GENERATE_LIBS) frontend/engine/libengine.a \
	$(REPLY_LIBS) $(GRAMMAR_LIBS) $(PROMPT_LIBS) $(JINJA_LIBS) $(TEXT_LIBS) \
	frontend/hub/libhub.a $(NETTLE_LIBS) $(JANSSON_LIBS)
