web_files = \
	frontend/server/web/index.html \
	frontend/server/web/icon.svg \
	frontend/server/web/chat.css \
	frontend/server/web/monitor.css \
	frontend/server/web/page.css \
	frontend/server/web/api.js \
	frontend/server/web/chat.js \
	frontend/server/web/dom.js \
	frontend/server/web/inline.js \
	frontend/server/web/main.js \
	frontend/server/web/markdown.js \
	frontend/server/web/models.js \
	frontend/server/web/monitor.js \
	frontend/server/web/storage.js
EXTRA_DIST += $(web_files)

# The compiler does not know what the assembler reads. The variable keeps automake from taking
# this for the rule that compiles the object.
web_object = frontend/server/http/web.$(OBJEXT)
$(web_object): $(web_files)
