/* OpenAI's chat and text completions, without the HTTP: a request's body goes in, and a response,
 * a stream of chunks or an error comes out.
 *
 *     text --openai_parse--> body --openai_request_new--> request --openai_answer_start--> answer
 *
 * The first two steps take time in proportion to the input, and any thread may run them. The rest
 * belongs to the client's thread, and is driven by client_dispatch. */
#ifndef NTX_FRONTEND_SERVER_API_OPENAI_H
#define NTX_FRONTEND_SERVER_API_OPENAI_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/cli/options.h"
#include "frontend/engine/client.h"
#include "frontend/engine/generation/generate.h"
#include "frontend/server/api/error.h"
#include "frontend/text/span.h"

enum {
    OPENAI_MAX_DEPTH = 128,      /* of arrays and objects in a body */
    OPENAI_MAX_VALUES = 1 << 20, /* in a body; each takes far more memory than its text */
    OPENAI_MAX_CHOICES = 128,    /* prompts times n */
    OPENAI_MAX_TOP_LOGPROBS = 20,
    OPENAI_MAX_LOGPROBS = 1 << 18, /* in a response that is not streamed */
};

enum openai_route { OPENAI_CHAT, OPENAI_COMPLETIONS };

/* Whether `path` is /v1/chat/completions or /v1/completions; the /v1 may be left out. */
bool openai_find_route(const char *path, enum openai_route *route);

/* The model, with its tokenizer, template, sampling defaults and the client's one generator. */
struct openai;

/* Does not wait for the weights. The client and the options must outlive the result. A model that
 * lacks a usable template is no failure: its chat requests are refused. */
struct openai *openai_new(struct client *client, const struct options *options, struct err *err);

/* Accepts NULL. End or abandon the answers, and free the requests, first. */
void openai_free(struct openai *openai);

/* --alias, or else the name of the model's file. Valid UTF-8. */
const char *openai_model_name(const struct openai *openai);

struct generator_load openai_load(const struct openai *openai);

struct openai_totals {                     /* over every choice, finished or not */
    uint64_t prompt_tokens, cached_tokens; /* counted when the choice ends */
    uint64_t generated_tokens;
    uint64_t queue_ns, prefill_ns, decode_ns, decode_passes; /* likewise when it ends */
};
struct openai_totals openai_totals(const struct openai *openai);

/* A JSON object within the limits above. Its strings may hold NUL. The caller releases it. */
json_t *openai_parse(struct span text, struct openai_error *error);

/* A request that has been checked, rendered and tokenized. */
struct openai_request;

/* Keeps references to parts of `body`, which may be released but not changed afterwards. */
struct openai_request *openai_request_new(struct openai *openai, enum openai_route route,
                                          json_t *body, struct openai_error *error);
void openai_request_free(struct openai_request *request); /* accepts NULL */

bool openai_request_is_streamed(const struct openai_request *request);
uint32_t openai_request_n_choices(const struct openai_request *request); /* a generation each */

/* Where an answer goes. The JSON is only lent: json_incref keeps it. A callback may start, pause or
 * resume any answer, and abandon any but its own. */
struct openai_sink {
    /* If this is NULL, the answer comes whole even if the request asked for a stream. */
    void (*on_chunk)(void *context, json_t *chunk);
    /* Runs exactly once, unless the answer is abandoned, and the handle is invalid from then on.
     * `response` is NULL after chunks and after a failure; `failure` is NULL after success. */
    void (*on_end)(void *context, json_t *response, const struct openai_error *failure);
    void *context;
    bool is_background; /* as in struct generation_request */
};

struct openai_answer;

/* Takes over `request`, even if it fails. Runs no callback. The caller limits how many wait. */
struct openai_answer *openai_answer_start(struct openai_request *request,
                                          const struct openai_sink *sink,
                                          struct openai_error *error);

/* Stops its work. No callback runs again, and the handle is invalid at once. */
void openai_answer_abandon(struct openai_answer *answer);

/* For a slow reader: while paused it generates nothing, and is the first to give up its room. */
void openai_answer_set_paused(struct openai_answer *answer, bool is_paused);

#endif
