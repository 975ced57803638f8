#include "frontend/server/models/status_socket.h"

#include <dirent.h>
#include <fnmatch.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "frontend/text/field.h"
#include "shared/ipc/daemon.h"
#include "shared/ipc/socket.h"
#include "shared/ipc/trust.h"
#include "shared/log.h"
#include "shared/util.h"

enum { MAX_REPLY_BYTES = 64 << 10, PATIENCE_MS = 30000 };

struct status_socket {
    uv_poll_t listener;
    const struct registry *registry;
    const char *url;
    char *path;
    int fd;
};

/* A leading '@' would make it an abstract address. */
static char *path_in(const char *run_dir, const char *name) {
    return xasprintf("%s%s/%s", run_dir[0] == '@' ? "./" : "", run_dir, name);
}

static json_t *describe(const struct status_socket *socket) {
    const struct model_list *list = &socket->registry->list;
    const struct model_entry *latest = registry_latest(socket->registry);
    json_t *loaded = json_array();
    FOR_EACH_MODEL(entry, list) {
        if (!entry->is_loaded) continue;
        json_array_insert_new(loaded, entry == latest ? 0 : json_array_size(loaded),
                              json_pack("{s:s,s:s}", "name", entry->listed.name, "worker",
                                        entry->instance->started.worker));
    }
    return json_pack("{s:s+,s:i,s:o}", "base_url", socket->url, "/v1", "n_models",
                     (int)model_list_count(list), "loaded", loaded);
}

static void on_connection(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    const struct status_socket *socket = handle->data;
    int peer = accept4(socket->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (peer < 0) return;
    struct buffer text = {0};
    field_write(&text, describe(socket));
    if (trust_client(&(struct trust_guests){(uid_t)-1, (gid_t)-1}, peer))
        send(peer, text.data, text.size, MSG_NOSIGNAL);
    buffer_fini(&text);
    close(peer);
}

struct status_socket *status_socket_open(const struct registry *registry, const char *run_dir,
                                         const char *url, struct err *err) {
    if (daemon_make_run_dir(run_dir, err) < 0) return NULL;
    char *name = xasprintf("serve-%d.sock", getpid());
    struct status_socket *socket = xcalloc(1, sizeof *socket);
    *socket = (struct status_socket){.registry = registry, url, path_in(run_dir, name)};
    free(name);
    socket->fd = socket_listen_alone(socket->path, err);
    int status =
        socket->fd < 0 ? 0 : uv_poll_init(registry->host.loop, &socket->listener, socket->fd);
    if (socket->fd >= 0 && status == 0) {
        socket->listener.data = socket;
        uv_poll_start(&socket->listener, UV_READABLE, on_connection);
        return socket;
    }
    if (status < 0) {
        err_format(err, -status, "cannot watch %s: %s", socket->path, strerror(-status));
        close(socket->fd);
    }
    free(socket->path);
    free(socket);
    return NULL;
}

static void on_closed(uv_handle_t *handle) {
    free(handle->data);
}

void status_socket_close(struct status_socket *socket) {
    if (!socket) return;
    uv_close((uv_handle_t *)&socket->listener, on_closed);
    unlink(socket->path);
    close(socket->fd);
    free(socket->path);
}

/* Or NULL. A server that was killed has left its socket. */
static json_t *ask(const char *path) {
    struct err err;
    int fd = socket_connect(path, &err);
    if (fd < 0) {
        socket_remove_stale(path, &err);
        return NULL;
    }
    char *text = xcalloc(MAX_REPLY_BYTES, 1);
    poll(&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS);
    ssize_t size = recv(fd, text, MAX_REPLY_BYTES, 0);
    json_t *reply = size > 0 ? json_loadb(text, (size_t)size, 0, NULL) : NULL;
    if (!reply) log_note("the server at %s does not answer", path);
    free(text);
    close(fd);
    return reply;
}

json_t *status_socket_ask_all(const char *run_dir) {
    json_t *servers = json_array();
    struct dirent **files = NULL;
    int n_files = scandir(run_dir, &files, NULL, alphasort);
    for (int i = 0; i < n_files; free(files[i++])) {
        if (fnmatch("serve-*.sock", files[i]->d_name, 0) != 0) continue;
        char *path = path_in(run_dir, files[i]->d_name);
        json_t *server = ask(path);
        if (server) json_array_append_new(servers, server);
        free(path);
    }
    free(files);
    return servers;
}
