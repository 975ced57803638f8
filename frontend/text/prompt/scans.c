#include "frontend/text/prompt/scans.h"

#include "frontend/text/reply/cursor.h"
#include "shared/util.h"

#define MAIN_LOOP "{%- for message in loop_messages -%}"

/* Goes before that loop. It finds the most results in a row, and the last answer without calls. */
static const char SURVEY[] =
    "{%- set survey = namespace(run=0, longest=0, last_answer=0) -%}"
    "{%- for message in loop_messages -%}"
    "{%- set survey.run = survey.run + 1 if message.role == 'tool' else 0 -%}"
    "{%- if survey.run > survey.longest %}{% set survey.longest = survey.run %}{% endif -%}"
    "{%- if message.role == 'assistant' and 'tool_calls' not in message -%}"
    "{%- set survey.last_answer = loop.index0 -%}"
    "{%- endif -%}"
    "{%- endfor -%}";

/* A loop is known by its tag and the start of its body, however that is indented. */
static const struct {
    const char *tag, *body, *shorter;
} SCANS[] = {
    {"{%- for future_message in loop_messages[loop.index:] %}",
     "{%- if future_message.role == 'assistant' and \"tool_calls\" not in future_message %} "
     "{%- set future_final_message.found = true %} {%- endif %} {%- endfor %}",
     "{%- for future_message in loop_messages[[loop.index, survey.last_answer] | max:][:1] %}"},
    {"{%- for j in range(loop.index0 - 1, -1, -1) -%}",
     "{%- if not prev_nt.found -%} {%- if loop_messages[j]['role'] != 'tool' -%}",
     "{%- for j in range(loop.index0 - 1, [loop.index0 - 2 - survey.longest, -1] | max, -1) -%}"},
    {"{%- for k in range(loop.index0 + 1, loop_messages | length) -%}",
     "{%- if ns_tool_scan.stopped -%} {%- elif loop_messages[k]['role'] != 'tool' -%} "
     "{%- set ns_tool_scan.stopped = true -%}",
     "{%- for k in range(loop.index, [loop.index + survey.longest, loop.length] | min) -%}"},
};

/* The offset of the text, or the source's size. */
static size_t find(const struct buffer *source, const char *text) {
    struct span all = buffer_span(source);
    const char *at = memmem(all.data, all.size, text, strlen(text));
    return at ? (size_t)(at - all.data) : all.size;
}

static void replace(struct buffer *source, size_t start, size_t end, const char *text) {
    struct span old = buffer_span(source);
    struct buffer changed = {0};
    buffer_append(&changed, span_slice(old, 0, start));
    buffer_append(&changed, span_of(text));
    buffer_append(&changed, span_slice(old, end, old.size));
    buffer_fini(source);
    *source = changed;
}

void scans_shorten(struct buffer *source) {
    size_t main_loop = find(source, MAIN_LOOP);
    bool has_any = false;
    for (size_t i = 0; i < ARRAY_SIZE(SCANS); i++) {
        size_t start = find(source, SCANS[i].tag), end = start + strlen(SCANS[i].tag);
        struct cursor body = {buffer_span(source), end, .is_final = true};
        if (start < main_loop || !cursor_sees(&body, span_of(SCANS[i].body))) continue;
        replace(source, start, end, SCANS[i].shorter);
        has_any = true;
    }
    if (has_any) replace(source, main_loop, main_loop, SURVEY);
}
