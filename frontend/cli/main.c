/* ntx-frontend: runs one command against a worker. */
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>

#include "frontend/cli/commands/commands.h"
#include "frontend/cli/help.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/question.h"
#include "frontend/cli/table.h"
#include "shared/ipc/daemon.h"

static command_fn *const commands[N_COMMANDS] = {
    [COMMAND_RUN] = command_run,           [COMMAND_CHAT] = command_chat,
    [COMMAND_SERVE] = command_serve,       [COMMAND_BATCH] = command_batch,
    [COMMAND_TEMPLATE] = command_template, [COMMAND_UP] = command_up,
    [COMMAND_STATUS] = command_status,     [COMMAND_TOP] = command_top,
    [COMMAND_PLAN] = command_plan,         [COMMAND_REPLAN] = command_replan,
    [COMMAND_BENCH] = command_bench,       [COMMAND_PERPLEXITY] = command_perplexity,
    [COMMAND_TOKENIZE] = command_tokenize,
};

/* Watching the launcher's socket would not do: we may be blocked on standard input or output. */
static int die_with_launcher(int launcher_fd, struct err *err) {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0) return err_sys(err, "cannot follow the launcher");
    bool is_gone = poll(&(struct pollfd){launcher_fd, POLLIN, 0}, 1, 0) > 0;
    return is_gone ? outcome_interrupted(err) : 0;
}

static int run_command(const struct options *options, int *signal_number, struct err *err) {
    if (help_is_wanted(options)) return help_print(options, err);
    const struct command_spec *spec = &command_specs[options->command];
    int launcher_fd = (int)integer_or(options->launcher_fd, -1);
    if (!commands[options->command] || (spec->is_launcher_only && launcher_fd < 0))
        return err_set(err, OUTCOME_USAGE, "`%s` is a command of ntx itself", spec->name);
    if (launcher_fd >= 0 && die_with_launcher(launcher_fd, err) < 0) return -1;
    output_report_json_to(launcher_fd);

    struct session *session = session_new(err);
    if (!session) return -1;
    options_note_doubts(options);
    int status = commands[options->command](session, options, err);
    if (status == 0) question_note_unread(options);
    struct err later; /* a command's own failure is the one to tell */
    if (session_end_trace(session, status < 0 ? &later : err) < 0) status = -1;
    *signal_number = session_signal(session);
    session_free(session);
    return status;
}

int main(int argc, char **argv) {
    output_init();
    struct options options;
    struct err err;
    int signal_number = 0;
    int status = options_parse(&options, PROGRAM_FRONTEND, argc, argv, &err);
    log_init("ntx", options.log_level);
    if (status == 0) status = run_command(&options, &signal_number, &err);

    /* The launcher does the telling, since it may know a deeper cause, such as a crash. */
    if (status < 0 && is_given(options.launcher_fd))
        daemon_report((int)options.launcher_fd.integer, &err);
    else if (status < 0)
        outcome_report(&options, &err);
    options_fini(&options);
    return outcome_status(status < 0 ? &err : NULL, signal_number);
}
