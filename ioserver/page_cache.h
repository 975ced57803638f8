/* Finds out whether a file can be read without going to its drive. */
#ifndef NTX_IOSERVER_PAGE_CACHE_H
#define NTX_IOSERVER_PAGE_CACHE_H

#include <stdint.h>

/* The share of the file's pages that are cached, from 0 to 1, judged by a few hundred of them. */
double page_cache_share(int fd, uint64_t size_bytes);

#endif
