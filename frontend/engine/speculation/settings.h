/* What the user asks of speculation. {0} is the default: every drafter that may pay, adapting. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_SETTINGS_H
#define NTX_FRONTEND_ENGINE_SPECULATION_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

enum spec_lookup { SPEC_LOOKUP_IF_STREAMED, SPEC_LOOKUP_ON, SPEC_LOOKUP_OFF };

struct spec_settings {
    bool is_off;
    enum spec_lookup lookup;
    uint32_t max_depth; /* or 0 */
    uint32_t n_nodes;   /* of every tree, with its root, however little that pays; or 0 to adapt */
};

#endif
