#include "frontend/cli/chat/settings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/foreign.h"
#include "frontend/cli/output.h"
#include "frontend/cli/setup.h"
#include "shared/util.h"

#define SEPARATORS " \t="

static const struct {
    const char *option, *other_name;
} settable[] = {
    {"--temp", "temperature"},
    {"--top-k", NULL},
    {"--top-p", NULL},
    {"--min-p", NULL},
    {"--repeat-penalty", NULL},
    {"--presence-penalty", NULL},
    {"--frequency-penalty", NULL},
    {"--repeat-last-n", NULL},
    {"--seed", NULL},
    {"--n-predict", "num-predict"},
    {"--n-tokens", "n"},
    {"--reasoning", "think"},
    {"--reasoning-effort", NULL},
};

int settings_show(const struct model *model, struct err *err) {
    const struct turn_params *params = &model->defaults;
    const struct sampler_params *p = &params->sampling;
    const char *effort = json_string_value(json_object_get(model->variables, "reasoning_effort"));
    printf("  temp               %g\n"
           "  top-k              %u\n"
           "  top-p              %g\n"
           "  min-p              %g\n"
           "  repeat-penalty     %g\n"
           "  presence-penalty   %g\n"
           "  frequency-penalty  %g\n"
           "  repeat-last-n      %u\n"
           "  seed               %" PRId64 "\n"
           "  n-predict          %" PRId64 "\n"
           "  reasoning          %s\n"
           "  reasoning-effort   ",
           p->temperature, p->top_k, p->top_p, p->min_p, p->repeat_penalty, p->presence_penalty,
           p->frequency_penalty, p->penalty_window, params->seed,
           params->max_tokens == GENERATION_NO_LIMIT ? -1 : (int64_t)params->max_tokens,
           json_is_false(json_object_get(model->variables, "enable_thinking")) ? "off" : "on");
    output_name(effort ? effort : "(the template's)");
    putchar('\n');
    return output_flush(err);
}

static bool is_name(const char *typed, const char *name) {
    return name && foreign_is_spelling(span_of(typed), span_of(name));
}

static const char *find_option(const char *name, struct err *err) {
    name += strspn(name, "-");
    for (size_t i = 0; i < ARRAY_SIZE(settable); i++)
        if (is_name(name, settable[i].option + strlen("--")) ||
            is_name(name, settable[i].other_name))
            return settable[i].option;
    if (is_name(name, "num-ctx") || is_name(name, "ctx-size") || is_name(name, "c"))
        err_format(err, EINVAL, "the context is fixed; /save, start again with -c N, and /load");
    else if (is_name(name, "system"))
        err_format(err, EINVAL, "/system TEXT sets the system message");
    else
        err_format(err, EINVAL, "there is no setting '%s'; /set alone lists them", name);
    return NULL;
}

static int change(struct answerer *answerer, const char *option, const char *value,
                  struct err *err) {
    struct model *model = answerer->model;
    struct options given = {.command = COMMAND_CHAT};
    if (options_add(&given, option, value, err) < 0) return -1;
    if (is_given(given.reasoning)) { /* each of these would otherwise outlast the change */
        json_object_del(model->variables, "enable_thinking");
        json_object_del(model->variables, "reasoning_effort");
    }
    if (setup_change(model, &given, err) < 0) return -1;
    if (is_given(given.seed)) answerer->n_answers = 0; /* as if the chat had begun with it */
    log_note("%s is %s", option + strlen("--"), value);
    return 0;
}

/* Ollama writes "parameter NAME VALUE", "think [LEVEL]" and "nothink". */
static int take_words(struct answerer *answerer, char *words, struct err *err) {
    char *rest;
    const char *name = strtok_r(words, SEPARATORS, &rest);
    if (is_name("parameter", name)) name = strtok_r(NULL, SEPARATORS, &rest);
    const char *value = name ? strtok_r(NULL, SEPARATORS, &rest) : NULL;
    if (is_name("think", name) && !value) return change(answerer, "--reasoning", "on", err);
    if (is_name("nothink", name) && !value) return change(answerer, "--reasoning", "off", err);
    const char *option = name ? find_option(name, err) : "";
    if (!option) return -1;
    if (!value || strtok_r(NULL, SEPARATORS, &rest))
        return err_set(err, EINVAL, "/set takes a name and one value, as in /set temp 0.2");
    bool is_level = is_name("low", value) || is_name("medium", value) || is_name("high", value);
    if (is_level && is_name("--reasoning", option)) option = "--reasoning-effort";
    return change(answerer, option, value, err);
}

int settings_change(struct answerer *answerer, struct span text, struct err *err) {
    char *words = xasprintf("%.*s", (int)text.size, text.data);
    int status = take_words(answerer, words, err);
    free(words);
    return status;
}
