/* What the ioserver gives up once its sources are open. The three steps come in this order, and
 * none can be undone. Where the system does not offer one, the ioserver says so and goes on. */
#ifndef NTX_IOSERVER_SANDBOX_H
#define NTX_IOSERVER_SANDBOX_H

#include <stdbool.h>

/* What goes through an io_uring escapes seccomp, so ours, which can only read, must be the last.
 * Call this before uv_loop_init: from 1.45 on, libuv makes one of its own if it can. */
void sandbox_forbid_new_rings(void);

/* Drops every capability but, if it `pins_memory`, CAP_IPC_LOCK, and hides every file but those
 * that regions need. `address` is the socket's, which can still be removed. This binds the calling
 * thread and those that it starts, so there must be no others yet. */
void sandbox_drop_privileges(const char *address, bool pins_memory);

/* Leaves all threads only the system calls that serving takes. The others fail with ENOSYS. */
void sandbox_filter_calls(void);

/* A sanitizer's runtime has to write reports, and to trace the process in search of leaks. Such a
 * build hides no files, and allows more calls. */
bool sandbox_has_sanitizer(void);

#endif
