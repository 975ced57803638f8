/* The control tokens that frame messages in harmony, the format of gpt-oss:
 *
 *   <|start|>assistant<|channel|>analysis<|message|>Reasoning.<|end|>
 *   <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
 *   <|start|>assistant<|channel|>final<|message|>The answer.<|return|>
 *
 * <|call|> and <|return|> end generation, and are end tokens like any other. */
#ifndef NTX_FRONTEND_TEXT_MARKER_H
#define NTX_FRONTEND_TEXT_MARKER_H

enum marker {
    MARKER_NONE,
    MARKER_START,
    MARKER_CHANNEL,
    MARKER_CONSTRAIN,
    MARKER_MESSAGE,
    MARKER_END,
    N_MARKERS,
};

#endif
