#include "frontend/text/reply/style.h"

#include "frontend/text/reply/cursor.h"
#include "shared/util.h"

#define HERMES_TAGS [TAG_CALLS_OPEN] = "<tool_call>\n", [TAG_CALLS_CLOSE] = "\n</tool_call>"

#define MISTRAL_TAGS                                                                               \
    [TAG_THINK_OPEN] = "[THINK]", [TAG_THINK_CLOSE] = "[/THINK]",                                  \
    [TAG_CALLS_OPEN] = "[TOOL_CALLS]", [TAG_ID_OPEN] = "[CALL_ID]", [TAG_NAME_CLOSE] = "[ARGS]"

#define DSML_TAGS(open, close)                                                                     \
    [TAG_CALLS_OPEN] = (open), [TAG_BETWEEN_CALLS] = "", [TAG_CALLS_CLOSE] = (close),              \
    [TAG_CALL_OPEN] = "<｜DSML｜invoke name=\"", [TAG_NAME_CLOSE] = "\">\n",                       \
    [TAG_CALL_CLOSE] = "\n</｜DSML｜invoke>\n", [TAG_KEY_OPEN] = "<｜DSML｜parameter name=\"",     \
    [TAG_KEY_CLOSE] = "\" string=\"false\">", [TAG_STRING_KEY_CLOSE] = "\" string=\"true\">",      \
    [TAG_VALUE_CLOSE] = "</｜DSML｜parameter>\n"

const struct style STYLE_GENERIC = {
    .name = "generic", .tags = {HERMES_TAGS}, .arguments_key = "arguments", .is_generic = true};

/* The first whose signs fit is taken. */
/* clang-format off */
static const struct style STYLES[] = {
    {"harmony", {"<|channel|>", "<|message|>"}, .framing = FRAMING_HARMONY, .tags = {
        [TAG_THINK_OPEN] = "<|channel|>analysis<|message|>",
        [TAG_THINK_CLOSE] = "<|end|><|start|>assistant",
        [TAG_CONTENT_OPEN] = "<|channel|>final<|message|>",
        [TAG_CALL_OPEN] = "<|channel|>commentary to=functions.",
        [TAG_NAME_CLOSE] = " <|constrain|> json<|message|>",
        [TAG_OTHER_CALL_OPEN] = " to=functions.",
        [TAG_OTHER_NAME_CLOSE] = "<|channel|>commentary json<|message|>",
        [TAG_MESSAGE_OPEN] = "<|start|>",
        [TAG_CHANNEL] = "<|channel|>",
        [TAG_CONSTRAIN] = "<|constrain|>",
        [TAG_BODY_OPEN] = "<|message|>",
        [TAG_MESSAGE_CLOSE] = "<|end|>"}},

    {"inkling", {"<|content_invoke_tool_json|>"}, .framing = FRAMING_INKLING,
     .arguments_key = "args", .tags = {
        [TAG_THINK_OPEN] = "<|content_thinking|>",
        [TAG_THINK_CLOSE] = "<|end_message|>",
        [TAG_CONTENT_OPEN] = "<|content_text|>",
        [TAG_CALLS_OPEN] = "<|content_invoke_tool_json|>",
        [TAG_CALLS_CLOSE] = "<|end_message|>",
        [TAG_MESSAGE_OPEN] = "<|message_model|>",
        [TAG_MESSAGE_CLOSE] = "<|end_message|>"}},

    {"gemma", {"<|tool_call>"}, .syntax = SYNTAX_GEMMA, .tags = {
        [TAG_THINK_OPEN] = "<|channel>thought\n",
        [TAG_THINK_CLOSE] = "<channel|>",
        [TAG_CALL_OPEN] = "<|tool_call>call:",
        [TAG_CALL_CLOSE] = "<tool_call|>",
        [TAG_QUOTE] = "<|\"|>"}},

    {"glm", {"<tool_call>", "<arg_key>"}, .syntax = SYNTAX_TAGS, .tags = {
        [TAG_CALL_OPEN] = "<tool_call>",
        [TAG_NAME_CLOSE] = "\n",
        [TAG_KEY_OPEN] = "<arg_key>",
        [TAG_KEY_CLOSE] = "</arg_key>\n<arg_value>",
        [TAG_VALUE_CLOSE] = "</arg_value>\n",
        [TAG_CALL_CLOSE] = "</tool_call>"}},

    {"xml", {"<tool_call>", "<function="}, .syntax = SYNTAX_TAGS, .pads_values = true, .tags = {
        [TAG_CALLS_OPEN] = "<tool_call>\n",
        [TAG_CALL_OPEN] = "<function=",
        [TAG_NAME_CLOSE] = ">\n",
        [TAG_KEY_OPEN] = "<parameter=",
        [TAG_KEY_CLOSE] = ">",
        [TAG_VALUE_CLOSE] = "</parameter>\n",
        [TAG_CALL_CLOSE] = "</function>\n",
        [TAG_CALLS_CLOSE] = "</tool_call>"}},

    {"minimax", {"<minimax:tool_call>"}, .syntax = SYNTAX_TAGS, .tags = {
        [TAG_CALLS_OPEN] = "<minimax:tool_call>\n",
        [TAG_CALL_OPEN] = "<invoke name=\"",
        [TAG_NAME_CLOSE] = "\">\n",
        [TAG_KEY_OPEN] = "<parameter name=\"",
        [TAG_KEY_CLOSE] = "\">",
        [TAG_VALUE_CLOSE] = "</parameter>\n",
        [TAG_CALL_CLOSE] = "</invoke>\n",
        [TAG_BETWEEN_CALLS] = "",
        [TAG_CALLS_CLOSE] = "</minimax:tool_call>"}},

    {"dsml", {"｜DSML｜", "function_calls>"}, .syntax = SYNTAX_TAGS,
     .tags = {DSML_TAGS("<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>")}},
    {"dsml", {"｜DSML｜"}, .syntax = SYNTAX_TAGS,
     .tags = {DSML_TAGS("<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>")}},

    /* R1's templates have these tags around a fenced form, which its distills never learnt. */
    {"deepseek", {"<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"}, .excluding = "```json", .tags = {
        [TAG_CALLS_OPEN] = "<｜tool▁calls▁begin｜>",
        [TAG_CALL_OPEN] = "<｜tool▁call▁begin｜>",
        [TAG_NAME_CLOSE] = "<｜tool▁sep｜>",
        [TAG_CALL_CLOSE] = "<｜tool▁call▁end｜>",
        [TAG_BETWEEN_CALLS] = "",
        [TAG_CALLS_CLOSE] = "<｜tool▁calls▁end｜>"}},

    {"kimi", {"<|tool_call_argument_begin|>"}, .ids = IDS_NUMBERED, .tags = {
        [TAG_CALLS_OPEN] = "<|tool_calls_section_begin|>",
        [TAG_CALL_OPEN] = "<|tool_call_begin|>",
        [TAG_NAME_PREFIX] = "functions.",
        [TAG_ID_OPEN] = ":",
        [TAG_NAME_CLOSE] = "<|tool_call_argument_begin|>",
        [TAG_CALL_CLOSE] = "<|tool_call_end|>",
        [TAG_BETWEEN_CALLS] = "",
        [TAG_CALLS_CLOSE] = "<|tool_calls_section_end|>"}},

    {"mistral", {"[TOOL_CALLS]", "[ARGS]"}, .ids = IDS_NINE_CHARACTERS, .tags = {MISTRAL_TAGS}},
    {"nemo", {"[TOOL_CALLS]"}, .ids = IDS_NINE_CHARACTERS, .arguments_key = "arguments",
     .is_list = true, .tags = {MISTRAL_TAGS, [TAG_BETWEEN_CALLS] = ", "}},

    {"granite", {"<|tool_call|>"}, .arguments_key = "arguments", .is_list = true, .tags = {
        [TAG_CALLS_OPEN] = "<|tool_call|>",
        [TAG_OTHER_CALL_OPEN] = "<tool_call>", /* what Granite 3.1 1B says */
        [TAG_BETWEEN_CALLS] = ", "}},

    /* MiniMax M3 has Hermes's tags around a form of its own. */
    {"hermes", {"<tool_call>"}, .excluding = "<invoke", .arguments_key = "arguments",
     .tags = {HERMES_TAGS}},

    {"llama", {"<|start_header_id|>", "\"parameters\""}, .arguments_key = "parameters", .tags = {
        [TAG_OTHER_CALL_OPEN] = "<|python_tag|>",
        [TAG_BETWEEN_CALLS] = "; "}},
};
/* clang-format on */

static bool fits(const struct style *style, struct span source) {
    for (size_t i = 0; i < ARRAY_SIZE(style->signs); i++)
        if (style->signs[i] && !span_contains(source, style->signs[i])) return false;
    return !style->excluding || !span_contains(source, style->excluding);
}

const struct style *style_of(struct span template_source) {
    for (size_t i = 0; i < ARRAY_SIZE(STYLES); i++)
        if (fits(&STYLES[i], template_source)) return &STYLES[i];
    return &STYLE_GENERIC;
}

const char *style_tag(const struct style *style, enum tag tag) {
    static const char *const usual[] = {"<think>", "</think>", "[THINK]", "[/THINK]"};
    if (style->tags[tag]) return style->tags[tag];
    if (tag > TAG_OTHER_THINK_CLOSE || style->framing != FRAMING_NONE) return "";
    /* A style that has a pair of its own takes the first of these as its second. */
    return usual[style->tags[TAG_THINK_OPEN] ? tag % 2 : tag];
}

static bool ends_with(struct span prompt, const struct style *style, enum tag tag) {
    struct span word = space_trim(span_of(style_tag(style, tag)));
    return prompt.size >= word.size &&
           span_equals(span_slice(prompt, prompt.size - word.size, prompt.size), word);
}

enum reply_opening style_opening(const struct style *style, struct span template_source,
                                 struct span prompt) {
    if (style->framing != FRAMING_NONE) return REPLY_OPENS_EITHER;
    prompt = space_trim(prompt);
    for (enum tag open = TAG_THINK_OPEN; open <= TAG_OTHER_THINK_OPEN; open += 2) {
        if (ends_with(prompt, style, open)) return REPLY_OPENS_REASONING;
        if (ends_with(prompt, style, open + 1)) return REPLY_OPENS_ANSWER;
    }
    bool knows_reasoning = span_contains(template_source, style_tag(style, TAG_THINK_CLOSE)) ||
                           span_contains(template_source, style_tag(style, TAG_OTHER_THINK_CLOSE));
    return knows_reasoning ? REPLY_OPENS_EITHER : REPLY_OPENS_ANSWER;
}
