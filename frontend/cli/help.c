#include "frontend/cli/help.h"

#include <stdio.h>

#include "frontend/cli/output.h"
#include "frontend/cli/table.h"
#include "frontend/hub/hub.h"

enum { COLUMN = 36 };

static const char *const program_names[] = {
    [PROGRAM_LAUNCHER] = "ntx",
    [PROGRAM_FRONTEND] = "ntx-frontend",
};

static const char *const introductions[] = {
    [PROGRAM_LAUNCHER] =
        "Runs GGUF language models, also those that do not fit the GPU. To begin:\n\n"
        "    ntx chat " HUB_DEFAULT_MODEL "\n\n"
        "MODEL is a GGUF file, hf:ORG/REPO[:QUANT], ollama:NAME, or a part of a name in\n"
        "`ntx list`. Without one, a command uses the model that `ntx up` has loaded. If\n"
        "none is up, `ntx serve` offers them all, and loads each on demand.",
    [PROGRAM_FRONTEND] =
        "Runs a command on daemons that are up. `ntx` starts them and this program.",
};

static const char common_options[] =
    "\nCommon options:\n"
    "  -m, --model MODEL                 another way to name the model\n"
    "  -p, --prompt TEXT                 the message, or the text to continue\n"
    "  -c, --ctx-size N                  tokens of context (the model's own)\n"
    "  -n, --n-tokens N                  the most tokens to generate\n"
    "  --temp X                          0 takes the likeliest token\n"
    "  --vram SIZE                       the most GPU memory to use, such as 12G\n"
    "  --ram SIZE                        the most host memory for weights\n"
    "  --json                            print one JSON object\n"
    "  --version                         show the version\n"
    "Most of llama.cpp's options work too, or say what to give instead.\n";

/* Finishes a line that has `width` characters so far. */
static void print_aligned(int width, const char *help) {
    printf("%*s%s\n", width + 2 > COLUMN ? 2 : COLUMN - width, "", help);
}

static void print_option(const struct option_spec *spec) {
    int width = 0;
    for (int i = 0; i < OPTION_MAX_NAMES && spec->names[i]; i++)
        width += printf("%s%s", i ? ", " : "  ", spec->names[i]);
    if (spec->value) width += printf(" %s", spec->value);
    print_aligned(width, spec->help);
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
    const char *name = program_names[program];
    printf("Usage: %s COMMAND [MODEL] [OPTIONS]\n\n%s\n\nCommands:\n", name,
           introductions[program]);
    for (enum command command = 0; command < N_COMMANDS; command++) {
        const struct command_spec *spec = &command_specs[command];
        if (offers(program, command))
            print_aligned(printf("  %s %s", spec->name, spec->arguments), spec->help);
    }
    if (program == PROGRAM_LAUNCHER)
        fputs(common_options, stdout);
    else
        print_group("Connection", GROUP_INTERNAL, COMMAND_RUN);
    printf("\n`%s COMMAND --help` lists a command's options, and `man ntx` all of them.\n", name);
}

static void print_command(enum program program, enum command command) {
    const struct command_spec *named = &command_specs[command];
    printf("Usage: %s %s %s%s[OPTIONS]\n  %s\n", program_names[program], named->name,
           named->arguments, *named->arguments ? " " : "", named->help);
    char title[32];
    snprintf(title, sizeof title, "For %s", named->name);
    print_group(title, GROUP_COMMAND, command);
    print_group("Model", GROUP_MODEL, command);
    if (program == PROGRAM_LAUNCHER)
        print_group("Placement and storage", GROUP_PLACEMENT, command);
    else
        print_group("Connection", GROUP_INTERNAL, command);
    print_group("Sampling (a model's own values replace these defaults)", GROUP_SAMPLING, command);
    print_group("Speculation (changes only speed)", GROUP_SPECULATION, command);
    print_group("Output", GROUP_OUTPUT, command);
    puts("\nExit status: 0 done, 1 failed, 2 wrong usage, 3 failed batch lines, 130 interrupted.");
}

bool help_is_wanted(const struct options *options) {
    return is_given(options->help) || is_given(options->version);
}

int help_print(const struct options *options, struct err *err) {
    if (is_given(options->help) && options->is_command_named)
        print_command(options->program, options->command);
    else if (is_given(options->help))
        print_overview(options->program);
    else
        printf("%s %s\n", program_names[options->program], PACKAGE_VERSION);
    return output_flush(err);
}
