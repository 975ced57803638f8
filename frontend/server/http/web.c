#include "frontend/server/http/web.h"

#include "shared/util.h"

/* The assembler copies the file into a string. Its local.mk has to list it too. */
#define EMBED(symbol, name)                                                                        \
    __asm__(".pushsection .rodata\n"                                                               \
            ".globl " #symbol "\n"                                                                 \
            ".hidden " #symbol "\n" #symbol ":\n"                                                  \
            ".incbin \"" SOURCE_FOLDER "/frontend/server/web/" name "\"\n"                         \
            ".byte 0\n"                                                                            \
            ".popsection");                                                                        \
    extern const char(symbol)[]

EMBED(web_index_html, "index.html");
EMBED(web_icon_svg, "icon.svg");
EMBED(web_chat_css, "chat.css");
EMBED(web_monitor_css, "monitor.css");
EMBED(web_page_css, "page.css");
EMBED(web_api_js, "api.js");
EMBED(web_chat_js, "chat.js");
EMBED(web_dom_js, "dom.js");
EMBED(web_inline_js, "inline.js");
EMBED(web_main_js, "main.js");
EMBED(web_markdown_js, "markdown.js");
EMBED(web_models_js, "models.js");
EMBED(web_monitor_js, "monitor.js");
EMBED(web_storage_js, "storage.js");

#define HTML "text/html; charset=utf-8"
#define SVG "image/svg+xml"
#define CSS "text/css; charset=utf-8"
#define JS "text/javascript; charset=utf-8"

static const struct web_file {
    const char *path, *type, *text;
} files[] = {
    {"/", HTML, web_index_html},
    {"/web/icon.svg", SVG, web_icon_svg},
    {"/web/chat.css", CSS, web_chat_css},
    {"/web/monitor.css", CSS, web_monitor_css},
    {"/web/page.css", CSS, web_page_css},
    {"/web/api.js", JS, web_api_js},
    {"/web/chat.js", JS, web_chat_js},
    {"/web/dom.js", JS, web_dom_js},
    {"/web/inline.js", JS, web_inline_js},
    {"/web/main.js", JS, web_main_js},
    {"/web/markdown.js", JS, web_markdown_js},
    {"/web/models.js", JS, web_models_js},
    {"/web/monitor.js", JS, web_monitor_js},
    {"/web/storage.js", JS, web_storage_js},
};

/* A model's text is never markup in the page. Should that fail, the browser still fetches nothing
 * from elsewhere, runs no inline script, and refuses to parse a string as HTML. */
static const char policy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const struct web_file *web_find(const char *path) {
    for (const struct web_file *file = files; file < files + ARRAY_SIZE(files); file++)
        if (strcmp(path, file->path) == 0) return file;
    return NULL;
}

void web_respond(const struct web_file *file, struct exchange *exchange) {
    exchange_add_header(exchange, "Content-Security-Policy", policy);
    exchange_add_header(exchange, "X-Content-Type-Options", "nosniff");
    exchange_add_header(exchange, "X-DNS-Prefetch-Control", "off"); /* for a model's links */
    exchange_add_header(exchange, "Cache-Control", "no-cache");     /* an upgrade shows at once */
    exchange_respond(exchange, HTTP_OK, file->type, span_of(file->text));
}
