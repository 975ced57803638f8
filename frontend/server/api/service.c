#include "frontend/server/api/service.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>

#include "frontend/cli/commands/setup.h"
#include "frontend/cli/output.h"
#include "shared/util.h"

bool openai_find_route(const char *path, enum openai_route *route) {
    if (span_starts_with(span_of(path), span_of("/v1/"))) path += strlen("/v1");
    bool is_chat = strcmp(path, "/chat/completions") == 0;
    *route = is_chat ? OPENAI_CHAT : OPENAI_COMPLETIONS;
    return is_chat || strcmp(path, "/completions") == 0;
}

static json_t *name_model(const struct work_model *model, const struct options *options) {
    if (is_given(options->alias)) return output_json_text(options->alias.text);
    const char *slash = strrchr(model->source_name, '/');
    return output_json_text(slash ? slash + 1 : model->source_name);
}

static int load_template(struct openai *openai, const struct gguf *header, struct err *err) {
    const char *path = openai->options->template_file.text;
    struct err *fault = &openai->template_fault;
    openai->template = template_new(header, openai->tokenizer, path, fault);
    if (openai->template) return 0;
    if (path) return err_adopt(err, fault);
    log_line(fault->code == ENOENT ? LOG_VERBOSE : LOG_NORMAL, "chat requests will be refused: %s",
             fault->text);
    return 0;
}

static int load(struct openai *openai, struct client *client, const struct gguf *header,
                struct err *err) {
    const struct options *options = openai->options;
    openai->tokenizer = setup_tokenizer(client, header, err);
    if (!openai->tokenizer || setup_sampling(options, header, &openai->sampling, err) < 0 ||
        load_template(openai, header, err) < 0)
        return -1;
    const struct work_model *model = client_model(client);
    openai->name = name_model(model, options);
    openai->ctx_size = model->ctx_size;
    openai->n_vocab = model->n_vocab;
    openai->generator = generator_new(client, openai->tokenizer);
    generator_set_speculation(openai->generator, spec_settings_of(options));
    return 0;
}

struct openai *openai_new(struct client *client, const struct options *options, struct err *err) {
    struct gguf *header = client_read_header(client, err);
    if (!header) return NULL;
    struct openai *openai = xcalloc(1, sizeof *openai);
    openai->options = options;
    int status = load(openai, client, header, err);
    gguf_free(header);
    if (status == 0) return openai;
    openai_free(openai);
    return NULL;
}

void openai_free(struct openai *openai) {
    if (!openai) return;
    generator_free(openai->generator);
    json_decref(openai->name);
    template_free(openai->template);
    tokenizer_free(openai->tokenizer);
    free(openai);
}

const char *openai_model_name(const struct openai *openai) {
    return json_string_value(openai->name);
}

struct generator_load openai_load(const struct openai *openai) {
    return generator_load(openai->generator);
}

struct openai_totals openai_totals(const struct openai *openai) {
    return openai->totals;
}

uint64_t openai_random(void) {
    uint64_t number;
    return getrandom(&number, sizeof number, GRND_NONBLOCK) == sizeof number ? number : now_ns();
}
