#include "frontend/cli/options.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/cli/foreign.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/table.h"
#include "shared/ipc/daemon.h"
#include "shared/util.h"

#define usage(err, ...) err_set(err, OUTCOME_USAGE, __VA_ARGS__)

/* One option with its value, or one bare word. */
struct argument {
    const char *word;
    const struct option_spec *spec;       /* NULL for a bare word or an unknown option */
    const char *name;                     /* the table's spelling that matched */
    const char *value;                    /* or NULL */
    const struct foreign_option *foreign; /* in place of `spec`, or NULL */
};

static bool is_option(const char *word) {
    return word[0] == '-' && word[1] != '\0';
}

/* Prefers the entry that serves `command`, but finds others' too, for a better refusal. */
static void look_up(struct argument *argument, size_t length, enum command command) {
    for (const struct option_spec *spec = option_specs; spec->names[0]; spec++) {
        for (int i = 0; i < OPTION_MAX_NAMES && spec->names[i]; i++) {
            const char *name = spec->names[i];
            if (!foreign_is_spelling((struct span){argument->word, length}, span_of(name)))
                continue;
            argument->spec = spec;
            argument->name = name;
            if (option_applies(spec, command)) return;
        }
    }
}

static struct span name_in(const char *word) {
    return (struct span){word, strcspn(word, "=")};
}

/* Some take a value only if it is one of theirs, as in "-fa on" and "-fa MODEL". */
static bool look_up_foreign(struct argument *argument, char ***rest) {
    struct span name = name_in(argument->word);
    if (!argument->value && **rest && foreign_find(name, **rest)) argument->value = *(*rest)++;
    argument->foreign = foreign_find(name, argument->value);
    if (argument->foreign) argument->spec = NULL;
    return argument->foreign != NULL;
}

/* Takes "word", "--flag", "--name value" or "--name=value" off a list that ends in NULL. */
static struct argument next_argument(char ***rest, enum command command) {
    struct argument argument = {.word = *(*rest)++};
    if (!is_option(argument.word)) return argument;
    size_t length = strcspn(argument.word, "=");
    look_up(&argument, length, command);
    if (argument.word[length] == '=') argument.value = argument.word + length + 1;
    bool is_ours = argument.spec && option_applies(argument.spec, command);
    if (!is_ours && look_up_foreign(&argument, rest)) return argument;
    if (!argument.value && argument.spec && argument.spec->value && **rest)
        argument.value = *(*rest)++;
    return argument;
}

static int parse_real(const char *text, int64_t least, int64_t most, double *value,
                      struct err *err) {
    char *end;
    *value = strtod(text, &end);
    if (end > text && !*end && *value >= (double)least && *value <= (double)most) return 0;
    return err_set(err, EINVAL, "'%s' is not a number from %" PRId64 " to %" PRId64, text, least,
                   most);
}

static int parse_share(const char *text, double *value, struct err *err) {
    if (strcmp(text, "auto") == 0 || parse_real(text, 0, 1, value, err) == 0) return 0;
    return err_set(err, EINVAL, "'%s' is neither auto nor a number from 0 to 1", text);
}

static int check_choice(const char *text, const char *choices, struct err *err) {
    for (const char *rest = choices; *rest;) {
        size_t length = strcspn(rest, "|");
        if (strlen(text) == length && memcmp(text, rest, length) == 0) return 0;
        rest += length + (rest[length] == '|');
    }
    return err_set(err, EINVAL, "'%s' is not one of %s", text, choices);
}

static int add_stop(struct options *options, const char *text, struct err *err) {
    if (options->n_stops == STREAM_MAX_STOPS)
        return err_set(err, EINVAL, "at most %d stop strings may be given", STREAM_MAX_STOPS);
    struct stream *trial = stream_new(&text, 1, err);
    if (!trial) return -1;
    stream_free(trial);
    options->stops[options->n_stops++] = text;
    return 0;
}

static struct setting *setting_of(struct options *options, const struct option_spec *spec) {
    return (struct setting *)((char *)options + spec->offset);
}

static int store(struct options *options, const struct option_spec *spec, const char *text,
                 struct err *err) {
    if (spec->kind == OPTION_STOP) return add_stop(options, text, err);
    if (spec->kind == OPTION_COMMAND) return 0;
    struct setting *setting = setting_of(options, spec);
    setting->text = text;
    switch (spec->kind) {
    case OPTION_CHOICE: return check_choice(text, spec->value, err);
    case OPTION_INTEGER: return parse_int(text, spec->least, spec->most, &setting->integer, err);
    case OPTION_REAL: return parse_real(text, spec->least, spec->most, &setting->real, err);
    case OPTION_SHARE: return parse_share(text, &setting->real, err);
    case OPTION_SIZE: return parse_size(text, &setting->size_bytes, err);
    default: return 0;
    }
}

/* `name` is how the user gave the value. */
static int store_as(struct options *options, const struct option_spec *spec, const char *text,
                    const char *name, struct err *err) {
    if (store(options, spec, text, err) == 0) return 0;
    err->code = OUTCOME_USAGE;
    return err_wrap(err, "%s", name);
}

/* In llama.cpp -t counts threads, and a temperature of 8 would give nonsense without a word. */
static bool is_thread_count(const struct options *options, struct argument argument) {
    return strcmp(argument.name, "-t") == 0 && argument.value &&
           (strtod(argument.value, NULL) > 2 || !option_applies(argument.spec, options->command));
}

/* Of other options the last one counts. Here that would leave a file unread. */
static bool is_second_file(struct options *options, const struct option_spec *spec) {
    const struct setting *setting = setting_of(options, spec);
    return (setting == &options->file || setting == &options->input) && is_given(*setting);
}

static int take_option(struct options *options, struct argument argument, struct err *err) {
    const struct option_spec *spec = argument.spec;
    const char *name = argument.name, *command = command_specs[options->command].name;
    if (!spec && foreign_find(name_in(argument.word), ""))
        return usage(err, "%s needs a value", argument.word);
    if (!spec || (spec->group == GROUP_INTERNAL && options->program != PROGRAM_FRONTEND))
        return usage(err, "unknown option '%s'; see `ntx %s --help`", argument.word, command);
    if (is_thread_count(options, argument))
        return usage(err,
                     "-t is the temperature in ntx: for threads give --threads %s, and for "
                     "such a temperature, --temp %s",
                     argument.value, argument.value);
    if (!option_applies(spec, options->command))
        return usage(err, "%s does not apply to `ntx %s`; see `ntx %s --help`", name, command,
                     command);
    if (spec->value && !argument.value)
        return usage(err, "%s needs a value: %s", name, spec->value);
    if (!spec->value && argument.value) return usage(err, "%s takes no value", name);
    if (is_second_file(options, spec))
        return usage(err, "%s may be given only once; join the files with cat", name);

    if (strcmp(name, "-t") == 0 && argument.value)
        options->is_t_doubtful =
            strcmp(argument.value, "1") == 0 || strcmp(argument.value, "2") == 0;
    if (spec->group == GROUP_PLACEMENT) options->placement = name;
    if (store_as(options, spec, spec->value ? argument.value : name, name, err) < 0) return -1;
    if (is_given(options->repeat_penalty) && (float)options->repeat_penalty.real <= 0)
        return usage(err, "--repeat-penalty must be above 0; 1 turns it off");
    return 0;
}

int options_add(struct options *options, const char *name, const char *value, struct err *err) {
    struct argument argument = {.word = name};
    size_t length = strcspn(name, "=");
    look_up(&argument, length, options->command);
    if (name[length] == '=') value = name + length + 1;
    if (argument.spec && argument.spec->value) argument.value = value;
    return take_option(options, argument, err);
}

static int take_foreign(struct options *options, struct argument argument, struct err *err) {
    const struct foreign_option *foreign = argument.foreign;
    int length = (int)name_in(argument.word).size;
    if (foreign->action == FOREIGN_REFUSED)
        return usage(err, "%.*s: %s", length, argument.word, foreign->text);
    if (foreign->action == FOREIGN_RENAMED)
        return options_add(options, foreign->text, argument.value, err) < 0
                   ? err_wrap(err, "%.*s", length, argument.word)
                   : 0;
    char *earlier = options->ignored;
    options->ignored =
        xasprintf("%s%s%.*s", earlier ? earlier : "", earlier ? ", " : "", length, argument.word);
    free(earlier);
    return 0;
}

/* llama.cpp has a type for keys and one for values, each f16 by default. ntx has one for both. */
static int take_cache_types(struct options *options, struct err *err) {
    const char *keys = options->key_type.text, *values = options->value_type.text;
    if (!keys && !values) return 0;
    const char *type = is_given(options->kv_type) ? options->kv_type.text : "f16";
    if (keys && values && !is_given(options->kv_type)) type = keys;
    if ((keys && strcmp(keys, type) != 0) || (values && strcmp(values, type) != 0))
        return usage(err, "ntx keeps keys and values in one type: give -ctk and -ctv the same, or "
                          "just --kv-type q8_0");
    return options_add(options, "--kv-type", type, err);
}

static bool takes_prompt(const struct options *options) {
    return options->command == COMMAND_RUN || options->command == COMMAND_CHAT;
}

static int take_word(struct options *options, const char *word, struct err *err) {
    if (command_takes_model(options->command) && !options->model_word) {
        options->model_word = word;
        return 0;
    }
    if (takes_prompt(options))
        return usage(err, "unexpected argument '%s'; to ask a question: ntx chat MODEL -p TEXT",
                     word);
    const char *command = command_specs[options->command].name;
    return usage(err, "unexpected argument '%s'; see `ntx %s --help`", word, command);
}

static int name_command(struct options *options, const char *word, struct err *err) {
    for (enum command command = 0; command < N_COMMANDS; command++) {
        if (strcmp(word, command_specs[command].name) != 0) continue;
        options->command = command;
        options->is_command_named = true;
        return 0;
    }
    if (foreign_command(word))
        return usage(err, "unknown command '%s'; use `ntx %s`", word, foreign_command(word));
    return usage(err,
                 "unknown command '%s' (a model goes after the command, as in `ntx chat MODEL`); "
                 "see `ntx --help`",
                 word);
}

/* The first pass finds what decides how the rest is read and reported: the command and --json.
 * Returns the word that names the command, if any. */
static const char *preview(struct options *options, char **rest) {
    const char *command_word = NULL;
    bool is_lost = false; /* what follows an unknown option may be its value */
    while (*rest) {
        struct argument argument = next_argument(&rest, COMMAND_RUN);
        const struct option_spec *spec = argument.spec;
        if (!is_option(argument.word)) {
            if (!command_word && !is_lost) command_word = argument.word;
        } else if (!spec) {
            is_lost |= !argument.foreign;
        } else if (spec->kind == OPTION_COMMAND) {
            options->command = (enum command)__builtin_ctz(spec->commands);
        } else if (spec->offset == offsetof(struct options, json)) {
            options->json.text = argument.name;
        }
    }
    return command_word;
}

static bool is_empty(struct setting setting) {
    return is_given(setting) && !*setting.text;
}

/* What no single entry of the table can say. */
static int check_together(const struct options *options, struct err *err) {
    if (is_given(options->model_name) && is_given(options->hf_repo))
        return usage(err, "-m and -hf both name a model: give one");
    if (options->model_word && (is_given(options->model_name) || is_given(options->hf_repo)))
        return usage(err, "unexpected argument '%s': %s names the model already%s",
                     options->model_word, is_given(options->hf_repo) ? "-hf" : "-m",
                     takes_prompt(options) ? ", and a prompt goes after -p" : "");
    if (options->model && !*options->model) return usage(err, "the model's name is empty");
    if (is_empty(options->run_dir_name)) return usage(err, "--run-dir is empty");
    if (is_empty(options->draft_model)) return usage(err, "the draft model's name is empty");
    if (is_empty(options->trace)) return usage(err, "--trace is empty");
    if (is_given(options->user) && options->program == PROGRAM_FRONTEND &&
        !is_given(options->launcher_fd))
        return usage(err, "--user is an option of ntx itself");
    if (is_given(options->models_dir) && (options->model || is_given(options->nvme)))
        return usage(err, "--models-dir is for serving several models: leave it out, or the model");
    if (is_given(options->nvme_lba) && !is_given(options->nvme))
        return usage(err, "--nvme-lba needs --nvme BDF");
    if (is_given(options->draft_model) && is_given(options->self_spec))
        return usage(err, "--draft-model and --self-spec both name a drafter: give one");
    if (is_given(options->interval) && options->interval.real < 0.01)
        return usage(err, "--interval must be at least 0.01");
    if (is_given(options->overwrite) && is_given(options->retry_failed))
        return usage(err, "--retry-failed keeps the answers that --overwrite deletes: give one");
    if (is_given(options->logprobs) && !is_given(options->json))
        return usage(err, "--logprobs needs --json");
    return 0;
}

static bool is_text_given(const struct options *options) {
    return is_given(options->prompt) || is_given(options->file) || !isatty(STDIN_FILENO);
}

static int check_complete(const struct options *options, struct err *err) {
    bool has_text = is_text_given(options);
    switch (options->command) {
    case COMMAND_RUN:
        if (has_text) return 0;
        if (!*options->arguments)
            return usage(err, "give a command, as in `ntx chat MODEL`; see `ntx --help`");
        return usage(err, "no prompt: give -p TEXT or -f FILE, or pipe it in. For a conversation, "
                          "use `ntx chat MODEL`; see `ntx --help`");
    case COMMAND_CHAT:
        if (has_text || !is_given(options->json)) return 0;
        return usage(err, "--json is for one answer: give -p TEXT or -f FILE, or pipe the text in");
    case COMMAND_PERPLEXITY:
        if (!has_text) return usage(err, "no text to score: give -f FILE");
        return integer_or(options->chunks, -1) ? 0 : usage(err, "--chunks 0 would score nothing");
    case COMMAND_UP:
    case COMMAND_SHOW:
    case COMMAND_RM:
        if (options->model || is_given(options->nvme)) return 0;
        return usage(err, "`ntx %s` needs a MODEL; `ntx list` shows those that are here",
                     command_specs[options->command].name);
    case COMMAND_REPLAN:
        if (is_given(options->new_vram) || is_given(options->new_ram)) return 0;
        return usage(err, "`ntx replan` needs --vram SIZE, --ram SIZE or both");
    case COMMAND_BENCH:
        if (integer_or(options->n_prefill, 1) || integer_or(options->n_decode, 1)) return 0;
        return usage(err, "-p 0 and -n 0 leave nothing to measure");
    default: return 0;
    }
}

/* NTransformer's variable for an option that was not given, if the command takes that option. */
static int take_variable(struct options *options, const char *variable, const char *name,
                         struct err *err) {
    struct argument argument = {.word = name, .value = getenv(variable)};
    look_up(&argument, strlen(name), options->command);
    assert(argument.spec);
    if (!argument.value || !*argument.value || !option_applies(argument.spec, options->command) ||
        is_given(*setting_of(options, argument.spec)))
        return 0;
    return store_as(options, argument.spec, argument.value, variable, err);
}

static int take_environment(struct options *options, struct err *err) {
    if (is_given(options->nvme)) return 0; /* the variables describe some other drive */
    if (take_variable(options, "GPUNVME_PCI_BDF", "--nvme", err) < 0) return -1;
    if (!is_given(options->nvme)) return 0;
    return take_variable(options, "GPUNVME_GGUF_LBA", "--nvme-lba", err);
}

static bool is_top_at_keyboard(const struct options *options) {
    return options->command == COMMAND_TOP && !is_given(options->json) && isatty(STDOUT_FILENO) &&
           tcgetpgrp(STDIN_FILENO) == getpgrp();
}

/* What `ollama run MODEL` does. Every option of `run` is one of `chat` too. */
static bool is_run_meant_as_chat(const struct options *options) {
    return options->command == COMMAND_RUN && options->model_word && !is_text_given(options) &&
           !is_given(options->json) && !is_given(options->help);
}

static void settle(struct options *options) {
    if (is_run_meant_as_chat(options)) options->command = COMMAND_CHAT;
    options->is_dialogue = options->command == COMMAND_CHAT && !is_text_given(options);
    options->reads_keys = options->is_dialogue || is_top_at_keyboard(options);
    if (is_given(options->model_file))
        options->model = xstrdup(options->model_file.text);
    else if (is_given(options->model_name))
        options->model = xstrdup(options->model_name.text);
    else if (options->model_word)
        options->model = xstrdup(options->model_word);
    else if (is_given(options->hf_repo))
        options->model = xasprintf("hf:%s", options->hf_repo.text);
    const char *named_dir = getenv("NTX_RUN_DIR");
    options->is_run_dir_named = is_given(options->run_dir_name) || (named_dir && *named_dir);
    options->run_dir = is_given(options->run_dir_name) ? xstrdup(options->run_dir_name.text)
                                                       : daemon_default_run_dir();
    if (is_given(options->quiet)) options->log_level = LOG_QUIET;
    if (is_given(options->verbose)) options->log_level = LOG_VERBOSE;
}

int options_parse(struct options *options, enum program program, int argc, char **argv,
                  struct err *err) {
    *options = (struct options){.program = program, .log_level = LOG_NORMAL};
    char **rest = options->arguments = argv + (argc > 0);
    const char *command_word = preview(options, rest);
    if (command_word && name_command(options, command_word, err) < 0) return -1;
    while (*rest) {
        struct argument argument = next_argument(&rest, options->command);
        if (argument.word == command_word) continue;
        int status = argument.foreign           ? take_foreign(options, argument, err)
                     : is_option(argument.word) ? take_option(options, argument, err)
                                                : take_word(options, argument.word, err);
        if (status < 0) return -1;
    }
    if (take_cache_types(options, err) < 0) return -1;
    settle(options);
    if (is_given(options->help) || is_given(options->version)) return 0;
    if (take_environment(options, err) < 0 || check_together(options, err) < 0) return -1;
    return check_complete(options, err);
}

void options_note_doubts(const struct options *options) {
    if (options->ignored)
        log_note("ignoring %s: ntx decides such things by itself", options->ignored);
    if (options->is_t_doubtful)
        log_note("-t is the temperature in ntx, like --temp; for threads, give --threads");
    const char *cache = options->cache_ram.text;
    if (cache && !cache[strspn(cache, "0123456789")] && options->cache_ram.size_bytes > 0 &&
        options->cache_ram.size_bytes < MIB)
        log_note("--cache-ram %s is bytes in ntx; for MiB, write %sM", cache, cache);
}

void options_fini(struct options *options) {
    free(options->ignored);
    free(options->run_dir);
    free(options->model);
}
