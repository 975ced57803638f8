/* Giving up root. Under sudo, or with --user, the launcher becomes that user before it looks at a
 * model, a cache or the network. So do its children, but for one that it has reserved (child.h). */
#ifndef NTX_FRONTEND_LAUNCHER_PRIVILEGE_H
#define NTX_FRONTEND_LAUNCHER_PRIVILEGE_H

#include <sys/types.h>

#include "frontend/cli/options.h"
#include "shared/err.h"

/* Whom to become: --user, else the caller of sudo; but `ntx down` becomes the owner of a named run
 * directory. 0 if the launcher stays who it is. */
int privilege_choose_user(const struct options *options, uid_t *user, struct err *err);

/* For good: with the user's groups and home, no capabilities, and no way to gain any. The run
 * directory in `options` becomes that user's. */
int privilege_drop(struct options *options, uid_t user, struct err *err);

#endif
