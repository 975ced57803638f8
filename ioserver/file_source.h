/* Files and block devices as sources. Direct reads go through io_uring where it is allowed, and
 * all others to a pool of threads. */
#ifndef NTX_IOSERVER_FILE_SOURCE_H
#define NTX_IOSERVER_FILE_SOURCE_H

#include <uv.h>

#include "ioserver/file.h"
#include "ioserver/source.h"

/* The ring and the threads, which all file sources share. */
struct file_readers;

struct file_readers *file_readers_open(uv_loop_t *loop, struct err *err);
void file_readers_close(struct file_readers *readers); /* the loop must run once more */

/* `readers` and `path` must outlive the source. */
struct source *file_source_open(struct file_readers *readers, const char *path,
                                enum file_method method, struct err *err);

#endif
