/* What one turn has said, as a list of parts. A response is written from the whole list; a stream,
 * from what is new in it after each token. */
#ifndef NTX_FRONTEND_SERVER_API_CHOICE_H
#define NTX_FRONTEND_SERVER_API_CHOICE_H

#include "frontend/server/api/logprobs.h"
#include "frontend/server/api/request.h"

/* Mistral's templates refuse a conversation whose ids are not 9 letters and digits. */
enum { CHOICE_CALL_ID_LENGTH = 9 };

enum part_kind { PART_REASONING, PART_TEXT, PART_CALL };

struct choice_part {
    enum part_kind kind;
    struct buffer text; /* of a call, its arguments */

    char *name;
    char id[CHOICE_CALL_ID_LENGTH + 1];
    uint32_t call_index;
    bool is_closed;
    bool is_whole; /* a call that is not has arguments that are no JSON. Only a stream has those */
};

/* Start from {request, index}. */
struct choice {
    const struct api_request *request;
    uint32_t index;

    struct choice_part *parts;
    uint32_t n_parts, capacity, n_calls;
    struct logprobs logprobs; /* that have not been taken */
    size_t n_echoed_bytes, n_characters;
    size_t n_seen_bytes; /* for should_stop */

    uint32_t n_cached;       /* from the first event on */
    uint64_t first_token_ns; /* or 0 */
    bool has_begun, is_over;
    struct turn_end end;

    /* How far a stream has come. */
    uint32_t n_sent_parts;
    size_t n_sent_bytes;
    bool is_part_sent, is_role_sent;
};

void choice_fini(struct choice *choice);
void choice_add(struct choice *choice, const struct turn_event *event);

/* Whether max_tokens or the context ended it. */
bool choice_is_cut(const struct choice *choice);
const char *choice_stop_string(const struct choice *choice); /* that ended it, or NULL */

/* A new string of all the parts of a kind that is not a call. */
json_t *choice_join(const struct choice *choice, enum part_kind kind);

struct part_delta {
    const struct choice_part *part;
    uint32_t index;
    bool opens, closes;
    struct span text; /* perhaps empty */
};

/* Returns false if a stream has been sent all. The delta is valid until the next choice_add. */
bool choice_next_delta(struct choice *choice, struct part_delta *delta);

static inline json_t *part_string(const struct choice_part *part) {
    return field_of_bytes(buffer_span(&part->text));
}

#endif
