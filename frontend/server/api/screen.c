#include "frontend/server/api/screen.h"

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/server/api/fields.h"
#include "shared/log.h"
#include "shared/util.h"

enum {
    CHAT = 1 << API_CHAT,
    TEXT = 1 << API_COMPLETIONS,
    MESSAGES = 1 << API_MESSAGES,
    RESPONSES = 1 << API_RESPONSES,
    INFILL = 1 << API_INFILL,
    TALK = CHAT | MESSAGES | RESPONSES,
    ALL = TALK | TEXT | INFILL,
};
enum { MAX_LOGGED = 64, LOGGED_NAME_BYTES = 48 };

/* Fields that are treated alike. */
struct group {
    unsigned routes;     /* that take them; the others refuse them */
    const char *names;   /* each followed by a space */
    const char *neutral; /* as JSON, joined by commas: values that ask for nothing, never refused */
    const char *advice;  /* for a refusal, or NULL */
};

static const char no_state[] = "ntx stores no responses: send the whole conversation as input, "
                               "and its prefix will be found in the cache";
static const char use_schema[] = "give a JSON schema in response_format";

/* clang-format off */
static const struct group groups[] = {
    /* What ntx reads. */
    {ALL, .names = "temperature top_k top_p min_p samplers seed logit_bias frequency_penalty "
          "presence_penalty repeat_penalty repetition_penalty repeat_last_n "
          "max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict min_tokens "
          "stop stop_sequences stop_token_ids ignore_eos response_format json_schema guided_json "
          "stream stream_options cache_salt cache_prompt parallel_tool_calls "},
    {CHAT | TEXT, "n n_cmpl ", "1", NULL},
    {CHAT | TEXT, "logprobs ", "false", NULL},
    {TALK, "tools ", "[]", NULL},
    {TALK, "tool_choice ", "\"none\"", NULL},
    {TALK, "chat_template_kwargs ", "{}", NULL},
    {TALK, "enable_thinking think thinking reasoning ", "false", NULL},
    {TALK, .names = "reasoning_effort "},
    {TALK, "reasoning_budget reasoning_budget_tokens thinking_budget thinking_budget_tokens ", "-1",
        NULL},
    {CHAT, .names = "add_generation_prompt "},
    {CHAT, "continue_final_message ", "false", NULL},
    {CHAT, "top_logprobs ", "0", NULL},
    {CHAT | MESSAGES, .names = "messages "},
    {TEXT | INFILL, .names = "prompt "},
    {CHAT | TEXT, .names = "add_special_tokens "},
    {TEXT, "echo ", "false", NULL},
    {TEXT, "suffix ", "\"\"", NULL},
    {MESSAGES, .names = "system output_config output_format "},
    {RESPONSES, .names = "input instructions text include "},
    {INFILL, .names = "input_prefix input_suffix input_extra response_fields "},
    {INFILL, "n_indent t_max_predict_ms ", "0, -1", NULL},

    /* Accounting, storage, and hints for speed or for features that are off. */
    {ALL, .names = "model metadata client_metadata user user_profile_id workspace_id "
          "safety_identifier service_tier speed inference_geo diagnostics store truncation "
          "max_tool_calls context_management cache_control prediction prompt_cache_key "
          "prompt_cache_options prompt_cache_retention id_slot n_keep n_discard n_cache_reuse "
          "t_max_prompt_ms timings_per_token return_progress keep_alive "
          "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat_tau "
          "mirostat_eta xtc_threshold dynatemp_exponent adaptive_decay "},

    /* What would change the answer, but is not supported. */
    {0, "dry_multiplier mirostat mirostat_mode xtc_probability dynatemp_range top_a n_probs "
        "no_repeat_ngram_size min_new_tokens min_length smoothing_factor eta_cutoff "
        "epsilon_cutoff ", "0", NULL},
    {0, "typical_p typ_p tfs_z length_penalty best_of num_beams ", "1", NULL},
    {0, "top_n_sigma adaptive_target ", "-1, 0", NULL},
    {0, "min_keep ", "0, 1", NULL},
    {0, "reasoning_format ", "\"auto\", \"deepseek\"", NULL},
    {0, "grammar grammar_string guided_grammar guided_regex regex ebnf format ", "\"\"",
        use_schema},
    {0, "guided_choice structured_outputs structural_tag ", NULL, use_schema},
    {0, "lora lora_path bad_words banned_strings logits_processors functions mcp_servers ", "[]",
        NULL},
    {0, "banned_tokens custom_token_bans ", "\"\", []", "give logit_bias"},
    {0, "stopping_strings stop_regex ", "[]", "give stop"},
    {0, "ban_eos_token ", "false", "give ignore_eos"},
    {0, "documents ", "[]", "give them in chat_template_kwargs, for a template that reads them"},
    {0, "use_beam_search include_stop_str_in_output no_stop_trim post_sampling_probs background ",
        "false", NULL},
    {0, "skip_special_tokens ", "true", NULL},
    {0, "function_call ", "\"none\"", NULL},
    {0, "modalities ", "[\"text\"]", NULL},
    {0, "verbosity ", "\"medium\"", NULL},
    {0, "chat_template ", NULL, "start the server with --template FILE"},
    {0, "prompt_logprobs ", NULL, "give echo and logprobs to /v1/completions"},
    {0, "previous_response_id conversation ", NULL, no_state},
    {0, .names = "allowed_token_ids truncate_prompt_tokens audio container moderation "
        "web_search_options "},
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

/* Errors point to their parameter's name, so the groups are split once into names that last. */
enum { MAX_FIELDS = 256, FIELD_NAME_BYTES = 32 };
static struct known_field {
    char name[FIELD_NAME_BYTES];
    const struct group *group;
} known_fields[MAX_FIELDS];
static size_t n_known_fields;

static int by_name(const void *name, const void *field) {
    return strcmp(name, ((const struct known_field *)field)->name);
}

static void index_fields(void) {
    for (const struct group *group = groups; group < groups + ARRAY_SIZE(groups); group++)
        for (const char *name = group->names; *name; name += strcspn(name, " ") + 1) {
            assert(n_known_fields < MAX_FIELDS && strcspn(name, " ") < FIELD_NAME_BYTES);
            struct known_field *field = &known_fields[n_known_fields++];
            memcpy(field->name, name, strcspn(name, " "));
            field->group = group;
        }
    qsort(known_fields, n_known_fields, sizeof *known_fields, by_name);
}

static bool is_neutral(const struct group *group, const json_t *value) {
    char *text = xasprintf("[%s]", group->neutral ? group->neutral : "");
    json_t *neutrals = json_loads(text, 0, NULL);
    bool is_found = false;
    for (size_t i = 0; i < json_array_size(neutrals); i++) {
        const json_t *neutral = json_array_get(neutrals, i);
        is_found |= json_is_number(value) && json_is_number(neutral)
                        ? json_number_value(value) == json_number_value(neutral)
                        : json_equal(value, neutral);
    }
    json_decref(neutrals);
    free(text);
    return is_found;
}

static int refuse(const struct known_field *field, struct api_error *error) {
    const char *name = field->name;
    const struct group *group = field->group;
    if (group->routes)
        return api_unsupported(error, name, "%s belongs to %s", name,
                               api_path((enum api_route)__builtin_ctz(group->routes)));
    return api_unsupported(error, name, "%s is not supported%s%s%s%s", name,
                           group->neutral ? ", except as " : "",
                           group->neutral ? group->neutral : "", group->advice ? "; " : "",
                           group->advice ? group->advice : "");
}

/* Ollama's clients give the sampler's settings in `options`. They are copied among the fields,
 * unless one is there already. Its other options say how to load a model. */
static void lift_options(json_t *body, json_t *options) {
    static const char lifted[] =
        " temperature top_k top_p min_p typical_p tfs_z seed stop max_tokens repeat_penalty "
        "repeat_last_n presence_penalty frequency_penalty mirostat ";
    const char *name;
    json_t *value;
    json_object_foreach(options, name, value) {
        char word[LOGGED_NAME_BYTES];
        snprintf(word, sizeof word, " %s ", name);
        if (strcmp(name, "num_predict") == 0) { /* any negative number is no limit */
            if (!field_get(body, "n_predict") && json_number_value(value) >= 0)
                json_object_set(body, "n_predict", value);
        } else if (!strstr(lifted, word)) {
            snprintf(word, sizeof word, "options.%s", name);
            log_once(word);
        } else if (!field_get(body, name)) {
            json_object_set(body, name, value);
        }
    }
}

int screen_fields(enum api_route route, json_t *body, struct api_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, index_fields);
    json_t *options = field_get(body, "options");
    lift_options(body, options);
    const char *name;
    json_t *value;
    json_object_foreach(body, name, value) {
        if (json_is_null(value) || (value == options && json_is_object(value))) continue;
        const struct known_field *field =
            bsearch(name, known_fields, n_known_fields, sizeof *known_fields, by_name);
        if (!field)
            log_once(name);
        else if (!(field->group->routes & 1U << route) && !is_neutral(field->group, value))
            return refuse(field, error);
    }
    return 0;
}
