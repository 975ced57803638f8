#include <errno.h>

#include "frontend/commands/commands.h"

int command_serve(struct session *session, const struct options *options, struct err *err) {
    (void)session, (void)options;
    return err_set(err, ENOSYS, "`serve` is not implemented");
}
