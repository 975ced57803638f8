/* ntx: finds the model, then starts, watches and stops the three programs that run it. */
#include <unistd.h>

#include "frontend/cli/attach.h"
#include "frontend/cli/help.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/launcher/daemons.h"
#include "frontend/launcher/down.h"
#include "frontend/launcher/frontend.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/signals.h"
#include "frontend/launcher/up.h"

static int run_with_private_daemons(struct options *options, const struct hub_files *model,
                                    struct err *err) {
    struct daemons daemons;
    int status = daemons_start(&daemons, options, model, STDERR_FILENO, err);
    if (status == 0) status = frontend_run(options, NULL, daemons.worker_address, err);
    return daemons_stop(&daemons, status, err);
}

static int run_frontend_command(struct options *options, struct err *err) {
    if (!options->model) return frontend_run(options, NULL, NULL, err);
    struct hub_files model;
    if (models_resolve(options, &model, err) < 0) return -1;
    const char *path = model.paths[0];
    bool needs_daemons = options->command != COMMAND_TOKENIZE && !attach_finds(options, path);
    int status = needs_daemons ? run_with_private_daemons(options, &model, err)
                               : frontend_run(options, path, NULL, err);
    hub_files_fini(&model);
    return status;
}

static int run_command(struct options *options, struct err *err) {
    if (help_is_wanted(options)) return help_print(options, err);
    if (options->command == COMMAND_LIST) return models_list(options, err);

    /* A caller may be waiting for the end of any pipe that we inherited. */
    if (is_given(options->detach)) closefrom(STDERR_FILENO + 1);
    if (signals_init(err) < 0) return -1;
    switch (options->command) {
    case COMMAND_PULL: return models_pull(options, err);
    case COMMAND_UP: return up_run(options, err);
    case COMMAND_DOWN: return down_run(options, err);
    default: return run_frontend_command(options, err);
    }
}

int main(int argc, char **argv) {
    output_init();
    struct options options;
    struct err err;
    int status = options_parse(&options, PROGRAM_LAUNCHER, argc, argv, &err);
    log_init("ntx", options.log_level);
    if (status == 0) status = run_command(&options, &err);
    if (status < 0) outcome_report(&options, &err);
    options_fini(&options);
    return outcome_status(status < 0 ? &err : NULL, signals_stop());
}
