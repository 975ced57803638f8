/* Paths, folders and small files. Every string returned here is the caller's to free. */
#ifndef NTX_FRONTEND_HUB_FILES_H
#define NTX_FRONTEND_HUB_FILES_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/hub/hub.h"

/* Appends `path` and takes it over; NULL is skipped. */
void files_add(struct hub_files *files, char *path);

/* The names in a folder, sorted, without hidden ones; none if it cannot be read. */
struct hub_files files_in(const char *folder);

bool path_has_suffix(const char *path, const char *suffix); /* in any letter case */
const char *path_base(const char *path);                    /* points into `path` */
char *path_absolute(const char *path);                      /* keeps symbolic links */
bool path_is_folder(const char *path);
bool path_is_file(const char *path);
uint64_t path_size(const char *path); /* 0 if it is absent */

/* "$variable/below" as an absolute path, or NULL if the variable is unset or empty. A ~ that no
 * shell has expanded, as in a Dockerfile or a unit, is the home. */
char *path_from_env(const char *variable, const char *below);
char *path_in_user_cache(const char *below); /* under XDG_CACHE_HOME or ~/.cache, or NULL */

bool env_is_true(const char *variable); /* as huggingface_hub reads it */

/* Whether a name from a stranger stays below the folder it is joined to, and is not hidden. */
bool path_is_contained(const char *name);

int make_parent_folders(const char *path, struct err *err);

enum { TEXT_MAX_BYTES = 128 << 20 };

/* A whole regular file with a NUL after it. The errors name no file. */
char *read_text(const char *path, struct err *err);
/* Every number becomes a real, since real files hold integers such as 10^30. */
json_t *read_json(const char *path, struct err *err);

/* The string under `key`, or "" if there is none. */
const char *json_text(const json_t *object, const char *key);
bool json_text_is(const json_t *object, const char *key, const char *text);
/* Whether `json` is a whole number from 0 to `most`, which is at most 2^53. */
bool json_whole(const json_t *json, uint64_t most, uint64_t *value);
/* The value under `key`, or NULL if it is absent or null. */
json_t *json_given(const json_t *object, const char *key);

#endif
