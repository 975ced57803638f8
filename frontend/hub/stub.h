/* Stand-ins for a model's files: sparse files of the right size that hold only the header. They are
 * enough to check or plan a model before it is downloaded. */
#ifndef NTX_FRONTEND_HUB_STUB_H
#define NTX_FRONTEND_HUB_STUB_H

#include "frontend/hub/cache.h"
#include "frontend/hub/remote.h"

/* Each makes one in the cache's work folder and adds it to `stubs`, even if it then fails. */
int stub_fetch(const struct remote *remote, const struct cache *cache,
               const struct remote_file *file, struct hub_files *stubs, struct err *err);
int stub_write(const struct cache *cache, const char *name, const void *header, size_t header_bytes,
               uint64_t file_bytes, struct hub_files *stubs, struct err *err);

#endif
