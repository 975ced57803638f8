/* Rearranges a conversation into one that a stricter template takes. Each change depends only on
 * the messages around it, so a conversation that grows keeps its prefix. */
#ifndef NTX_FRONTEND_TEXT_PROMPT_HISTORY_H
#define NTX_FRONTEND_TEXT_PROMPT_HISTORY_H

#include <stdbool.h>

#include "frontend/text/prompt/messages.h"
#include "frontend/text/reply/style.h"

/* What a conversation has that some templates refuse or lose. */
struct history_traits {
    size_t n_leading_system;
    bool has_late_system, has_developer, has_user, has_calls, has_several_calls, has_results;
    bool has_data; /* a result that is no string */
};

struct history_traits history_traits(const struct messages *messages);

/* Gives each call a type and an id of the style's kind, and its result the same. */
void history_name_calls(struct messages *messages, enum call_ids ids);

/* Gives each result that lacks one the name of its function. */
void history_name_results(struct messages *messages);

void history_make_results_text(struct messages *messages);
void history_make_developer_system(struct messages *messages);
void history_join_leading_system(struct messages *messages);
void history_make_late_system_user(struct messages *messages);

/* Where the model has reasoned since the user last spoke, adds a system message that follows a
 * result to that result. */
void history_join_system_to_results(struct messages *messages);

/* Puts the one leading system message at the start of the first user message. */
void history_fold_system(struct messages *messages);

/* Gives each call a message of its own, which its result follows. */
void history_split_calls(struct messages *messages);

/* Makes user messages of results: of all, or only of those that follow no call. */
void history_make_results_user(struct messages *messages, bool is_all);

/* For a conversation that a client has cut down to calls and results. */
void history_begin_with_user(struct messages *messages);

/* Makes the turns alternate from a first user message on, and each call have a result. */
void history_alternate(struct messages *messages);

#endif
