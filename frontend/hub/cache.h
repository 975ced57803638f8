/* ntx's own cache. Its layout is a stored format, whose version is the first folder's name:
 *
 *     v1/models/ORG/REPO/FILE       whole, checked files, which appear only by rename
 *     v1/models/ORG/REPO/.default   the FILE that hf:ORG/REPO means without a QUANT
 *     v1/work/ORG/REPO/             a lock, and what its holder has not finished
 */
#ifndef NTX_FRONTEND_HUB_CACHE_H
#define NTX_FRONTEND_HUB_CACHE_H

#include "frontend/hub/hub.h"

/* One repository's part of the cache, locked against other pulls until it is closed. */
struct cache {
    char *models, *work; /* folders */
    int lock_fd;
};

/* The folder of ORG folders, or NULL if the environment names no home. The caller frees it. */
char *cache_models_folder(void);

/* Waits for the lock. After a failure there is nothing to close. */
int cache_open(struct cache *cache, const char *repo, const struct hub_options *options,
               struct err *err);
void cache_close(struct cache *cache);

int cache_check_space(const struct cache *cache, uint64_t needed_bytes, struct err *err);

/* Moves a finished file from the work folder to its name, once its bytes are on the disk. */
int cache_publish(const struct cache *cache, const char *finished, const char *name,
                  struct err *err);

/* The paths of the repository's unfinished downloads. Only the lock's holder may touch them. */
struct hub_files cache_list_unfinished(const char *repo);

/* Remembering is best effort: without it, the server is asked again. The caller frees the name. */
void cache_set_default(const struct cache *cache, const char *name);
char *cache_get_default(const char *repo);
void cache_forget_default(const struct cache *cache, const char *name); /* if it is `name` */

#endif
