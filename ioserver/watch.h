/* Hears of writes to open files, through inotify. Their time stamps show a write sooner, but can be
 * put back, as `cp -p` does; and a block device has none. Not safe for threads.
 *
 * Neither shows a write to a block device that is still under way or goes through another node, a
 * store through a mapping whose page is already dirty, or a write by another client of a network
 * file system until the cached attributes expire. */
#ifndef NTX_IOSERVER_WATCH_H
#define NTX_IOSERVER_WATCH_H

#include <stdbool.h>

#include "shared/ipc/io_proto.h"

struct watch {
    int fd;                               /* -1 where inotify is refused: then it hears nothing */
    bool was_written[IO_MAX_SOURCES + 1]; /* by number */
};

void watch_init(struct watch *watch);
void watch_fini(struct watch *watch);

/* Returns the file's number, or 0 if it cannot be watched. */
int watch_add(struct watch *watch, int fd);

/* Whether a write to that file has ended since watch_add. Never blocks. */
bool watch_has_heard(struct watch *watch, int number);

#endif
