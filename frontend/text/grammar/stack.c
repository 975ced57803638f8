#include "frontend/text/grammar/stack.h"

#include "shared/util.h"

/* A model that may not say what it wants to takes all the white space that it is allowed. So there
 * is only what models are trained on: a space after a colon or a comma, and a blank line after
 * the reasoning. */
enum { MAX_SPACES = 1, MAX_LINE_BREAKS = 2 };

#define ANALYSIS_OPEN BYTE_CHANNEL "analysis" BYTE_MESSAGE
#define ANALYSIS_CLOSE BYTE_END BYTE_START "assistant"

enum answer_phase {
    MAY_THINK,
    IN_THINK_OPEN,
    THINKING,
    AFTER_THINKING,
    IN_PREFIX,
    IN_SUFFIX,
};

enum container_phase {
    UNOPENED,
    AFTER_OPENING,
    AFTER_COMMA,
    IN_KEY,
    BEFORE_COLON,
    AFTER_COLON,
    AFTER_MEMBER,
};

/* Frames are compared by their bytes, so there is no padding, and all that is unused is 0. */
struct frame {
    const struct shape *shape; /* NULL at the bottom, for the answer */
    uint32_t below;            /* already as it will be once this value has ended */
    uint32_t room;             /* for arrays and objects to nest in, this one included */
    union {
        struct number_scan number; /* none is larger, so {0} clears them all */
        struct quoted_scan string;
        struct {
            uint16_t phase, n_spaces;
            uint32_t offset; /* in a literal, a key, a marker, the prefix or the suffix */
            union {
                uint32_t index; /* of a literal, an item, a property or a branch */
                struct quoted_scan thought;
            };
        };
    };
};

_Static_assert(sizeof(struct frame) == sizeof(void *) + 8 + sizeof(struct number_scan), "padding");

struct step {
    struct pool *frames;
    struct stacks *next;
    uint8_t byte;
};

static struct frame frame_at(const struct pool *frames, uint32_t stack) {
    struct frame frame;
    memcpy(&frame, pool_get(frames, stack).data, sizeof frame);
    return frame;
}

static void keep_stack(const struct step *step, uint32_t stack) {
    struct stacks *next = step->next;
    for (uint32_t i = 0; i < next->count; i++)
        if (next->at[i] == stack) return;
    if (next->count < STACKS_MAX) next->at[next->count++] = stack;
}

static void keep(const struct step *step, const struct frame *frame) {
    keep_stack(step, pool_add(step->frames, frame, sizeof *frame));
}

static void keep_in_phase(const struct step *step, struct frame *frame, uint16_t phase) {
    frame->phase = phase;
    keep(step, frame);
}

static void settle(const struct step *step, const struct frame *frame, enum scan_result result) {
    if (result & SCAN_MORE) keep(step, frame);
    if (result & SCAN_DONE) keep_stack(step, frame->below);
}

/* Deals with the byte and returns true if it is `space`, of which `most` may come in a row. */
static bool skip_space(const struct step *step, struct frame *frame, uint8_t space, uint16_t most) {
    if (step->byte != space) {
        frame->n_spaces = 0;
        return false;
    }
    if (frame->n_spaces++ < most) keep(step, frame);
    return true;
}

/* Whether `text` begins with the first `size` bytes of `known`, and then `byte`. */
static bool continues(struct span text, struct span known, size_t size, uint8_t byte) {
    return text.size > size && (uint8_t)text.data[size] == byte &&
           memcmp(text.data, known.data, size) == 0;
}

/* `index` is the first literal that begins with the bytes so far. */
static enum scan_result step_literals(struct frame *frame, uint8_t byte) {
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
    return frame->shape->types & TYPE_NUMBER ? SCAN_EITHER : SCAN_DONE;
}

static void step_value(const struct step *step, struct frame *frame);

/* Offers the byte to a new value, whose end will lead to `after`. */
static void begin_value(const struct step *step, const struct rule *rule,
                        const struct frame *after) {
    uint32_t below = pool_add(step->frames, after, sizeof *after), room = after->room - 1;
    for (const struct shape *shape = rule->shapes; shape; shape = shape->next)
        if (shape->depth <= room)
            step_value(step, &(struct frame){shape, below, room, .number = {0}});
}

static bool fits_inside(const struct frame *frame, const struct rule *rule) {
    return rule->depth < frame->room;
}

/* `index` counts the items that were begun, as far as that matters. */
static void step_array(const struct step *step, struct frame *frame) {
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
        begin_value(step, item, frame);
    }
}

/* In an object, `index` is the first property that may still come, or the one being read. */
static uint32_t next_required(const struct frame *frame) {
    const struct object *object = &frame->shape->object;
    uint32_t index = frame->index;
    while (index < object->n_properties && !object->properties[index].required) index++;
    return index;
}

static bool may_add_other(const struct frame *frame) {
    const struct object *object = &frame->shape->object;
    return object->other_key && fits_inside(frame, object->other_key) &&
           fits_inside(frame, object->other_value) && next_required(frame) == object->n_properties;
}

static bool may_add_member(const struct frame *frame) {
    const struct object *object = &frame->shape->object;
    for (uint32_t i = frame->index; i < object->n_properties; i++)
        if (fits_inside(frame, object->properties[i].value)) return true;
    return may_add_other(frame);
}

static void step_key(const struct step *step, struct frame frame) {
    const struct object *object = &frame.shape->object;
    for (uint32_t i = frame.index; i < object->n_properties; i++) {
        const struct property *property = &object->properties[i];
        if (continues(property->key, object->properties[frame.index].key, frame.offset,
                      step->byte) &&
            fits_inside(&frame, property->value)) {
            bool whole = ++frame.offset == property->key.size;
            frame.index = i;
            if (whole) frame.offset = 0;
            keep_in_phase(step, &frame, whole ? BEFORE_COLON : IN_KEY);
            return;
        }
        if (property->required) return;
    }
}

static void step_object(const struct step *step, struct frame *frame) {
    const struct object *object = &frame->shape->object;
    if (frame->phase == BEFORE_COLON) {
        if (step->byte == ':') keep_in_phase(step, frame, AFTER_COLON);
    } else if (frame->phase == AFTER_COLON) {
        const struct rule *value = object->other_value;
        if (frame->index < object->n_properties) value = object->properties[frame->index++].value;
        frame->phase = AFTER_MEMBER;
        begin_value(step, value, frame);
    } else if (step->byte == '}') {
        if (frame->phase != AFTER_COMMA && next_required(frame) == object->n_properties)
            keep_stack(step, frame->below);
    } else if (frame->phase == AFTER_MEMBER) {
        if (step->byte == ',' && may_add_member(frame)) keep_in_phase(step, frame, AFTER_COMMA);
    } else if (step->byte == '"') {
        step_key(step, *frame);
        if (!may_add_other(frame)) return;
        frame->index = object->n_properties;
        frame->phase = BEFORE_COLON;
        begin_value(step, object->other_key, frame);
    }
}

static void step_container(const struct step *step, struct frame *frame) {
    bool is_array = frame->shape->kind == SHAPE_ARRAY;
    bool follows_separator = frame->phase == AFTER_COLON || frame->phase == AFTER_COMMA;
    if (frame->phase == UNOPENED) {
        if (step->byte == (is_array ? '[' : '{')) keep_in_phase(step, frame, AFTER_OPENING);
    } else if (frame->phase == IN_KEY) {
        step_key(step, *frame);
    } else if (!skip_space(step, frame, ' ', follows_separator ? MAX_SPACES : 0)) {
        (is_array ? step_array : step_object)(step, frame);
    }
}

static void step_value(const struct step *step, struct frame *frame) {
    const struct shape *shape = frame->shape;
    switch (shape->kind) {
    case SHAPE_LITERALS: settle(step, frame, step_literals(frame, step->byte)); break;
    case SHAPE_NUMBER:
        settle(step, frame, number_step(&shape->number, &frame->number, step->byte));
        break;
    case SHAPE_STRING:
        settle(step, frame, quoted_step(&shape->string, &frame->string, step->byte));
        break;
    default: step_container(step, frame);
    }
}

static struct frame answer_frame(enum answer_phase phase) {
    struct frame frame = {.room = RULE_MAX_DEPTH + 1};
    frame.phase = phase;
    return frame;
}

/* Takes the next byte of a fixed text, after which comes the phase `then`. */
static void step_text(const struct step *step, struct frame frame, struct span text,
                      enum answer_phase then) {
    if (frame.offset == text.size || (uint8_t)text.data[frame.offset++] != step->byte) return;
    if (frame.offset == text.size && then != frame.phase) frame = answer_frame(then);
    keep(step, &frame);
}

static void step_thinking(const struct step *step, struct frame frame) {
    if (!quoted_step_bare(&frame.thought, step->byte)) return;
    /* The marker's first byte comes nowhere else in it, so a mismatch can only start it afresh. */
    if ((uint8_t)GRAMMAR_THINK_CLOSE[frame.offset] != step->byte) frame.offset = 0;
    if ((uint8_t)GRAMMAR_THINK_CLOSE[frame.offset] == step->byte) frame.offset++;
    if (frame.offset == strlen(GRAMMAR_THINK_CLOSE)) frame = answer_frame(AFTER_THINKING);
    keep(step, &frame);
}

static void step_analysis(const struct step *step, struct frame frame) {
    if (frame.offset || (step->byte == (uint8_t)ANALYSIS_CLOSE[0] && !frame.thought.n_left))
        step_text(step, frame, span_of(ANALYSIS_CLOSE), AFTER_THINKING);
    else if (quoted_step_bare(&frame.thought, step->byte))
        keep(step, &frame);
}

static void step_prefix(const struct step *step, const struct answer *answer, struct frame frame) {
    const struct answer_branch *branch = &answer->branches[frame.index];
    if (frame.offset < branch->prefix.size) {
        step_text(step, frame, branch->prefix, IN_PREFIX);
    } else {
        struct frame after = answer_frame(IN_SUFFIX);
        begin_value(step, branch->value, &after);
    }
}

static void begin_branches(const struct step *step, const struct answer *answer) {
    for (struct frame frame = answer_frame(IN_PREFIX); frame.index < answer->n_branches;
         frame.index++)
        step_prefix(step, answer, frame);
}

static void step_answer(const struct step *step, const struct answer *answer, struct frame frame) {
    bool has_channels = answer->reasoning == GRAMMAR_REASONING_CHANNELS;
    struct span think_open = span_of(has_channels ? ANALYSIS_OPEN : GRAMMAR_THINK_OPEN);
    switch (frame.phase) {
    case IN_THINK_OPEN: step_text(step, frame, think_open, THINKING); break;
    case THINKING: (has_channels ? step_analysis : step_thinking)(step, frame); break;
    case IN_PREFIX: step_prefix(step, answer, frame); break;
    case IN_SUFFIX: step_text(step, frame, answer->suffix, IN_SUFFIX); break;
    default:
        begin_branches(step, answer);
        if (frame.phase == MAY_THINK)
            step_text(step, answer_frame(IN_THINK_OPEN), think_open, THINKING);
        else
            skip_space(step, &frame, '\n', has_channels ? 0 : MAX_LINE_BREAKS);
    }
}

uint32_t stack_start(struct pool *frames, const struct answer *answer) {
    static const enum answer_phase phases[] = {[GRAMMAR_REASONING_NONE] = IN_PREFIX,
                                               [GRAMMAR_REASONING_OPTIONAL] = MAY_THINK,
                                               [GRAMMAR_REASONING_OPEN] = THINKING,
                                               [GRAMMAR_REASONING_CHANNELS] = MAY_THINK};
    struct frame frame = answer_frame(phases[answer->reasoning]);
    return pool_add(frames, &frame, sizeof frame);
}

void stack_step(struct pool *frames, const struct answer *answer, uint32_t stack, uint8_t byte,
                struct stacks *next) {
    struct step step = {frames, next, byte};
    struct frame frame = frame_at(frames, stack);
    if (frame.shape)
        step_value(&step, &frame);
    else
        step_answer(&step, answer, frame);
}

bool stack_is_whole(const struct pool *frames, const struct answer *answer, uint32_t stack) {
    struct frame frame = frame_at(frames, stack);
    return !frame.shape && frame.phase == IN_SUFFIX && frame.offset == answer->suffix.size;
}

bool stack_expects(const struct pool *frames, const struct answer *answer, uint32_t stack,
                   struct span name) {
    struct frame frame = frame_at(frames, stack);
    if (frame.shape || frame.phase == IN_THINK_OPEN ||
        answer->reasoning == GRAMMAR_REASONING_CHANNELS)
        return false;
    if (frame.phase == THINKING) return span_equals(name, span_of(GRAMMAR_THINK_CLOSE));
    if (frame.phase == MAY_THINK && span_equals(name, span_of(GRAMMAR_THINK_OPEN))) return true;
    struct span text = frame.phase == IN_SUFFIX ? answer->suffix : answer->branches[0].prefix;
    return span_starts_with(span_slice(text, frame.offset, text.size), name);
}

uint32_t stack_copy(struct pool *to, const struct pool *from, uint32_t stack) {
    struct frame frame = frame_at(from, stack);
    if (frame.shape) frame.below = stack_copy(to, from, frame.below);
    return pool_add(to, &frame, sizeof frame);
}
