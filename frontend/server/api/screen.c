#include "frontend/server/api/screen.h"

#include <pthread.h>
#include <stdio.h>

#include "frontend/server/api/fields.h"
#include "shared/log.h"
#include "shared/util.h"

enum { CHAT = 1 << OPENAI_CHAT, TEXT = 1 << OPENAI_COMPLETIONS, BOTH = CHAT | TEXT };
enum { MAX_LOGGED = 64, LOGGED_NAME_BYTES = 48 };

struct known_field {
    const char *name;
    unsigned routes;     /* that take it; the others refuse it */
    const char *neutral; /* as JSON: a value that asks for nothing, which is never refused */
};

/* clang-format off */
static const struct known_field known_fields[] = {
    /* OpenAI's, which ntx reads. */
    {"messages", CHAT, NULL},
    {"prompt", TEXT, NULL},
    {"frequency_penalty", BOTH, NULL},
    {"logit_bias", BOTH, NULL},
    {"logprobs", BOTH, NULL},
    {"max_completion_tokens", BOTH, NULL},
    {"max_tokens", BOTH, NULL},
    {"n", BOTH, NULL},
    {"parallel_tool_calls", BOTH, NULL},
    {"presence_penalty", BOTH, NULL},
    {"reasoning_effort", CHAT, NULL},
    {"response_format", BOTH, NULL},
    {"seed", BOTH, NULL},
    {"stop", BOTH, NULL},
    {"stream", BOTH, NULL},
    {"stream_options", BOTH, NULL},
    {"temperature", BOTH, NULL},
    {"tool_choice", CHAT, "\"none\""},
    {"tools", CHAT, "[]"},
    {"top_logprobs", CHAT, "0"},
    {"top_p", BOTH, NULL},

    /* Spelled as in llama.cpp's server. */
    {"add_generation_prompt", CHAT, NULL},
    {"chat_template_kwargs", CHAT, "{}"},
    {"ignore_eos", BOTH, NULL},
    {"min_p", BOTH, NULL},
    {"n_predict", BOTH, NULL},
    {"repeat_penalty", BOTH, NULL},
    {"top_k", BOTH, NULL},

    /* Accounting, storage and hints for speed. */
    {"metadata", BOTH, NULL},
    {"model", BOTH, NULL},
    {"prediction", BOTH, NULL},
    {"prompt_cache_key", BOTH, NULL},
    {"prompt_cache_options", BOTH, NULL},
    {"prompt_cache_retention", BOTH, NULL},
    {"safety_identifier", BOTH, NULL},
    {"service_tier", BOTH, NULL},
    {"store", BOTH, NULL},
    {"user", BOTH, NULL},

    /* Not supported. */
    {"audio", 0, NULL},
    {"best_of", 0, "1"},
    {"echo", 0, "false"},
    {"function_call", 0, "\"none\""},
    {"functions", 0, "[]"},
    {"modalities", 0, "[\"text\"]"},
    {"moderation", 0, NULL},
    {"suffix", 0, "\"\""},
    {"verbosity", 0, "\"medium\""},
    {"web_search_options", 0, NULL},
};
/* clang-format on */

/* The log belongs to the process, and so does the memory of what is in it. */
static pthread_mutex_t logged_lock = PTHREAD_MUTEX_INITIALIZER;
static char logged[MAX_LOGGED][LOGGED_NAME_BYTES];
static size_t n_logged;

static void log_once(const char *name) {
    char shown[LOGGED_NAME_BYTES];
    snprintf(shown, sizeof shown, "%s", name);
    for (char *at = shown; *at; at++)
        if (*at < ' ' || *at > '~') *at = '?';

    pthread_mutex_lock(&logged_lock);
    size_t i = 0;
    while (i < n_logged && strcmp(logged[i], shown) != 0) i++;
    if (i == n_logged && n_logged < MAX_LOGGED) {
        memcpy(logged[n_logged++], shown, sizeof shown);
        log_note("ignoring the unknown field \"%s\" in requests%s", shown,
                 n_logged == MAX_LOGGED ? ", and any others from now on" : "");
    }
    pthread_mutex_unlock(&logged_lock);
}

static const struct known_field *find(const char *name) {
    for (size_t i = 0; i < ARRAY_SIZE(known_fields); i++)
        if (strcmp(known_fields[i].name, name) == 0) return &known_fields[i];
    return NULL;
}

static bool is_neutral(const struct known_field *field, const json_t *value) {
    json_t *neutral = field->neutral ? json_loads(field->neutral, JSON_DECODE_ANY, NULL) : NULL;
    bool is_equal = json_equal(value, neutral);
    json_decref(neutral);
    return is_equal;
}

static int refuse(const struct known_field *field, struct openai_error *error) {
    const char *name = field->name;
    if (field->routes)
        return openai_unsupported(error, name, "%s belongs to /v1/%scompletions", name,
                                  field->routes == CHAT ? "chat/" : "");
    if (field->neutral)
        return openai_unsupported(error, name, "%s is not supported, except as %s", name,
                                  field->neutral);
    return openai_unsupported(error, name, "%s is not supported", name);
}

int screen_fields(enum openai_route route, json_t *body, struct openai_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(body, name, value) {
        if (json_is_null(value)) continue;
        const struct known_field *field = find(name);
        if (!field)
            log_once(name);
        else if (!(field->routes & 1U << route) && !is_neutral(field, value))
            return refuse(field, error);
    }
    return 0;
}
