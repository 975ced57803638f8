#include "frontend/cli/help.h"

#include <stdio.h>

#include "frontend/cli/output.h"
#include "frontend/cli/table.h"

enum { COMMAND_COLUMN = 44, OPTION_COLUMN = 36 };

static const char *const program_names[] = {
    [PROGRAM_LAUNCHER] = "ntx",
    [PROGRAM_FRONTEND] = "ntx-frontend",
};

static const char *const introductions[] = {
    [PROGRAM_LAUNCHER] =
        "Runs GGUF language models, also those that do not fit the GPU. Without -m, or "
        "with the model\nthat is up, a command uses the daemons of `ntx up`; "
        "otherwise it starts its own.",
    [PROGRAM_FRONTEND] =
        "Runs a command on daemons that are up. `ntx` starts them and this program.",
};

/* Finishes a line that has `width` characters so far. */
static void print_aligned(int width, int column, const char *help) {
    printf("%*s%s\n", width + 2 > column ? 2 : column - width, "", help);
}

static void print_option(const struct option_spec *spec) {
    int width = 0;
    for (int i = 0; i < OPTION_MAX_NAMES && spec->names[i]; i++)
        width += printf("%s%s", i ? ", " : "  ", spec->names[i]);
    if (spec->value) width += printf(" %s", spec->value);
    print_aligned(width, OPTION_COLUMN, spec->help);
}

static void print_group(const char *title, enum option_group group, enum command command) {
    for (const struct option_spec *spec = option_specs; spec->names[0]; spec++) {
        if (spec->group != group || !option_applies(spec, command)) continue;
        if (title) printf("\n%s:\n", title);
        title = NULL;
        print_option(spec);
    }
}

static bool offers(enum program program, enum command command) {
    return program == PROGRAM_LAUNCHER || !command_specs[command].is_launcher_only;
}

static void print_overview(enum program program) {
    printf("Usage: %s [COMMAND] [OPTIONS]\n\n%s\n\nCommands:\n", program_names[program],
           introductions[program]);
    for (enum command command = 0; command < N_COMMANDS; command++) {
        const struct command_spec *spec = &command_specs[command];
        if (!offers(program, command)) continue;
        print_aligned(printf("  %s %s", spec->name, spec->arguments), COMMAND_COLUMN, spec->help);
    }
}

static void print_help(const struct options *options) {
    enum program program = options->program;
    const struct command_spec *named = &command_specs[options->command];
    if (options->is_command_named)
        printf("Usage: %s %s %s%s[OPTIONS]\n  %s\n", program_names[program], named->name,
               named->arguments, *named->arguments ? " " : "", named->help);
    else
        print_overview(program);

    print_group("Model", GROUP_MODEL, options->command);
    for (enum command command = 0; command < N_COMMANDS; command++) {
        if (options->is_command_named ? command != options->command : !offers(program, command))
            continue;
        char title[32];
        snprintf(title, sizeof title, "For %s", command_specs[command].name);
        print_group(title, GROUP_COMMAND, command);
    }
    if (program == PROGRAM_LAUNCHER)
        print_group("Placement and storage", GROUP_PLACEMENT, options->command);
    else
        print_group("Connection", GROUP_INTERNAL, options->command);
    print_group("Sampling (a model's own values replace these defaults)", GROUP_SAMPLING,
                options->command);
    print_group("Speculation (changes only speed)", GROUP_SPECULATION, options->command);
    print_group("Output", GROUP_OUTPUT, options->command);
    puts("\nExit status: 0 done, 1 failed, 2 wrong usage, 3 failed batch lines, 130 interrupted.");
}

bool help_is_wanted(const struct options *options) {
    return is_given(options->help) || is_given(options->version);
}

int help_print(const struct options *options, struct err *err) {
    if (is_given(options->help))
        print_help(options);
    else
        printf("%s %s\n", program_names[options->program], PACKAGE_VERSION);
    return output_flush(err);
}
