/* Making and connecting a handle, its errors, and cancelling. */
#include "frontend/libntx/handle.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "frontend/engine/modelfile.h"
#include "frontend/hub/ollama.h"
#include "shared/ipc/daemon.h"
#include "shared/log.h"
#include "shared/util.h"

/* The modules that we share with the programs make notes, but never log errors. */
__attribute__((constructor)) static void silence_notes(void) {
    log_init("libntx", LOG_QUIET);
}

const char *ntx_version(void) {
    return PACKAGE_VERSION;
}

/* Errors */

int handle_blame_input(struct err *err) {
    if (err->code == EINVAL || err->code == EILSEQ) err->code = HANDLE_CODE(NTX_ERROR_INVALID);
    if (err->code == E2BIG || err->code == EFBIG) err->code = HANDLE_CODE(NTX_ERROR_TOO_LONG);
    return -1;
}

int handle_check_connected(const struct ntx *ntx, struct err *err) {
    return ntx->model ? 0 : handle_refuse(err, "call ntx_connect or ntx_start first");
}

int handle_check_tokens(const struct ntx *ntx, const int32_t *tokens, size_t n_tokens,
                        struct err *err) {
    if (!tokens && n_tokens) return handle_refuse(err, "the tokens are NULL");
    size_t n_vocab = ntx_vocabulary_size(ntx);
    for (size_t i = 0; i < n_tokens; i++)
        if ((uint32_t)tokens[i] >= n_vocab)
            return handle_refuse(err, "token %zu is %d, but the model's are 0 to %zu", i, tokens[i],
                                 n_vocab - 1);
    return 0;
}

int handle_cancelled(struct err *err) {
    return err_set(err, HANDLE_CODE(NTX_ERROR_CANCELLED), "cancelled");
}

int handle_finish(struct ntx *ntx, int status) {
    int code = ntx->failure.code;
    if (status == 0) {
        ntx->failure.text[0] = '\0';
        return NTX_OK;
    }
    if (code > HANDLE_CODES) return code - HANDLE_CODES;
    return code == EPIPE || code == EPROTO ? NTX_ERROR_LOST : NTX_ERROR_FAILED;
}

const char *ntx_error_message(const struct ntx *ntx) {
    return ntx->failure.text;
}

/* Waiting and cancelling */

void ntx_cancel(struct ntx *ntx) {
    int code = errno;
    ntx->is_cancelled = true;
    eventfd_write(ntx->wake_fd, 1);
    errno = code;
}

void handle_arm(struct ntx *ntx) {
    ntx->is_cancelled = false;
}

/* Returns when `fd` is readable. The flag decides; a wake-up may be left from an earlier cancel. */
static int await_readable(void *context, int fd, struct err *err) {
    struct ntx *ntx = context;
    while (!ntx->is_cancelled) {
        struct pollfd fds[] = {{fd, POLLIN, 0}, {ntx->wake_fd, POLLIN, 0}};
        if (poll(fds, ARRAY_SIZE(fds), -1) < 0 && errno != EINTR)
            return err_sys(err, "cannot wait for the daemons");
        if (fds[1].revents)
            eventfd_read(ntx->wake_fd, &(eventfd_t){0});
        else if (fds[0].revents)
            return 0;
    }
    return handle_cancelled(err);
}

static int await_worker(void *context, struct err *err) {
    struct ntx *ntx = context;
    if (await_readable(ntx, client_poll_fd(ntx->client), err) < 0) return -1;
    return client_dispatch(ntx->client, err);
}

/* Connecting */

static int connect_to(struct ntx *ntx, const char *address, struct err *err) {
    ntx->client = client_connect(address, err);
    if (!ntx->client || client_check_routing(ntx->client, err) < 0) return -1;
    client_set_waiter(ntx->client, await_worker, ntx);
    ntx->model = model_open(ntx->client, NULL, err);
    return ntx->model ? client_await(ntx->client, NULL, err) : -1;
}

static void disconnect(struct ntx *ntx) {
    model_free(ntx->model);
    client_free(ntx->client);
    keeper_stop(&ntx->keeper);
    ntx->model = NULL;
    ntx->client = NULL;
}

static int begin_connecting(struct ntx *ntx, struct err *err) {
    if (ntx->model) return handle_refuse(err, "this handle is already connected");
    handle_arm(ntx);
    return 0;
}

static int finish_connecting(struct ntx *ntx, int status) {
    if (status < 0) disconnect(ntx);
    return handle_finish(ntx, status);
}

int ntx_connect(struct ntx *ntx, const char *run_dir) {
    struct err *err = &ntx->failure;
    if (begin_connecting(ntx, err) < 0) return handle_finish(ntx, -1);
    char *dir = run_dir && *run_dir ? xstrdup(run_dir) : daemon_default_run_dir();
    char *address = xasprintf("%s%s/" DAEMON_GPUWORKER_SOCKET, dir[0] == '/' ? "" : "./", dir);
    int status = connect_to(ntx, address, err);
    if (status < 0 && !ntx->client && (err->code == ENOENT || err->code == ECONNREFUSED))
        err_format(err, HANDLE_CODE(NTX_ERROR_NOT_UP),
                   "no daemons are up in %s; `ntx up -m MODEL` starts them", dir);
    char *manifest = xasprintf("%s/" OLLAMA_MANIFEST_LINK, dir);
    if (status == 0) status = model_apply_modelfile(ntx->model, manifest, err);
    free(manifest);
    free(address);
    free(dir);
    return finish_connecting(ntx, status);
}

static int apply_modelfile(struct ntx *ntx, const char *name, struct err *err) {
    if (strncmp(name, OLLAMA_PREFIX, strlen(OLLAMA_PREFIX)) != 0) return 0;
    struct hub_files files;
    int status = ollama_find(name + strlen(OLLAMA_PREFIX), &files, err);
    if (status == 0) status = model_apply_modelfile(ntx->model, files.manifest, err);
    hub_files_fini(&files);
    return status;
}

int ntx_start(struct ntx *ntx, const char *model, const char *const *options) {
    struct err *err = &ntx->failure;
    if (!model && !options) return handle_finish(ntx, handle_refuse(err, "the model is NULL"));
    if (begin_connecting(ntx, err) < 0) return handle_finish(ntx, -1);
    char *address = NULL;
    if (keeper_start(&ntx->keeper, model, options, err) == 0)
        address = keeper_read_address(&ntx->keeper, await_readable, ntx, err);
    if (!address && err->code == EINVAL) handle_blame_input(err);
    int status = address ? connect_to(ntx, address, err) : -1;
    if (status == 0 && model) status = apply_modelfile(ntx, model, err);
    free(address);
    return finish_connecting(ntx, status);
}

size_t ntx_context_size(const struct ntx *ntx) {
    return ntx->model ? ntx->model->ctx_size : 0;
}

size_t ntx_vocabulary_size(const struct ntx *ntx) {
    return ntx->model ? ntx->model->n_vocab : 0;
}

/* The handle */

struct ntx *ntx_new(void) {
    struct ntx *ntx = calloc(1, sizeof *ntx);
    if (!ntx) return NULL;
    ntx->result.text = "";
    ntx->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (ntx->wake_fd >= 0) return ntx;
    free(ntx);
    return NULL;
}

void ntx_free(struct ntx *ntx) {
    if (!ntx) return;
    disconnect(ntx);
    tokens_fini(&ntx->tokens);
    buffer_fini(&ntx->spelling);
    buffer_fini(&ntx->answer);
    close(ntx->wake_fd);
    free(ntx);
}
