/* The inside of struct api_answer, and what each API's writer is asked. */
#ifndef NTX_FRONTEND_SERVER_API_ANSWER_H
#define NTX_FRONTEND_SERVER_API_ANSWER_H

#include "frontend/server/api/choice.h"

struct answer_lane {
    struct api_answer *answer;
    struct turn *turn; /* NULL before the start and after the end */
    struct choice choice;
    bool is_stopped; /* its writer has ended it */
};

struct api_answer {
    const struct api_request *request;
    const struct answer_writer *writer;
    struct api_sink sink;
    bool is_streamed, has_token;
    uint64_t number; /* for its ids */
    time_t created;
    uint32_t n_events;                      /* sent so far */
    uint64_t n_logprobs;                    /* held for the response */
    uint32_t n_lanes, n_started, n_running; /* the last with those that have yet to start */
    bool is_paused;
    struct err start_failure; /* code 0 unless a lane could not start */
    struct answer_lane lanes[];
};

struct answer_writer {
    /* A stream: after a choice's first event, each of its tokens and its end; after all have ended;
     * or in place of that. Only `send_new` is required. A stream that cannot `fail` sends the
     * error. */
    void (*send_new)(struct api_answer *answer, struct choice *choice);
    void (*finish)(struct api_answer *answer);
    void (*fail)(struct api_answer *answer, const struct api_error *failure);
    void (*ping)(struct api_answer *answer);

    /* A whole response. */
    void (*write)(struct api_answer *answer, struct buffer *out);

    /* Optional, after each token: whether to end the choice. It may cut off what is unsent. */
    bool (*should_stop)(struct choice *choice);
};

extern const struct answer_writer openai_writer, messages_writer, responses_writer, infill_writer;

/* Takes over `event`. `name` may be NULL. */
void answer_send(struct api_answer *answer, const char *name, json_t *event);
void answer_send_text(struct api_answer *answer, const char *name, struct span data);

/* Of the choices that have ended. A prompt counts once, however many choices it has. */
struct answer_usage {
    json_int_t n_prompt, n_cached, n_generated, n_reasoning;
    json_int_t n_decoded;           /* a choice's first token comes out of the prefill */
    uint64_t prefill_ns, decode_ns; /* the longest */
};
struct answer_usage answer_usage(const struct api_answer *answer);

/* New references. The timings are llama-server's, or NULL if the sink wants none. */
json_t *answer_id(const struct api_answer *answer, const char *prefix);
json_t *answer_model(const struct api_answer *answer);
json_t *answer_timings(const struct api_answer *answer);

#endif
