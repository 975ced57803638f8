#include "frontend/text/reply/deltas.h"

#include <stdlib.h>

#include "shared/util.h"

struct queued_delta {
    enum reply_kind kind;
    size_t start, end;
    const char *name;
};

void deltas_add(struct deltas *deltas, enum reply_kind kind, struct span text, const char *name) {
    bool is_run = kind == REPLY_REASONING || kind == REPLY_CONTENT || kind == REPLY_ARGUMENTS;
    if (is_run && text.size == 0) return;
    size_t start = deltas->text.size;
    buffer_append(&deltas->text, text);
    if (is_run && deltas->count > deltas->n_taken &&
        deltas->items[deltas->count - 1].kind == kind) {
        deltas->items[deltas->count - 1].end = deltas->text.size;
        return;
    }
    if (deltas->count == deltas->capacity) {
        deltas->capacity = 2 * deltas->capacity + 4;
        deltas->items = xrealloc(deltas->items, deltas->capacity, sizeof *deltas->items);
    }
    deltas->items[deltas->count++] = (struct queued_delta){kind, start, deltas->text.size, name};
}

bool deltas_take(struct deltas *deltas, struct reply_delta *delta) {
    if (deltas->n_taken == deltas->count) return false;
    const struct queued_delta *item = &deltas->items[deltas->n_taken++];
    struct span text = span_slice(buffer_span(&deltas->text), item->start, item->end);
    *delta = (struct reply_delta){item->kind, text, item->name, deltas->n_calls};
    deltas->n_calls += item->kind == REPLY_CALL_END || item->kind == REPLY_CALL_BROKEN;
    return true;
}

bool deltas_retract_call(struct deltas *deltas) {
    for (size_t i = deltas->count; i-- > deltas->n_taken;) {
        if (deltas->items[i].kind != REPLY_CALL) continue;
        deltas->text.size = deltas->items[i].start;
        deltas->count = i;
        return true;
    }
    return false;
}

void deltas_recycle(struct deltas *deltas) {
    if (deltas->n_taken == deltas->count) deltas->n_taken = deltas->count = deltas->text.size = 0;
}

void deltas_fini(struct deltas *deltas) {
    buffer_fini(&deltas->text);
    free(deltas->items);
}
