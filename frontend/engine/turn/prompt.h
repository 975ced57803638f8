/* The first half of a turn: from a conversation or a text to tokens and a grammar. This takes time
 * in proportion to the input, and any thread may do it. */
#ifndef NTX_FRONTEND_ENGINE_TURN_PROMPT_H
#define NTX_FRONTEND_ENGINE_TURN_PROMPT_H

#include <stdatomic.h>

#include "frontend/engine/model.h"

/* What follows a conversation's last message. */
enum chat_ending {
    CHAT_AS_USUAL,  /* an answer, unless that message is the start of one: then its rest */
    CHAT_ANSWER,    /* an answer */
    CHAT_CONTINUED, /* the rest of that message, which must be the start of an answer */
    CHAT_BARE,      /* whatever the model writes, since no answer is opened */
};

/* In the shapes that chat templates take (docs/api.md). All is lent. */
struct turn_chat {
    json_t *messages;
    json_t *tools;      /* or NULL */
    json_t *variables;  /* for the template, over the model's; or NULL */
    const char *effort; /* how much to think, or "none"; NULL leaves it to the variables */
    enum chat_ending ending;
};

/* Start from {0}, but for the first four. */
struct turn_prompt {
    uint64_t salt; /* only turns of one Unix user with one salt find each other's prefixes */
    /* A text that plainly has more tokens than this is not tokenized: that fails with E2BIG, and
     * n_least says how many it has at least. 0 is no limit. */
    size_t limit;
    const atomic_bool *is_cancelled; /* or NULL; once set, the work may end with ECANCELED */
    bool omits_bos;                  /* for turn_prompt_text */

    struct tokens tokens;
    size_t n_least;

    /* Of a chat. */
    bool is_chat, is_continued;
    struct reply_start start;
    json_t *tools; /* a reference, or NULL */
    uint32_t marks[WORK_MAX_MARKS], n_marks;
};

/* A prompt takes one of these, and needs turn_prompt_fini even after a failure. A fault of the
 * input is EINVAL, and what this model cannot do is ENOTSUP. Whether it fits the context is not
 * checked. */

/* `text` may be NULL; else it gets what the template wrote. */
int turn_prompt_chat(struct turn_prompt *prompt, const struct model *model,
                     const struct turn_chat *chat, struct buffer *text, struct err *err);

/* The names of control tokens count as such, and BOS is added if the model wants it. */
int turn_prompt_text(struct turn_prompt *prompt, const struct model *model, struct span text,
                     struct err *err);
int turn_prompt_infill(struct turn_prompt *prompt, const struct model *model,
                       const struct infill *infill, struct err *err);
void turn_prompt_fini(struct turn_prompt *prompt);

#endif
