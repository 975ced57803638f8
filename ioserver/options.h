/* The ioserver's command line. */
#ifndef NTX_IOSERVER_OPTIONS_H
#define NTX_IOSERVER_OPTIONS_H

#include <stdbool.h>

#include "ioserver/file.h"
#include "shared/err.h"
#include "shared/log.h"

struct options {
    const char *address;      /* NULL: in the default run directory */
    const char *user, *group; /* whom else to admit, or NULL */
    enum file_method method;
    int launcher_fd; /* or -1 */
    enum log_level log_level;
    bool wants_help, wants_version;
    char **sources;
    int n_sources;
};

extern const char options_help[];

/* The options point into `argv`. After a failure they hold what came before the fault. */
int options_parse(struct options *options, int argc, char **argv, struct err *err);

#endif
