/* A template writes an earlier call in its own way, which is seldom the model's to the token, and
 * the prompt would then part from the cached one there. So answers with calls are kept, each under
 * a hash of its prompt. Where a later prompt begins with that one, and the template has gone on
 * with the same reasoning, content and calls, the model's own tokens take their place.
 *
 * That changes only the spelling of what the request itself says, so nobody's text can reach
 * another's prompt. Threads may share a replay. */
#ifndef NTX_FRONTEND_TEXT_REPLY_REPLAY_H
#define NTX_FRONTEND_TEXT_REPLY_REPLAY_H

#include <jansson.h>
#include <stdint.h>

#include "frontend/text/buffer.h"
#include "frontend/text/reply/form.h"
#include "frontend/text/tokens.h"
#include "shared/err.h"

/* Past either, the answer that was used longest ago is forgotten. */
enum { REPLAY_MAX_ANSWERS = 4096, REPLAY_MAX_BYTES = 32 << 20 };

struct replay *replay_new(void);
void replay_free(struct replay *replay); /* accepts NULL */

/* `answer` is marked text. Does nothing if `start` has no replay. */
void replay_keep(const struct reply_start *start, struct span answer, const struct tokens *tokens);

/* What a template wrote. */
struct replay_prompt {
    struct span text;
    const char *foreign; /* as for tokenizer_encode_chat */
    struct span salt;    /* answers are kept apart by it */
    const struct tokenizer *tokenizer;
    json_t *tools;
};

/* Appends the prompt's text and tokens, with the answers that `start->replay` has for it, and fills
 * in the hash and size of `start`. Fails as tokenizer_encode_chat. */
int replay_encode(struct reply_start *start, const struct replay_prompt *prompt,
                  struct buffer *text, struct tokens *tokens, struct err *err);

#endif
