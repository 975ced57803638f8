#include "frontend/text/prompt/template.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/text/field.h"
#include "frontend/text/input.h"
#include "frontend/text/jinja/jinja.h"
#include "frontend/text/prompt/conversation.h"
#include "frontend/text/prompt/harmony.h"
#include "frontend/text/prompt/scans.h"
#include "frontend/text/reply/replay.h"
#include "shared/util.h"

#define PLAIN_KEY "tokenizer.chat_template"
#define TOOLS_KEY PLAIN_KEY ".tool_use"

struct variant {
    struct buffer source;
    struct jinja *jinja; /* NULL if there is no such variant */
};

struct template {
    const struct tokenizer *tokenizer; /* or NULL */
    struct variant plain, tools;
    struct replay *replay;
};

static int compile(struct variant *variant, struct span source, const char *name, struct err *err) {
    buffer_append(&variant->source, source);
    if (style_of(source)->framing == FRAMING_HARMONY) harmony_adapt_source(&variant->source);
    struct buffer quicker = {0};
    buffer_append(&quicker, buffer_span(&variant->source));
    scans_shorten(&quicker);
    variant->jinja = jinja_new(buffer_span(&quicker), err);
    buffer_fini(&quicker);
    return variant->jinja ? 0 : err_wrap(err, "%s", name);
}

static int load_file(struct template *template, const char *path, struct err *err) {
    size_t size;
    char *source = prompt_read(path, &size, err);
    if (!source) return -1;
    int status = size > 0 ? compile(&template->plain, (struct span){source, size}, path, err)
                          : err_set(err, EINVAL, "%s: it is empty", path);
    free(source);
    return status;
}

static int load_key(struct variant *variant, const struct gguf *gguf, const char *key,
                    struct err *err) {
    struct gguf_str source = {0};
    if (gguf_get_str(gguf, key, &source, err) < 0) return -1;
    return source.size ? compile(variant, (struct span){source.data, source.size}, key, err) : 0;
}

static int load_model(struct template *template, const struct gguf *gguf, struct err *err) {
    if (load_key(&template->plain, gguf, PLAIN_KEY, err) < 0 ||
        load_key(&template->tools, gguf, TOOLS_KEY, err) < 0)
        return err_wrap(err, "the model's chat template cannot be used (--template gives another)");
    if (template->plain.jinja) return 0;
    return err_set(err, ENOENT, "the model has no chat template; give one with --template FILE");
}

struct template *template_new(const struct gguf *gguf, const struct tokenizer *tokenizer,
                              const char *path, struct err *err) {
    struct template *template = xcalloc(1, sizeof *template);
    template->tokenizer = tokenizer;
    template->replay = replay_new();
    if ((path ? load_file(template, path, err) : load_model(template, gguf, err)) == 0)
        return template;
    template_free(template);
    return NULL;
}

void template_free(struct template *template) {
    if (!template) return;
    replay_free(template->replay);
    jinja_free(template->tools.jinja);
    buffer_fini(&template->tools.source);
    jinja_free(template->plain.jinja);
    buffer_fini(&template->plain.source);
    free(template);
}

struct span template_source(const struct template *template) {
    return buffer_span(&template->plain.source);
}

static void set_token(json_t *tokens, const char *name, const struct tokenizer *tokenizer,
                      int32_t token) {
    struct span spelling = tokenizer_spelling(tokenizer, token);
    json_object_set_new(tokens, name, json_stringn_nocheck(spelling.data, spelling.size));
}

/* `conversation` has its request, and needs jinja_output_fini after a success. */
static int render(const struct template *template, struct conversation *conversation,
                  struct err *err) {
    bool has_tools = conversation_tools(conversation->request) && template->tools.jinja;
    const struct variant *variant = has_tools ? &template->tools : &template->plain;
    const struct tokenizer *tokenizer = template->tokenizer;
    conversation->jinja = variant->jinja;
    conversation->source = buffer_span(&variant->source);
    conversation->tokens = json_object();
    if (tokenizer) {
        set_token(conversation->tokens, "bos_token", tokenizer, tokenizer_bos(tokenizer));
        set_token(conversation->tokens, "eos_token", tokenizer, tokenizer_eos(tokenizer));
    }
    int status = conversation_render(conversation, err);
    json_decref(conversation->tokens);
    return status;
}

static int render_text(const struct template *template, struct conversation conversation,
                       struct buffer *text, struct err *err) {
    if (render(template, &conversation, err) < 0) return -1;
    buffer_append(text, buffer_span(&conversation.output.text));
    jinja_output_fini(&conversation.output);
    return 0;
}

int template_render_text(const struct template *template, const json_t *request,
                         struct buffer *text, struct err *err) {
    return render_text(template, (struct conversation){.request = request}, text, err);
}

int template_render_as_given(const struct template *template, const json_t *request,
                             struct buffer *text, struct err *err) {
    return render_text(template, (struct conversation){.request = request, .is_as_given = true},
                       text, err);
}

int template_render(const struct template *template, const json_t *request,
                    struct chat_prompt *prompt, struct err *err) {
    struct conversation conversation = {.request = request};
    if (render(template, &conversation, err) < 0) return -1;
    prompt->start =
        (struct reply_start){conversation.style, conversation.opening, .replay = template->replay};
    struct replay_prompt written = {
        .text = buffer_span(&conversation.output.text),
        .foreign = buffer_span(&conversation.output.foreign).data,
        .salt = field_span(json_object_get(request, "cache_salt")),
        .tokenizer = template->tokenizer,
        .tools = json_object_get(request, "tools"),
    };
    int status = replay_encode(&prompt->start, &written, &prompt->text, &prompt->tokens, err);
    jinja_output_fini(&conversation.output);
    if (status < 0) chat_prompt_fini(prompt);
    return status;
}

void chat_prompt_fini(struct chat_prompt *prompt) {
    buffer_fini(&prompt->text);
    tokens_fini(&prompt->tokens);
}
