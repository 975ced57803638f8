/* The ioserver's command line. */
#ifndef NTX_IOSERVER_OPTIONS_H
#define NTX_IOSERVER_OPTIONS_H

#include <stdbool.h>

#include "ioserver/file_source.h"
#include "ioserver/nvme/drive_source.h"
#include "shared/err.h"
#include "shared/log.h"

struct options {
    const char *address;      /* NULL: in the default run directory */
    const char *user, *group; /* whom else to admit, or NULL */
    int launcher_fd;          /* or -1 */
    enum log_level log_level;
    bool wants_help, wants_version;
    bool has_drive, has_drive_detail;
    struct drive_options drive;
    struct file_options files; /* there may be none */
};

extern const char options_help[];

/* The options point into `argv`. After a failure they hold what came before the fault. */
int options_parse(struct options *options, int argc, char **argv, struct err *err);

#endif
