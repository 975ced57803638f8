#include "frontend/text/prompt/template.h"

#include <errno.h>
#include <stdlib.h>

#include "frontend/text/input.h"
#include "frontend/text/jinja/jinja.h"
#include "frontend/text/json.h"
#include "frontend/text/prompt/continuation.h"
#include "frontend/text/prompt/conversation.h"
#include "frontend/text/prompt/harmony.h"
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

/* One request on its way through a template. */
struct job {
    const struct template *template;
    const struct variant *variant;
    const json_t *request;
    struct conversation conversation;
    struct dialect dialect; /* the one that gave `output` */
    struct jinja_output output;
};

static int compile(struct variant *variant, struct span source, const char *name, struct err *err) {
    buffer_append(&variant->source, source);
    if (marker_is_in_template(source)) harmony_adapt_source(&variant->source);
    variant->jinja = jinja_new(buffer_span(&variant->source), err);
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

static const struct variant *variant_for(const struct template *template, bool with_tools) {
    return with_tools && template->tools.jinja ? &template->tools : &template->plain;
}

struct span template_source(const struct template *template) {
    return buffer_span(&template->plain.source);
}

/* The model's; without one, whatever the request says. */
static void set_token(struct job *job, const char *name, int32_t (*id)(const struct tokenizer *)) {
    const struct tokenizer *tokenizer = job->template->tokenizer;
    json_t *variables = job->conversation.variables;
    if (tokenizer) {
        struct span spelling = tokenizer_spelling(tokenizer, id(tokenizer));
        json_t *text = json_stringn_nocheck(spelling.data, spelling.size);
        json_object_set(variables, name, text);
        json_array_append_new(job->conversation.trusted, text);
    } else if (!json_object_get(variables, name)) {
        json_t *given = json_object_get(job->request, name);
        json_object_set_new(variables, name,
                            json_is_string(given) ? json_incref(given) : json_string(""));
    }
}

static int prepare(struct job *job, struct dialect dialect, struct err *err) {
    conversation_fini(&job->conversation);
    if (conversation_init(&job->conversation, job->request, buffer_span(&job->variant->source),
                          dialect, err) < 0)
        return -1;
    set_token(job, "bos_token", tokenizer_bos);
    set_token(job, "eos_token", tokenizer_eos);
    return 0;
}

static int render(struct job *job, struct jinja_output *output, struct err *err) {
    const struct conversation *conversation = &job->conversation;
    if (jinja_render(job->variant->jinja, conversation->variables, conversation->trusted, output,
                     err) == 0)
        return 0;
    if (err->code != ECANCELED) return err_wrap(err, "the chat template fails");
    err->code = EINVAL;
    return err_wrap(err, "the chat template refuses the conversation");
}

static size_t count_in(const struct buffer *buffer, const char *word) {
    struct span text = buffer_span(buffer);
    const char *end = text.data + text.size;
    size_t count = 0;
    for (const char *at = text.data; (at = memmem(at, end - at, word, strlen(word))); at++) count++;
    return count;
}

/* Takes the output of `dialect` if there is none yet, or if it spells out fewer of Python's None.
 */
static int try_dialect(struct job *job, struct dialect dialect, bool has_output, struct err *err) {
    struct jinja_output output = {0};
    if (prepare(job, dialect, err) < 0 || render(job, &output, err) < 0) return -1;
    if (has_output && count_in(&output.text, "None") >= count_in(&job->output.text, "None")) {
        jinja_output_fini(&output);
        return 0;
    }
    jinja_output_fini(&job->output);
    job->output = output;
    job->dialect = dialect;
    return 0;
}

/* OpenAI's tool calls have arguments in a string and no content. Most templates want an object and
 * some a string; some want null and others fail on it. Only trying tells. Calls whose arguments
 * are already objects were written for the template, and go to it as they are. */
static int render_in_some_dialect(struct job *job, struct err *err) {
    if (prepare(job, job->dialect, err) < 0) return -1;
    const struct conversation given = job->conversation;
    int status = render(job, &job->output, err);
    if (!given.has_string_arguments || given.has_object_arguments) return status;

    bool has_empty = given.has_missing_content || given.has_null_content;
    const struct {
        bool applies;
        struct dialect dialect;
    } others[] = {
        {true, {CONTENT_AS_GIVEN, true, NULL}},
        {given.has_missing_content, {CONTENT_NULL, false, NULL}},
        {given.has_missing_content, {CONTENT_NULL, true, NULL}},
        {has_empty, {CONTENT_EMPTY_STRING, false, NULL}},
        {has_empty, {CONTENT_EMPTY_STRING, true, NULL}},
    };
    struct err ignored;
    for (size_t i = 0; i < ARRAY_SIZE(others) && status < 0 && err->code == EINVAL; i++) {
        struct dialect dialect = others[i].dialect;
        if (others[i].applies)
            status = try_dialect(job, dialect, false, dialect.string_arguments ? &ignored : err);
    }
    if (status == 0 && has_empty && count_in(&job->output.text, "None") > 0)
        try_dialect(job,
                    (struct dialect){CONTENT_EMPTY_STRING, job->dialect.string_arguments, NULL},
                    true, &ignored);
    return status;
}

/* Some templates keep one system message and drop the rest without a word. */
static int check_system_messages(struct job *job, struct err *err) {
    if (!job->conversation.has_late_system_message) return 0;
    struct dialect marked = job->dialect;
    marked.system_mark = "7305186924";
    struct jinja_output output = {0};
    if (prepare(job, marked, err) < 0 || render(job, &output, err) < 0) return -1;
    size_t n_kept = count_in(&output.text, marked.system_mark);
    jinja_output_fini(&output);
    if (n_kept >= job->conversation.n_system_messages) return 0;
    return err_set(err, EINVAL,
                   "the chat template would leave out a system message; give only one, as the "
                   "first message");
}

static int encode(const struct job *job, struct chat_prompt *prompt, struct err *err) {
    struct span source = buffer_span(&job->variant->source), text = buffer_span(&job->output.text);
    const struct style *style = style_of(source);
    prompt->start = (struct reply_start){style, style_opening(style, source, text),
                                         .replay = job->template->replay};
    struct replay_prompt written = {text, buffer_span(&job->output.foreign).data,
                                    json_span(json_object_get(job->request, "cache_salt")),
                                    job->template->tokenizer,
                                    json_object_get(job->request, "tools")};
    return replay_encode(&prompt->start, &written, &prompt->text, &prompt->tokens, err);
}

static int run(const struct template *template, const json_t *request, struct buffer *text,
               struct chat_prompt *prompt, struct err *err) {
    enum reply_opening opening;
    json_t *continued = continuation_mark(request, &opening);
    struct job job = {.template = template,
                      .variant = variant_for(template, conversation_has_tools(request)),
                      .request = continued ? continued : request};
    int status = render_in_some_dialect(&job, err);
    if (status == 0 && prompt) status = check_system_messages(&job, err);
    if (status == 0 && continued) status = continuation_cut(&job.output, err);
    if (status == 0 && prompt && template->tokenizer)
        status = encode(&job, prompt, err);
    else if (status == 0)
        buffer_append(text, buffer_span(&job.output.text));
    jinja_output_fini(&job.output);
    conversation_fini(&job.conversation);
    if (prompt && continued) prompt->start.opening = opening;
    json_decref(continued);
    return status;
}

int template_render_text(const struct template *template, const json_t *request,
                         struct buffer *text, struct err *err) {
    return run(template, request, text, NULL, err);
}

int template_render(const struct template *template, const json_t *request,
                    struct chat_prompt *prompt, struct err *err) {
    int status = run(template, request, &prompt->text, prompt, err);
    if (status < 0) chat_prompt_fini(prompt);
    return status;
}

void chat_prompt_fini(struct chat_prompt *prompt) {
    buffer_fini(&prompt->text);
    tokens_fini(&prompt->tokens);
}
