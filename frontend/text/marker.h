/* The control tokens that frame messages in harmony, the format of gpt-oss:
 *
 *   <|start|>assistant<|channel|>analysis<|message|>Reasoning.<|end|>
 *   <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
 *   <|start|>assistant<|channel|>final<|message|>The answer.<|return|>
 *
 * <|call|> and <|return|> end generation, and are end tokens like any other. */
#ifndef NTX_FRONTEND_TEXT_MARKER_H
#define NTX_FRONTEND_TEXT_MARKER_H

#include <stdbool.h>

#include "frontend/text/span.h"

enum marker {
    MARKER_NONE,
    MARKER_START,
    MARKER_CHANNEL,
    MARKER_CONSTRAIN,
    MARKER_MESSAGE,
    MARKER_END,
    N_MARKERS,
};

/* Whether a chat template, given as its source, writes harmony. */
static inline bool marker_is_in_template(struct span source) {
    return span_contains(source, "<|channel|>") && span_contains(source, "<|message|>");
}

#endif
