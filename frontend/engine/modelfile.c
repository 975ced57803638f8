#include "frontend/engine/modelfile.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "frontend/hub/files.h"
#include "frontend/hub/ollama.h"
#include "frontend/text/stream.h"
#include "shared/log.h"
#include "shared/util.h"

/* Parameters */

/* *value keeps what it holds unless the parameter is given. */
static int take_number(const json_t *parameters, const char *name, double least, double most,
                       double *value, struct err *err) {
    const json_t *given = json_given(parameters, name);
    if (!given) return 0;
    *value = json_number_value(given);
    if (json_is_number(given) && *value >= least && *value <= most) return 0;
    return err_set(err, EINVAL, "PARAMETER %s must be a number from %g to %g", name, least, most);
}

static int take_reals(struct sampler_params *p, const json_t *parameters, struct err *err) {
    const struct {
        const char *name;
        float *value;
        double least, most;
    } reals[] = {
        {"temperature", &p->temperature, 0, 1000},
        {"top_p", &p->top_p, 0, 1},
        {"min_p", &p->min_p, 0, 1},
        {"repeat_penalty", &p->repeat_penalty, 0.001, 1000},
        {"presence_penalty", &p->presence_penalty, -1000, 1000},
        {"frequency_penalty", &p->frequency_penalty, -1000, 1000},
    };
    for (size_t i = 0; i < ARRAY_SIZE(reals); i++) {
        double value = *reals[i].value;
        if (take_number(parameters, reals[i].name, reals[i].least, reals[i].most, &value, err) < 0)
            return -1;
        *reals[i].value = (float)value;
    }
    return 0;
}

/* A negative count means all, or no limit. */
static int take_counts(struct turn_params *p, const json_t *parameters, struct err *err) {
    double top_k = p->sampling.top_k, window = p->sampling.penalty_window, length = -1, seed = -1;
    if (take_number(parameters, "top_k", -1, UINT32_MAX, &top_k, err) < 0 ||
        take_number(parameters, "repeat_last_n", -1, WORK_MAX_CTX, &window, err) < 0 ||
        take_number(parameters, "num_predict", -2, INT32_MAX, &length, err) < 0 ||
        take_number(parameters, "seed", -1, UINT32_MAX, &seed, err) < 0)
        return -1;
    p->sampling.top_k = top_k < 0 ? 0 : (uint32_t)top_k;
    p->sampling.penalty_window = window < 0 ? WORK_MAX_CTX : (uint32_t)window;
    if (length > 0) p->max_tokens = (uint32_t)length;
    if (seed >= 0) p->seed = (int64_t)seed;
    return 0;
}

/* The control token with this name, or TOKEN_NONE. */
static int32_t find_control(const struct tokenizer *tokenizer, const char *name) {
    struct tokens tokens = {0};
    struct err ignored;
    tokenizer_encode(tokenizer, name, strlen(name), TOKENIZE_PARSE_SPECIAL, &tokens, &ignored);
    bool is_control = tokens.count == 1 && tokenizer_piece(tokenizer, tokens.ids[0]).size == 0;
    int32_t token = is_control ? tokens.ids[0] : TOKEN_NONE;
    tokens_fini(&tokens);
    return token;
}

/* Most stops in Modelfiles are names of control tokens, which add no text here. */
static int take_stops(struct model *model, const json_t *parameters, struct err *err) {
    struct model_stops *own = &model->own_stops;
    own->list = json_incref(json_given(parameters, "stop"));
    own->texts = xcalloc(json_array_size(own->list), sizeof *own->texts);
    size_t n_texts = 0;
    for (size_t i = 0; i < json_array_size(own->list); i++) {
        const char *text = json_string_value(json_array_get(own->list, i));
        if (!text || !*text) continue;
        int32_t token = find_control(model->tokenizer, text);
        if (token == TOKEN_NONE)
            own->texts[n_texts++] = text;
        else
            tokens_push(&own->tokens, token);
    }
    model->defaults.stops = own->texts;
    model->defaults.n_stops = n_texts;
    model->defaults.stop_tokens = &own->tokens;
    return stream_check_stops(own->texts, n_texts, err) < 0 ? err_wrap(err, "PARAMETER stop") : 0;
}

static void note_other_samplers(const struct modelfile *modelfile) {
    static const struct {
        const char *name;
        double neutral;
    } others[] = {{"mirostat", 0}, {"typical_p", 1}, {"tfs_z", 1}};
    for (size_t i = 0; i < ARRAY_SIZE(others); i++) {
        const json_t *value = json_given(modelfile->parameters, others[i].name);
        if (value && json_number_value(value) != others[i].neutral)
            log_note("%s sets %s, a sampler that ntx does not have", modelfile->name,
                     others[i].name);
    }
}

/* The template. Go's cannot be run here, so only its literal text is compared. */

static bool contains(struct span text, struct span part) {
    return memmem(text.data, text.size, part.data, part.size) != NULL;
}

/* The next word of `*text` that is outside {{ actions }}, or an empty one at the end. */
static struct span next_word(const char **text) {
    for (;;) {
        *text += strspn(*text, " \t\r\n");
        const char *action_end = strncmp(*text, "{{", 2) == 0 ? strstr(*text, "}}") : NULL;
        if (!action_end) break;
        *text = action_end + 2;
    }
    struct span word = {*text, 0};
    while (**text && !strchr(" \t\r\n", **text) && (!word.size || strncmp(*text, "{{", 2) != 0))
        word.size++, ++*text;
    return word;
}

/* A word of the Go template that the Jinja one neither holds nor writes. Quotes are escaped in
 * Jinja's source, so words with them prove nothing. */
static struct span find_added_word(const char *go, struct span jinja, struct span rendered) {
    for (struct span word; (word = next_word(&go)).size;)
        if (!contains(word, span_of("\"")) && !contains(jinja, word) && !contains(rendered, word))
            return word;
    return span_of("");
}

/* A control token that the Jinja template writes and the Go one does not. Ollama adds BOS itself.
 */
static struct span find_dropped_token(const struct model *model, const char *go,
                                      const struct chat_prompt *sample) {
    for (size_t i = 0; i < sample->tokens.count; i++) {
        int32_t token = sample->tokens.ids[i];
        struct span name = tokenizer_spelling(model->tokenizer, token);
        if (token != tokenizer_bos(model->tokenizer) &&
            tokenizer_piece(model->tokenizer, token).size == 0 && !contains(span_of(go), name))
            return name;
    }
    return span_of("");
}

static void note_template(const struct model *model, const struct modelfile *modelfile,
                          struct span jinja) {
    json_t *request =
        json_pack("{s:[{s:s,s:s},{s:s,s:s},{s:s,s:s}]}", "messages", "role", "user", "content", "1",
                  "role", "assistant", "content", "2", "role", "user", "content", "3");
    struct chat_prompt sample = {0};
    struct err ignored;
    template_render(model->template, request, &sample, &ignored);
    struct span rendered = buffer_span(&sample.text);
    const char *go = modelfile->template, *rest = go;
    struct span word = find_added_word(go, jinja, rendered);
    if (!word.size) word = find_dropped_token(model, go, &sample);
    const char *first_content = memchr(rendered.data, '1', rendered.size);
    if (!word.size && !next_word(&rest).size && first_content) /* it writes nothing of its own */
        word = span_slice(rendered, 0, (size_t)(first_content - rendered.data));
    if (word.size)
        log_note(
            "the TEMPLATE of %s differs from the chat template in its file, as in \"%.*s\"; ntx "
            "cannot run Go templates, so it uses the file's, or the Jinja one of --template",
            modelfile->name, (int)min_u64(word.size, 60), word.data);
    chat_prompt_fini(&sample);
    json_decref(request);
}

static int compare_templates(const struct model *model, const struct modelfile *modelfile,
                             struct err *err) {
    if (!modelfile->template || !model->template || model->has_other_template || !model->client)
        return 0;
    struct gguf *header = client_read_header(model->client, err);
    struct gguf_str jinja = {"", 0};
    int status = header ? gguf_get_str(header, "tokenizer.chat_template", &jinja, err) : -1;
    if (status >= 0) note_template(model, modelfile, (struct span){jinja.data, jinja.size});
    gguf_free(header);
    return status < 0 ? -1 : 0;
}

/* Applying it */

static int take_messages(struct model *model, const struct modelfile *modelfile, struct err *err) {
    if (modelfile->system && *modelfile->system) {
        model->system = json_pack("{s:s,s:s}", "role", "system", "content", modelfile->system);
        if (!model->system) return err_set(err, EILSEQ, "SYSTEM is not UTF-8");
    }
    if (json_is_array(modelfile->messages)) model->examples = json_incref(modelfile->messages);
    return 0;
}

static int apply(struct model *model, const struct modelfile *modelfile, struct err *err) {
    if (take_reals(&model->defaults.sampling, modelfile->parameters, err) < 0 ||
        take_counts(&model->defaults, modelfile->parameters, err) < 0 ||
        take_stops(model, modelfile->parameters, err) < 0 ||
        take_messages(model, modelfile, err) < 0 || compare_templates(model, modelfile, err) < 0)
        return err_wrap(err, "the Modelfile of %s", modelfile->name);
    note_other_samplers(modelfile);
    free(model->name);
    model->name = xstrdup(modelfile->name);
    if (path_has_suffix(model->name, ":latest")) *strrchr(model->name, ':') = '\0';
    return 0;
}

static bool is_source(const char *path, const struct work_model *facts) {
    struct stat file;
    return stat(path, &file) == 0 && file.st_dev == facts->source_device &&
           file.st_ino == facts->source_inode;
}

int model_apply_modelfile(struct model *model, const char *manifest, struct err *err) {
    struct stat file;
    if (lstat(manifest, &file) < 0) return 0;
    struct modelfile modelfile;
    int status = modelfile_read(&modelfile, manifest, err);
    if (status < 0 && (err->code == EACCES || err->code == ENOENT)) {
        log_note("going on without the model's Modelfile: %s",
                 err->text); /* another user's store */
        status = 0;
    } else if (status == 0 && model->client &&
               !is_source(modelfile.weights_path, client_model(model->client))) {
        status = err_set(err, ESTALE,
                         "%s has changed since `ntx up` loaded it; stop that with `ntx down`",
                         modelfile.name);
    } else if (status == 0) {
        status = apply(model, &modelfile, err);
    }
    modelfile_fini(&modelfile);
    return status;
}
