/* "uniqueItems", and keys that must differ to count towards "minProperties". No automaton can
 * remember the items, so this follows the answer beside the matcher and vetoes tokens: one that
 * ends an item that has come before, or after which only such items could follow. */
#ifndef NTX_FRONTEND_TEXT_GRAMMAR_SETS_H
#define NTX_FRONTEND_TEXT_GRAMMAR_SETS_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/text/grammar/matcher.h"

enum { SETS_MAX_OPEN = 8 };

/* How far an answer has come. A copy can try bytes out, since the lists only grow. */
struct sets_progress {
    uint32_t text_size, n_items, n_open;
    struct open_set {
        uint32_t first_item, item_start;
        uint8_t depth;
        bool in_value; /* of an object, whose keys are the items */
    } open[SETS_MAX_OPEN];
};

/* Start from {0}. */
struct sets {
    struct buffer text; /* of the open sets, without optional spaces */
    struct buffer items;
    struct sets_progress progress;
    uint8_t first_bytes[256]; /* what is known of each as the next one */
};

/* For bytes that the matcher takes from `place`. */
bool sets_allow(struct sets *sets, struct matcher *matcher, uint32_t place, struct span bytes);
void sets_accept(struct sets *sets, struct matcher *matcher, uint32_t place, struct span bytes);

void sets_fini(struct sets *sets);

#endif
