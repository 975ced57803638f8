#include "frontend/text/prompt/continuation.h"

#include <errno.h>

#include "frontend/text/field.h"

/* Digits, since a template may change the case of a text or escape it. */
#define MARK "60517293846051729384"

static void append_mark(json_t *object, const char *key) {
    struct span text = field_span(field_get(object, key));
    json_object_set_new(object, key, json_pack("s%+", text.data, text.size, MARK));
}

json_t *continuation_mark(const json_t *request, enum reply_opening *opening) {
    const json_t *messages = field_get(request, "messages");
    size_t last = json_array_size(messages) - 1;
    if (!json_is_true(field_get(request, "continue_final_message")) ||
        !json_is_object(json_array_get(messages, last)))
        return NULL;
    json_t *marked = json_copy((json_t *)request), *list = json_copy((json_t *)messages);
    json_t *message = json_deep_copy(json_array_get(messages, last));
    json_t *content = field_get(message, "content");
    bool is_reasoning = json_string_length(content) + json_array_size(content) == 0 &&
                        json_string_length(field_get(message, "reasoning_content")) > 0;
    if (json_array_size(content))
        append_mark(json_array_get(content, json_array_size(content) - 1), "text");
    else
        append_mark(message, is_reasoning ? "reasoning_content" : "content");
    *opening = is_reasoning ? REPLY_OPENS_REASONING : REPLY_CONTINUES;
    json_array_set_new(list, last, message);
    json_object_set_new(marked, "messages", list);
    json_object_set_new(marked, "add_generation_prompt", json_false());
    return marked;
}

int continuation_cut(struct jinja_output *output, struct err *err) {
    struct span text = buffer_span(&output->text), mark = span_of(MARK);
    for (size_t end = text.size; end >= mark.size; end--) {
        if (!span_equals(span_slice(text, end - mark.size, end), mark)) continue;
        output->text.size = output->foreign.size = end - mark.size;
        return 0;
    }
    return err_set(err, EINVAL,
                   "the chat template leaves out the end of the last message, so that cannot be "
                   "continued");
}
