/* `probe VOCABULARY` lets the Python tests drive the grammar and the reply parser. It reads one
 * JSON request and prints one JSON answer. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/buffer.h"
#include "frontend/text/grammar/grammar.h"
#include "frontend/text/reply/reply.h"
#include "shared/util.h"

enum { MAX_WALK_TOKENS = 3000, N_PADDING_LOGITS = 5 };

struct probe {
    struct tokenizer *tokenizer;
    struct grammar_vocab *vocab;
    struct grammar *grammar;
    struct reply_options options;
    uint64_t random;
    bool check_masks;
};

static struct span text_of(const json_t *string) {
    return (struct span){string ? json_string_value(string) : "", json_string_length(string)};
}

static uint32_t draw(struct probe *probe, uint32_t limit) {
    probe->random = probe->random * 6364136223846793005 + 1442695040888963407;
    return (probe->random >> 33) % limit;
}

/* Any allowed token, or a fault. Short ASCII ones are favoured, as those are what ends values. */
static const char *pick(struct probe *probe, struct grammar_state *state, int32_t *token) {
    uint32_t n_logits = tokenizer_n_tokens(probe->tokenizer) + N_PADDING_LOGITS;
    float *logits = xcalloc(n_logits, sizeof *logits);
    uint32_t n_left = grammar_mask(state, logits, n_logits), total = 0;
    uint32_t favour = n_left / 16 + 1;
    const char *fault = n_left ? NULL : "a dead end";
    for (uint32_t i = 0; i < n_logits; i++) {
        if (probe->check_masks && grammar_allows(state, i) != (logits[i] == 0))
            fault = "the mask and the check of one token differ";
        if (logits[i] != 0) continue;
        n_left--;
        struct span piece = tokenizer_piece(probe->tokenizer, i);
        bool closes = piece.size == 0 || (piece.size == 1 && strchr("\"]},", piece.data[0]));
        uint32_t weight = closes ? 2 * favour : 1;
        total += weight;
        if (draw(probe, total) < weight) *token = i;
    }
    free(logits);
    return n_left ? "the mask's count is wrong" : fault;
}

static json_t *walk(struct probe *probe) {
    struct grammar_state *state = grammar_state_new(probe->grammar, probe->vocab);
    struct buffer text = {0};
    struct err err;
    const char *fault = NULL;
    int32_t token = TOKEN_NONE;
    for (int n = 0; !fault && !tokenizer_is_end(probe->tokenizer, token); n++) {
        fault = n == MAX_WALK_TOKENS ? "no end" : pick(probe, state, &token);
        if (!fault && grammar_accept(state, token, &err) < 0) fault = err.text;
        if (!fault && !tokenizer_is_end(probe->tokenizer, token))
            buffer_append(&text, tokenizer_spelling(probe->tokenizer, token));
    }
    json_t *result = json_pack("{so? ss?}", "text",
                               json_stringn(buffer_span(&text).data, text.size), "fault", fault);
    buffer_fini(&text);
    grammar_state_free(state);
    return result;
}

/* Takes a text, or an array of tokens. */
static bool accepts(struct probe *probe, const json_t *answer) {
    struct span text = text_of(json_is_string(answer) ? answer : NULL);
    struct grammar_state *state = grammar_state_new(probe->grammar, probe->vocab);
    struct tokens tokens = {0};
    struct err err;
    int status = tokenizer_encode(probe->tokenizer, text.data, text.size, TOKENIZE_PARSE_SPECIAL,
                                  &tokens, &err);
    for (size_t i = 0; i < json_array_size(answer); i++)
        tokens_push(&tokens, (int32_t)json_integer_value(json_array_get(answer, i)));
    for (size_t i = 0; i < tokens.count && status == 0; i++)
        status = grammar_accept(state, tokens.ids[i], &err);
    bool whole = status == 0 && grammar_may_end(state);
    tokens_fini(&tokens);
    grammar_state_free(state);
    return whole;
}

static void take_deltas(struct reply *reply, json_t *deltas) {
    for (struct reply_delta delta; reply_next(reply, &delta);)
        json_array_append_new(deltas, json_pack("[i s% s? i]", delta.kind, delta.text.data,
                                                delta.text.size, delta.name, delta.index));
}

/* Takes an array of chunks, in which a number stands for that token. */
static json_t *parse(struct probe *probe, const json_t *chunks) {
    struct reply *reply = reply_new(&probe->options);
    json_t *deltas = json_array();
    for (size_t i = 0; i < json_array_size(chunks); i++) {
        const json_t *chunk = json_array_get(chunks, i);
        struct reply_piece piece =
            json_is_string(chunk) ? (struct reply_piece){.text = text_of(chunk)}
                                  : reply_piece(reply, probe->tokenizer, json_integer_value(chunk));
        reply_push(reply, piece.text, piece.marker);
        take_deltas(reply, deltas);
    }
    reply_finish(reply);
    take_deltas(reply, deltas);
    reply_free(reply);
    return deltas;
}

static json_t *answer(struct probe *probe, json_t *request) {
    struct span template = text_of(json_object_get(request, "template"));
    probe->options = (struct reply_options){
        reply_style_of(template), json_object_get(request, "tools"),
        reply_reasoning_of(template, text_of(json_object_get(request, "prompt")))};
    probe->check_masks = json_is_true(json_object_get(request, "check_masks"));
    struct grammar_spec spec = {.schema = json_object_get(request, "schema"),
                                .reasoning = probe->options.reasoning};
    const json_t *force = json_object_get(request, "force");
    struct err err;
    probe->grammar = force ? reply_call_grammar(&probe->options, json_string_value(force), &err)
                           : grammar_new(&spec, &err);
    if (!probe->grammar) return json_pack("{ss}", "error", err.text);

    json_t *walks = json_array(), *accepted = json_array(), *parsed = json_array();
    const json_t *texts = json_object_get(request, "texts");
    const json_t *replies = json_object_get(request, "replies");
    for (json_int_t i = 0; i < json_integer_value(json_object_get(request, "n_walks")); i++)
        json_array_append_new(walks, walk(probe));
    for (size_t i = 0; i < json_array_size(texts); i++)
        json_array_append_new(accepted, json_boolean(accepts(probe, json_array_get(texts, i))));
    for (size_t i = 0; i < json_array_size(replies); i++)
        json_array_append_new(parsed, parse(probe, json_array_get(replies, i)));
    grammar_free(probe->grammar);
    return json_pack("{so so so si}", "walks", walks, "accepted", accepted, "parsed", parsed,
                     "style", probe->options.style);
}

int main(int argc, char **argv) {
    struct err err = {.text = "usage: probe VOCABULARY"};
    struct gguf *gguf = argc == 2 ? gguf_read_file(argv[1], &err) : NULL;
    struct probe probe = {.tokenizer = gguf ? tokenizer_new(gguf, &err) : NULL, .random = 1};
    gguf_free(gguf);
    if (!probe.tokenizer) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    probe.vocab = grammar_vocab_new(probe.tokenizer);
    json_t *request = json_loadf(stdin, JSON_ALLOW_NUL, NULL);
    json_t *result = request ? answer(&probe, request) : NULL;
    int status = json_dumpf(result, stdout, 0);
    json_decref(result);
    json_decref(request);
    grammar_vocab_free(probe.vocab);
    tokenizer_free(probe.tokenizer);
    return status != 0;
}
