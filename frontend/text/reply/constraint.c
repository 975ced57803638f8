#include "frontend/text/reply/constraint.h"

#include "frontend/text/grammar/schema.h"
#include "frontend/text/reply/cursor.h"
#include "frontend/text/reply/loose.h"
#include "shared/util.h"

struct builder {
    struct graph *graph;
    const struct reply_spec *spec;
    const struct markup *markup;
    const struct style *style;
    bool is_lazy; /* the model writes freely outside calls */
    uint32_t free_text, after_call;
    const struct rule *any_object, *id;
    struct buffer scratch;
    struct err *err;
};

static uint32_t add_tag(const struct builder *b, uint32_t from, enum tag tag) {
    return graph_layout(b->graph, from, b->markup->tags[tag]);
}

static uint32_t add_layout(const struct builder *b, uint32_t from, const char *text) {
    return graph_layout(b->graph, from, span_of(text));
}

static bool has(const struct builder *b, enum tag tag) {
    return b->markup->tags[tag].size > 0;
}

/* The node where two ways meet again. */
static uint32_t join(const struct builder *b, uint32_t one, uint32_t other) {
    uint32_t both = graph_node(b->graph, 0);
    graph_link(b->graph, one, both);
    graph_link(b->graph, other, both);
    return both;
}

static uint32_t add_optional_tag(const struct builder *b, uint32_t from, enum tag tag) {
    return has(b, tag) ? join(b, from, add_tag(b, from, tag)) : from;
}

/* A tag that ends free text: once it has been said, no other reading is left. */
static uint32_t add_trigger(const struct builder *b, uint32_t from, enum tag tag) {
    struct span text = b->markup->tags[tag], core = space_trim(text);
    size_t size = core.data + core.size - text.data;
    uint32_t said = graph_layout(b->graph, from, span_slice(text, 0, size));
    graph_flag(b->graph, said, NODE_COMMITS);
    return graph_layout(b->graph, said, span_slice(text, size, text.size));
}

/* Arguments in JSON, or in Gemma's form of it */

static const struct value_syntax *object_syntax(const struct builder *b) {
    if (b->style->syntax != SYNTAX_GEMMA) return &VALUE_ARGUMENTS;
    struct span quote = b->markup->tags[TAG_QUOTE];
    struct value_syntax *syntax =
        graph_syntax(b->graph, (struct value_syntax){.takes_others = true,
                                                     .takes_python = true,
                                                     .any_order = true,
                                                     .has_bare_keys = true,
                                                     .open = quote,
                                                     .close = quote,
                                                     .banned = quote});
    syntax->inner = syntax;
    return syntax;
}

/* Arguments as tags */

static bool limits_strings(const struct rule *rule) {
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next)
        if (shape->kind == SHAPE_STRING && !quoted_is_any(&shape->string)) return true;
    return false;
}

static uint32_t add_bare_string(struct builder *b, uint32_t from, const struct rule *rule,
                                const char *padding) {
    struct span closer = space_trim(b->markup->tags[TAG_VALUE_CLOSE]);
    b->scratch.size = 0;
    buffer_append(&b->scratch, span_of(padding));
    buffer_append(&b->scratch, closer);
    struct span close = {arena_copy(&b->graph->arena, buffer_span(&b->scratch)), b->scratch.size};
    struct value_syntax syntax = {.open = span_of(padding), .close = close, .banned = closer};
    return graph_value(b->graph, from, rule, graph_syntax(b->graph, syntax));
}

/* The parser drops padding if it is there. So a string that has to have a certain form or length
 * must be padded, or the two might not agree on what the string is. */
static void add_value(struct builder *b, uint32_t after_key, const struct rule *rule, uint32_t to) {
    static const struct value_syntax not_string = {
        .takes_others = true, .takes_python = true, .any_order = true, .inner = &VALUE_ARGUMENTS};
    const char *padding = b->style->pads_values ? "\n" : "";
    unsigned types = 0;
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next)
        if (shape->depth != RULE_NEVER) types |= shape->types;
    if (types & TYPE_STRING) {
        uint32_t at = add_tag(b, after_key,
                              has(b, TAG_STRING_KEY_CLOSE) ? TAG_STRING_KEY_CLOSE : TAG_KEY_CLOSE);
        uint32_t end = add_bare_string(b, at, rule, padding);
        if (*padding && !limits_strings(rule)) end = join(b, end, add_bare_string(b, at, rule, ""));
        graph_link(b->graph, add_layout(b, end, "\n"), to);
    }
    if (types & ~TYPE_STRING) {
        uint32_t at = add_layout(b, add_tag(b, after_key, TAG_KEY_CLOSE), padding);
        at = add_layout(b, graph_value(b->graph, at, rule, &not_string), padding);
        graph_link(b->graph, add_tag(b, at, TAG_VALUE_CLOSE), to);
    }
}

static void add_parameter(struct builder *b, uint32_t from, const struct property *property,
                          uint32_t to) {
    add_value(b, graph_text(b->graph, add_tag(b, from, TAG_KEY_OPEN), property->name),
              property->value, to);
}

/* The first parameters come in any order, and any more in the schema's. */
static uint32_t add_parameters(struct builder *b, uint32_t from, const struct object *object) {
    static const struct value_syntax word = {.is_word = true};
    uint32_t hub = graph_node(b->graph, 0), n_free = min_u64(object->n_properties, GRAPH_MAX_ONCE);
    uint64_t required = 0;
    graph_link(b->graph, from, hub);
    for (uint32_t i = 0; i < n_free; i++) {
        if (object->properties[i].value->depth == RULE_NEVER) continue;
        add_parameter(b, graph_once(b->graph, hub, i), &object->properties[i], hub);
        required |= (uint64_t)object->properties[i].required << i;
    }
    uint32_t at = graph_after_all(b->graph, hub, required);
    for (uint32_t i = n_free; i < object->n_properties; i++) {
        if (object->properties[i].value->depth == RULE_NEVER) continue;
        uint32_t next = graph_node(b->graph, 0);
        add_parameter(b, at, &object->properties[i], next);
        if (!object->properties[i].required) graph_link(b->graph, at, next);
        at = next;
    }
    if (object->other_key && object->other_value->depth != RULE_NEVER)
        add_value(b, graph_value(b->graph, add_tag(b, at, TAG_KEY_OPEN), object->other_key, &word),
                  object->other_value, at);
    return at;
}

static uint32_t add_arguments(struct builder *b, uint32_t from, const struct rule *rule,
                              bool in_object) {
    if (in_object || b->style->syntax != SYNTAX_TAGS)
        return graph_value(b->graph, from, rule, object_syntax(b));
    uint32_t end = graph_node(b->graph, 0);
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next) {
        /* A constant object is left to the check at the call's end. */
        const struct shape *object = shape->kind == SHAPE_OBJECT ? shape : b->any_object->shapes;
        if (shape->depth != RULE_NEVER)
            graph_link(b->graph, add_parameters(b, from, &object->object), end);
    }
    return end;
}

/* Calls */

static bool is_held(const struct builder *b, const json_t *function) {
    return !b->is_lazy || b->style->is_generic || markup_is_strict(function);
}

/* Where the request has not asked for it, a schema that cannot be enforced is no fault. */
static const struct rule *compile_arguments(struct builder *b, json_t *function) {
    bool is_promised = b->spec->must_call || markup_is_strict(function);
    struct arena_mark before = arena_mark(&b->graph->arena);
    json_t *schema = markup_arguments_schema(function);
    const struct rule *rule = NULL;
    if (is_promised || arena_has_spare(&b->graph->arena))
        rule = schema_compile(schema, &b->graph->arena, b->err);
    json_decref(schema);
    if (rule || is_promised) return rule;
    arena_release(&b->graph->arena, before);
    return b->any_object;
}

/* {"name": "f", "arguments": */
static uint32_t add_object_head(struct builder *b, uint32_t from, const char *name) {
    const char *key = b->style->arguments_key ? b->style->arguments_key : "arguments";
    b->scratch.size = 0;
    loose_escape(span_of(name), &b->scratch);
    uint32_t at =
        graph_text(b->graph, add_layout(b, from, "{\"name\": \""), buffer_span(&b->scratch));
    return add_layout(b, add_layout(b, add_layout(b, at, "\", \""), key), "\":");
}

static uint32_t add_object_tail(const struct builder *b, uint32_t from) {
    if (b->style->ids == IDS_NINE_CHARACTERS)
        from = join(b, from,
                    graph_value(b->graph, add_layout(b, from, ", \"id\": "), b->id, &VALUE_JSON));
    return add_layout(b, from, "}");
}

static uint32_t add_name(const struct builder *b, uint32_t from, const char *name) {
    static const struct value_syntax word = {.is_word = true};
    uint32_t at = graph_text(b->graph, add_tag(b, from, TAG_NAME_PREFIX), span_of(name));
    if (has(b, TAG_ID_OPEN))
        at = join(b, at, graph_value(b->graph, add_tag(b, at, TAG_ID_OPEN), b->id, &word));
    uint32_t end = add_tag(b, at, TAG_NAME_CLOSE);
    return has(b, TAG_OTHER_NAME_CLOSE) ? join(b, end, add_tag(b, at, TAG_OTHER_NAME_CLOSE)) : end;
}

/* The arguments of a tool that is not held are free text, up to the tag that ends the call. */
static uint32_t add_free_arguments(const struct builder *b) {
    enum tag closer = has(b, TAG_CALL_CLOSE) ? TAG_CALL_CLOSE : TAG_CALLS_CLOSE;
    if (!has(b, closer)) return b->free_text;
    uint32_t text = graph_node(b->graph, NODE_FREE | NODE_WHOLE);
    graph_link(b->graph, add_trigger(b, text, closer), b->free_text);
    return text;
}

/* Where the name of a tool may come: in the style's own way, and as JSON with no tag before it. */
struct heads {
    uint32_t own, bare;
    uint32_t free_arguments;
};

static int add_function(struct builder *b, const struct heads *heads, const char *name,
                        json_t *function) {
    struct graph *graph = b->graph;
    bool in_object = b->style->arguments_key;
    uint32_t at = in_object ? add_object_head(b, heads->own, name) : add_name(b, heads->own, name);
    if (!is_held(b, function)) {
        /* Without a tag to end the name, it may be the start of a strict tool's. */
        if (!in_object && b->style->syntax == SYNTAX_GEMMA) at = add_layout(b, at, "{");
        if (!in_object && b->style->syntax == SYNTAX_TAGS) {
            graph_link(graph, add_tag(b, at, TAG_CALL_CLOSE), b->free_text);
            at = add_tag(b, at, TAG_KEY_OPEN);
        }
        graph_link(graph, at, heads->free_arguments);
        return 0;
    }
    const struct rule *rule = compile_arguments(b, function);
    if (!rule) return err_wrap(b->err, "%.100s", name);
    at = add_arguments(b, in_object ? add_layout(b, at, " ") : at, rule, in_object);
    graph_link(graph, in_object ? add_object_tail(b, at) : at, b->after_call);
    if (b->is_lazy && b->style->framing == FRAMING_NONE) {
        at = add_object_head(b, heads->bare, name);
        graph_flag(graph, at, NODE_COMMITS);
        at = graph_value(graph, add_layout(b, at, " "), rule, &VALUE_ARGUMENTS);
        at = add_layout(b, at, "}");
        graph_link(graph, at, b->free_text);
        graph_link(graph, add_layout(b, at, "; "), heads->bare);
    }
    return arena_spend(&graph->arena, 0, b->err);
}

/* From before CALLS_OPEN to the name of a call. Inkling writes the name before that tag too. */
static void add_opening(struct builder *b, uint32_t from, uint32_t head) {
    struct graph *graph = b->graph;
    uint32_t (*add)(const struct builder *, uint32_t, enum tag) =
        b->is_lazy ? add_trigger : add_tag;
    if (b->style->framing == FRAMING_INKLING && !b->is_lazy) {
        uint32_t start = add_optional_tag(b, from, TAG_MESSAGE_OPEN);
        from = graph_node(graph, 0);
        graph_link(graph, start, from);
        for (void *at = json_object_iter(b->markup->functions); at;
             at = json_object_iter_next(b->markup->functions, at))
            graph_link(graph, graph_text(graph, start, span_of(json_object_iter_key(at))), from);
    }
    if (has(b, TAG_CALLS_OPEN)) {
        uint32_t at = add(b, from, TAG_CALLS_OPEN);
        if (b->style->is_list) at = add_layout(b, at, " [");
        graph_link(graph, add_tag(b, at, TAG_CALL_OPEN), head);
    }
    bool may_lack_section = !has(b, TAG_CALLS_OPEN) || b->is_lazy;
    if (has(b, TAG_CALL_OPEN) && may_lack_section)
        graph_link(graph, add(b, from, TAG_CALL_OPEN), head);
    if (!has(b, TAG_CALL_OPEN) && !has(b, TAG_CALLS_OPEN) && !b->is_lazy)
        graph_link(graph, from, head);
}

/* Harmony's other opening is plain words, and Llama's may begin Python. So neither ends free text,
 * except where only a header or a call can come. */
static void add_other_opening(const struct builder *b, uint32_t answer, const struct heads *heads) {
    if (!has(b, TAG_OTHER_CALL_OPEN)) return;
    if (b->style->framing != FRAMING_NONE)
        graph_link(b->graph, add_trigger(b, answer, TAG_OTHER_CALL_OPEN), heads->own);
    else if (b->is_lazy)
        graph_link(b->graph, add_tag(b, b->free_text, TAG_OTHER_CALL_OPEN), heads->bare);
    else
        graph_link(b->graph, add_tag(b, answer, TAG_OTHER_CALL_OPEN), heads->own);
}

static void add_closing(struct builder *b, uint32_t head) {
    struct graph *graph = b->graph;
    bool has_more =
        !b->spec->one_call && !b->spec->must_call && b->style->framing != FRAMING_HARMONY;
    uint32_t at = add_tag(b, b->after_call, TAG_CALL_CLOSE);
    if (has_more && b->style->tags[TAG_BETWEEN_CALLS])
        graph_link(graph, add_tag(b, add_tag(b, at, TAG_BETWEEN_CALLS), TAG_CALL_OPEN), head);
    if (b->style->is_list) at = add_layout(b, at, "]");
    at = add_tag(b, at, TAG_CALLS_CLOSE);
    graph_flag(graph, at, NODE_WHOLE);
    if (b->is_lazy)
        graph_link(graph, at, b->free_text);
    else if (has_more && !b->style->tags[TAG_BETWEEN_CALLS])
        add_opening(b, add_layout(b, at, "\n"), head);
}

static int add_calls(struct builder *b, uint32_t answer) {
    struct graph *graph = b->graph;
    json_t *any_object = json_pack("{ss}", "type", "object");
    json_t *id =
        json_pack("{ss si ss}", "type", "string", "maxLength", 32, "pattern", "^[a-zA-Z0-9]+$");
    b->any_object = schema_compile(any_object, &graph->arena, b->err);
    b->id = schema_compile(id, &graph->arena, b->err);
    json_decref(id);
    json_decref(any_object);
    if (!b->any_object || !b->id) return -1;

    struct heads heads = {graph_node(graph, 0), graph_node(graph, 0), 0};
    b->after_call = graph_node(graph, 0);
    add_opening(b, b->is_lazy ? b->free_text : answer, heads.own);
    add_other_opening(b, answer, &heads);
    add_closing(b, heads.own);
    if (b->is_lazy) {
        heads.free_arguments = add_free_arguments(b);
        graph_link(graph, join(b, answer, add_layout(b, answer, "```json\n")), heads.bare);
    }
    const char *name;
    json_t *function;
    json_object_foreach(b->markup->functions, name, function) {
        if (add_function(b, &heads, name, function) < 0) return -1;
    }
    return 0;
}

/* The answer as a whole */

static int add_content(const struct builder *b, uint32_t answer) {
    const struct rule *rule = schema_compile(b->spec->schema, &b->graph->arena, b->err);
    if (!rule) return -1;
    bool is_inkling = b->style->framing == FRAMING_INKLING;
    uint32_t at = is_inkling ? add_optional_tag(b, answer, TAG_MESSAGE_OPEN) : answer;
    at = graph_value(b->graph, add_tag(b, at, TAG_CONTENT_OPEN), rule, &VALUE_JSON);
    graph_flag(b->graph, is_inkling ? add_tag(b, at, TAG_MESSAGE_CLOSE) : at, NODE_WHOLE);
    return 0;
}

/* Returns the node after any reasoning. A model that may not say what it wants to takes all the
 * white space that it is allowed, so there is only what models are trained on: a blank line after
 * the reasoning. */
static uint32_t add_reasoning(const struct builder *b) {
    struct graph *graph = b->graph;
    enum reply_opening opening = b->spec->start.opening;
    bool is_framed = b->style->framing != FRAMING_NONE;
    uint32_t answer = graph_node(graph, 0);
    uint32_t thought = graph_node(graph, NODE_FREE | (b->is_lazy ? NODE_WHOLE : 0));
    graph_link(graph, GRAPH_START, opening == REPLY_OPENS_REASONING ? thought : answer);
    bool may_open = opening == REPLY_OPENS_EITHER || (opening == REPLY_OPENS_ANSWER && b->is_lazy);
    uint32_t start = is_framed || !may_open ? GRAPH_START : add_layout(b, GRAPH_START, "\n");
    if (b->style->framing == FRAMING_INKLING) start = add_optional_tag(b, start, TAG_MESSAGE_OPEN);
    for (enum tag open = TAG_THINK_OPEN; open <= TAG_OTHER_THINK_OPEN && has(b, open); open += 2) {
        if (may_open) graph_link(graph, add_trigger(b, start, open), thought);
        uint32_t closed = add_trigger(b, thought, open + 1);
        graph_link(graph, add_layout(b, closed, is_framed ? "" : "\n\n"), answer);
    }
    return answer;
}

bool constraint_is_needed(const struct reply_spec *spec, const struct markup *markup) {
    size_t n_functions = json_object_size(markup->functions);
    if (spec->must_call || spec->schema) return true;
    if (n_functions == 0) return false;
    if (markup->style->is_generic || n_functions < json_array_size(spec->tools)) return true;
    const char *name;
    json_t *function;
    json_object_foreach(markup->functions, name, function) {
        if (markup_is_strict(function)) return true;
    }
    return false;
}

int constraint_build(struct graph *graph, const struct reply_spec *spec,
                     const struct markup *markup, enum reply_fault *fault, struct err *err) {
    struct builder b = {
        graph,     spec, markup, markup->style, .is_lazy = !spec->must_call && !spec->schema,
        .err = err};
    uint32_t answer = add_reasoning(&b);
    if (b.is_lazy) {
        b.free_text = graph_node(graph, NODE_FREE | NODE_WHOLE);
        graph_link(graph, answer, b.free_text);
        if (b.style->framing == FRAMING_HARMONY)
            graph_link(graph, add_tag(&b, b.free_text, TAG_THINK_CLOSE), answer);
    }
    *fault = REPLY_FAULT_SCHEMA;
    if (spec->schema && !spec->must_call && add_content(&b, answer) < 0) return -1;
    *fault = REPLY_FAULT_TOOLS;
    int status = json_object_size(markup->functions) ? add_calls(&b, answer) : 0;
    buffer_fini(&b.scratch);
    return status;
}
