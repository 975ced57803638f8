#include "frontend/text/reply/constraint.h"

#include "frontend/text/grammar/schema.h"
#include "frontend/text/reply/cursor.h"
#include "frontend/text/reply/loose.h"
#include "shared/util.h"

struct constraint {
    struct graph *graph;
    const struct reply_spec *spec;
    const struct markup *markup;
    const struct style *style;
    bool is_lazy; /* the model writes freely outside calls */
    uint32_t free_text, after_call;
    const struct rule *any_object, *id;
    struct buffer scratch, *strict_tools;
    struct err *err;
};

static uint32_t add_tag(const struct constraint *c, uint32_t from, enum tag tag) {
    return graph_layout(c->graph, from, c->markup->tags[tag]);
}

static uint32_t add_layout(const struct constraint *c, uint32_t from, const char *text) {
    return graph_layout(c->graph, from, span_of(text));
}

static bool has(const struct constraint *c, enum tag tag) {
    return c->markup->tags[tag].size > 0;
}

/* A model that may not say what it wants to takes all the white space that it is allowed. So there
 * is only what models are trained on: a blank line after the reasoning, and one before a call. */
static const char *line_breaks(const struct constraint *c) {
    return c->style->framing == FRAMING_NONE ? "\n\n" : "";
}

/* The node where two ways meet again. */
static uint32_t join(const struct constraint *c, uint32_t one, uint32_t other) {
    uint32_t both = graph_node(c->graph, 0);
    graph_link(c->graph, one, both);
    graph_link(c->graph, other, both);
    return both;
}

static uint32_t add_optional_tag(const struct constraint *c, uint32_t from, enum tag tag) {
    return has(c, tag) ? join(c, from, add_tag(c, from, tag)) : from;
}

/* A tag that ends free text: once it has been said, no other reading is left. */
static uint32_t add_trigger(const struct constraint *c, uint32_t from, enum tag tag) {
    struct span text = c->markup->tags[tag], core = space_trim(text);
    size_t size = core.data + core.size - text.data;
    uint32_t said = graph_layout(c->graph, from, span_slice(text, 0, size));
    graph_flag(c->graph, said, NODE_COMMITS);
    return graph_layout(c->graph, said, span_slice(text, size, text.size));
}

/* Arguments in JSON, or in Gemma's form of it */

static const struct value_syntax *object_syntax(const struct constraint *c) {
    if (c->style->syntax != SYNTAX_GEMMA) return &VALUE_ARGUMENTS;
    struct span quote = c->markup->tags[TAG_QUOTE];
    struct value_syntax *syntax =
        graph_syntax(c->graph, (struct value_syntax){.takes_others = true,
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

/* Whether a line break more or less at either end of a string could matter. */
static bool limits_strings(const struct rule *rule) {
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next) {
        if (shape->kind == SHAPE_STRING && !quoted_is_any(&shape->string)) return true;
        for (uint32_t i = 0; shape->kind == SHAPE_LITERALS && i < shape->literals.count; i++)
            if (span_contains(shape->literals.texts[i], "\\n")) return true;
    }
    return false;
}

static uint32_t add_bare_string(struct constraint *c, uint32_t from, const struct rule *rule,
                                const char *padding) {
    struct span closer = space_trim(c->markup->tags[TAG_VALUE_CLOSE]);
    c->scratch.size = 0;
    buffer_append(&c->scratch, span_of(padding));
    buffer_append(&c->scratch, closer);
    struct span close = {arena_copy(&c->graph->arena, buffer_span(&c->scratch)), c->scratch.size};
    struct value_syntax syntax = {.open = span_of(padding), .close = close, .banned = closer};
    return graph_value(c->graph, from, rule, graph_syntax(c->graph, syntax));
}

/* The parser drops padding if it is there. So a string that has to have a certain form or length
 * must be padded, or the two might not agree on what the string is. */
static void add_value(struct constraint *c, uint32_t after_key, const struct rule *rule,
                      uint32_t to) {
    static const struct value_syntax not_string = {
        .takes_others = true, .takes_python = true, .any_order = true, .inner = &VALUE_ARGUMENTS};
    const char *padding = c->style->pads_values ? "\n" : "";
    unsigned types = 0;
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next)
        if (shape->depth != RULE_NEVER) types |= shape->types;
    if (types & TYPE_STRING) {
        uint32_t at = add_tag(c, after_key,
                              has(c, TAG_STRING_KEY_CLOSE) ? TAG_STRING_KEY_CLOSE : TAG_KEY_CLOSE);
        uint32_t end = add_bare_string(c, at, rule, padding);
        if (*padding && !limits_strings(rule)) end = join(c, end, add_bare_string(c, at, rule, ""));
        graph_link(c->graph, add_layout(c, end, "\n"), to);
    }
    if (types & ~TYPE_STRING) {
        uint32_t at = add_layout(c, add_tag(c, after_key, TAG_KEY_CLOSE), padding);
        at = add_layout(c, graph_value(c->graph, at, rule, &not_string), padding);
        graph_link(c->graph, add_tag(c, at, TAG_VALUE_CLOSE), to);
    }
}

static void add_parameter(struct constraint *c, uint32_t from, const struct property *property,
                          uint32_t to) {
    add_value(c, graph_text(c->graph, add_tag(c, from, TAG_KEY_OPEN), property->name),
              property->value, to);
}

/* The first parameters come in any order, and any more in the schema's. */
static uint32_t add_parameters(struct constraint *c, uint32_t from, const struct object *object) {
    static const struct value_syntax word = {.is_word = true};
    uint32_t hub = graph_node(c->graph, 0),
             n_free = min_u64(object->n_properties, RULE_MAX_UNORDERED);
    uint64_t required = 0;
    graph_link(c->graph, from, hub);
    for (uint32_t i = 0; i < n_free; i++) {
        if (object->properties[i].value->depth == RULE_NEVER) continue;
        add_parameter(c, graph_once(c->graph, hub, i), &object->properties[i], hub);
        required |= (uint64_t)object->properties[i].required << i;
    }
    uint32_t at = graph_after_all(c->graph, hub, required);
    for (uint32_t i = n_free; i < object->n_properties; i++) {
        if (object->properties[i].value->depth == RULE_NEVER) continue;
        uint32_t next = graph_node(c->graph, 0);
        add_parameter(c, at, &object->properties[i], next);
        if (!object->properties[i].required) graph_link(c->graph, at, next);
        at = next;
    }
    if (object->other_key && object->other_value->depth != RULE_NEVER)
        add_value(c, graph_value(c->graph, add_tag(c, at, TAG_KEY_OPEN), object->other_key, &word),
                  object->other_value, at);
    return at;
}

static uint32_t add_arguments(struct constraint *c, uint32_t from, const struct rule *rule,
                              bool in_object) {
    if (in_object || c->style->syntax != SYNTAX_TAGS)
        return graph_value(c->graph, from, rule, object_syntax(c));
    uint32_t end = graph_node(c->graph, 0);
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next) {
        /* A constant object is left to the check at the call's end. */
        const struct shape *object = shape->kind == SHAPE_OBJECT ? shape : c->any_object->shapes;
        if (shape->depth != RULE_NEVER)
            graph_link(c->graph, add_parameters(c, from, &object->object), end);
    }
    return end;
}

/* Calls */

static bool is_held(const struct constraint *c, const json_t *function) {
    return !c->is_lazy || c->style->is_generic || markup_is_strict(function);
}

/* The "$id" makes "#/$defs/..." mean what it did alone. Without parameters it takes none. */
static json_t *arguments_schema(json_t *function) {
    json_t *parameters = json_object_get(function, "parameters");
    json_t *own =
        json_is_object(parameters) ? json_copy(parameters) : json_pack("{s{}}", "properties");
    json_object_set_new(own, "$id", json_string("arguments"));
    return json_pack("{ss s[o]}", "type", "object", "allOf", own);
}

/* Where the request has not asked for it, a schema that cannot be enforced is no fault. */
static const struct rule *compile_arguments(struct constraint *c, json_t *function) {
    bool is_promised = c->spec->must_call || markup_is_strict(function);
    json_t *schema = arguments_schema(function);
    const struct rule *rule = NULL;
    if (is_promised || arena_has_spare(&c->graph->arena))
        rule = schema_compile(schema, &c->graph->arena, c->err);
    json_decref(schema);
    if (rule || is_promised) return rule;
    arena_forgive(&c->graph->arena);
    return c->any_object;
}

/* {"name": "f", "arguments": */
static uint32_t add_object_head(struct constraint *c, uint32_t from, const char *name) {
    const char *key = c->style->arguments_key ? c->style->arguments_key : "arguments";
    c->scratch.size = 0;
    loose_escape(span_of(name), &c->scratch);
    uint32_t at =
        graph_text(c->graph, add_layout(c, from, "{\"name\": \""), buffer_span(&c->scratch));
    return add_layout(c, add_layout(c, add_layout(c, at, "\", \""), key), "\":");
}

static uint32_t add_object_tail(const struct constraint *c, uint32_t from) {
    if (c->style->ids == IDS_NINE_CHARACTERS)
        from = join(c, from,
                    graph_value(c->graph, add_layout(c, from, ", \"id\": "), c->id, &VALUE_JSON));
    return add_layout(c, from, "}");
}

static uint32_t add_name(const struct constraint *c, uint32_t from, const char *name) {
    static const struct value_syntax word = {.is_word = true};
    uint32_t at = graph_text(c->graph, add_tag(c, from, TAG_NAME_PREFIX), span_of(name));
    if (has(c, TAG_ID_OPEN))
        at = join(c, at, graph_value(c->graph, add_tag(c, at, TAG_ID_OPEN), c->id, &word));
    uint32_t end = add_tag(c, at, TAG_NAME_CLOSE);
    return has(c, TAG_OTHER_NAME_CLOSE) ? join(c, end, add_tag(c, at, TAG_OTHER_NAME_CLOSE)) : end;
}

/* The arguments of a tool that is not held are free text, up to the tag that ends the call. */
static uint32_t add_free_arguments(const struct constraint *c) {
    enum tag closer = has(c, TAG_CALL_CLOSE) ? TAG_CALL_CLOSE : TAG_CALLS_CLOSE;
    if (!has(c, closer)) return c->free_text;
    uint32_t text = graph_node(c->graph, NODE_FREE | NODE_WHOLE);
    graph_link(c->graph, add_trigger(c, text, closer), c->free_text);
    return text;
}

/* Where the name of a tool may come: in the style's own way, and as JSON with no tag before it. */
struct heads {
    uint32_t own, bare;
    uint32_t free_arguments;
};

static int add_function(struct constraint *c, const struct heads *heads, const char *name,
                        json_t *function) {
    struct graph *graph = c->graph;
    bool in_object = c->style->arguments_key;
    uint32_t at = in_object ? add_object_head(c, heads->own, name) : add_name(c, heads->own, name);
    if (!is_held(c, function)) {
        /* Without a tag to end the name, it may be the start of a strict tool's. */
        if (!in_object && c->style->syntax == SYNTAX_GEMMA) at = add_layout(c, at, "{");
        if (!in_object && c->style->syntax == SYNTAX_TAGS) {
            graph_link(graph, add_tag(c, at, TAG_CALL_CLOSE), c->free_text);
            at = add_tag(c, at, TAG_KEY_OPEN);
        }
        graph_link(graph, at, heads->free_arguments);
        return 0;
    }
    const struct rule *rule = compile_arguments(c, function);
    if (!rule) return err_wrap(c->err, "%.100s", name);
    struct strict_tool strict = {function, rule};
    if (markup_is_strict(function)) LIST_PUSH(c->strict_tools, strict);
    at = add_arguments(c, in_object ? add_layout(c, at, " ") : at, rule, in_object);
    graph_link(graph, in_object ? add_object_tail(c, at) : at, c->after_call);
    if (c->is_lazy && c->style->framing == FRAMING_NONE) {
        at = add_object_head(c, heads->bare, name);
        graph_flag(graph, at, NODE_COMMITS);
        at = graph_value(graph, add_layout(c, at, " "), rule, &VALUE_ARGUMENTS);
        at = add_layout(c, at, "}");
        graph_link(graph, at, c->free_text);
        graph_link(graph, add_layout(c, at, "; "), heads->bare);
    }
    return arena_spend(&graph->arena, 0, c->err);
}

/* From before CALLS_OPEN to the name of a call. Inkling writes the name before that tag too. */
static void add_opening(struct constraint *c, uint32_t from, uint32_t head) {
    struct graph *graph = c->graph;
    uint32_t (*add)(const struct constraint *, uint32_t, enum tag) =
        c->is_lazy ? add_trigger : add_tag;
    if (c->style->framing == FRAMING_INKLING && !c->is_lazy) {
        uint32_t start = add_optional_tag(c, from, TAG_MESSAGE_OPEN);
        from = graph_node(graph, 0);
        graph_link(graph, start, from);
        for (void *at = json_object_iter(c->markup->functions); at;
             at = json_object_iter_next(c->markup->functions, at))
            graph_link(graph, graph_text(graph, start, span_of(json_object_iter_key(at))), from);
    }
    if (has(c, TAG_CALLS_OPEN)) {
        uint32_t at = add(c, from, TAG_CALLS_OPEN);
        if (c->style->is_list) at = add_layout(c, at, " [");
        graph_link(graph, add_tag(c, at, TAG_CALL_OPEN), head);
    }
    bool may_lack_section = !has(c, TAG_CALLS_OPEN) || c->is_lazy;
    if (has(c, TAG_CALL_OPEN) && may_lack_section)
        graph_link(graph, add(c, from, TAG_CALL_OPEN), head);
    if (!has(c, TAG_CALL_OPEN) && !has(c, TAG_CALLS_OPEN) && !c->is_lazy)
        graph_link(graph, from, head);
}

/* Harmony's other opening is plain words, and Llama's may begin Python. So neither ends free text,
 * except where only a header or a call can come. */
static void add_other_opening(const struct constraint *c, uint32_t answer,
                              const struct heads *heads) {
    if (!has(c, TAG_OTHER_CALL_OPEN)) return;
    if (c->style->framing != FRAMING_NONE) {
        graph_link(c->graph, add_trigger(c, answer, TAG_OTHER_CALL_OPEN), heads->own);
        return;
    }
    uint32_t at = add_tag(c, c->is_lazy ? c->free_text : answer, TAG_OTHER_CALL_OPEN);
    if (c->style->is_list) at = add_layout(c, at, " [");
    graph_link(c->graph, at, c->is_lazy ? heads->bare : heads->own);
}

static void add_closing(struct constraint *c, uint32_t head) {
    struct graph *graph = c->graph;
    bool has_more =
        !c->spec->one_call && !c->spec->must_call && c->style->framing != FRAMING_HARMONY;
    uint32_t at = add_tag(c, c->after_call, TAG_CALL_CLOSE);
    if (has_more && c->style->tags[TAG_BETWEEN_CALLS])
        graph_link(graph, add_tag(c, add_tag(c, at, TAG_BETWEEN_CALLS), TAG_CALL_OPEN), head);
    if (c->style->is_list) at = add_layout(c, at, "]");
    at = add_tag(c, at, TAG_CALLS_CLOSE);
    graph_flag(graph, add_layout(c, at, "\n"), NODE_WHOLE);
    if (c->is_lazy)
        graph_link(graph, at, c->free_text);
    else if (has_more && !c->style->tags[TAG_BETWEEN_CALLS])
        add_opening(c, add_layout(c, at, "\n"), head);
}

static int add_calls(struct constraint *c, uint32_t answer) {
    struct graph *graph = c->graph;
    json_t *any_object = json_pack("{ss}", "type", "object");
    json_t *id =
        json_pack("{ss si ss}", "type", "string", "maxLength", 32, "pattern", "^[a-zA-Z0-9]+$");
    c->any_object = schema_compile(any_object, &graph->arena, c->err);
    c->id = schema_compile(id, &graph->arena, c->err);
    json_decref(id);
    json_decref(any_object);
    if (!c->any_object || !c->id) return -1;

    struct heads heads = {graph_node(graph, 0), graph_node(graph, 0), 0};
    c->after_call = graph_node(graph, 0);
    add_opening(c, c->is_lazy ? c->free_text : add_layout(c, answer, line_breaks(c)), heads.own);
    add_other_opening(c, answer, &heads);
    add_closing(c, heads.own);
    if (c->is_lazy) {
        heads.free_arguments = add_free_arguments(c);
        graph_link(graph, join(c, answer, add_layout(c, answer, "```json\n")), heads.bare);
    }
    const char *name;
    json_t *function;
    json_object_foreach(c->markup->functions, name, function) {
        if (add_function(c, &heads, name, function) < 0) return -1;
    }
    return 0;
}

/* The answer as a whole */

static int add_content(const struct constraint *c, uint32_t answer) {
    const struct rule *rule = schema_compile(c->spec->schema, &c->graph->arena, c->err);
    if (!rule) return -1;
    bool is_inkling = c->style->framing == FRAMING_INKLING;
    uint32_t at = is_inkling ? add_optional_tag(c, answer, TAG_MESSAGE_OPEN) : answer;
    at = graph_value(c->graph, add_tag(c, at, TAG_CONTENT_OPEN), rule, &VALUE_JSON);
    graph_flag(c->graph, is_inkling ? add_tag(c, at, TAG_MESSAGE_CLOSE) : at, NODE_WHOLE);
    return 0;
}

/* Returns the node after any reasoning. */
static uint32_t add_reasoning(const struct constraint *c) {
    struct graph *graph = c->graph;
    enum reply_opening opening = c->spec->start.opening;
    bool is_framed = c->style->framing != FRAMING_NONE;
    uint32_t answer = graph_node(graph, 0);
    /* Any marker could begin another message. */
    unsigned held = is_framed ? NODE_TEXT : NODE_FREE;
    uint32_t thought = graph_node(graph, c->is_lazy ? NODE_FREE | NODE_WHOLE : held);
    graph_link(graph, GRAPH_START, opening == REPLY_OPENS_REASONING ? thought : answer);
    bool may_open = opening == REPLY_OPENS_EITHER || (opening == REPLY_OPENS_ANSWER && c->is_lazy);
    uint32_t start = is_framed || !may_open ? GRAPH_START : add_layout(c, GRAPH_START, "\n");
    if (c->style->framing == FRAMING_INKLING) start = add_optional_tag(c, start, TAG_MESSAGE_OPEN);
    for (enum tag open = TAG_THINK_OPEN; open <= TAG_OTHER_THINK_OPEN && has(c, open); open += 2) {
        if (may_open) graph_link(graph, add_trigger(c, start, open), thought);
        uint32_t closed = add_trigger(c, thought, open + 1);
        graph_link(graph, add_layout(c, closed, line_breaks(c)), answer);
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

int constraint_build(struct graph *graph, struct buffer *strict_tools,
                     const struct reply_spec *spec, const struct markup *markup,
                     enum reply_fault *fault, struct err *err) {
    struct constraint c = {graph,
                           spec,
                           markup,
                           markup->style,
                           .is_lazy = !spec->must_call && !spec->schema,
                           .strict_tools = strict_tools,
                           .err = err};
    uint32_t answer = add_reasoning(&c);
    if (c.is_lazy) {
        c.free_text = graph_node(graph, NODE_FREE | NODE_WHOLE);
        graph_link(graph, answer, c.free_text);
        if (c.style->framing == FRAMING_HARMONY)
            graph_link(graph, add_tag(&c, c.free_text, TAG_THINK_CLOSE), answer);
    }
    *fault = REPLY_FAULT_SCHEMA;
    if (spec->schema && !spec->must_call && add_content(&c, answer) < 0) return -1;
    *fault = REPLY_FAULT_TOOLS;
    int status = json_object_size(markup->functions) ? add_calls(&c, answer) : 0;
    buffer_fini(&c.scratch);
    return status;
}
