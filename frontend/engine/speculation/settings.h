/* What the user asks of speculation. {0} is the default: every drafter that may pay, adapting. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_SETTINGS_H
#define NTX_FRONTEND_ENGINE_SPECULATION_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/cli/options.h"

enum spec_lookup { SPEC_LOOKUP_IF_STREAMED, SPEC_LOOKUP_ON, SPEC_LOOKUP_OFF };

struct spec_settings {
    bool is_off;
    enum spec_lookup lookup;
    uint32_t max_depth; /* or 0 */
    uint32_t n_nodes;   /* of every tree, with its root, however little that pays; or 0 to adapt */
};

static inline struct spec_settings spec_settings_of(const struct options *options) {
    return (struct spec_settings){
        .is_off = is_given(options->no_spec),
        .lookup = is_given(options->lookup) ? SPEC_LOOKUP_ON : SPEC_LOOKUP_IF_STREAMED,
        .max_depth = (uint32_t)integer_or(options->draft_k, 0),
        .n_nodes = (uint32_t)integer_or(options->draft_nodes, 0),
    };
}

#endif
