#include "frontend/launcher/library.h"

#include <unistd.h>

#include "frontend/cli/attach.h"
#include "frontend/cli/output.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/signals.h"

/* What a frontend would do. */
static int check_drive(const struct daemons *daemons, const struct options *options,
                       const char *path, struct err *err) {
    struct client *client = client_connect(daemons->worker_address, err);
    int status = client ? attach_check_drive(options, client, path, err) : -1;
    client_free(client);
    return status;
}

int library_serve(struct daemons *daemons, const struct options *options, struct err *err) {
    signals_follow(STDIN_FILENO);
    struct hub_files model;
    if (models_resolve(options, options->model, &model, err) < 0) return -1;
    int status = daemons_start(daemons, options, &model, STDERR_FILENO, err);
    if (status == 0) status = check_drive(daemons, options, models_first_file(&model), err);
    hub_files_fini(&model);
    if (status == 0)
        status = output_json(json_pack("{s:s}", "worker", daemons->worker_address), err);
    while (status == 0 && !signals_stop() && daemons_are_running(daemons))
        signals_wait(-1, SIGNALS_NO_DEADLINE);
    return daemons_stop(daemons, status, err);
}
