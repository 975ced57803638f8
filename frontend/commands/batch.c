#include <errno.h>

#include "frontend/commands/commands.h"

int command_batch(struct session *session, const struct options *options, struct err *err) {
    (void)session, (void)options;
    return err_set(err, ENOSYS, "`batch` is not implemented");
}
