#include "frontend/launcher/frontend.h"

#include <signal.h>
#include <sys/wait.h>

#include "frontend/cli/outcome.h"
#include "frontend/cli/terminal.h"
#include "frontend/launcher/child.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/signals.h"

/* Time for an interrupted frontend to print what it has; its reader may never take it. */
enum { PRINT_GRACE_MS = 2000 };

static void mask_suspension(int how) {
    sigset_t suspension;
    sigemptyset(&suspension);
    sigaddset(&suspension, SIGTSTP);
    sigprocmask(how, &suspension, NULL);
}

/* The shell takes the terminal as soon as we stop, so Ctrl-Z waits until the frontend has restored
 * it and stopped. */
static void suspend_after(const struct child *frontend) {
    siginfo_t stop = {0};
    waitid(P_PID, (id_t)frontend->pid, &stop, WSTOPPED | WNOHANG);
    if (stop.si_pid) mask_suspension(SIG_UNBLOCK);
    mask_suspension(SIG_BLOCK);
}

static void supervise(struct child *frontend, const struct options *options,
                      struct on_demand *on_demand) {
    signals_wait(-1, 0); /* for a Ctrl-C from before the frontend was there to get it */
    /* Ctrl-C stops only a conversation's answer. To a server SIGTERM is a request to drain: it
     * limits that by itself, and ends with success. */
    if (options->is_dialogue) signals_leave_to(frontend->pid, SIGINT);
    if (options->command == COMMAND_SERVE) signals_leave_to(frontend->pid, SIGTERM);
    while (child_is_running(frontend) && !signals_stop()) {
        if (options->reads_keys) suspend_after(frontend);
        if (on_demand)
            on_demand_attend(on_demand);
        else
            signals_wait(-1, SIGNALS_NO_DEADLINE);
    }
    signals_leave_to(0, 0);
    /* The terminal signals us both, but `kill` only the launcher. */
    if (child_is_running(frontend)) kill(frontend->pid, signals_stop());
    child_finish(frontend, PRINT_GRACE_MS, PRINT_GRACE_MS);
}

static int judge(struct child *frontend, struct err *err) {
    int status = frontend->wait_status;
    int number = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - OUTCOME_SIGNALLED;
    bool was_stopped = number == SIGINT || number == SIGTERM || number == SIGHUP;
    if (was_stopped) signals_adopt(number);

    if (child_check_report(frontend, err) < 0) return -1;
    if (WIFSIGNALED(status) && signals_stop()) return outcome_interrupted(err);
    return was_stopped ? 0 : child_check_exit(frontend, err);
}

int frontend_run(struct options *options, struct frontend_target target, struct err *err) {
    struct child frontend = CHILD("ntx-frontend");
    for (char **argument = options->arguments; *argument; argument++)
        child_add(&frontend, *argument);
    child_add_option(&frontend, "--model-file", models_first_file(target.model));
    child_add_option(&frontend, "--manifest", target.model->manifest);
    child_add_option(&frontend, "--worker", target.worker);
    if (target.notes_fd) child_add_number(&frontend, "--notes-fd", target.notes_fd);
    if (target.on_demand) child_add_number(&frontend, "--models-fd", target.on_demand->frontend_fd);
    if (options->reads_keys) terminal_save();
    int status = child_start(&frontend, err);
    if (status == 0) {
        supervise(&frontend, options, target.on_demand);
        if (options->reads_keys) terminal_restore();
        status = judge(&frontend, err);
    }
    child_fini(&frontend);
    if (frontend.has_answered) options->json.text = NULL;
    return status;
}
