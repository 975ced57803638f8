/* The command line, which `ntx` and `ntx-frontend` both read through one list (option_list.h). */
#ifndef NTX_FRONTEND_CLI_OPTIONS_H
#define NTX_FRONTEND_CLI_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/text/stream.h"
#include "shared/err.h"
#include "shared/log.h"

enum program { PROGRAM_LAUNCHER, PROGRAM_FRONTEND };

enum command {
    COMMAND_RUN,
    COMMAND_CHAT,
    COMMAND_SERVE,
    COMMAND_BATCH,
    COMMAND_UP,
    COMMAND_DOWN,
    COMMAND_STATUS,
    COMMAND_TOP,
    COMMAND_PLAN,
    COMMAND_REPLAN,
    COMMAND_BENCH,
    COMMAND_PERPLEXITY,
    COMMAND_TOKENIZE,
    COMMAND_TEMPLATE,
    COMMAND_PULL,
    COMMAND_LIST,
    COMMAND_SHOW,
    COMMAND_RM,
    COMMAND_DOCTOR,
    N_COMMANDS,
};

enum {
    DEFAULT_RUN_TOKENS = 256,
    DEFAULT_PERPLEXITY_CTX = 512,
    DEFAULT_BENCH_PREFILL = 512,
    DEFAULT_BENCH_DECODE = 128,
};

/* One option's checked value. */
struct setting {
    const char *text; /* as typed, or NULL if the option was not given; a flag has its name here */
    union {
        int64_t integer;
        double real;
        uint64_t size_bytes;
    };
};

struct options {
    enum program program;
    char **arguments; /* all but the program's name, ending in NULL */
    enum command command;
    bool is_command_named;
    bool is_dialogue;       /* `ntx chat` is to read its messages from the terminal */
    bool reads_keys;        /* that, or `ntx top` in the foreground: it sets the terminal's modes */
    bool has_root_reader;   /* the ioserver is root, and we are not */
    bool is_t_doubtful;     /* -t 1 or -t 2, which are counts of threads to llama.cpp */
    const char *model_word; /* the model, if it was named without -m */
    const char *placement;  /* the name of a placement or storage option that was given, or NULL */

    char *ignored; /* the names of other programs' options that ntx has no use for, or NULL */

    /* These are settled from several options and the environment. */
    char *model; /* or NULL */
    char *run_dir;
    bool is_run_dir_named;
    enum log_level log_level;

    const char *stops[STREAM_MAX_STOPS];
    size_t n_stops;

#define OPTION(field, ...) struct setting field;
#define ALSO(...)
#define UNSTORED(...)
#include "frontend/cli/option_list.h"
#undef OPTION
#undef ALSO
#undef UNSTORED
};

/* Points into `argv`. Fails with OUTCOME_USAGE; `json` is right even then, so that the failure can
 * be reported as asked. Call options_fini either way. */
int options_parse(struct options *options, enum program program, int argc, char **argv,
                  struct err *err);
void options_fini(struct options *options);

/* Notes what a user of llama.cpp may have meant otherwise. */
void options_note_doubts(const struct options *options);

/* Takes one more option, which is checked as on the command line. Points to `value`. */
int options_add(struct options *options, const char *name, const char *value, struct err *err);

static inline bool is_given(struct setting setting) {
    return setting.text != NULL;
}

static inline int64_t integer_or(struct setting setting, int64_t fallback) {
    return is_given(setting) ? setting.integer : fallback;
}

/* Whether the command starts daemons in the run directory. */
static inline bool options_share_daemons(const struct options *options) {
    return options->command == COMMAND_UP && !is_given(options->for_library);
}

#endif
