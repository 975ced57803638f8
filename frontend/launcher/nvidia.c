#include "frontend/launcher/nvidia.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "frontend/launcher/child.h"
#include "shared/log.h"

#define CONTROL_DEVICE "/dev/nvidiactl"
#define MEMORY_DEVICE "/dev/nvidia-uvm"

/* The caller of sudo must have no say in what root runs. */
#define SYSTEM_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

enum { TOOL_GRACE_MS = 60000 }; /* waking a card takes seconds */

static bool is_there(const char *path) {
    return access(path, F_OK) == 0;
}

static void run_tool(char *const arguments[]) {
    pid_t pid = fork();
    if (pid == 0) {
        int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) dup2(null_fd, fd);
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        if (clearenv() == 0 && setenv("PATH", SYSTEM_PATH, 1) == 0) execvp(arguments[0], arguments);
        _exit(EXIT_FAILURE);
    }
    if (pid > 0) child_finish(&(struct child){.name = arguments[0], .pid = pid}, TOOL_GRACE_MS, 0);
}

void nvidia_make_devices(void) {
    if (!is_there(CONTROL_DEVICE) || !is_there("/dev/nvidia0"))
        run_tool((char *[]){"nvidia-smi", "-L", NULL}); /* which makes one for each card too */
    if (!is_there(CONTROL_DEVICE) || is_there(MEMORY_DEVICE)) return;
    run_tool((char *[]){"nvidia-modprobe", "-u", "-c", "0", NULL});
    if (!is_there(MEMORY_DEVICE))
        log_note("CUDA needs " MEMORY_DEVICE ", which `nvidia-modprobe -u -c 0` did not make; "
                 "install that program, or find out why it fails");
}
