#include "frontend/launcher/library.h"

#include <unistd.h>

#include "frontend/cli/output.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/signals.h"

int library_serve(struct daemons *daemons, const struct options *options, struct err *err) {
    signals_follow(STDIN_FILENO);
    struct hub_files model;
    if (models_resolve(options, options->model, &model, err) < 0) return -1;
    int status = daemons_start(daemons, options, &model, STDERR_FILENO, err);
    hub_files_fini(&model);
    if (status == 0)
        status = output_json(json_pack("{s:s}", "worker", daemons->worker_address), err);
    while (status == 0 && !signals_stop() && daemons_are_running(daemons))
        signals_wait(-1, SIGNALS_NO_DEADLINE);
    return daemons_stop(daemons, status, err);
}
