/* The commands, and the options of option_list.h, for the parser and for --help. */
#ifndef NTX_FRONTEND_CLI_TABLE_H
#define NTX_FRONTEND_CLI_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/cli/options.h"

struct command_spec {
    const char *name, *arguments, *help;
    bool is_launcher_only;
};

enum option_group {
    GROUP_MODEL,
    GROUP_COMMAND,
    GROUP_PLACEMENT, /* fixed when the daemons start */
    GROUP_SAMPLING,
    GROUP_SPECULATION,
    GROUP_OUTPUT,
    GROUP_HIDDEN,   /* other programs' spellings, and what libntx asks of the launcher */
    GROUP_INTERNAL, /* for ntx-frontend alone */
};

enum option_kind {
    OPTION_FLAG,
    OPTION_TEXT,
    OPTION_CHOICE,  /* one of the words in `value`, which are joined by '|' */
    OPTION_INTEGER, /* from `least` to `most` */
    OPTION_REAL,    /* likewise */
    OPTION_SHARE,   /* "auto", or a real from 0 to 1 */
    OPTION_SIZE,
    OPTION_STOP,    /* adds to options.stops */
    OPTION_COMMAND, /* another way to name the one command in `commands` */
};

/* The daemon that the launcher hands an option to, as it was typed and under its first name. */
enum option_daemon { OPTION_FOR_NEITHER, OPTION_FOR_WORKER, OPTION_FOR_IOSERVER };

enum { OPTION_MAX_NAMES = 3 };

struct option_spec {
    const char *names[OPTION_MAX_NAMES];
    const char *value; /* what --help calls it, or NULL if the option takes none */
    const char *help;
    enum option_group group;
    unsigned commands; /* a bit for each command that takes it */
    enum option_kind kind;
    size_t offset; /* of its struct setting in struct options */
    int64_t least, most;
    enum option_daemon daemon;
};

extern const struct command_spec command_specs[N_COMMANDS];

bool command_takes_model(enum command command);

/* Ends with an entry that has no name. Entries that share a name serve different commands, and
 * agree on whether it takes a value. */
extern const struct option_spec option_specs[];

static inline bool option_applies(const struct option_spec *spec, enum command command) {
    return spec->commands & 1U << command;
}

#endif
