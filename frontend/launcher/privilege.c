#include "frontend/launcher/privilege.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <libgen.h>
#include <linux/capability.h>
#include <linux/openat2.h>
#include <pwd.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "frontend/cli/outcome.h"
#include "shared/ipc/daemon.h"
#include "shared/ipc/trust.h"
#include "shared/util.h"

static int choose_for_root(const struct options *options, uid_t *user, struct err *err) {
    /* A folder's owner decides whose sockets are in it, and so whom `ntx down` would signal. */
    struct stat folder;
    if (options->command == COMMAND_DOWN && options->is_run_dir_named &&
        stat(options->run_dir, &folder) == 0) {
        *user = folder.st_uid;
        return 0;
    }
    const char *caller = getenv("SUDO_UID");
    if (!caller || !*caller || trust_parse_user(caller, user, err) == 0) return 0;
    return err_wrap(err, "SUDO_UID");
}

int privilege_choose_user(const struct options *options, uid_t *user, struct err *err) {
    const char *name = options->user.text;
    *user = 0;
    if (!name) return geteuid() == 0 ? choose_for_root(options, user, err) : 0;
    if (trust_parse_user(name, user, err) < 0) {
        err->code = OUTCOME_USAGE;
        return err_wrap(err, "--user");
    }
    if (geteuid() == 0) return 0;
    if (*user != geteuid())
        return err_set(err, EPERM, "only root can run as %s: use sudo, or leave --user out", name);
    *user = 0;
    return 0;
}

/* The run directory */

/* No link is followed, since the user might have placed one. */
static int open_folder(int at, const char *path) {
    struct open_how how = {O_RDONLY | O_DIRECTORY | O_CLOEXEC, .resolve = RESOLVE_NO_SYMLINKS};
    return (int)syscall(SYS_openat2, at, path, &how, sizeof how);
}

static bool is_roots_alone(int fd) {
    struct stat folder;
    return fstat(fd, &folder) == 0 && folder.st_uid == 0 && !(folder.st_mode & S_IWOTH);
}

static bool is_empty(DIR *folder) {
    int n_entries = 0;
    while (readdir(folder)) n_entries++;
    return n_entries <= 2;
}

/* A folder such as /run/ntx is one that only root can make. Whatever fails here is tried again as
 * the user, and reported then. */
static void hand_over_run_dir(const char *path, uid_t user, gid_t group) {
    char *above = xstrdup(path), *below = xstrdup(path);
    int parent = open_folder(AT_FDCWD, dirname(above));
    const char *name = basename(below);
    if (is_roots_alone(parent)) mkdirat(parent, name, S_IRWXU);
    int fd = open_folder(parent, name);
    DIR *folder = fdopendir(fd);
    if (folder && is_roots_alone(fd) && is_empty(folder) && fchown(fd, user, group) == 0)
        log_debug("gave the run directory %s to user %u", path, user);
    if (folder) closedir(folder);
    if (parent >= 0) close(parent);
    free(below);
    free(above);
}

/* The environment */

static bool is_folder_of(const char *path, uid_t user) {
    struct stat folder;
    return path && stat(path, &folder) == 0 && folder.st_uid == user;
}

/* As at the user's own login, so that both find the same models, history and daemons. */
static void take_environment(const struct passwd *account) {
    setenv("HOME", account->pw_dir, 1);
    setenv("USER", account->pw_name, 1);
    setenv("LOGNAME", account->pw_name, 1);
    static const char *const folders[] = {"XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"};
    for (size_t i = 0; i < ARRAY_SIZE(folders); i++)
        if (!is_folder_of(getenv(folders[i]), account->pw_uid)) unsetenv(folders[i]);
    char *runtime = xasprintf("/run/user/%u", account->pw_uid);
    if (is_folder_of(runtime, account->pw_uid)) setenv("XDG_RUNTIME_DIR", runtime, 0);
    free(runtime);
}

/* The credentials */

static int become(uid_t user, gid_t group) {
    /* Without CAP_SETPCAP this fails, and no_new_privs alone keeps the set from being used. */
    for (int capability = 0; prctl(PR_CAPBSET_DROP, capability) == 0;) capability++;
    if (setresgid(group, group, group) < 0 || setresuid(user, user, user) < 0) return -1;

    /* The change of user spares the inheritable set, and under some securebits all of them. */
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    if (syscall(SYS_capset, &header, none) < 0) return -1;
    /* We hold the line to a child that is root, so the user may not trace us. */
    if (prctl(PR_SET_DUMPABLE, 0) < 0) return -1;
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
}

int privilege_drop(struct options *options, uid_t user, struct err *err) {
    /* Containers often run as a number that no list holds. */
    struct passwd unlisted = {.pw_name = "", .pw_dir = "/", .pw_uid = user, .pw_gid = user};
    const struct passwd *account = getpwuid(user);
    if (!account) account = &unlisted;
    gid_t group = account->pw_gid;

    take_environment(account);
    if (options->is_run_dir_named && options_share_daemons(options))
        hand_over_run_dir(options->run_dir, user, group);
    if (initgroups(account->pw_name, group) < 0 || become(user, group) < 0)
        return err_sys(err, "cannot become user %u", user);
    log_debug("running as user %u", user);

    if (options->is_run_dir_named) return 0;
    free(options->run_dir);
    options->run_dir = daemon_default_run_dir();
    return 0;
}
