/* The input is a route, a request's body, a NUL, and then what each of its turns does: a byte for
 * each event. The body goes through its API's reader, and the events through its writer.
 * $NTX_FUZZ_MODEL is a file with a vocabulary and a chat template. */
#include <string.h>

#include "frontend/engine/turn/turn.h"
#include "frontend/server/api/api.h"
#include "frontend/text/json.h"
#include "shared/log.h"
#include "shared/util.h"
#include "tests/fuzz/target.h"

/* The model has a control token of this name that its template never writes. */
#define FORBIDDEN "<|#|>"

static struct model *model;
static int32_t forbidden;

/* The linker sends the API's calls to these two. */

static struct turn_request turns[API_MAX_CHOICES];
static uint32_t n_turns;
static bool has_ended;

__typeof__(turn_start) fake_turn_start __asm__("__wrap_turn_start");
struct turn *fake_turn_start(struct model *owner, const struct turn_request *request,
                             struct err *err) {
    (void)err;
    const struct turn_prompt *prompt = request->prompt;
    REQUIRE(n_turns < API_MAX_CHOICES);
    REQUIRE(prompt->tokens.count > 0 && prompt->tokens.count < owner->ctx_size);
    REQUIRE(!prompt->is_chat || !tokens_contain(&prompt->tokens, forbidden));
    for (uint32_t i = 0; i < prompt->n_marks; i++)
        REQUIRE(prompt->marks[i] > (i ? prompt->marks[i - 1] : 0) &&
                prompt->marks[i] < prompt->tokens.count);
    turns[n_turns] = *request;
    return (struct turn *)&turns[n_turns++];
}

__typeof__(turn_free) fake_turn_free __asm__("__wrap_turn_free");
void fake_turn_free(struct turn *turn) {
    (void)turn;
}

static bool emit(const struct turn_request *turn, enum turn_event_kind kind, const char *text) {
    static const struct logprob top[API_MAX_TOP_LOGPROBS];
    struct generation_token token = {.top = top, .n_top = turn->params.n_top_logprobs};
    return turn->on_event(turn->context,
                          &(struct turn_event){kind, span_of(text), .token = &token});
}

static void call(const struct turn_request *turn, bool is_whole, struct turn_end *end) {
    const json_t *tool = json_array_get(turn->prompt->tools, 0);
    if (!tool) return;
    emit(turn, TURN_CALL,
         json_string_value(json_object_get(json_object_get(tool, "function"), "name")));
    emit(turn, TURN_ARGUMENTS, "{\"input\": ");
    if (is_whole) emit(turn, TURN_TOKEN, ""); /* which has a stream pass the call on */
    if (is_whole) emit(turn, TURN_ARGUMENTS, "\"a\"}");
    emit(turn, is_whole ? TURN_CALL_END : TURN_CALL_BROKEN, is_whole ? "" : "<call>");
    end->n_calls += is_whole;
}

static void play(const struct turn_request *turn, struct span script) {
    struct turn_end end = {
        .generation = {.stop = -1, .n_prompt = (uint32_t)turn->prompt->tokens.count}};
    bool goes_on = true;
    for (size_t i = 0; i < min_u64(script.size, 16) && goes_on; i++) {
        uint8_t byte = (uint8_t)script.data[i];
        if (byte % 8 == 0) emit(turn, TURN_TEXT, "é\"\n");
        if (byte % 8 == 1) emit(turn, TURN_TEXT, " b");
        if (byte % 8 == 2 && turn->prompt->is_chat) emit(turn, TURN_REASONING, "c");
        if (byte % 8 == 3 || byte % 8 == 4) call(turn, byte % 8 == 3, &end);
        if (byte % 8 == 5 && turn->params.n_stops) end.generation.stop = 0;
        if (byte % 8 == 6) end.generation.reason = byte / 8 % (GENERATION_FAILED + 1);
        goes_on = emit(turn, TURN_TOKEN, "");
    }
    turn->on_event(turn->context, &(struct turn_event){TURN_END, span_of(""), .end = &end});
}

static void require_json(struct span text) {
    json_t *value = json_read(text, 0, NULL);
    REQUIRE(json_is_object(value) && !memchr(text.data, '\n', text.size));
    json_decref(value);
}

static void on_event(void *context, const char *name, struct span data) {
    (void)context, (void)name;
    REQUIRE(!has_ended);
    if (!span_equals(data, span_of("[DONE]"))) require_json(data);
}

static void on_end(void *has_failed, const struct api_error *failure) {
    REQUIRE(!has_ended);
    has_ended = true;
    *(bool *)has_failed = failure != NULL;
}

static void answer(struct api_request *request, struct span script) {
    bool has_failed = false;
    struct api_sink sink = {on_event, .on_end = on_end, .context = &has_failed,
                            .has_timings = true};
    struct api_answer *answer = api_answer_new(request, &sink);
    struct api_error error;
    n_turns = 0;
    has_ended = false;
    if (api_answer_start(answer, &error) < 0) api_answer_fail(answer, &error);
    for (uint32_t i = 0; i < n_turns && !has_ended; i++) play(&turns[i], script);
    REQUIRE(has_ended);
    if (!has_failed && !api_request_is_streamed(request)) {
        struct buffer response = {0};
        api_answer_write(answer, &response);
        require_json(buffer_span(&response));
        buffer_fini(&response);
    }
    api_answer_free(answer);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    log_init("api", LOG_QUIET);
    struct err err;
    const char *path = getenv("NTX_FUZZ_MODEL");
    struct gguf *header = path ? gguf_read_file(path, &err) : NULL;
    REQUIRE(header);
    model = model_new(header, &(struct work_model){.n_vocab = 320, .ctx_size = 2048}, NULL, &err);
    gguf_free(header);
    REQUIRE(model && model->template);
    struct tokens tokens = {0};
    tokenizer_encode(model->tokenizer, FORBIDDEN, strlen(FORBIDDEN), TOKENIZE_PARSE_SPECIAL,
                     &tokens, &err);
    REQUIRE(tokens.count == 1);
    forbidden = tokens.ids[0];
    tokens_fini(&tokens);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0) return 0;
    struct span input = {(const char *)data + 1, size - 1};
    size_t body_size = strnlen(input.data, input.size);
    struct api_error error = {0};
    json_t *body = api_parse(span_slice(input, 0, body_size), &error);
    struct api_request *request =
        body ? api_request_new(model, data[0] % API_N_ROUTES, body, &(struct api_caller){0}, &error)
             : NULL;
    json_decref(body);
    if (!request) {
        json_t *refusal = api_error_json(&error, data[0] % 2);
        REQUIRE(error.status == API_BAD_REQUEST && error.err.text[0] && refusal);
        json_decref(refusal);
    } else if (api_request_n_choices(request)) {
        answer(request, span_slice(input, min_u64(body_size + 1, input.size), input.size));
    } else {
        struct buffer result = {0};
        api_request_take_result(request, &result);
        require_json(buffer_span(&result));
        buffer_fini(&result);
    }
    api_request_free(request);
    return 0;
}
