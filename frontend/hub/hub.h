/* From a model's name to its files: finding them on this machine, or downloading them.
 * These calls block, and print nothing but notes through log_note. */
#ifndef NTX_FRONTEND_HUB_HUB_H
#define NTX_FRONTEND_HUB_HUB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"

#define HF_PREFIX "hf:"
#define HUB_DEFAULT_MODEL "hf:HuggingFaceTB/SmolLM2-360M-Instruct"

/* Called often during slow work, and at least once a second while waiting. A step, such as
 * "downloading x.gguf", ends with done_bytes == total_bytes. While there is nothing to show,
 * total_bytes is 0. Returning false cancels the work, which then fails with ECANCELED. */
typedef bool hub_progress_fn(void *context, const char *label, uint64_t done_bytes,
                             uint64_t total_bytes);

/* A model's files in order: one, or every shard of a split model. The paths are absolute. */
struct hub_files {
    char **paths;
    size_t count;
    char *manifest; /* Ollama's, if the model is from there; else NULL */
    bool are_stubs; /* they hold only headers (stub.h), and hub_files_fini deletes them */
};

struct hub_options {
    bool offline;              /* never use the network */
    hub_progress_fn *progress; /* may be NULL */
    void *context;
    bool is_for_root;   /* a path that we may not read is taken on trust */
    bool completes;     /* a model that is here gets its MTP companion, as a new one does */
    bool accepts_stubs; /* in place of a model that is not here */
    /* May be NULL. Sees the stubs before a large download, and prevents it by failing. */
    int (*vet)(const struct hub_files *stubs, struct err *err);
};

/* `name` is a path, a part of a listed name (match.h), "ollama:NAME[:TAG]" or
 * "hf:ORG/REPO[:QUANT]". Only the last may download, and only if no cache holds the model. After a
 * failure `files` is empty. */
int hub_resolve(const char *name, const struct hub_options *options, struct hub_files *files,
                struct err *err);
void hub_files_fini(struct hub_files *files);

bool hub_has_prefix(const char *name, const char *prefix);

/* A name with a prefix, a file that exists and what starts like a path all mean just themselves. */
bool hub_may_be_part(const char *name);

/* Names and paths come from the disk, so they may hold any byte. */
struct hub_model {
    char *name;          /* hub_resolve takes this to the same files */
    char *path;          /* of the first shard */
    uint64_t size_bytes; /* of all shards */
};

struct hub_models {
    struct hub_model *items;
    size_t count;
};

/* The whole models in every cache, sorted by name. What cannot be read is left out. */
void hub_list(struct hub_models *models);
void hub_models_fini(struct hub_models *models);

#endif
