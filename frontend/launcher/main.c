/* ntx: finds the model, then starts, watches and stops the three programs that run it. */
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "frontend/cli/attach.h"
#include "frontend/cli/doctor/doctor.h"
#include "frontend/cli/help.h"
#include "frontend/cli/limits.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/launcher/daemons.h"
#include "frontend/launcher/down.h"
#include "frontend/launcher/frontend.h"
#include "frontend/launcher/library.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/prefixes.h"
#include "frontend/launcher/show.h"
#include "frontend/launcher/signals.h"
#include "frontend/launcher/up.h"

static int run_with_private_daemons(struct daemons *daemons, struct options *options,
                                    const struct hub_files *model, struct err *err) {
    /* Their notes wait in a pipe until the frontend has accepted its input, and it then fits them
     * around its own output. With -v they come at once. */
    if (is_given(options->idle_unload) && prefixes_keep_in_memory(options, err) < 0) return -1;
    int notes[2];
    if (pipe2(notes, O_CLOEXEC) < 0) return err_sys(err, "cannot make a pipe");
    fcntl(notes[0], F_SETFL, O_NONBLOCK);
    int error_fd = log_level() == LOG_VERBOSE ? STDERR_FILENO : notes[1];
    daemons->worker.notes_fd = notes[0];
    int status = daemons_start(daemons, options, model, error_fd, err);
    close(notes[1]);

    fcntl(notes[0], F_SETFD, 0);
    struct frontend_target target = {model, daemons->worker_address, .notes_fd = notes[0]};
    if (status == 0) status = frontend_run(options, target, err);
    status = daemons_stop(daemons, status, err);
    bool has_crashed = status < 0 && err->code == ECHILD; /* its last words may say why */
    if (status == 0 || has_crashed) output_relay_notes(notes[0]);
    close(notes[0]);
    return status;
}

static int run_frontend_command(struct daemons *daemons, struct options *options, struct err *err) {
    struct hub_files model;
    if (models_resolve(options, options->model, &model, err) < 0) return -1;
    struct frontend_target target = {.model = &model};
    int status;
    if (daemons_may_be_needed(options) && !attach_finds(options, models_first_file(&model))) {
        status = run_with_private_daemons(daemons, options, &model, err);
    } else {
        daemons_fini(daemons);
        status = frontend_run(options, target, err);
    }
    hub_files_fini(&model);
    return status;
}

static int run_with_daemons_on_demand(struct options *options, struct err *err) {
    struct on_demand on_demand;
    if (on_demand_init(&on_demand, options, err) < 0) return -1;
    struct frontend_target target = {&(struct hub_files){0}, .on_demand = &on_demand};
    int status = frontend_run(options, target, err);
    on_demand_fini(&on_demand);
    return status;
}

static int run_doctor(struct options *options, struct err *err) {
    struct hub_files model;
    options->offline.text = "--offline";
    if (models_resolve(options, options->model, &model, err) < 0) return -1;
    int status =
        doctor_run(model.count ? &model : NULL, options->nvme.text, is_given(options->json), err);
    hub_files_fini(&model);
    return status > 0 ? err_set(err, OUTCOME_FINDINGS, "there are problems") : status;
}

static int run_as_user(struct daemons *daemons, struct options *options, struct err *err) {
    if (on_demand_is_wanted(options)) return run_with_daemons_on_demand(options, err);
    switch (options->command) {
    case COMMAND_LIST: return models_list(options, err);
    case COMMAND_SHOW: return show_run(options, err);
    case COMMAND_RM: return models_remove(options, err);
    case COMMAND_DOCTOR: return run_doctor(options, err);
    case COMMAND_PULL: return models_pull(options, err);
    case COMMAND_UP: return library_serve(daemons, options, err);
    case COMMAND_DOWN: return down_run(options, err);
    default: return run_frontend_command(daemons, options, err);
    }
}

static int run_command(struct options *options, struct err *err) {
    if (help_is_wanted(options)) return help_print(options, err);

    /* A caller may be waiting for the end of any pipe that we inherited. */
    if (is_given(options->detach) || is_given(options->for_library)) closefrom(STDERR_FILENO + 1);
    if (limits_check(err) < 0 || signals_init(err) < 0) return -1;
    if (options_share_daemons(options)) return up_run(options, err);

    struct daemons daemons;
    int status = daemons_prepare(&daemons, options, err);
    if (status == 0) status = run_as_user(&daemons, options, err);
    daemons_fini(&daemons);
    return status;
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
