/* The Hugging Face models that are on this machine: in ntx's cache, then in those of
 * huggingface_hub, llama.cpp and LM Studio, which are only ever read. */
#ifndef NTX_FRONTEND_HUB_CATALOG_H
#define NTX_FRONTEND_HUB_CATALOG_H

#include "frontend/hub/hub.h"

struct catalog_entry {
    char *repo;          /* "ORG/REPO" */
    char *name;          /* of the first shard, within the repository */
    char *path;          /* of the first shard */
    uint64_t size_bytes; /* of all shards */
};

struct catalog {
    const char *only_repo;
    bool is_unchecked;
    struct catalog_entry *entries; /* whole models only */
    size_t count;
    struct hub_files snapshots; /* huggingface_hub's folders, which may hold safetensors */
};

/* Scans for `repo`, in any letter case, or for every repository if it is NULL. */
void catalog_init(struct catalog *catalog, const char *repo);
/* Reads no header, so an entry may be damaged, and its size is that of its first file alone. */
void catalog_init_unchecked(struct catalog *catalog);
void catalog_fini(struct catalog *catalog);

/* As variant_choose chooses, or NULL. */
const struct catalog_entry *catalog_choose(const struct catalog *catalog, const char *repo,
                                           const char *wanted);

/* Whether `repo` has the form ORG/REPO, and so is safe in a path and in a URL. */
bool catalog_is_repo(const char *repo);

#endif
