/* A conversation is a JSON array of OpenAI's chat messages. docs/reference.md describes its file.
 */
#ifndef NTX_FRONTEND_CLI_CHAT_CONVERSATION_H
#define NTX_FRONTEND_CLI_CHAT_CONVERSATION_H

#include <jansson.h>

#include "frontend/text/span.h"
#include "shared/err.h"

/* Every text is valid UTF-8. An answer's reasoning may be empty. */
void conversation_add_question(json_t *messages, struct span text);
void conversation_add_answer(json_t *messages, struct span text, struct span reasoning);
void conversation_drop_last(json_t *messages);

bool conversation_is_question(const json_t *messages, size_t index);

/* Removes the last question and all that follows it, and returns those for the caller to release.
 * NULL if there is no question. */
json_t *conversation_take_turn(json_t *messages);

/* A message's first words, for a note. The result lives to the end of the calling expression. */
struct excerpt {
    char text[48];
};
struct excerpt conversation_excerpt(const json_t *messages, size_t index);

/* The system message that the conversation starts with, or NULL. */
const json_t *conversation_system(const json_t *messages);
void conversation_set_system(json_t *messages, struct span text); /* an empty text removes it */

/* Leaves only that message. */
void conversation_clear(json_t *messages);

/* Replaces no file but an empty one or, if `may_replace`, a conversation that this version could
 * have saved. */
int conversation_save(const json_t *messages, const char *path, bool may_replace, struct err *err);

/* The caller releases the result. What each message holds is left for the template to check. */
json_t *conversation_load(const char *path, struct err *err);

#endif
