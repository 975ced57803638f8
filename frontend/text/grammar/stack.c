#include "frontend/text/grammar/stack.h"

#include <ctype.h>

#include "frontend/text/grammar/grammar.h"
#include "frontend/text/json.h"
#include "shared/util.h"

/* A model that may not say what it wants to takes all the white space that it is allowed. So there
 * is only what models are trained on: a space after a colon or a comma. */
enum { MAX_SPACES = 1 };

enum container_phase {
    UNOPENED,
    AFTER_OPENING,
    AFTER_COMMA,
    IN_KEY,
    BEFORE_COLON,
    AFTER_COLON,
    AFTER_MEMBER,
};

/* Every scalar is followed in its JSON spelling. Any other is translated, byte by byte. */
enum spelling { AS_JSON, AS_PYTHON, AS_WORD, BARE_OPENING, BARE_TEXT, BARE_CLOSING };

/* Frames are compared by their bytes, so there is no padding, and all that is unused is 0. */
struct frame {
    const struct shape *shape; /* NULL at the bottom, for the graph */
    const struct value_syntax *syntax;
    uint32_t below; /* already as it will be once this value has ended */
    uint16_t room;  /* for arrays and objects to nest in, this one included */
    uint8_t spelling;
    uint8_t n_matched; /* of the text that opens or closes a bare string, or is banned from it */
    union {
        struct number_scan number; /* none is larger, so {0} clears them all */
        struct quoted_scan string;
        struct {
            uint8_t phase, n_spaces;
            uint16_t member; /* the first property that the key so far may be, or that it was */
            uint32_t offset; /* in a literal or a key */
            uint32_t index;  /* of a literal, an item or a node; the next property in order */
            uint32_t count;  /* of an object's members, as far as that matters */
            uint64_t seen;   /* the properties that come in any order; the graph's bits */
        };
    };
};

_Static_assert(sizeof(struct frame) == 2 * sizeof(void *) + 8 + sizeof(struct number_scan),
               "padding");

struct transition {
    struct interner *frames;
    const struct graph *graph;
    struct stacks *next;
    uint8_t byte;
};

static struct frame frame_at(const struct interner *frames, uint32_t stack) {
    struct frame frame;
    memcpy(&frame, interner_get(frames, stack).data, sizeof frame);
    return frame;
}

static void add_stack(struct stacks *next, uint32_t stack) {
    next->n_steps += next->count / 64;
    for (uint32_t i = 0; i < next->count; i++)
        if (next->at[i] == stack) return;
    if (next->count < STACKS_MAX) next->at[next->count++] = stack;
}

static void keep_stack(const struct transition *step, uint32_t stack) {
    if (!step->next->has_committed) add_stack(step->next, stack);
}

static uint32_t add_frame(const struct transition *step, const struct frame *frame) {
    step->next->n_steps++;
    return interner_add(step->frames, frame, sizeof *frame);
}

static void keep(const struct transition *step, const struct frame *frame) {
    keep_stack(step, add_frame(step, frame));
}

static void keep_in_phase(const struct transition *step, struct frame *frame, uint8_t phase) {
    frame->phase = phase;
    keep(step, frame);
}

static void settle(const struct transition *step, const struct frame *frame,
                   enum scan_result result) {
    if (result & SCAN_MORE) keep(step, frame);
    if (result & SCAN_DONE) keep_stack(step, frame->below);
}

/* Scalars */

/* Whether `text` begins with the first `size` bytes of `known`, and then `byte`. */
static bool continues(struct span text, struct span known, size_t size, uint8_t byte) {
    return text.size > size && (uint8_t)text.data[size] == byte &&
           memcmp(text.data, known.data, size) == 0;
}

/* `index` is the first literal that begins with the bytes so far. */
static enum scan_result scan_literals(struct frame *frame, uint8_t byte) {
    const struct literals *literals = &frame->shape->literals;
    struct span known = literals->texts[frame->index];
    uint32_t size = frame->offset++, first = frame->index;
    for (uint32_t end = literals->count; first < end;) {
        uint32_t middle = first + (end - first) / 2;
        struct span text = literals->texts[middle];
        bool too_early = span_starts_with(text, span_slice(known, 0, size)) &&
                         (text.size == size || (uint8_t)text.data[size] < byte);
        if (too_early)
            first = middle + 1;
        else
            end = middle;
    }
    if (first == literals->count || !continues(literals->texts[first], known, size, byte))
        return SCAN_REFUSED;
    frame->index = first;
    /* Only a number can be the beginning of another value. */
    if (literals->texts[first].size > frame->offset) return SCAN_MORE;
    return isdigit(byte) ? SCAN_EITHER : SCAN_DONE;
}

static enum scan_result scan(struct frame *frame, uint8_t byte) {
    const struct shape *shape = frame->shape;
    if (shape->kind == SHAPE_LITERALS) return scan_literals(frame, byte);
    if (shape->kind == SHAPE_NUMBER) return number_step(&shape->number, &frame->number, byte);
    return quoted_step(&shape->string, &frame->string, byte);
}

static void step_python(const struct transition *step, struct frame *frame) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    char first = frame->shape->literals.texts[frame->index].data[0];
    for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
        uint32_t at = frame->offset;
        if ((at > 0 && first != words[i][1][0]) || (uint8_t)words[i][0][at] != step->byte) continue;
        settle(step, frame, scan(frame, words[i][1][at]));
        return;
    }
}

static bool scan_unescaped(struct frame *frame, uint8_t byte) {
    char escape[JSON_MAX_ESCAPE_BYTES];
    size_t size = json_escape((char)byte, escape);
    for (size_t i = 0; i < size; i++)
        if (scan(frame, escape[i]) != SCAN_MORE) return false;
    return true;
}

static bool string_may_end(struct frame frame) {
    return scan(&frame, '"') == SCAN_DONE;
}

/* A word has none of the punctuation that could end it, and no space at either end. */
static void step_word(const struct transition *step, struct frame *frame) {
    uint8_t byte = step->byte;
    if (byte < ' ' || strchr(":,{}[]<>\"'\\", byte) || (byte == ' ' && !frame->n_matched)) return;
    frame->n_matched = 1;
    if (scan_unescaped(frame, byte))
        settle(step, frame, byte != ' ' && string_may_end(*frame) ? SCAN_EITHER : SCAN_MORE);
}

static void step_closing(const struct transition *step, struct frame frame) {
    struct span close = frame.syntax->close;
    if ((uint8_t)close.data[frame.n_matched++] == step->byte)
        settle(step, &frame, frame.n_matched == close.size ? SCAN_DONE : SCAN_MORE);
}

static void step_bare_text(const struct transition *step, struct frame *frame) {
    const struct value_syntax *syntax = frame->syntax;
    if ((uint8_t)syntax->close.data[0] == step->byte && string_may_end(*frame))
        step_closing(step, (struct frame){frame->shape, syntax, frame->below, frame->room,
                                          BARE_CLOSING, .number = {0}});
    /* The first byte of what is banned comes nowhere else in it, so a mismatch starts afresh. */
    if ((uint8_t)syntax->banned.data[frame->n_matched] != step->byte) frame->n_matched = 0;
    frame->n_matched += (uint8_t)syntax->banned.data[frame->n_matched] == step->byte;
    if (frame->n_matched < syntax->banned.size && scan_unescaped(frame, step->byte))
        keep(step, frame);
}

static void step_opening(const struct transition *step, struct frame *frame) {
    struct span open = frame->syntax->open;
    if ((uint8_t)open.data[frame->n_matched++] != step->byte) return;
    if (frame->n_matched == open.size) {
        frame->spelling = BARE_TEXT;
        frame->n_matched = 0;
    }
    keep(step, frame);
}

/* Arrays and objects */

static void step_value(const struct transition *step, struct frame *frame);

static void begin_shape(const struct transition *step, struct frame frame) {
    const struct value_syntax *syntax = frame.syntax;
    bool is_literal = frame.shape->kind == SHAPE_LITERALS;
    struct frame own = frame;
    if (step->byte == '"' ? syntax->takes_quoted : syntax->takes_others) step_value(step, &own);
    own = frame;
    own.spelling = AS_PYTHON;
    if (is_literal && syntax->takes_python) step_value(step, &own);
    if (!(frame.shape->types & TYPE_STRING) || !(syntax->is_word || syntax->close.size)) return;
    frame.spelling = syntax->is_word ? AS_WORD : syntax->open.size ? BARE_OPENING : BARE_TEXT;
    if (scan(&frame, '"') == SCAN_MORE) step_value(step, &frame);
}

/* Offers the byte to a new value, whose end will lead to `after`. */
static void begin_value(const struct transition *step, const struct rule *rule,
                        const struct value_syntax *syntax, const struct frame *after) {
    uint32_t below = add_frame(step, after);
    uint16_t room = after->room - 1;
    step->next->n_steps += rule->n_shapes;
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next)
        if (shape->depth <= room)
            begin_shape(step, (struct frame){shape, syntax, below, room, .number = {0}});
}

static bool fits_inside(const struct frame *frame, const struct rule *rule) {
    return rule->depth < frame->room;
}

/* `index` counts the items that were begun, as far as that matters. */
static void step_array(const struct transition *step, struct frame *frame) {
    const struct array *array = &frame->shape->array;
    const struct rule *item = array_item(array, frame->index);
    bool may_grow = frame->index < array->most && fits_inside(frame, item);
    if (step->byte == ']') {
        if (frame->phase != AFTER_COMMA && frame->index >= array->least)
            keep_stack(step, frame->below);
    } else if (may_grow && frame->phase == AFTER_MEMBER) {
        if (step->byte == ',') keep_in_phase(step, frame, AFTER_COMMA);
    } else if (may_grow) {
        frame->index += array->most != LENGTH_UNBOUNDED ||
                        frame->index < max_u64(array->least, array->n_items - 1);
        frame->phase = AFTER_MEMBER;
        begin_value(step, item, frame->syntax->inner, frame);
    }
}

/* What may come next in an object. An object that needs some number of members takes them in any
 * order, since skipping one could leave too few. */
struct members {
    uint32_t n_free;     /* the properties that come in any order */
    uint32_t end;        /* of those that may come now */
    uint32_t n_missing;  /* required ones */
    bool has_spare_room; /* for one that is not required */
};

static struct members members_of(const struct transition *step, const struct frame *frame) {
    const struct object *object = &frame->shape->object;
    struct members members = {.end = object->n_properties};
    if (frame->syntax->any_order || object->least > 0)
        members.n_free = min_u64(object->n_properties, RULE_MAX_UNORDERED);
    for (uint32_t i = object->n_properties; i-- > frame->index;) {
        if (!object->properties[i].required || (i < members.n_free && frame->seen >> i & 1))
            continue;
        members.n_missing++;
        members.end = max_u64(i + 1, members.n_free);
    }
    members.has_spare_room = (uint64_t)frame->count + members.n_missing < object->most;
    step->next->n_steps += object->n_properties / 16;
    return members;
}

static bool may_add(const struct frame *frame, const struct members *members, uint32_t i) {
    const struct property *property = &frame->shape->object.properties[i];
    return !(i < members->n_free && frame->seen >> i & 1) && fits_inside(frame, property->value) &&
           (property->required || members->has_spare_room);
}

static bool may_add_other(const struct frame *frame, const struct members *members) {
    const struct object *object = &frame->shape->object;
    return object->other_key && fits_inside(frame, object->other_key) &&
           fits_inside(frame, object->other_value) && members->n_missing == 0 &&
           members->has_spare_room;
}

static bool may_add_any(const struct frame *frame, const struct members *members) {
    for (uint32_t i = frame->index; i < members->end; i++)
        if (may_add(frame, members, i)) return true;
    return may_add_other(frame, members);
}

static struct span key_of(const struct frame *frame, uint32_t i) {
    const struct property *property = &frame->shape->object.properties[i];
    return frame->syntax->has_bare_keys ? property->bare_key : property->key;
}

static void count_member(struct frame *frame) {
    const struct object *object = &frame->shape->object;
    frame->count += object->most != LENGTH_UNBOUNDED || frame->count < object->least;
}

static void step_key(const struct transition *step, struct frame frame,
                     const struct members *members) {
    for (uint32_t i = frame.member; i < members->end; i++) {
        struct span key = key_of(&frame, i);
        if (!continues(key, key_of(&frame, frame.member), frame.offset, step->byte) ||
            !may_add(&frame, members, i))
            continue;
        frame.member = i;
        if (++frame.offset < key.size) {
            keep_in_phase(step, &frame, IN_KEY);
            return;
        }
        frame.offset = 0;
        if (i < members->n_free)
            frame.seen |= UINT64_C(1) << i;
        else
            frame.index = i + 1;
        count_member(&frame);
        keep_in_phase(step, &frame, AFTER_COLON);
        return;
    }
}

static void begin_key(const struct transition *step, struct frame *frame,
                      const struct members *members) {
    static const struct value_syntax word = {.is_word = true};
    const struct object *object = &frame->shape->object;
    frame->member = frame->index;
    step_key(step, *frame, members);
    if (!may_add_other(frame, members)) return;
    frame->member = frame->index = object->n_properties;
    frame->seen = 0;
    frame->phase = BEFORE_COLON;
    count_member(frame);
    begin_value(step, object->other_key, frame->syntax->inner, frame);
    if (frame->syntax->has_bare_keys) begin_value(step, object->other_key, &word, frame);
}

static void step_object(const struct transition *step, struct frame *frame) {
    const struct object *object = &frame->shape->object;
    if (frame->phase == BEFORE_COLON) {
        if (step->byte == ':') keep_in_phase(step, frame, AFTER_COLON);
        return;
    }
    if (frame->phase == AFTER_COLON) {
        const struct rule *value = frame->member < object->n_properties
                                       ? object->properties[frame->member].value
                                       : object->other_value;
        frame->member = 0;
        frame->phase = AFTER_MEMBER;
        begin_value(step, value, frame->syntax->inner, frame);
        return;
    }
    struct members members = members_of(step, frame);
    if (frame->phase == IN_KEY) {
        step_key(step, *frame, &members);
    } else if (step->byte == '}') {
        if (frame->phase != AFTER_COMMA && members.n_missing == 0 && frame->count >= object->least)
            keep_stack(step, frame->below);
    } else if (frame->phase != AFTER_MEMBER) {
        begin_key(step, frame, &members);
    } else if (step->byte == ',' && may_add_any(frame, &members)) {
        keep_in_phase(step, frame, AFTER_COMMA);
    }
}

static void step_container(const struct transition *step, struct frame *frame) {
    bool is_array = frame->shape->kind == SHAPE_ARRAY;
    if (frame->phase == UNOPENED) {
        if (step->byte == (is_array ? '[' : '{')) keep_in_phase(step, frame, AFTER_OPENING);
    } else if (step->byte != ' ' || frame->phase == IN_KEY) {
        frame->n_spaces = 0;
        (is_array ? step_array : step_object)(step, frame);
    } else if (frame->phase == AFTER_COLON || frame->phase == AFTER_COMMA) {
        if (frame->n_spaces++ < MAX_SPACES) keep(step, frame);
    }
}

static void step_value(const struct transition *step, struct frame *frame) {
    switch (frame->spelling) {
    case AS_PYTHON: step_python(step, frame); break;
    case AS_WORD: step_word(step, frame); break;
    case BARE_OPENING: step_opening(step, frame); break;
    case BARE_TEXT: step_bare_text(step, frame); break;
    case BARE_CLOSING: step_closing(step, *frame); break;
    default:
        if (frame->shape->kind == SHAPE_ARRAY || frame->shape->kind == SHAPE_OBJECT)
            step_container(step, frame);
        else
            settle(step, frame, scan(frame, step->byte));
    }
}

/* The graph */

static struct frame frame_of_node(uint32_t node, uint64_t bits) {
    struct frame frame = {.room = RULE_MAX_DEPTH + 1, .number = {0}};
    frame.index = node;
    frame.seen = bits;
    return frame;
}

/* Whether an edge can be passed without a byte. If so, changes `bits` as that does. */
static bool passes(const struct graph_edge *edge, uint64_t *bits) {
    if (edge->kind == EDGE_ONCE && !(*bits & edge->bits))
        *bits |= edge->bits;
    else if (edge->kind == EDGE_AFTER_ALL && (*bits & edge->bits) == edge->bits)
        *bits = 0;
    else
        return edge->kind == EDGE_LINK || edge->kind == EDGE_OPTIONAL;
    return true;
}

static void enter_node(const struct transition *step, const struct frame *frame) {
    if (!(graph_node_at(step->graph, frame->index)->flags & NODE_COMMITS)) {
        keep(step, frame);
        return;
    }
    if (!step->next->has_committed) step->next->count = 0;
    step->next->has_committed = true;
    add_stack(step->next, add_frame(step, frame));
}

static void step_node(const struct transition *step, struct frame frame) {
    const struct graph *graph = step->graph;
    const struct graph_node *node = graph_node_at(graph, frame.index);
    if ((node->flags & NODE_FREE) || ((node->flags & NODE_TEXT) && step->byte != GRAMMAR_MARKER))
        keep(step, &frame);
    for (const struct graph_edge *edge = graph_edge_at(graph, node->first_edge); edge;
         edge = graph_edge_at(graph, edge->next)) {
        struct frame next = frame_of_node(edge->to, frame.seen);
        step->next->n_steps += edge->kind > EDGE_OPTIONAL;
        if (edge->kind == EDGE_VALUE) begin_value(step, edge->rule, edge->syntax, &next);
        if (edge->kind <= EDGE_OPTIONAL && edge->byte == step->byte) enter_node(step, &next);
        if (passes(edge, &next.seen)) step_node(step, next);
    }
}

static bool node_is_whole(const struct graph *graph, uint32_t index, uint64_t bits) {
    const struct graph_node *node = graph_node_at(graph, index);
    bool is_whole = node->flags & NODE_WHOLE;
    for (const struct graph_edge *edge = graph_edge_at(graph, node->first_edge); edge && !is_whole;
         edge = graph_edge_at(graph, edge->next)) {
        uint64_t after = bits;
        is_whole = passes(edge, &after) && node_is_whole(graph, edge->to, after);
    }
    return is_whole;
}

uint32_t stack_start(struct interner *frames) {
    struct frame frame = frame_of_node(GRAPH_START, 0);
    return interner_add(frames, &frame, sizeof frame);
}

void stack_step(struct interner *frames, const struct graph *graph, uint32_t stack, uint8_t byte,
                struct stacks *next) {
    struct transition step = {frames, graph, next, byte};
    struct frame frame = frame_at(frames, stack);
    next->n_steps++;
    if (frame.shape)
        step_value(&step, &frame);
    else
        step_node(&step, frame);
}

bool stack_is_whole(const struct interner *frames, const struct graph *graph, uint32_t stack) {
    struct frame frame = frame_at(frames, stack);
    return !frame.shape && node_is_whole(graph, frame.index, frame.seen);
}

struct position stack_position(const struct interner *frames, uint32_t stack) {
    struct frame frame = frame_at(frames, stack);
    if (!frame.shape) return (struct position){0};
    const struct shape *shape = frame.shape;
    bool is_object = shape->kind == SHAPE_OBJECT;
    bool is_container = is_object || shape->kind == SHAPE_ARRAY;
    struct position position = {POSITION_OTHER, RULE_MAX_DEPTH - frame.room + is_container};
    if (!is_container) return position;
    bool is_set =
        is_object ? shape->object.other_key && shape->object.least > 1 : shape->array.is_unique;
    if (frame.phase == AFTER_OPENING && is_set) position.kind = POSITION_OPENED_SET;
    if (frame.phase == AFTER_COMMA) position.kind = POSITION_AFTER_COMMA;
    if (frame.phase == AFTER_COLON) position.kind = POSITION_AFTER_COLON;
    return position;
}

uint32_t stack_copy(struct interner *to, const struct interner *from, uint32_t stack) {
    struct frame frame = frame_at(from, stack);
    if (frame.shape) frame.below = stack_copy(to, from, frame.below);
    return interner_add(to, &frame, sizeof frame);
}
