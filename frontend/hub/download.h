/* Brings one file into the cache's work folder, continuing from whatever is there. */
#ifndef NTX_FRONTEND_HUB_DOWNLOAD_H
#define NTX_FRONTEND_HUB_DOWNLOAD_H

#include "frontend/hub/cache.h"
#include "frontend/hub/remote.h"

/* Where the file goes. Nothing there is trusted until download_file has succeeded in this process.
 * The caller frees the path. */
char *download_path(const struct cache *cache, const struct remote_file *file);

uint64_t download_missing_bytes(const struct cache *cache, const struct remote_file *file);

/* Checks the size, and the SHA-256 if the server lists one. Errors name the file. */
int download_file(const struct remote *remote, const struct cache *cache,
                  const struct remote_file *file, struct err *err);

#endif
