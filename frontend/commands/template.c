#include <errno.h>

#include "frontend/commands/commands.h"

int command_template(struct session *session, const struct options *options, struct err *err) {
    (void)session, (void)options;
    return err_set(err, ENOSYS, "`template` is not implemented");
}
