#include "frontend/libntx/keeper.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shared/util.h"

enum { REPORT_BYTES = 8 * ERR_TEXT_BYTES, USAGE_STATUS = 2 };

/* Resolved as the library is loaded, since its name may be relative to the working directory. */
static char *library_path;

__attribute__((constructor)) static void find_library(void) {
    Dl_info self;
    if (dladdr((void *)&library_path, &self)) library_path = realpath(self.dli_fname, NULL);
}

__attribute__((destructor)) static void forget_library(void) {
    free(library_path);
    library_path = NULL;
}

/* The program that was built or installed with this library, or else a name to look up on PATH. */
static char *find_program(void) {
    /* From a build folder, from lib, and from lib/x86_64-linux-gnu. */
    static const char *const places[] = {"ntx", "../bin/ntx", "../../bin/ntx"};
    for (size_t i = 0; library_path && i < ARRAY_SIZE(places); i++) {
        int folder_length = (int)(strrchr(library_path, '/') - library_path);
        char *path = xasprintf("%.*s/%s", folder_length, library_path, places[i]);
        struct stat file;
        if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0) return path;
        free(path);
    }
    return xstrdup("ntx");
}

/* The list borrows its strings. */
static const char **list_arguments(const char *program, const char *model,
                                   const char *const *options) {
    const char *fixed[] = {program, "up", "--for-library", "--json", "-q", "-m", model};
    size_t n_fixed = ARRAY_SIZE(fixed) - (model ? 0 : 2), n_options = 0;
    while (options && options[n_options]) n_options++;
    const char **list = xcalloc(n_fixed + n_options + 1, sizeof *list);
    memcpy(list, fixed, n_fixed * sizeof *list);
    for (size_t i = 0; i < n_options; i++) list[n_fixed + i] = options[i];
    return list;
}

/* In a session of its own and with fresh signals, so that nothing meant for the host reaches it.
 * Returns an errno value. */
static int spawn(pid_t *pid, const char **arguments, int link) {
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t how;
    posix_spawnattr_init(&how);
    posix_spawnattr_setsigmask(&how, &none);
    posix_spawnattr_setsigdefault(&how, &all);
    posix_spawnattr_setflags(&how,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    posix_spawn_file_actions_t moves;
    posix_spawn_file_actions_init(&moves);
    posix_spawn_file_actions_adddup2(&moves, link, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&moves, link, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&moves, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    int code = posix_spawnp(pid, arguments[0], &moves, &how, (char **)arguments, environ);
    posix_spawn_file_actions_destroy(&moves);
    posix_spawnattr_destroy(&how);
    return code;
}

int keeper_start(struct keeper *keeper, const char *model, const char *const *options,
                 struct err *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return err_sys(err, "cannot start the ntx program");
    char *program = find_program();
    const char **arguments = list_arguments(program, model, options);
    pid_t pid;
    int code = spawn(&pid, arguments, ends[1]);
    close(ends[1]);
    if (code == 0) {
        *keeper = (struct keeper){pid, getpid(), ends[0]};
    } else {
        err_format(err, code, "cannot start %s: %s%s", program, strerror(code),
                   code == ENOENT ? "; install ntx with this library, or put it on PATH" : "");
        close(ends[0]);
    }
    free(arguments);
    free(program);
    return code ? -1 : 0;
}

/* Returns the exit status, or -1 if the host has taken it or the program was killed. */
static int reap(struct keeper *keeper) {
    /* Unlike closing, this works while a fork of the host holds the socket too. */
    shutdown(keeper->link, SHUT_WR);
    int status = 0;
    pid_t pid;
    while ((pid = waitpid(keeper->pid, &status, 0)) < 0 && errno == EINTR) continue;
    close(keeper->link);
    keeper->pid = 0;
    return pid > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void keeper_stop(struct keeper *keeper) {
    if (keeper->pid && keeper->host == getpid()) reap(keeper);
    if (keeper->pid) close(keeper->link);
    keeper->pid = 0;
}

static char *take_report(struct keeper *keeper, const char *line, size_t size, struct err *err) {
    json_t *report = json_loadb(line, size, 0, NULL);
    const char *worker = json_string_value(json_object_get(report, "worker"));
    const char *failure = json_string_value(json_object_get(report, "error"));
    char *address = worker ? xstrdup(worker) : NULL;
    if (!address)
        err_format(err, reap(keeper) == USAGE_STATUS ? EINVAL : ECHILD, "%s",
                   failure ? failure : "the ntx program ended without starting the daemons");
    json_decref(report);
    return address;
}

char *keeper_read_address(struct keeper *keeper,
                          int (*await)(void *context, int fd, struct err *err), void *context,
                          struct err *err) {
    char line[REPORT_BYTES];
    size_t size = 0;
    while (size < sizeof line && (size == 0 || line[size - 1] != '\n')) {
        if (await(context, keeper->link, err) < 0) return NULL;
        ssize_t got = recv(keeper->link, line + size, sizeof line - size, MSG_DONTWAIT);
        if (got <= 0) break;
        size += (size_t)got;
    }
    return take_report(keeper, line, size, err);
}
