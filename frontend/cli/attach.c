#include "frontend/cli/attach.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "frontend/cli/outcome.h"
#include "shared/ipc/daemon.h"
#include "shared/util.h"

char *attach_address(const struct options *options, const char *name) {
    /* A leading '@' would make it an abstract address. */
    return xasprintf("%s%s/%s", options->run_dir[0] == '@' ? "./" : "", options->run_dir, name);
}

bool attach_is_absent(const struct err *err) {
    return err->code == ENOENT || err->code == ECONNREFUSED;
}

static struct client *connect_up(const struct options *options, struct err *err) {
    char *address = attach_address(options, DAEMON_GPUWORKER_SOCKET);
    struct client *client = client_connect(address, err);
    free(address);
    return client;
}

/* By the file and not its name, so that any link to it, or name for it, attaches. */
static bool has_loaded(const struct client *client, const char *path) {
    const struct work_model *model = client_model(client);
    struct stat file;
    return stat(path, &file) == 0 && file.st_dev == model->source_device &&
           file.st_ino == model->source_inode;
}

/* Weights that are resident would go on answering for a file that has been overwritten. */
static int check_unchanged(const struct client *client, const char *path, struct err *err) {
    const struct work_model *model = client_model(client);
    struct stat file;
    if (stat(path, &file) < 0 || !S_ISREG(file.st_mode) ||
        ((uint64_t)file.st_size == model->source_bytes &&
         timespec_ns(file.st_mtim) == model->source_modified_ns))
        return 0;
    return err_set(err, ESTALE,
                   "%s has changed since `ntx up` loaded it; stop that with `ntx down`", path);
}

static void explain_absence(const struct options *options, struct err *err) {
    if (options->model || options->command == COMMAND_STATUS || options->command == COMMAND_REPLAN)
        err_format(err, ENOENT, "no daemons are up in %s; `ntx up -m MODEL` starts them",
                   options->run_dir);
    else
        err_format(err, OUTCOME_USAGE,
                   "no model: give -m MODEL, or load one with `ntx up -m MODEL`"
                   " (no daemons are up in %s)",
                   options->run_dir);
}

static int check_fit(const struct options *options, const struct client *client, struct err *err) {
    if (options->model && !has_loaded(client, options->model))
        return err_set(err, EEXIST, "the model that is up is %s, not %s",
                       client_model(client)->source_name, options->model);
    if (options->model && check_unchanged(client, options->model, err) < 0) return -1;
    if (options->placement)
        return err_set(err, OUTCOME_USAGE,
                       "%s cannot apply, since this command attaches to the "
                       "daemons of `ntx up`: leave it out, change their budgets with `ntx replan`, "
                       "or stop them with `ntx down`",
                       options->placement);
    return 0;
}

struct client *attach(const struct options *options, struct err *err) {
    struct client *client = connect_up(options, err);
    if (!client && attach_is_absent(err)) explain_absence(options, err);
    if (!client || check_fit(options, client, err) == 0) return client;
    client_free(client);
    return NULL;
}

bool attach_finds(const struct options *options, const char *path) {
    struct err err;
    struct client *client = connect_up(options, &err);
    if (!client && !attach_is_absent(&err)) log_debug("not attaching: %s", err.text);
    bool is_up = client && has_loaded(client, path);
    client_free(client);
    return is_up;
}

int attach_check_nothing_up(const struct options *options, struct err *err) {
    struct client *client = connect_up(options, err);
    if (!client) return attach_is_absent(err) ? 0 : -1;
    err_format(err, EEXIST,
               "%s is already up in %s; stop it with `ntx down`, or give another "
               "--run-dir",
               client_model(client)->source_name, options->run_dir);
    client_free(client);
    return -1;
}
