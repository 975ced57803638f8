/* `probe VOCABULARY [TEMPLATE]` lets the Python tests drive a template, the grammar and the reply
 * parser. It answers each JSON request on standard input with one line of JSON. */
#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/field.h"
#include "frontend/text/grammar/lark.h"
#include "frontend/text/json.h"
#include "frontend/text/prompt/template.h"
#include "frontend/text/reply/reply.h"
#include "shared/util.h"

enum { MAX_WALK_TOKENS = 3000, N_PADDING_LOGITS = 5 };

struct probe {
    struct tokenizer *tokenizer;
    struct grammar_vocab *vocab;
    struct template *template; /* or NULL */
    uint64_t random;

    /* Of the request at hand */
    const json_t *request;
    struct reply_form *form;
};

static json_t *field(const struct probe *probe, const char *name) {
    json_t *value = json_object_get(probe->request, name);
    return json_is_null(value) ? NULL : value;
}

static json_t *json_of_tokens(const struct tokens *tokens) {
    json_t *ids = json_array();
    for (size_t i = 0; i < tokens->count; i++)
        json_array_append_new(ids, json_integer(tokens->ids[i]));
    return ids;
}

/* Takes a text, or an array of tokens. */
static struct tokens tokens_of(const struct probe *probe, const json_t *answer) {
    struct span text = field_span(answer);
    struct tokens tokens = {0};
    struct err err;
    tokenizer_encode(probe->tokenizer, text.data, text.size, TOKENIZE_PARSE_SPECIAL, &tokens, &err);
    for (size_t i = 0; i < json_array_size(answer); i++)
        tokens_push(&tokens, (int32_t)json_integer_value(json_array_get(answer, i)));
    return tokens;
}

static uint32_t draw(struct probe *probe, uint32_t limit) {
    probe->random = probe->random * 6364136223846793005 + 1442695040888963407;
    return (probe->random >> 33) % limit;
}

/* Any allowed token. Those that end values are favoured. */
static int pick(struct probe *probe, struct grammar_state *state, int32_t *token, struct err *err) {
    uint32_t n_logits = tokenizer_n_tokens(probe->tokenizer) + N_PADDING_LOGITS;
    float *logits = xcalloc(n_logits, sizeof *logits);
    int status = grammar_mask(state, logits, n_logits, err);
    bool checks_masks = json_is_true(field(probe, "check_masks"));
    uint32_t n_left = 0, total = 0;
    for (uint32_t i = 0; i < n_logits; i++) n_left += logits[i] == 0;
    for (uint32_t i = 0; i < n_logits && status == 0; i++) {
        if (checks_masks && grammar_allows(state, i) != (logits[i] == 0))
            status = err_set(err, 0, "the mask and the check of token %u differ", i);
        if (logits[i] != 0) continue;
        struct span piece = tokenizer_piece(probe->tokenizer, i);
        bool closes = piece.size == 0 || (piece.size == 1 && strchr("\"]},", piece.data[0])) ||
                      span_contains(piece, "</") || span_contains(piece, "<|");
        uint32_t weight = closes ? n_left / 8 + 2 : 1;
        total += weight;
        if (draw(probe, total) < weight) *token = i;
    }
    free(logits);
    return status;
}

static json_t *walk(struct probe *probe) {
    struct grammar_state *state = grammar_state_new(reply_form_grammar(probe->form), probe->vocab);
    struct buffer text = {0};
    struct tokens tokens = {0};
    struct err err = {.text = "no end"};
    int32_t token = TOKEN_NONE;
    bool has_ended = false;
    while (!has_ended && tokens.count < MAX_WALK_TOKENS && pick(probe, state, &token, &err) == 0 &&
           grammar_accept(state, token, &err) == 0) {
        has_ended = tokenizer_is_end(probe->tokenizer, token);
        if (has_ended) continue;
        buffer_append(&text, tokenizer_spelling(probe->tokenizer, token));
        tokens_push(&tokens, token);
    }
    json_t *result =
        json_pack("{so? so ss?}", "text", json_stringn(buffer_span(&text).data, text.size),
                  "tokens", json_of_tokens(&tokens), "fault", has_ended ? NULL : err.text);
    tokens_fini(&tokens);
    buffer_fini(&text);
    grammar_state_free(state);
    return result;
}

static json_t *accepts(struct probe *probe, const json_t *answer) {
    if (!reply_form_grammar(probe->form)) return json_true();
    struct grammar_state *state = grammar_state_new(reply_form_grammar(probe->form), probe->vocab);
    struct tokens tokens = tokens_of(probe, answer);
    tokens_push(&tokens, tokenizer_eos(probe->tokenizer));
    struct err err;
    int status = 0;
    for (size_t i = 0; i < tokens.count && status == 0; i++)
        status = grammar_accept(state, tokens.ids[i], &err);
    tokens_fini(&tokens);
    grammar_state_free(state);
    return json_boolean(status == 0);
}

static void take_deltas(struct reply *reply, size_t n_tokens, json_t *deltas) {
    for (struct reply_delta delta; reply_next(reply, &delta);)
        json_array_append_new(deltas,
                              json_pack("[i s% s? i i]", delta.kind, delta.text.data,
                                        delta.text.size, delta.name, delta.index, (int)n_tokens));
}

/* Each delta says how many tokens it took. */
static json_t *parse(struct probe *probe, const json_t *answer) {
    struct reply *reply = reply_new(probe->form);
    const char *stop = json_string_value(field(probe, "stop"));
    struct stream *stops = stream_new(&stop, stop != NULL, &(struct err){0});
    struct tokens tokens = tokens_of(probe, answer);
    json_t *deltas = json_array();
    bool goes_on = true;
    for (size_t i = 0; i < tokens.count && goes_on; i++) {
        goes_on = reply_push(reply, tokens.ids[i], stops);
        take_deltas(reply, i + 1, deltas);
    }
    reply_finish(reply, json_is_true(field(probe, "is_cut")), stops);
    take_deltas(reply, tokens.count, deltas);
    tokens_fini(&tokens);
    stream_free(stops);
    reply_free(reply);
    return deltas;
}

static json_t *map(struct probe *probe, const char *name,
                   json_t *(*function)(struct probe *, const json_t *)) {
    json_t *results = json_array();
    for (size_t i = 0; i < json_array_size(field(probe, name)); i++)
        json_array_append_new(results, function(probe, json_array_get(field(probe, name), i)));
    return results;
}

/* From a chat request, or from a template's source and the end of a prompt. */
static int prepare(struct probe *probe, struct chat_prompt *prompt, struct err *err) {
    const json_t *chat = field(probe, "chat");
    if (chat) return template_render(probe->template, chat, prompt, err);
    struct span source = field_span(field(probe, "template"));
    prompt->start.style = style_of(source);
    prompt->start.opening =
        style_opening(prompt->start.style, source, field_span(field(probe, "prompt")));
    return 0;
}

static json_t *translate(struct span grammar) {
    struct buffer pattern = {0};
    struct err err;
    json_t *result = lark_to_regex(grammar, &pattern, &err) < 0
                         ? json_pack("{so}", "error", field_of_bytes(span_of(err.text)))
                         : json_pack("{ss%}", "pattern", pattern.data, pattern.size);
    buffer_fini(&pattern);
    return result;
}

static json_t *answer(struct probe *probe) {
    if (field(probe, "lark")) return translate(field_span(field(probe, "lark")));
    struct chat_prompt prompt = {0};
    struct err err;
    if (prepare(probe, &prompt, &err) < 0) return json_pack("{ss}", "error", err.text);
    json_t *tools = json_object_get(field(probe, "chat"), "tools");
    struct reply_spec spec = {probe->tokenizer,
                              prompt.start,
                              tools ? tools : field(probe, "tools"),
                              field(probe, "allowed"),
                              json_is_true(field(probe, "must_call")),
                              json_is_true(field(probe, "one_call")),
                              field(probe, "schema")};
    probe->form = reply_form_new(&spec, NULL, &err);
    json_t *result = json_pack("{ss so ss%}", "style", prompt.start.style->name, "tokens",
                               json_of_tokens(&prompt.tokens), "text",
                               buffer_span(&prompt.text).data, prompt.text.size);
    chat_prompt_fini(&prompt);
    if (!probe->form) {
        json_object_set_new(result, "error", json_string(err.text));
        return result;
    }
    json_t *walks = json_array();
    for (json_int_t i = 0; i < json_integer_value(field(probe, "n_walks")); i++)
        json_array_append_new(walks, walk(probe));
    json_object_set_new(result, "walks", walks);
    json_object_set_new(result, "accepted", map(probe, "texts", accepts));
    json_object_set_new(result, "parsed", map(probe, "replies", parse));
    reply_form_free(probe->form);
    return result;
}

static int serve(struct probe *probe) {
    char *line = NULL;
    size_t capacity = 0;
    int status = 0;
    for (ssize_t size; status == 0 && (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *request = json_read((struct span){line, size}, 0, NULL);
        probe->request = request;
        json_t *result = request ? answer(probe) : NULL;
        status = json_dumpf(result, stdout, 0) < 0 || puts("") < 0 || fflush(stdout) != 0;
        json_decref(result);
        json_decref(request);
    }
    free(line);
    return status;
}

int main(int argc, char **argv) {
    struct err err = {.text = "usage: probe VOCABULARY [TEMPLATE]"};
    struct gguf *gguf = argc > 1 ? gguf_read_file(argv[1], &err) : NULL;
    struct probe probe = {.tokenizer = gguf ? tokenizer_new(gguf, &err) : NULL, .random = 1};
    gguf_free(gguf);
    if (probe.tokenizer && argc > 2)
        probe.template = template_new(NULL, probe.tokenizer, argv[2], &err);
    int status = !probe.tokenizer || (argc > 2 && !probe.template);
    if (status == 0) {
        probe.vocab = grammar_vocab_new(probe.tokenizer);
        status = serve(&probe);
    } else {
        fprintf(stderr, "%s\n", err.text);
    }
    grammar_vocab_free(probe.vocab);
    template_free(probe.template);
    tokenizer_free(probe.tokenizer);
    return status;
}
