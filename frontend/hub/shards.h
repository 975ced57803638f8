/* Split models. Their files are named PREFIX-00001-of-00003.EXT, counting from 1, while the
 * split.no inside each counts from 0. */
#ifndef NTX_FRONTEND_HUB_SHARDS_H
#define NTX_FRONTEND_HUB_SHARDS_H

#include "frontend/hub/hub.h"

struct shard_name {
    unsigned number, count; /* both 1 for a name without the pattern */
    const char *pattern;    /* the dash that starts it, or NULL */
};

struct shard_name shards_parse_name(const char *path);

/* The name of shard `number` of the model that `path` belongs to. The caller frees it. */
char *shards_sibling(const char *path, unsigned number);

/* From any file of a model to all of them, each with its header checked. */
int shards_find(const char *path, struct hub_files *files, struct err *err);

/* The same from the name alone. */
void shards_name(const char *path, struct hub_files *files);

#endif
