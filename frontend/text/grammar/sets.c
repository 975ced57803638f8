#include "frontend/text/grammar/sets.h"

#include "frontend/text/field.h"
#include "frontend/text/json.h"

/* An item that stays like an earlier one for this long is taken to have a way out. */
enum { MAX_LOOKAHEAD_BYTES = 512 };

enum first_byte { UNKNOWN, SAFE, AT_RISK };

struct set_item {
    uint32_t start, end; /* in the text */
    uint32_t depth;
    uint64_t hash; /* of its value */
};

/* The answer, with some bytes more. */
struct sets_trial {
    struct sets *sets;
    struct matcher *matcher;
    uint32_t place;
    struct sets_progress at;
};

static uint64_t hash_bytes(uint64_t hash, struct span bytes) {
    for (size_t i = 0; i < bytes.size; i++) hash = (hash ^ (uint8_t)bytes.data[i]) * 0x100000001b3;
    return hash ^ hash >> 29;
}

/* Equal for 1 and 1.0, and for an object's members in any order. */
static uint64_t hash_value(json_t *value) {
    double number = json_number_value(value) + 0.0; /* which makes -0 into 0 */
    uint64_t hash =
        hash_bytes(json_typeof(value) + 1, (struct span){(char *)&number, sizeof number});
    hash = hash_bytes(hash, field_span(value));
    for (size_t i = 0; i < json_array_size(value); i++)
        hash = hash_bytes(hash * 31 + hash_value(json_array_get(value, i)), span_of(","));
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member) hash += hash_bytes(hash_value(member), span_of(key));
    return hash;
}

static struct span text_between(const struct sets_trial *trial, uint32_t start, uint32_t end) {
    return span_slice(buffer_span(&trial->sets->text), start, end);
}

static const struct set_item *items_of(const struct sets_trial *trial) {
    return LIST_ITEMS(&trial->sets->items, const struct set_item);
}

/* False if the item has come before. */
static bool end_item(struct sets_trial *trial, const struct open_set *set) {
    struct set_item item = {set->item_start, trial->at.text_size, set->depth, 0};
    if (item.start == item.end || set->in_value) return true;
    struct span text = text_between(trial, item.start, item.end);
    json_t *value = json_read(text, JSON_READ_REALS, NULL); /* none in Gemma's syntax */
    item.hash = value ? hash_value(value) : hash_bytes(0, text);
    json_decref(value);
    trial->matcher->n_steps += 8 + text.size / 4 + (trial->at.n_items - set->first_item) / 64;
    for (uint32_t i = set->first_item; i < trial->at.n_items; i++)
        if (items_of(trial)[i].depth == item.depth && items_of(trial)[i].hash == item.hash)
            return false;
    trial->sets->items.size = trial->at.n_items++ * sizeof item;
    LIST_PUSH(&trial->sets->items, item);
    return true;
}

static bool take_byte(struct sets_trial *trial, uint8_t byte) {
    trial->place = matcher_move(trial->matcher, trial->place, byte);
    if (trial->place == MATCHER_NOWHERE) return false;
    struct position position = trial->matcher->positions[trial->place];
    struct sets_progress *at = &trial->at;
    struct open_set *set = at->n_open ? &at->open[at->n_open - 1] : NULL;
    bool is_separator =
        position.kind == POSITION_AFTER_COMMA || position.kind == POSITION_AFTER_COLON;
    if (is_separator && byte == ' ') return true;
    if (set && (position.depth < set->depth || (position.depth == set->depth && is_separator))) {
        if (!end_item(trial, set)) return false;
        set->item_start = at->text_size + 1;
        set->in_value = position.kind == POSITION_AFTER_COLON;
        at->n_open -= position.depth < set->depth;
    }
    if (at->n_open) {
        trial->sets->text.size = at->text_size++;
        buffer_push(&trial->sets->text, (char)byte);
    }
    if (position.kind != POSITION_OPENED_SET) return true;
    if (at->n_open == SETS_MAX_OPEN) return false;
    at->open[at->n_open++] = (struct open_set){at->n_items, at->text_size, position.depth, false};
    return true;
}

/* Whether an item is like an earlier one so far, or may be one in another spelling. */
static bool is_at_risk(const struct sets_trial *trial) {
    for (const struct open_set *set = trial->at.open; set < trial->at.open + trial->at.n_open;
         set++) {
        struct span text = text_between(trial, set->item_start, trial->at.text_size);
        if (set->in_value || set->first_item == trial->at.n_items) continue;
        bool is_number = text.size && strchr("-0123456789", text.data[0]);
        if (is_number || (text.size && strchr("\"]}", text.data[text.size - 1]))) return true;
        trial->matcher->n_steps += (trial->at.n_items - set->first_item) / 64;
        for (const struct set_item *item = items_of(trial) + set->first_item;
             item < items_of(trial) + trial->at.n_items; item++)
            if (item->depth == set->depth &&
                span_starts_with(text_between(trial, item->start, item->end), text))
                return true;
    }
    return false;
}

static bool has_way_out(const struct sets_trial *trial, int n_bytes);

/* Once the outermost item has ended as a new one, there is no more to ask. */
static bool is_way_out(const struct sets_trial *trial, uint8_t byte, int n_bytes) {
    if (matcher_is_spent(trial->matcher) ||
        matcher_move(trial->matcher, trial->place, byte) == MATCHER_NOWHERE)
        return false;
    struct sets_trial next = *trial;
    trial->matcher->n_steps++;
    if (!take_byte(&next, byte)) return false;
    bool has_ended = next.at.n_items > trial->at.n_items &&
                     next.at.open[0].item_start != trial->at.open[0].item_start;
    return has_ended || has_way_out(&next, n_bytes + 1);
}

/* Closing is the shortest way, and zeros and exponents seldom lead to another value. */
static bool has_way_out(const struct sets_trial *trial, int n_bytes) {
    static const char first[] = "]},123456789.";
    if (n_bytes == MAX_LOOKAHEAD_BYTES || !is_at_risk(trial)) return true;
    for (const char *byte = first; *byte; byte++)
        if (is_way_out(trial, *byte, n_bytes)) return true;
    for (int byte = 1; byte < 256; byte++)
        if (!strchr(first, byte) && is_way_out(trial, byte, n_bytes)) return true;
    return false;
}

static bool may_end_item(struct span bytes) {
    for (size_t i = 0; i < bytes.size; i++)
        if (strchr("\",:[]{}", bytes.data[i])) return true;
    return false;
}

/* Most tokens part from all earlier items with their first byte, and stay within the item. */
bool sets_allow(struct sets *sets, struct matcher *matcher, uint32_t place, struct span bytes) {
    uint8_t *first = &sets->first_bytes[(uint8_t)bytes.data[0]];
    if (*first == SAFE && !may_end_item(bytes)) return true;
    struct sets_trial trial = {sets, matcher, place, sets->progress};
    for (size_t i = 0; i < bytes.size; i++) {
        if (!take_byte(&trial, bytes.data[i])) return false;
        if (i == 0 && *first == UNKNOWN) *first = is_at_risk(&trial) ? AT_RISK : SAFE;
    }
    return has_way_out(&trial, 0);
}

void sets_accept(struct sets *sets, struct matcher *matcher, uint32_t place, struct span bytes) {
    struct sets_trial trial = {sets, matcher, place, sets->progress};
    for (size_t i = 0; i < bytes.size; i++) take_byte(&trial, bytes.data[i]);
    sets->progress = trial.at.n_open ? trial.at : (struct sets_progress){0};
    memset(sets->first_bytes, UNKNOWN, sizeof sets->first_bytes);
}

void sets_fini(struct sets *sets) {
    buffer_fini(&sets->text);
    buffer_fini(&sets->items);
}
