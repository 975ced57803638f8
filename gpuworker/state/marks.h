/* Where in a prompt to take checkpoints. Each costs as much memory as thousands of tokens' keys and
 * values, so they go only where a later prompt is likely to part from this one. */
#ifndef NTX_GPUWORKER_STATE_MARKS_H
#define NTX_GPUWORKER_STATE_MARKS_H

#include <stdint.h>

struct marks {
    uint32_t count;
    uint32_t *positions; /* rising; the caller frees them */
};

struct marks_prompt {
    uint32_t n_tokens;
    uint32_t n_resumed; /* at a checkpoint */
    uint32_t n_matched; /* by the keys and values of earlier prompts */

    uint32_t n_ends;
    const uint32_t *ends; /* of messages, as the frontend gave them */

    uint32_t least_gain; /* tokens that a checkpoint has to save over the one before it; not 0 */
};

struct marks marks_choose(const struct marks_prompt *prompt);

#endif
