#include "frontend/cli/attach.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "frontend/cli/outcome.h"
#include "frontend/cli/table.h"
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

/* As the ioserver names it. */
static bool is_drive(const char *source_name, const struct options *options) {
    const char *address = options->nvme.text;
    bool has_domain = strchr(address, ':') != strrchr(address, ':');
    char *name = xasprintf("nvme:%s%s@%" PRId64, has_domain ? "" : "0000:", address,
                           integer_or(options->nvme_lba, 0));
    bool is_same = strcasecmp(name, source_name) == 0;
    free(name);
    return is_same;
}

/* By the file where we can see it, so that any link to it, or name for it, attaches. */
static bool has_loaded(const struct client *client, const struct options *options,
                       const char *path) {
    const struct work_model *model = client_model(client);
    if (is_given(options->nvme)) return is_drive(model->source_name, options);
    struct stat file;
    if (stat(path, &file) < 0) return errno == EACCES && strcmp(path, model->source_name) == 0;
    return file.st_dev == model->source_device && file.st_ino == model->source_inode;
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
    if (options->model || options->command == COMMAND_STATUS || options->command == COMMAND_TOP ||
        options->command == COMMAND_REPLAN)
        err_format(err, ENOENT, "no daemons are up in %s; `ntx up MODEL` starts them",
                   options->run_dir);
    else
        err_format(err, OUTCOME_USAGE,
                   "no model: give one, as in `ntx %s MODEL`, or load one with `ntx up MODEL`; "
                   "`ntx list` shows those that are here (no daemons are up in %s)",
                   command_specs[options->command].name, options->run_dir);
}

static int check_fit(const struct options *options, const struct client *client, struct err *err) {
    const char *drive = options->nvme.text, *wanted = drive ? drive : options->model;
    if (wanted && !has_loaded(client, options, wanted))
        return err_set(err, EEXIST, "the model that is up is %s, not %s",
                       client_model(client)->source_name, wanted);
    if (wanted && !drive && check_unchanged(client, wanted, err) < 0) return -1;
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
    bool is_up = client && has_loaded(client, options, path);
    client_free(client);
    return is_up;
}

static bool is_same_header(const struct gguf *a, const struct gguf *b) {
    size_t a_bytes, b_bytes;
    const void *a_data = gguf_header(a, &a_bytes), *b_data = gguf_header(b, &b_bytes);
    return a_bytes == b_bytes && memcmp(a_data, b_data, a_bytes) == 0;
}

int attach_check_drive(const struct options *options, const struct client *client, const char *path,
                       struct err *err) {
    if (!is_given(options->nvme) || !path) return 0;
    struct gguf *file = gguf_read_file(path, err);
    struct gguf *drive = file ? client_read_header(client, err) : NULL;
    int status = drive ? 0 : -1;
    if (drive && !is_same_header(file, drive))
        status = err_set(err, EINVAL, "%s holds another model than %s: their headers differ",
                         client_model(client)->source_name, path);
    gguf_free(drive);
    gguf_free(file);
    return status;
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
