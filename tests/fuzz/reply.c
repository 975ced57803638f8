/* The input is a byte that chooses a style, a byte of options, and a model's answer, in which a
 * byte from 0x80 on may stand for a tag. It goes through the reply parser in two cuts, through the
 * grammar, and back into a prompt. */
#include "frontend/text/json.h"
#include "frontend/text/reply/markup.h"
#include "frontend/text/reply/parser.h"
#include "frontend/text/reply/replay.h"
#include "shared/util.h"
#include "tests/fuzz/target.h"
#include "tests/text/header.h"

enum { IS_STRICT = 1, MUST_CALL = 2, IS_CUT = 4, OPENING_SHIFT = 3 };

static const char *const SOURCES[] = {"",
                                      "<|channel|><|message|>",
                                      "<|content_invoke_tool_json|>",
                                      "<|tool_call>",
                                      "<tool_call><arg_key>",
                                      "<tool_call><function=",
                                      "<minimax:tool_call>",
                                      "｜DSML｜",
                                      "<｜tool▁call▁begin｜><｜tool▁sep｜>",
                                      "<|tool_call_argument_begin|>",
                                      "[TOOL_CALLS][ARGS]",
                                      "[TOOL_CALLS]",
                                      "<|tool_call|>",
                                      "<tool_call>",
                                      "<|start_header_id|>\"parameters\""};

/* Only some tags have tokens, so that both ways of saying one are tried. */
static const char *const CONTROLS[] = {"<unk>",    "<s>",         "</s>",        "<think>",
                                       "</think>", "<tool_call>", "<|channel|>", "<|\"|>",
                                       "｜DSML｜", "[TOOL_CALLS]"};

static const char SCHEMA[] =
    "{\"required\": [\"a\"], \"properties\": {\"a\": {\"type\": \"string\"}, \"b\": {\"type\": "
    "[\"integer\", \"null\"]}, \"c\": {\"type\": \"array\", \"uniqueItems\": true}}}";

static struct tokenizer *tokenizer;
static struct grammar_vocab *vocab;

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    enum { N_CONTROLS = ARRAY_SIZE(CONTROLS), N_TOKENS = N_CONTROLS + 256 };
    static char bytes[256][8];
    const char *names[N_TOKENS];
    int32_t types[N_TOKENS];
    for (int i = 0; i < N_TOKENS; i++) {
        if (i >= N_CONTROLS) snprintf(bytes[i - N_CONTROLS], 8, "<0x%02X>", i - N_CONTROLS);
        names[i] = i < N_CONTROLS ? CONTROLS[i] : bytes[i - N_CONTROLS];
        types[i] = i < N_CONTROLS ? 3 : 6;
    }
    struct header header = {0};
    header_add_string(&header, "tokenizer.ggml.model", "llama");
    header_add_strings(&header, "tokenizer.ggml.tokens", names, N_TOKENS);
    header_add_i32s(&header, "tokenizer.ggml.token_type", types, N_TOKENS);
    struct gguf *gguf = header_finish(&header);
    struct err err;
    tokenizer = tokenizer_new(gguf, &err);
    REQUIRE(tokenizer);
    vocab = grammar_vocab_new(tokenizer);
    gguf_free(gguf);
    return 0;
}

static struct tokens tokens_of(const struct style *style, struct span input) {
    struct buffer text = {0};
    for (size_t i = 0; i < input.size; i++) {
        unsigned tag = (uint8_t)input.data[i] - 0x80;
        buffer_append(&text,
                      tag < N_TAGS ? span_of(style_tag(style, tag)) : span_slice(input, i, i + 1));
    }
    struct tokens tokens = {0};
    for (struct span rest = buffer_span(&text); rest.size;) {
        size_t token = 3;
        while (token < ARRAY_SIZE(CONTROLS) && !span_starts_with(rest, span_of(CONTROLS[token])))
            token++;
        bool is_byte = token == ARRAY_SIZE(CONTROLS);
        tokens_push(&tokens, token + (is_byte ? (uint8_t)rest.data[0] : 0));
        rest = span_slice(rest, is_byte ? 1 : strlen(CONTROLS[token]), rest.size);
    }
    buffer_fini(&text);
    return tokens;
}

static bool is_json(struct span text) {
    json_t *value = json_read(text, 0, NULL);
    json_decref(value);
    return value != NULL;
}

/* A stream of arguments is valid JSON just when its call is whole. */
static void check_deltas(struct reply *reply, struct buffer *arguments, bool *in_call) {
    for (struct reply_delta delta; reply_next(reply, &delta);) {
        json_t *string = json_stringn(delta.text.data, delta.text.size);
        REQUIRE(string && (delta.text.size == 0) == (delta.kind == REPLY_CALL));
        json_decref(string);
        REQUIRE(*in_call == (delta.kind > REPLY_CALL));
        *in_call = delta.kind == REPLY_CALL || delta.kind == REPLY_ARGUMENTS;
        if (delta.kind == REPLY_CALL) arguments->size = 0;
        if (delta.kind == REPLY_ARGUMENTS) buffer_append(arguments, delta.text);
        if (delta.kind == REPLY_CALL_END)
            REQUIRE(span_equals(delta.text, buffer_span(arguments)) && delta.text.data[0] == '{');
        if (delta.kind >= REPLY_CALL_END)
            REQUIRE(is_json(buffer_span(arguments)) == (delta.kind == REPLY_CALL_END));
    }
}

static void check_reply(const struct reply_form *form, const struct tokens *tokens, bool is_cut) {
    struct reply *reply = reply_new(form);
    struct stream *stops = stream_new(NULL, 0, &(struct err){0});
    struct buffer arguments = {0};
    bool in_call = false;
    for (size_t i = 0; i < tokens->count; i++) {
        reply_push(reply, tokens->ids[i], stops);
        check_deltas(reply, &arguments, &in_call);
    }
    reply_finish(reply, is_cut, stops);
    check_deltas(reply, &arguments, &in_call);
    REQUIRE(!in_call);
    buffer_fini(&arguments);
    stream_free(stops);
    reply_free(reply);
}

/* Every byte of every event, after its kind, when the text grows by `step` at a time. */
static void log_events(const struct reply_form *form, struct cursor answer, size_t step,
                       struct buffer *log) {
    struct reply_parser parser;
    parser_init(&parser, reply_form_markup(form), reply_form_spec(form)->start.opening, false);
    for (size_t size = 0, total = answer.text.size; !answer.is_final; size += step) {
        answer.is_final = size > total;
        answer.text.size = min_u64(size, total);
        for (struct parser_event event; parser_next(&parser, answer, &event);) {
            if (event.kind == REPLY_CALL) buffer_push(log, REPLY_CALL);
            for (size_t i = 0; i < event.text.size; i++)
                buffer_append(log, (struct span){(char[]){event.kind, event.text.data[i]}, 2});
        }
    }
    parser_fini(&parser);
}

static void check_cuts(const struct reply_form *form, struct span text, bool is_cut) {
    struct buffer marked = {0}, whole = {0}, by_bytes = {0};
    markup_mark(reply_form_markup(form), text, NULL, &marked);
    struct cursor answer = {.text = buffer_span(&marked), .is_cut = is_cut};
    log_events(form, answer, marked.size + 1, &whole);
    log_events(form, answer, 1, &by_bytes);
    REQUIRE(span_equals(buffer_span(&whole), buffer_span(&by_bytes)));
    buffer_fini(&by_bytes);
    buffer_fini(&whole);
    buffer_fini(&marked);
}

static void follow_grammar(const struct grammar *grammar, const struct tokens *tokens) {
    struct grammar_state *state = grammar_state_new(grammar, vocab);
    struct err err;
    for (size_t i = 0; i < tokens->count; i++) {
        bool is_allowed = grammar_allows(state, tokens->ids[i]);
        REQUIRE(grammar_accept(state, tokens->ids[i], &err) == 0 || !is_allowed);
    }
    grammar_state_free(state);
}

/* The answer follows an empty prompt. */
static void check_replay(struct reply_start start, json_t *tools, struct span text) {
    char *foreign = xcalloc(text.size + 1, 1);
    struct replay_prompt prompt = {text, foreign, span_of(""), tokenizer, tools};
    struct buffer out = {0};
    struct tokens tokens = {0};
    REQUIRE(replay_encode(&start, &prompt, &out, &tokens, &(struct err){0}) == 0);
    tokens_fini(&tokens);
    buffer_fini(&out);
    free(foreign);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    const struct style *style = style_of(span_of(SOURCES[data[0] % ARRAY_SIZE(SOURCES)]));
    json_t *tools = json_pack("[{s{ss so sb}} {s{ss}}]", "function", "name", "f", "parameters",
                              json_loads(SCHEMA, 0, NULL), "strict", data[1] & IS_STRICT,
                              "function", "name", "fg");
    struct reply_spec spec = {tokenizer,
                              {style, data[1] >> OPENING_SHIFT & 3, .replay = replay_new()},
                              tools,
                              .must_call = data[1] & MUST_CALL};
    struct tokens tokens = tokens_of(style, (struct span){(const char *)data + 2, size - 2});
    struct tokens none = {0};
    struct buffer text = {0};
    struct err err;
    replay_encode(&spec.start,
                  &(struct replay_prompt){span_of(""), "", span_of(""), tokenizer, tools}, &text,
                  &none, &err);
    for (size_t i = 0; i < tokens.count; i++)
        buffer_append(&text, tokenizer_spelling(tokenizer, tokens.ids[i]));
    struct reply_form *form = reply_form_new(&spec, NULL, &err);
    if (form) {
        check_reply(form, &tokens, data[1] & IS_CUT);
        check_cuts(form, buffer_span(&text), data[1] & IS_CUT);
        if (reply_form_grammar(form)) follow_grammar(reply_form_grammar(form), &tokens);
        check_replay(spec.start, tools, buffer_span(&text));
    }
    reply_form_free(form);
    replay_free(spec.start.replay);
    buffer_fini(&text);
    tokens_fini(&none);
    tokens_fini(&tokens);
    json_decref(tools);
    return 0;
}
