/* Deleting a model from ntx's own cache. */
#ifndef NTX_FRONTEND_HUB_REMOVE_H
#define NTX_FRONTEND_HUB_REMOVE_H

#include "frontend/hub/hub.h"

struct removal {
    struct hub_files files; /* its shards, and its companion if no other model has that */
    uint64_t freed_bytes;   /* a file with another hard link frees nothing */
};

/* `name` is as for hub_resolve, but must leave no choice. Nothing is deleted if the model lies
 * outside the cache, or if another listed model needs one of its files, as through a symbolic link.
 *
 * A repository's unfinished downloads go if an hf: name fits no model, or has no QUANT. So removing
 * one variant to make room for another does not lose what has come of that.
 *
 * The caller ends `removal->files` either way. */
int remove_model(const char *name, const struct hub_options *options, struct removal *removal,
                 struct err *err);

#endif
