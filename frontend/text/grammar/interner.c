#include "frontend/text/grammar/interner.h"

#include <stdlib.h>

#include "shared/util.h"

/* FNV-1a, a word at a time. */
static uint32_t hash(struct span run) {
    uint64_t sum = 0xcbf29ce484222325;
    for (size_t i = 0; i + sizeof(uint32_t) <= run.size; i += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, run.data + i, sizeof word);
        sum = (sum ^ word) * 0x100000001b3;
    }
    return (sum * 0x9e3779b97f4a7c15) >> 32;
}

static uint32_t *find_slot(const struct interner *interner, struct span run) {
    for (uint32_t at = hash(run);; at++) {
        uint32_t *slot = &interner->slots[at & (interner->n_slots - 1)];
        if (*slot == 0 || span_equals(interner_get(interner, *slot - 1), run)) return slot;
    }
}

static void grow(struct interner *interner) {
    interner->n_slots = max_u64(64, 2 * interner->n_slots);
    interner->starts =
        xrealloc(interner->starts, interner->n_slots / 2 + 1, sizeof *interner->starts);
    interner->starts[0] = 0;
    free(interner->slots);
    interner->slots = xcalloc(interner->n_slots, sizeof *interner->slots);
    for (uint32_t id = 0; id < interner->count; id++)
        *find_slot(interner, interner_get(interner, id)) = id + 1;
}

uint32_t interner_add(struct interner *interner, const void *data, size_t size) {
    if (interner->count == interner->n_slots / 2) grow(interner);
    struct span run = {size ? data : "", size};
    uint32_t *slot = find_slot(interner, run);
    if (*slot == 0) {
        buffer_append(&interner->bytes, run);
        *slot = ++interner->count;
        interner->starts[interner->count] = interner->bytes.size;
    }
    return *slot - 1;
}

void interner_fini(struct interner *interner) {
    buffer_fini(&interner->bytes);
    free(interner->starts);
    free(interner->slots);
    *interner = (struct interner){0};
}
