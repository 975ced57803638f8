/* Files and block devices as sources. Direct reads go through io_uring where it is allowed, and
 * all others to a pool of threads. */
#ifndef NTX_IOSERVER_FILE_SOURCE_H
#define NTX_IOSERVER_FILE_SOURCE_H

#include <stdbool.h>

#include "ioserver/file.h"
#include "ioserver/source.h"

struct file_options {
    char **paths; /* must outlive the sources */
    int n_paths;  /* from 1 to IO_MAX_SOURCES */
    enum file_method method;
    bool must_be_gguf;
};

/* Opens all or none. The sources share a ring and threads, which go when the last is closed. */
int file_sources_open(const struct file_options *options, struct source **sources, struct err *err);

#endif
