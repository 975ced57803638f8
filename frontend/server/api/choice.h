/* One entry of a response's `choices`. Tokens gather in it until they are taken as JSON: after each
 * token for a stream, and otherwise once, at the end. */
#ifndef NTX_FRONTEND_SERVER_API_CHOICE_H
#define NTX_FRONTEND_SERVER_API_CHOICE_H

#include "frontend/server/api/logprobs.h"
#include "frontend/server/api/request.h"

struct choice {
    const struct openai_request *request;
    uint32_t index;
    struct reply *reply; /* only in a chat; the generation feeds it */
    uint32_t n_calls;
    bool was_announced;        /* a chunk has named the role */
    const char *finish_reason; /* NULL until the end */

    /* What has not been taken yet. */
    struct buffer content, reasoning;
    json_t *calls; /* or NULL */
    struct logprobs logprobs;
};

void choice_init(struct choice *choice, const struct openai_request *request, uint32_t index);
void choice_fini(struct choice *choice);

/* Returns false if the choice is complete: it has made its call, and may make only one. */
bool choice_add(struct choice *choice, const struct generation_token *token);
void choice_finish(struct choice *choice, const struct generation_end *end);

/* The caller releases either. A chunk's entry is NULL if there is nothing new. */
json_t *choice_take_chunk(struct choice *choice);
json_t *choice_take_whole(struct choice *choice);

#endif
