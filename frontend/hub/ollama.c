#include "frontend/hub/ollama.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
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
#define LAYER_PREFIX "application/vnd.ollama.image."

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

static bool is_layer(const json_t *layer, const char *kind) {
    const char *type = json_text(layer, "mediaType");
    return strncmp(type, LAYER_PREFIX, strlen(LAYER_PREFIX)) == 0 &&
           strcmp(type + strlen(LAYER_PREFIX), kind) == 0;
}

static char *blob_path(const char *store, const json_t *layer, struct err *err) {
    const char *digest = json_text(layer, "digest");
    if (strncmp(digest, DIGEST_PREFIX, strlen(DIGEST_PREFIX)) == 0 &&
        sha256_is_hex(digest + strlen(DIGEST_PREFIX)))
        return xasprintf("%s/blobs/sha256-%s", store, digest + strlen(DIGEST_PREFIX));
    err_format(err, EINVAL, "its manifest has an invalid digest");
    return NULL;
}

static int add_layer(const char *store, const json_t *layer, struct hub_files *files,
                     struct err *err) {
    if (is_layer(layer, "adapter"))
        return err_set(err, ENOTSUP, "it applies a LoRA adapter, which ntx does not support");
    if (!is_layer(layer, "model")) return 0;
    char *path = blob_path(store, layer, err);
    files_add(files, path);
    struct gguf *gguf = path ? gguf_read_file(path, err) : NULL;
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
    files->manifest = path;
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

void ollama_add_weights(struct hub_files *files) {
    struct hub_files stores = find_stores();
    for (size_t s = 0; s < stores.count; s++) {
        struct hub_files manifests = find_manifests(stores.paths[s]);
        for (size_t i = 0; i < manifests.count; i++) {
            char *path = xasprintf("%s/manifests/%s", stores.paths[s], manifests.paths[i]);
            struct modelfile modelfile;
            if (modelfile_read(&modelfile, path, &(struct err){0}) == 0)
                files_add(files, xstrdup(modelfile.weights_path));
            modelfile_fini(&modelfile);
            free(path);
        }
        hub_files_fini(&manifests);
    }
    hub_files_fini(&stores);
}

/* The Modelfile */

/* Each reads the last layer of its kind, if there is one. */
static int find_blob(const char *store, const json_t *layers, const char *kind, char **path,
                     struct err *err) {
    *path = NULL;
    for (size_t i = json_array_size(layers); i-- > 0;)
        if (is_layer(json_array_get(layers, i), kind))
            return (*path = blob_path(store, json_array_get(layers, i), err)) ? 0 : -1;
    return 0;
}

static int read_text_layer(const char *store, const json_t *layers, const char *kind, char **text,
                           struct err *err) {
    char *path;
    int status = find_blob(store, layers, kind, &path, err);
    if (path && !(*text = read_text(path, err))) status = err_wrap(err, "%s", path);
    free(path);
    return status;
}

static int read_json_layer(const char *store, const json_t *layers, const char *kind, json_t **json,
                           struct err *err) {
    char *path;
    int status = find_blob(store, layers, kind, &path, err);
    if (path && !(*json = read_json(path, err))) status = err_wrap(err, "%s", path);
    free(path);
    return status;
}

static int read_layers(struct modelfile *m, const char *store, const json_t *layers,
                       struct err *err) {
    for (size_t i = 0; !m->weights_path && i < json_array_size(layers); i++)
        if (is_layer(json_array_get(layers, i), "model"))
            m->weights_path = blob_path(store, json_array_get(layers, i), err);
    if (!m->weights_path) return err_set(err, EINVAL, "the manifest of %s has no weights", m->name);
    if (read_text_layer(store, layers, "system", &m->system, err) < 0 ||
        read_text_layer(store, layers, "template", &m->template, err) < 0 ||
        read_json_layer(store, layers, "params", &m->parameters, err) < 0)
        return -1;
    return read_json_layer(store, layers, "messages", &m->messages, err);
}

/* Cuts STORE/manifests/HOST/NAMESPACE/NAME/TAG after STORE, and returns HOST and on, or NULL. */
static const char *cut_after_store(char *path) {
    char *slash = path + strlen(path), *below = NULL;
    for (int i = 0; i <= MANIFEST_DEPTH && slash; i++) {
        below = slash + 1;
        slash = memrchr(path, '/', (size_t)(slash - path));
    }
    if (slash) *slash = '\0';
    return slash ? below : NULL;
}

int modelfile_read(struct modelfile *modelfile, const char *manifest, struct err *err) {
    *modelfile = (struct modelfile){0};
    char store[PATH_MAX] = "";
    if (strcmp(path_base(manifest), OLLAMA_MANIFEST_LINK) != 0 ||
        readlink(manifest, store, sizeof store - 1) < 0)
        snprintf(store, sizeof store, "%s", manifest);
    json_t *json = read_json(store, err);
    if (!json) return err_wrap(err, "%s", store);
    const char *below = cut_after_store(store);
    if (below) modelfile->name = name_of_manifest(below);
    int status = below ? read_layers(modelfile, store, json_object_get(json, "layers"), err)
                       : err_set(err, EINVAL, "%s is not in a store of Ollama's", manifest);
    json_decref(json);
    return status;
}

void modelfile_fini(struct modelfile *modelfile) {
    free(modelfile->name);
    free(modelfile->weights_path);
    free(modelfile->system);
    free(modelfile->template);
    json_decref(modelfile->parameters);
    json_decref(modelfile->messages);
}
