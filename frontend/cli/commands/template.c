/* `ntx template`: a chat request on standard input to the template's output, nothing added. */
#include <errno.h>
#include <stdlib.h>

#include "frontend/cli/commands/commands.h"
#include "frontend/cli/output.h"
#include "frontend/text/input.h"
#include "frontend/text/json.h"
#include "frontend/text/prompt/template.h"

struct renderer {
    struct tokenizer *tokenizer; /* NULL without a model */
    struct template *template;
};

/* A named file is read here, with no daemons: it may hold a vocabulary and no weights. */
static struct gguf *read_header(struct session *session, const struct options *options,
                                struct err *err) {
    if (options->model) return gguf_read_file(options->model, err);
    struct client *client = session_connect(session, options, err);
    return client ? client_read_header(client, err) : NULL;
}

static int renderer_init(struct renderer *renderer, struct session *session,
                         const struct options *options, struct err *err) {
    const char *path = options->template_file.text;
    struct gguf *header = NULL;
    if (options->model || !path) {
        header = read_header(session, options, err);
        if (!header) return -1;
        renderer->tokenizer = tokenizer_new(header, err);
    }
    if (!header || renderer->tokenizer)
        renderer->template = template_new(header, renderer->tokenizer, path, err);
    gguf_free(header);
    return renderer->template ? 0 : -1;
}

static json_t *read_request(struct err *err) {
    size_t size;
    char *text = prompt_read(NULL, &size, err);
    if (!text) return NULL;
    json_error_t fault;
    json_t *request = json_read((struct span){text, size}, JSON_READ_DIGITS, &fault);
    free(text);
    if (!request)
        err_format(err, EINVAL, "standard input is not a chat request in JSON: line %d: %s",
                   fault.line, fault.text);
    return request;
}

int command_template(struct session *session, const struct options *options, struct err *err) {
    struct renderer renderer = {0};
    struct buffer text = {0};
    json_t *request =
        renderer_init(&renderer, session, options, err) < 0 ? NULL : read_request(err);
    int status = request ? template_render_as_given(renderer.template, request, &text, err) : -1;
    if (status == 0) status = output_text(buffer_span(&text), err);
    output_end_text();
    buffer_fini(&text);
    json_decref(request);
    template_free(renderer.template);
    tokenizer_free(renderer.tokenizer);
    return status;
}
