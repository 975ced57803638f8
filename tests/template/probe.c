/* probe MODEL: the tokens of each chat request on standard input, one line for each, or its error
 * with the code. */
#include <stdio.h>

#include "frontend/text/prompt/template.h"

static void answer(const struct template *template, const json_t *request) {
    struct chat_prompt prompt = {0};
    struct err err;
    json_t *before = json_deep_copy(request), *ids = json_array(), *reply;
    if (template_render(template, request, &prompt, &err) < 0) {
        reply = json_pack("{si ss}", "code", err.code, "error", err.text);
    } else {
        for (size_t i = 0; i < prompt.tokens.count; i++)
            json_array_append_new(ids, json_integer(prompt.tokens.ids[i]));
        struct span text = buffer_span(&prompt.text);
        reply = json_pack("{sO ss%}", "tokens", ids, "text", text.data, text.size);
    }
    json_object_set_new(reply, "unchanged", json_boolean(json_equal(before, request)));
    json_dumpf(reply, stdout, 0);
    putchar('\n');
    json_decref(reply);
    json_decref(ids);
    json_decref(before);
    chat_prompt_fini(&prompt);
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    struct err err;
    struct gguf *gguf = gguf_read_file(argv[1], &err);
    struct tokenizer *tokenizer = gguf ? tokenizer_new(gguf, &err) : NULL;
    struct template *template = tokenizer ? template_new(gguf, tokenizer, NULL, &err) : NULL;
    gguf_free(gguf);
    int status = template ? 0 : 1;
    if (!template) fprintf(stderr, "%s\n", err.text);
    for (json_t *request;
         template && (request = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL));
         json_decref(request))
        answer(template, request);
    template_free(template);
    tokenizer_free(tokenizer);
    return status;
}
