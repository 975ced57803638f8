/* --help and --version. */
#ifndef NTX_FRONTEND_CLI_HELP_H
#define NTX_FRONTEND_CLI_HELP_H

#include <stdbool.h>

#include "frontend/cli/options.h"
#include "shared/err.h"

bool help_is_wanted(const struct options *options);

/* Prints whichever was asked for. After a command's name, the help is for that command alone. */
int help_print(const struct options *options, struct err *err);

#endif
