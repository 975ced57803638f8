/* A model as its users see it: the worker's client, the tokenizer, the chat template and the
 * defaults of a turn (turn/turn.h). */
#ifndef NTX_FRONTEND_ENGINE_MODEL_H
#define NTX_FRONTEND_ENGINE_MODEL_H

#include <jansson.h>

#include "frontend/engine/client.h"
#include "frontend/engine/generation/generate.h"
#include "frontend/text/prompt/infill.h"
#include "frontend/text/prompt/marks.h"
#include "frontend/text/prompt/template.h"

enum { TURN_RANDOM_SEED = -1 };

/* How to sample an answer, and when to end it. The lists are lent, until turn_start returns. */
struct turn_params {
    struct sampler_params sampling; /* but for its seed and its ban, which these two decide */
    int64_t seed;
    bool ignores_eos;

    uint32_t max_tokens; /* or GENERATION_NO_LIMIT */
    uint32_t min_tokens;
    bool limits_reasoning;
    uint32_t max_reasoning; /* tokens, after which it is closed for the model */
    const char *const *stops;
    size_t n_stops;
    const struct tokens *stop_tokens; /* or NULL */

    bool want_logprobs;
    uint32_t n_top_logprobs;
};

struct model_totals {                      /* over every turn, finished or not */
    uint64_t prompt_tokens, cached_tokens; /* counted when the turn ends */
    uint64_t generated_tokens;
    uint64_t queue_ns, prefill_ns, decode_ns, decode_passes; /* likewise when it ends */
};

void model_totals_add(struct model_totals *sum, const struct model_totals *more);

struct model_stops { /* the memory of those that its Modelfile gives as defaults */
    json_t *list;
    const char **texts;
    struct tokens tokens;
};

struct model {
    /* The owner may change these three before the first turn. */
    char *name;                  /* that of the model's file */
    struct turn_params defaults; /* the file's sampling, else sampler_defaults; no limit */
    json_t *variables;           /* for the template, in every chat: an object */

    /* Any thread may read these. Only the first ever changes, after `ntx replan`. */
    _Atomic uint32_t ctx_size;
    uint32_t n_vocab;
    struct tokenizer *tokenizer;
    struct infill_tokens infill;
    struct template *template; /* or NULL, for this reason: */
    struct err template_fault;
    struct openers openers;
    bool has_other_template;   /* than the one in its file */
    json_t *system, *examples; /* from a Modelfile, or NULL: a message, and a list of them */
    struct model_stops own_stops;

    /* These belong to the client's thread. A model from model_new has neither of the first two. */
    struct client *client;
    struct generator *generator;
    struct model_totals totals;
};

/* The worker's model, without waiting for its weights. The client must outlive it, and may have
 * only one. `template_path` is NULL, or a file to use in place of the model's chat template. A
 * model whose own template is missing or faulty still opens, and its chats fail. */
struct model *model_open(struct client *client, const char *template_path, struct err *err);

/* One that makes prompts, but no turns. */
struct model *model_new(const struct gguf *header, const struct work_model *facts,
                        const char *template_path, struct err *err);

/* Accepts NULL. Free its turns first. */
void model_free(struct model *model);

/* For whoever needs no more than this. It is checked against the weights. */
struct tokenizer *model_new_tokenizer(const struct gguf *header, const struct work_model *facts,
                                      struct err *err);

#endif
