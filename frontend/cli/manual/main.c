/* Fills in a manual page from the option table, so that the two cannot differ. It copies standard
 * input to standard output, and replaces each line such as @COMMANDS@ with that part. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/cli/foreign.h"
#include "frontend/cli/table.h"

/* Prints `text` so that roff shows it as it is, except that `quoted words` become bold. */
static void print_text(const char *text) {
    bool is_bold = false;
    for (const char *c = text; *c; c++) {
        switch (*c) {
        case '-': fputs("\\-", stdout); break;
        case '\\': fputs("\\e", stdout); break;
        case '\'': fputs("\\(aq", stdout); break;
        case '`':
            is_bold = !is_bold;
            fputs(is_bold ? "\\fB" : "\\fR", stdout);
            break;
        default: putchar(*c);
        }
    }
}

static void print_in_font(char font, const char *text) {
    printf("\\f%c", font);
    print_text(text);
    fputs("\\fR", stdout);
}

static void print_sentence(const char *text) {
    bool begins_with_name = strncmp(text, "ntx", 3) == 0;
    if (islower((unsigned char)*text) && !begins_with_name)
        putchar(toupper((unsigned char)*text++));
    else
        fputs("\\&", stdout); /* or a first dot would make the line a request */
    print_text(text);
    puts(".");
}

static void print_command_set(const char *opening, unsigned commands) {
    const char *separator = opening;
    for (enum command command = 0; command < N_COMMANDS; command++) {
        if (!(commands & 1U << command)) continue;
        fputs(separator, stdout);
        print_in_font('B', command_specs[command].name);
        separator = ", ";
    }
    puts(".");
}

static void print_option(const struct option_spec *spec) {
    puts(".TP");
    for (int i = 0; i < OPTION_MAX_NAMES && spec->names[i]; i++) {
        if (i) fputs(", ", stdout);
        print_in_font('B', spec->names[i]);
    }
    if (spec->value) {
        putchar(' ');
        print_in_font('I', spec->value);
    }
    putchar('\n');

    if (spec->kind == OPTION_COMMAND)
        print_command_set("The same as the command ", spec->commands);
    else
        print_sentence(spec->help);
}

static void print_commands(void) {
    for (enum command command = 0; command < N_COMMANDS; command++) {
        const struct command_spec *named = &command_specs[command];
        printf(".SS \"ntx %s%s", named->name, *named->arguments ? " " : "");
        print_text(named->arguments);
        puts("\"");
        print_sentence(named->help);
        for (const struct option_spec *spec = option_specs; spec->names[0]; spec++)
            if (spec->group == GROUP_COMMAND && option_applies(spec, command)) print_option(spec);
    }
}

/* An option that does something and has no help is one that only our own programs give. */
static bool is_listed(const struct option_spec *spec, enum option_group group) {
    return spec->group == group && (spec->help || spec->kind == OPTION_COMMAND);
}

/* An option says which commands take it only if they are not those of the whole group. */
static void print_group(enum option_group group) {
    unsigned takers = 0;
    for (const struct option_spec *spec = option_specs; spec->names[0]; spec++)
        if (is_listed(spec, group)) takers |= spec->commands;
    if (takers != (1U << N_COMMANDS) - 1) print_command_set(".PP\nFor ", takers);

    for (const struct option_spec *spec = option_specs; spec->names[0]; spec++) {
        if (!is_listed(spec, group)) continue;
        print_option(spec);
        if (spec->commands == takers || spec->kind == OPTION_COMMAND) continue;
        unsigned others = takers & ~spec->commands;
        if (__builtin_popcount(others) < __builtin_popcount(spec->commands))
            print_command_set("Not for ", others);
        else
            print_command_set("Only for ", spec->commands);
    }
}

static void print_foreign(const struct foreign_option *row) {
    puts(".TP");
    print_in_font('B', row->names);
    if (row->values) {
        putchar(' ');
        print_in_font('I', strcmp(row->values, FOREIGN_ANY) == 0 ? "VALUE" : row->values);
    }
    putchar('\n');
    switch (row->action) {
    case FOREIGN_IGNORED: puts("Ignored, with a note."); return;
    case FOREIGN_RENAMED: puts("The same as"); break;
    case FOREIGN_REFUSED: puts("Refused."); break;
    }
    print_sentence(row->text);
}

static void print_line(const char *line) {
    static const char *const markers[] = {
        [GROUP_MODEL] = "@MODEL@\n",         [GROUP_COMMAND] = "@COMMANDS@\n",
        [GROUP_PLACEMENT] = "@PLACEMENT@\n", [GROUP_SAMPLING] = "@SAMPLING@\n",
        [GROUP_OUTPUT] = "@OUTPUT@\n",       [GROUP_HIDDEN] = "@SPELLINGS@\n",
        [GROUP_INTERNAL] = "@CONNECTION@\n", [GROUP_SPECULATION] = "@SPECULATION@\n",
    };
    for (size_t group = 0; group < sizeof markers / sizeof *markers; group++) {
        if (!markers[group] || strcmp(line, markers[group]) != 0) continue;
        if (group == GROUP_COMMAND)
            print_commands();
        else
            print_group((enum option_group)group);
        if (group == GROUP_HIDDEN)
            for (const struct foreign_option *row = foreign_options; row->names; row++)
                print_foreign(row);
        return;
    }
    fputs(line, stdout);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) print_line(line);
    free(line);
    return ferror(stdin) || fflush(stdout) || ferror(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}
