/* What a template can do is found by trying it on small conversations, and what it cannot is done
 * for it. If it still fails, the conversation is made plainer, step by step. */
#include "frontend/text/prompt/conversation.h"

#include "frontend/text/prompt/continuation.h"
#include "frontend/text/prompt/dialect.h"
#include "frontend/text/prompt/harmony.h"
#include "frontend/text/prompt/history.h"
#include "frontend/text/prompt/members.h"
#include "frontend/text/prompt/writer.h"
#include "shared/util.h"

/* Texts that no template has of its own, to see where it puts them. */
#define FIRST "n7305186924"
#define SECOND "n4916283057"

/* clang-format off */
#define SAYS(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define USER SAYS("user", "a")
#define CALL(id, text) \
    "{\"id\": \"" id "\", \"type\": \"function\", \"function\": " \
    "{\"name\": \"f\", \"arguments\": {\"a\": \"" text "\"}}}"
#define CALLS(calls) "{\"role\": \"assistant\", \"tool_calls\": [" calls "]}"
#define RESULT(id, text) \
    "{\"role\": \"tool\", \"name\": \"f\", \"tool_call_id\": \"" id "\", " \
    "\"content\": \"" text "\"}"
#define TOOL(name) \
    "[{\"type\": \"function\", \"function\": {\"name\": \"" name "\", \"description\": \"d\", " \
    "\"parameters\": {\"type\": \"object\", \"required\": [\"a\"], \"properties\": " \
    "{\"a\": {\"type\": \"string\", \"description\": \"d\"}}}}}]"
#define ID "123456789"
#define OTHER_ID "abcdefghi"
#define REASONS_BEFORE(role) \
    "[" USER ", {\"role\": \"assistant\", \"reasoning_content\": \"" FIRST "\", " \
    "\"tool_calls\": [" CALL(ID, "a") "]}," RESULT(ID, "a") "," SAYS(role, SECOND) "]"

enum skill {
    WRITES_TURNS, /* without that, the other trials say nothing */
    TAKES_SYSTEM,
    KEEPS_SYSTEM, /* Nemo's has it only when a user speaks last, so a round of tools would lose it */
    TAKES_DEVELOPER,
    TAKES_TWO_SYSTEM,
    TAKES_LATE_SYSTEM,
    KEEPS_REASONING_BEFORE_SYSTEM,
    KEEPS_REASONING_BEFORE_DEVELOPER,
    KEEPS_REASONING_BEFORE_USER,
    LISTS_TOOLS,
    WRITES_CALLS,
    WRITES_TWO_CALLS,
    WRITES_LONE_RESULT,
    WRITES_DATA, /* a result that is no string */
};

/* A template has a skill if it writes FIRST, and then SECOND, for these. */
static const struct {
    const char *messages, *tools;
} TRIALS[] = {
    [WRITES_TURNS] = {"[" SAYS("user", FIRST) "," SAYS("assistant", SECOND) "," USER "]", NULL},
    [TAKES_SYSTEM] = {"[" SAYS("system", FIRST) "," SAYS("user", SECOND) "]", NULL},
    [KEEPS_SYSTEM] = {
        "[" SAYS("system", FIRST) "," SAYS("user", SECOND) "," SAYS("assistant", "a") "]", NULL},
    [TAKES_DEVELOPER] = {"[" SAYS("developer", FIRST) "," SAYS("user", SECOND) "]", NULL},
    [TAKES_TWO_SYSTEM] = {"[" SAYS("system", FIRST) "," SAYS("system", SECOND) "," USER "]", NULL},
    [TAKES_LATE_SYSTEM] = {
        "[" SAYS("system", "a") "," USER "," SAYS("assistant", FIRST) "," SAYS("system", SECOND) ","
        USER "]", NULL},
    [KEEPS_REASONING_BEFORE_SYSTEM] = {REASONS_BEFORE("system"), TOOL("f")},
    [KEEPS_REASONING_BEFORE_DEVELOPER] = {REASONS_BEFORE("developer"), TOOL("f")},
    [KEEPS_REASONING_BEFORE_USER] = {REASONS_BEFORE("user"), TOOL("f")},
    [LISTS_TOOLS] = {"[" USER "]", TOOL(FIRST SECOND)},
    [WRITES_CALLS] = {"[" USER "," CALLS(CALL(ID, FIRST)) "," RESULT(ID, SECOND) "]", TOOL("f")},
    [WRITES_TWO_CALLS] = {
        "[" USER "," CALLS(CALL(ID, FIRST) "," CALL(OTHER_ID, SECOND)) "," RESULT(ID, "a") ","
        RESULT(OTHER_ID, "a") "]", TOOL("f")},
    [WRITES_LONE_RESULT] = {
        "[" USER "," SAYS("assistant", FIRST) "," RESULT(ID, SECOND) "]", TOOL("f")},
    [WRITES_DATA] = {
        "[" USER "," CALLS(CALL(ID, FIRST)) ", {\"role\": \"tool\", \"tool_call_id\": \"" ID "\", "
        "\"content\": {\"a\": \"" SECOND "\"}}]", TOOL("f")},
};
/* clang-format on */

enum plainness {
    AS_NEEDED,
    ALTERNATING, /* many templates insist on that */
    GENERIC,     /* it is shown no tools, calls or results */
};

struct render_job {
    struct conversation *conversation;
    json_t *variables;
    const json_t *messages;
};

json_t *conversation_tools(const json_t *request) {
    json_t *tools = field_get(request, "tools");
    return json_array_size(tools) > 0 && !member_is(request, "tool_choice", "none") ? tools : NULL;
}

static int read_messages(const struct render_job *job, const json_t *given,
                         struct messages *messages, struct err *err) {
    int status = messages_init(messages, given, job->conversation->source, err);
    const char *name;
    json_t *token;
    json_object_foreach(job->conversation->tokens, name, token)
        json_array_append(messages->trusted, token);
    return status;
}

static struct template_input input_of(const struct render_job *job, const struct messages *messages,
                                      json_t *tools) {
    const struct conversation *conversation = job->conversation;
    return (struct template_input){
        .jinja = conversation->jinja,
        .source = conversation->source,
        .sandbox = conversation->is_as_given ? JINJA_IMMUTABLE : JINJA_LISTS_CHANGE,
        .variables = job->variables,
        .messages = messages,
        .tools = tools,
        .is_as_given = conversation->is_as_given && messages->has_object_arguments,
    };
}

static bool has_skill(const struct render_job *job, enum skill skill) {
    json_t *given = json_loads(TRIALS[skill].messages, 0, NULL);
    json_t *tools = TRIALS[skill].tools ? json_loads(TRIALS[skill].tools, 0, NULL) : NULL;
    struct messages messages;
    struct jinja_output output = {0};
    struct err ignored;
    read_messages(job, given, &messages, &ignored);
    struct template_input input = input_of(job, &messages, tools);
    dialect_render(&input, &output, &ignored);
    struct span text = buffer_span(&output.text);
    const char *first = memmem(text.data, text.size, FIRST, strlen(FIRST));
    bool has_it = first && span_contains(span_slice(text, first - text.data, text.size), SECOND);
    jinja_output_fini(&output);
    messages_fini(&messages);
    json_decref(tools);
    json_decref(given);
    return has_it;
}

static void adapt_calls(const struct render_job *job, struct messages *messages) {
    const struct style *style = job->conversation->style;
    struct history_traits traits = history_traits(messages);
    if (!traits.has_calls && !traits.has_results) return;
    history_name_calls(messages, style->ids);
    history_make_results_user(messages, style->is_generic);
    if (traits.has_data && !has_skill(job, WRITES_DATA)) history_make_results_text(messages);
    if (!style->is_generic && (style->framing != FRAMING_NONE || has_skill(job, WRITES_CALLS))) {
        if (traits.has_several_calls && !has_skill(job, WRITES_TWO_CALLS))
            history_split_calls(messages);
        return;
    }
    history_name_results(messages);
    if (!style->is_generic && !has_skill(job, WRITES_LONE_RESULT))
        history_make_results_user(messages, true);
    writer_add_calls(messages, style);
}

/* Many templates drop all reasoning before the user's last turn. If an agent's reminder were such a
 * turn, the model would forget its plan, and every step so far would be computed again. */
static void adapt_late_system(const struct render_job *job, struct messages *messages,
                              enum plainness plainness) {
    bool becomes_user = plainness > AS_NEEDED || !has_skill(job, TAKES_LATE_SYSTEM);
    enum skill keeps = history_traits(messages).has_developer ? KEEPS_REASONING_BEFORE_DEVELOPER
                                                              : KEEPS_REASONING_BEFORE_SYSTEM;
    if (!has_skill(job, becomes_user ? KEEPS_REASONING_BEFORE_USER : keeps))
        history_join_system_to_results(messages);
    if (becomes_user) history_make_late_system_user(messages);
}

/* Returns the tools that the template is still to be given. */
static json_t *adapt(const struct render_job *job, struct messages *messages,
                     enum plainness plainness) {
    const struct style *style = job->conversation->style;
    json_t *tools = conversation_tools(job->conversation->request);
    struct history_traits traits = history_traits(messages);
    if (traits.has_developer && !has_skill(job, TAKES_DEVELOPER))
        history_make_developer_system(messages);
    if (traits.has_late_system) adapt_late_system(job, messages, plainness);
    if (traits.n_leading_system > 1 && (plainness > AS_NEEDED || !has_skill(job, TAKES_TWO_SYSTEM)))
        history_join_leading_system(messages);
    if (plainness > AS_NEEDED && traits.has_results && !traits.has_user)
        history_begin_with_user(messages);
    adapt_calls(job, messages);
    if (tools && style->framing == FRAMING_NONE &&
        (style->is_generic || !has_skill(job, LISTS_TOOLS))) {
        writer_add_tools(messages, style, tools);
        tools = NULL;
    }
    if (message_is_system(json_array_get(messages->list, 0)) &&
        !has_skill(job, tools ? KEEPS_SYSTEM : TAKES_SYSTEM))
        history_fold_system(messages);
    if (plainness > AS_NEEDED || (tools && !traits.has_user)) history_alternate(messages);
    return tools;
}

static int render(const struct render_job *job, enum plainness plainness, struct err *err) {
    struct conversation *conversation = job->conversation;
    const json_t *request = conversation->request;
    conversation->style = plainness == GENERIC ? &STYLE_GENERIC : style_of(conversation->source);
    struct messages messages;
    int status = read_messages(job, job->messages, &messages, err);
    if (status == 0) {
        bool is_harmony = conversation->style->framing == FRAMING_HARMONY;
        json_t *tools = conversation_tools(request);
        if (!conversation->is_as_given && has_skill(job, WRITES_TURNS))
            tools = adapt(job, &messages, plainness);
        else if (is_harmony && !messages.has_object_arguments)
            history_split_calls(&messages);
        tools = is_harmony ? harmony_adapt_tools(tools) : json_incref(tools);
        struct template_input input = input_of(job, &messages, tools);
        status = dialect_render(&input, &conversation->output, err);
        json_decref(tools);
    }
    messages_fini(&messages);
    return status;
}

/* Gemma's template ends the turn of a message that has both content and calls, and then opens no
 * other. */
static void reopen_turn(struct conversation *conversation) {
    const struct span end = span_of("<turn|>\n"), start = span_of("<|turn>model\n");
    struct jinja_output *output = &conversation->output;
    size_t at = sub_or_zero(output->text.size, end.size);
    if (conversation->style->syntax != SYNTAX_GEMMA ||
        !span_equals(span_slice(buffer_span(&output->text), at, output->text.size), end))
        return;
    buffer_append(&output->text, start);
    for (size_t i = 0; i < start.size; i++) buffer_push(&output->foreign, 0);
}

static int check_request(const json_t *request, struct err *err) {
    if (!json_is_object(request)) return err_set(err, EINVAL, "the request must be an object");
    if (member_check(request, "reasoning_effort", JSON_STRING, err) < 0 ||
        member_check(request, "chat_template_kwargs", JSON_OBJECT, err) < 0 ||
        member_check(request, "add_generation_prompt", JSON_TRUE, err) < 0 ||
        member_check(request, "continue_final_message", JSON_TRUE, err) < 0 ||
        member_check(request, "tools", JSON_ARRAY, err) < 0)
        return -1;
    const json_t *tools = field_get(request, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!json_is_object(json_array_get(tools, i)))
            return err_set(err, EINVAL, "tools[%zu] must be an object", i);
    return member_require(request, "messages", JSON_ARRAY, err);
}

/* Without a model, the request may name its tokens. */
static json_t *new_variables(const struct conversation *conversation, bool opens_answer) {
    static const char *const token_names[] = {"bos_token", "eos_token"};
    const json_t *request = conversation->request;
    json_t *variables =
        json_pack("{sn sb sO* sb}", "documents", "add_generation_prompt", opens_answer,
                  "reasoning_effort", field_get(request, "reasoning_effort"), "enable_thinking",
                  !member_is(request, "reasoning_effort", "none"));
    for (size_t i = 0; i < ARRAY_SIZE(token_names); i++) {
        struct span name = field_span(field_get(request, token_names[i]));
        json_object_set_new(variables, token_names[i], json_stringn(name.data, name.size));
    }
    json_object_update(variables, field_get(request, "chat_template_kwargs"));
    json_object_update(variables, conversation->tokens);
    return variables;
}

/* An error is that of the first try, which is nearest to what was asked. */
static int render_plainly_enough(const struct render_job *job, struct err *err) {
    int status = render(job, AS_NEEDED, err);
    if (status == 0 || err->code != EINVAL || job->conversation->is_as_given) return status;
    struct err ignored;
    if (render(job, ALTERNATING, &ignored) == 0) return 0;
    return job->conversation->style->framing == FRAMING_NONE ? render(job, GENERIC, &ignored) : -1;
}

int conversation_render(struct conversation *conversation, struct err *err) {
    if (check_request(conversation->request, err) < 0) return -1;
    json_t *continued = continuation_mark(conversation->request, &conversation->opening);
    const json_t *request = continued ? continued : conversation->request;
    bool opens_answer = !json_is_false(field_get(request, "add_generation_prompt"));
    struct render_job job = {conversation, new_variables(conversation, opens_answer),
                             field_get(request, "messages")};
    int status = render_plainly_enough(&job, err);
    if (status == 0 && continued) {
        status = continuation_cut(&conversation->output, err);
    } else if (status == 0) {
        if (opens_answer && !conversation->is_as_given) reopen_turn(conversation);
        conversation->opening = style_opening(conversation->style, conversation->source,
                                              buffer_span(&conversation->output.text));
    }
    if (status < 0) jinja_output_fini(&conversation->output);
    json_decref(job.variables);
    json_decref(continued);
    return status;
}
