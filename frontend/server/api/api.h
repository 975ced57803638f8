/* The APIs, without the HTTP: a request's body goes in, and a response, a stream of events or an
 * error comes out. Each API only reads its own requests and writes its own answers; the rest is a
 * turn (engine/turn/turn.h).
 *
 *     text --api_parse--> body --api_request_new--> request --api_answer_new--> answer
 *
 * The first two steps take time in proportion to the input, and any thread may run them. An answer
 * belongs to the client's thread until it has ended, and is driven by client_dispatch. */
#ifndef NTX_FRONTEND_SERVER_API_API_H
#define NTX_FRONTEND_SERVER_API_API_H

#include <jansson.h>
#include <stdatomic.h>

#include "frontend/engine/model.h"
#include "frontend/server/api/error.h"

enum {
    API_MAX_DEPTH = 128,      /* of arrays and objects in a body */
    API_MAX_VALUES = 1 << 20, /* in a body; each takes far more memory than its text */
    API_MAX_CHOICES = 128,    /* prompts times n */
    API_MAX_TOP_LOGPROBS = 20,
    API_MAX_LOGPROBS = 1 << 18, /* in a response that is not streamed */
};

/* Those that take a body. */
enum api_route {
    API_CHAT,
    API_COMPLETIONS,
    API_MESSAGES,
    API_RESPONSES,
    API_INFILL,
    /* These generate nothing. */
    API_COUNT_TOKENS,
    API_INPUT_TOKENS,
    API_APPLY_TEMPLATE,
    API_TOKENIZE,
    API_DETOKENIZE,
    API_N_ROUTES,
};

/* A /v1 may be added to any path, or left out. */
bool api_find_route(const char *path, enum api_route *route);
const char *api_path(enum api_route route);
enum api_dialect api_dialect_of(const char *path); /* for any path */

struct api_listing {
    const char *name;
    uint32_t ctx_size;
    bool is_loaded;
    time_t created;
};

/* The caller releases these: an entry of /v1/models, the whole, which takes over a list of entries,
 * and /props. */
json_t *api_describe_model(const struct api_listing *model, enum api_dialect dialect);
json_t *api_describe_models(json_t *entries);
json_t *api_describe_server(const struct model *model);

/* A JSON object within the limits above. Its strings may hold NUL. The caller releases it. */
json_t *api_parse(struct span text, struct api_error *error);

/* Sets `*name` to a copy of the model that a body names, if it names one. */
int api_read_model(const json_t *body, char **name, struct api_error *error);

struct api_caller {
    uint64_t salt;              /* 0 for the user who runs this process; else see salt.h */
    const atomic_bool *is_gone; /* or NULL; once set, api_request_new may give up */
};

/* A request that has been checked, rendered and tokenized. */
struct api_request;

/* Keeps references to parts of `body`, which may be released but not changed afterwards. */
struct api_request *api_request_new(struct model *model, enum api_route route, json_t *body,
                                    const struct api_caller *caller, struct api_error *error);
void api_request_free(struct api_request *request); /* accepts NULL */

bool api_request_is_streamed(const struct api_request *request);

/* A turn each. With none, the response is ready: api_request_take_result moves it to `out`. */
uint32_t api_request_n_choices(const struct api_request *request);
void api_request_take_result(struct api_request *request, struct buffer *out);

/* A grammar may take megabytes. A request that must wait can shed it, and any thread can restore it
 * before the answer starts. */
bool api_request_has_grammar(const struct api_request *request);
void api_request_shed(struct api_request *request);
int api_request_restore(struct api_request *request, struct api_error *error);

/* Where an answer goes. A callback may do anything to any other answer. */
struct api_sink {
    /* A server-sent event, whose name may be NULL. It may pause its answer. If this is NULL, the
     * answer comes whole even if the request asked for a stream. */
    void (*on_event)(void *context, const char *name, struct span data);
    void (*on_first_token)(void *context); /* optional */
    /* Runs once, and may free the answer. `failure` is NULL after success. In a stream it has been
     * the last event. */
    void (*on_end)(void *context, const struct api_error *failure);
    void *context;
    bool is_background; /* as in struct turn_request */
    bool has_timings;   /* which differ from run to run */
};

struct api_answer;

/* `request` must outlive the result. Runs no callback. */
struct api_answer *api_answer_new(const struct api_request *request, const struct api_sink *sink);

/* At any time: its work stops, and no callback runs again. Accepts NULL. */
void api_answer_free(struct api_answer *answer);

/* Queues its turns; the caller limits how many wait. Runs no callback. */
int api_answer_start(struct api_answer *answer, struct api_error *error);

/* Ends it now with this failure, through its callbacks. */
void api_answer_fail(struct api_answer *answer, const struct api_error *failure);

/* For a slow reader: while paused it generates nothing, and is the first to give up its room. */
void api_answer_set_paused(struct api_answer *answer, bool is_paused);

/* For a stream that has been silent. Returns false if the API has no event that says nothing. */
bool api_answer_ping(struct api_answer *answer);

/* After success, unless it was streamed: the response. Any thread may ask, which matters if the
 * answer is large. The second is for API_CHAT and API_COMPLETIONS alone; release its result. */
bool api_answer_is_large(const struct api_answer *answer);
void api_answer_write(struct api_answer *answer, struct buffer *out);
json_t *api_answer_json(struct api_answer *answer);

/* Its counts and speeds so far, for a log. The caller frees it. */
char *api_answer_summary(const struct api_answer *answer);

#endif
