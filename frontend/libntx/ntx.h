/* libntx: generates text with a model that ntx's daemons hold. Link with `pkg-config --libs ntx`.
 *
 *     struct ntx *ntx = ntx_new();
 *     if (ntx_start(ntx, "model.gguf", NULL) != NTX_OK ||
 *         ntx_generate(ntx, "Once upon a time", NULL, on_chunk, NULL) != NTX_OK)
 *         fprintf(stderr, "%s\n", ntx_error_message(ntx));
 *     ntx_free(ntx);
 *
 * Every call blocks until it is done. One thread at a time may use a handle, apart from ntx_cancel;
 * handles are independent, and those on the same daemons share passes through the model. The
 * library prints nothing, starts no thread and handles no signal. Text is UTF-8.
 *
 * Enumerations may gain values, and all structs but ntx_message may gain members at their end. */
#ifndef NTX_H
#define NTX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What the functions that return an int return. */
enum ntx_status {
    NTX_OK = 0,
    NTX_ERROR_FAILED = 1,  /* for any other cause */
    NTX_ERROR_INVALID = 2, /* an argument, an option or the order of calls is wrong */
    NTX_ERROR_NOT_UP = 3,  /* ntx_connect found no daemons */
    NTX_ERROR_TOO_LONG =
        4, /* the prompt leaves no room in the context, or a text is past a limit */
    NTX_ERROR_CANCELLED = 5, /* by ntx_cancel */
    NTX_ERROR_LOST = 6       /* the daemons have gone; a new handle can connect or start again */
};

/* Of the library, such as "0.1.0". */
const char *ntx_version(void);

/* Handles */

struct ntx;

/* NULL, with errno set, if memory or descriptors have run out. */
struct ntx *ntx_new(void);

/* Returns once any daemons of ntx_start have exited. Accepts NULL. Not for use in a callback. */
void ntx_free(struct ntx *ntx);

/* One line on why the last call that returns a status failed, or "". Valid until the next one. */
const char *ntx_error_message(const struct ntx *ntx);

/* Makes the call that is under way, if any, fail soon with NTX_ERROR_CANCELLED. The handle stays
 * usable. Safe from any thread, a signal handler or a callback, until ntx_free is called. */
void ntx_cancel(struct ntx *ntx);

/* A handle needs one of these two to succeed, once. Both return when the weights are loaded. */

/* Uses the daemons of `ntx up`. A NULL `run_dir` is the one that the ntx program would take. */
int ntx_connect(struct ntx *ntx, const char *run_dir);

/* Runs the ntx program to start private daemons, which end with the handle, or with this process
 * however it ends. `model` is what -m takes. `options` is NULL, or a list of placement options that
 * ends in NULL, such as {"--vram", "20G", NULL}. With "--nvme", `model` may be NULL. */
int ntx_start(struct ntx *ntx, const char *model, const char *const *options);

/* The most tokens in a prompt and its answer together, and the number of token ids. Both are 0
 * until the handle is connected. */
size_t ntx_context_size(const struct ntx *ntx);
size_t ntx_vocabulary_size(const struct ntx *ntx);

/* Tokens. The handle owns each result, until the next call of the same function. */

enum ntx_token_flag {
    NTX_ADD_BOS = 1,       /* begin with the beginning-of-text token, if the model wants one */
    NTX_CONTROL_TOKENS = 2 /* a name such as <|eot_id|> stands for its token, and is not text */
};

int ntx_tokenize(struct ntx *ntx, const char *text, size_t size, unsigned flags,
                 const int32_t **tokens, size_t *n_tokens);

/* Gives the bytes that these tokens add to a text, with a NUL after them. They may end inside a
 * character. Control tokens add none without NTX_CONTROL_TOKENS. `size` may be NULL. */
int ntx_detokenize(struct ntx *ntx, const int32_t *tokens, size_t n_tokens, unsigned flags,
                   const char **text, size_t *size);

/* Generating */

enum ntx_speculation {
    NTX_SPECULATE_AUTO = 0,  /* with the daemons' draft, and from the context if weights stream */
    NTX_SPECULATE_NEVER = 1, /* one token a pass, as with --no-spec */
    NTX_SPECULATE_LOOKUP = 2 /* from the context in any case, as with --lookup */
};

struct ntx_params {
    size_t size;              /* set by ntx_default_params */
    int64_t max_tokens;       /* -1 is no limit but the context */
    int64_t seed;             /* -1 draws one */
    const char *const *stops; /* NULL, or texts to end before, in a list that ends in NULL */
    double temperature;       /* 0 takes the likeliest token */
    double top_p;             /* 1 keeps all */
    double min_p;             /* 0 keeps all */
    double repeat_penalty;    /* 1 is off */
    int32_t top_k;            /* 0 keeps all */
    int32_t ignore_eos;       /* unless 0, no token that ends the text is chosen */
    int32_t speculation;      /* an enum ntx_speculation */
    int32_t draft_nodes;      /* 0 adapts; else the tokens in a speculating pass, from 2 to 1024 */
};

/* Fills in what a NULL `params` stands for: the model's own values, else those of `ntx chat`.
 * `size` is sizeof *params, which tells the library which members the caller knows. */
int ntx_default_params(struct ntx *ntx, struct ntx_params *params, size_t size);

struct ntx_chunk {
    /* What has now become certain: valid UTF-8, perhaps empty or with NULs, and a NUL after it. */
    const char *text;
    size_t size;
    /* Each token comes once, in order, an end token too. A chunk that is only text has -1. */
    int32_t token;
    int32_t is_reasoning; /* in ntx_chat: the text is what the model thinks before it answers */
};

/* Runs on the calling thread; `chunk` is valid only meanwhile. Returning anything but 0 ends the
 * generation, as a success. It may use the handle, but not to generate. */
typedef int (*ntx_callback)(void *context, const struct ntx_chunk *chunk);

/* In these three `params` and `callback` may be NULL. The daemons remember recent tokens, so only
 * what is new in a prompt is computed. */

/* Continues a text as `ntx run` does: the names of control tokens stand for those tokens. */
int ntx_generate(struct ntx *ntx, const char *prompt, const struct ntx_params *params,
                 ntx_callback callback, void *context);

/* Continues exactly these tokens. */
int ntx_generate_tokens(struct ntx *ntx, const int32_t *prompt, size_t n_prompt,
                        const struct ntx_params *params, ntx_callback callback, void *context);

struct ntx_message {
    const char *role; /* "system", "user" or "assistant" */
    const char *content;
};

/* Answers through the model's chat template. A message's text never becomes a control token.
 * A last message from the assistant is continued. */
int ntx_chat(struct ntx *ntx, const struct ntx_message *messages, size_t n_messages,
             const struct ntx_params *params, ntx_callback callback, void *context);

enum ntx_finish {
    NTX_FINISH_NONE = 0, /* the call failed or was cancelled */
    NTX_FINISH_STOP = 1, /* an end token or a stop string */
    NTX_FINISH_MAX_TOKENS = 2,
    NTX_FINISH_CONTEXT_FULL = 3,
    NTX_FINISH_CALLBACK = 4
};

struct ntx_result {
    const char *text; /* all the chunks that are not reasoning, with a NUL after them */
    size_t size;
    size_t n_prompt, n_cached, n_generated; /* tokens; the cached ones are part of the prompt */
    double prefill_seconds, decode_seconds;
    int32_t finish; /* an enum ntx_finish */
    size_t n_decode_passes;
};

/* Of the last generation, even if it failed midway. Never NULL, and valid until the next one. */
const struct ntx_result *ntx_last_result(const struct ntx *ntx);

#ifdef __cplusplus
}
#endif

#endif
