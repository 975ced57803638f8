#include "frontend/hub/ollama.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "frontend/hub/files.h"
#include "frontend/hub/sha256.h"
#include "shared/model/gguf.h"
#include "shared/util.h"

#define DEFAULT_HOST "registry.ollama.ai/"
#define DEFAULT_NAMESPACE "library/"
#define DIGEST_PREFIX "sha256:"

enum { MANIFEST_DEPTH = 4 };

static struct hub_files find_stores(void) {
    struct hub_files stores = {0};
    files_add(&stores, path_from_env("OLLAMA_MODELS", ""));
    if (stores.count > 0) return stores;
    files_add(&stores, path_from_env("HOME", ".ollama/models"));
    files_add(&stores, xstrdup("/usr/share/ollama/.ollama/models"));
    files_add(&stores, xstrdup("/var/lib/ollama/.ollama/models"));
    return stores;
}

/* Every HOST/NAMESPACE/NAME/TAG in a store. */
static struct hub_files find_manifests(const char *store) {
    struct hub_files level = {0};
    files_add(&level, xstrdup(""));
    for (int depth = 0; depth < MANIFEST_DEPTH; depth++) {
        struct hub_files below = {0};
        for (size_t i = 0; i < level.count; i++) {
            char *folder = xasprintf("%s/manifests/%s", store, level.paths[i]);
            struct hub_files names = files_in(folder);
            for (size_t n = 0; n < names.count; n++)
                files_add(&below,
                          xasprintf("%s%s%s", level.paths[i], depth ? "/" : "", names.paths[n]));
            hub_files_fini(&names);
            free(folder);
        }
        hub_files_fini(&level);
        level = below;
    }
    return level;
}

static char *manifest_of_name(const char *name) {
    const char *slash = strchr(name, '/'), *colon = strchr(path_base(name), ':');
    const char *defaults = !slash                   ? DEFAULT_HOST DEFAULT_NAMESPACE
                           : strchr(slash + 1, '/') ? ""
                                                    : DEFAULT_HOST;
    int size = (int)(colon ? (size_t)(colon - name) : strlen(name));
    return xasprintf("%s%.*s/%s", defaults, size, name, colon ? colon + 1 : "latest");
}

static char *name_of_manifest(const char *manifest) {
    if (strncmp(manifest, DEFAULT_HOST DEFAULT_NAMESPACE, strlen(DEFAULT_HOST DEFAULT_NAMESPACE)) ==
        0)
        manifest += strlen(DEFAULT_HOST DEFAULT_NAMESPACE);
    else if (strncmp(manifest, DEFAULT_HOST, strlen(DEFAULT_HOST)) == 0)
        manifest += strlen(DEFAULT_HOST);
    const char *tag = path_base(manifest);
    return xasprintf("%.*s:%s", (int)(tag - 1 - manifest), manifest, tag);
}

static int add_layer(const char *store, const json_t *layer, struct hub_files *files,
                     struct err *err) {
    if (json_text_is(layer, "mediaType", "application/vnd.ollama.image.adapter"))
        return err_set(err, ENOTSUP, "it applies a LoRA adapter, which ntx does not support");
    if (!json_text_is(layer, "mediaType", "application/vnd.ollama.image.model")) return 0;
    const char *digest = json_text(layer, "digest");
    if (strncmp(digest, DIGEST_PREFIX, strlen(DIGEST_PREFIX)) != 0 ||
        !sha256_is_hex(digest + strlen(DIGEST_PREFIX)))
        return err_set(err, EINVAL, "its manifest has an invalid digest");
    files_add(files, xasprintf("%s/blobs/sha256-%s", store, digest + strlen(DIGEST_PREFIX)));
    struct gguf *gguf = gguf_read_file(files->paths[files->count - 1], err);
    if (!gguf) return -1;
    gguf_free(gguf);
    return 0;
}

static int read_manifest(const char *store, const char *manifest, struct hub_files *files,
                         struct err *err) {
    char *path = xasprintf("%s/manifests/%s", store, manifest);
    json_t *json = read_json(path, err), *layers = json_object_get(json, "layers");
    int result = json ? 0 : err_wrap(err, "%s", path);
    for (size_t i = 0; result == 0 && i < json_array_size(layers); i++)
        result = add_layer(store, json_array_get(layers, i), files, err);
    if (result == 0 && files->count == 0)
        result = err_set(err, ENOENT, "it has no GGUF file on this machine");
    json_decref(json);
    free(path);
    return result;
}

/* Returns 1 if the store has it, 0 if not, or -1. Ollama ignores letter case in names. */
static int find_in_store(const char *store, const char *wanted, struct hub_files *files,
                         struct err *err) {
    struct hub_files manifests = find_manifests(store);
    int found = 0;
    for (size_t i = 0; found == 0 && i < manifests.count; i++)
        if (strcasecmp(manifests.paths[i], wanted) == 0)
            found = read_manifest(store, manifests.paths[i], files, err) < 0 ? -1 : 1;
    hub_files_fini(&manifests);
    return found;
}

static int explain_absence(const char *name, const struct hub_files *stores, struct err *err) {
    for (size_t i = 0; i < stores->count; i++)
        if (access(stores->paths[i], R_OK | X_OK) < 0 && errno == EACCES)
            return err_set(err, EACCES,
                           "%s may hold it, but cannot be read; join the group 'ollama'",
                           stores->paths[i]);
    return err_set(err, ENOENT,
                   "not on this machine; 'ntx list' shows what is, 'ollama pull %s' fetches it, "
                   "and OLLAMA_MODELS names another store",
                   name);
}

int ollama_find(const char *name, struct hub_files *files, struct err *err) {
    *files = (struct hub_files){0};
    struct hub_files stores = find_stores();
    char *wanted = manifest_of_name(name);
    int found = 0;
    for (size_t i = 0; found == 0 && i < stores.count; i++)
        found = find_in_store(stores.paths[i], wanted, files, err);
    if (found == 0) found = explain_absence(name, &stores, err);
    if (found < 0) hub_files_fini(files);
    free(wanted);
    hub_files_fini(&stores);
    return found < 0 ? -1 : 0;
}

struct hub_files ollama_names(void) {
    struct hub_files names = {0}, stores = find_stores();
    for (size_t s = 0; s < stores.count; s++) {
        struct hub_files manifests = find_manifests(stores.paths[s]);
        for (size_t i = 0; i < manifests.count; i++)
            files_add(&names, name_of_manifest(manifests.paths[i]));
        hub_files_fini(&manifests);
    }
    hub_files_fini(&stores);
    return names;
}
