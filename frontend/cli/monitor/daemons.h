/* The journals of the worker and its ioserver, which the worker lends to any frontend. */
#ifndef NTX_FRONTEND_CLI_MONITOR_DAEMONS_H
#define NTX_FRONTEND_CLI_MONITOR_DAEMONS_H

#include <stdbool.h>

#include "frontend/engine/client.h"
#include "shared/trace/journal.h"

struct daemon_journals {
    struct journal_reader *ioserver, *worker;
};

/* With `wants_detail` the worker times every kernel until `client` has gone. Call
 * daemon_journals_fini even if this fails. */
int daemon_journals_init(struct daemon_journals *journals, struct client *client, bool wants_detail,
                         struct err *err);
void daemon_journals_fini(struct daemon_journals *journals);

#endif
