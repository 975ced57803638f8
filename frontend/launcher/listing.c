#include "frontend/launcher/listing.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "frontend/hub/files.h"
#include "frontend/hub/ollama.h"
#include "frontend/hub/shards.h"
#include "frontend/hub/variant.h"
#include "frontend/launcher/daemons.h"
#include "shared/ipc/launch_proto.h"
#include "shared/model/gguf.h"
#include "shared/util.h"

/* 0 if the header does not say. */
static uint32_t trained_context(const char *path) {
    struct err ignored; /* the worker tells of faults, if it is ever started */
    struct gguf *header = gguf_read_file(path, &ignored);
    struct gguf_str family;
    uint32_t n_tokens = 0;
    if (header && gguf_get_str(header, "general.architecture", &family, &ignored) > 0) {
        char *key = xasprintf("%.*s.context_length", (int)min_u64(family.size, 64), family.data);
        gguf_get_u32(header, key, &n_tokens, &ignored);
        free(key);
    }
    gguf_free(header);
    return n_tokens;
}

static uint32_t context_of(const struct options *options, const struct hub_files *files) {
    int64_t wanted = integer_or(options->ctx_size, daemons_modelfile_context(files->manifest));
    int64_t shared = integer_or(options->kv_size, 0);
    if (wanted) return (uint32_t)wanted;
    return (uint32_t)min_u64(min_u64(trained_context(files->paths[0]), WORK_MAX_CTX),
                             shared ? (uint64_t)shared : UINT64_MAX);
}

/* One that is damaged is listed too, so that a request for it is told what is wrong. */
static void send_model(const struct options *options, const char *name, const char *source,
                       int socket) {
    struct launch_model model = {0};
    struct hub_files files;
    struct err err;
    snprintf(model.name, sizeof model.name, "%s", name);
    snprintf(model.source, sizeof model.source, "%s", source);
    if (hub_resolve(source, &(struct hub_options){.offline = true}, &files, &err) == 0) {
        snprintf(model.path, sizeof model.path, "%s", files.paths[0]);
        snprintf(model.manifest, sizeof model.manifest, "%s", files.manifest ? files.manifest : "");
        for (size_t i = 0; i < files.count; i++) model.size_bytes += path_size(files.paths[i]);
        model.ctx_size = context_of(options, &files);
    } else {
        err_format(&model.fault, EINVAL, "%s", err.text);
    }
    send(socket, &model, sizeof model, MSG_NOSIGNAL);
    hub_files_fini(&files);
}

/* `file` is its path within the folder. Its name lacks the ending, and a shard's number. */
static void send_file(const struct options *options, const char *folder, const char *file,
                      int socket) {
    if (!variant_is_model(file)) return;
    const char *number = shards_parse_name(file).pattern;
    size_t size = number ? (size_t)(number - file) : strlen(file) - strlen(".gguf");
    char *name = xasprintf("%.*s", (int)size, file), *path = xasprintf("%s/%s", folder, file);
    if (size && path_is_file(path)) send_model(options, name, path, socket);
    free(path);
    free(name);
}

/* Split models often have a folder each, so it looks one level down. */
static void send_folder(const struct options *options, const char *folder, int socket) {
    struct hub_files names = files_in(folder);
    for (size_t i = 0; i < names.count; i++) {
        send_file(options, folder, names.paths[i], socket);
        char *path = xasprintf("%s/%s", folder, names.paths[i]);
        struct hub_files below = files_in(path);
        for (size_t k = 0; k < below.count; k++) {
            char *file = xasprintf("%s/%s", names.paths[i], below.paths[k]);
            send_file(options, folder, file, socket);
            free(file);
        }
        hub_files_fini(&below);
        free(path);
    }
    hub_files_fini(&names);
}

void listing_send(const struct options *options, int socket) {
    if (is_given(options->models_dir)) {
        char *folder = path_absolute(options->models_dir.text);
        send_folder(options, folder, socket);
        free(folder);
    }
    struct hub_models models;
    hub_list(&models);
    for (const struct hub_model *m = models.items; m < models.items + models.count; m++) {
        /* Only its name leads to a Modelfile, and only its path could never lead to a download. */
        bool is_ollamas = strncmp(m->name, OLLAMA_PREFIX, strlen(OLLAMA_PREFIX)) == 0;
        send_model(options, m->name, is_ollamas ? m->name : m->path, socket);
    }
    hub_models_fini(&models);
    send(socket, &(struct launch_model){0}, sizeof(struct launch_model), MSG_NOSIGNAL);
}
