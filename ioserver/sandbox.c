#include "ioserver/sandbox.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/capability.h>
#include <linux/landlock.h>
#include <linux/vfio.h>
#include <mntent.h>
#include <seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shared/log.h"
#include "shared/util.h"

extern void __sanitizer_set_report_path(const char *path) __attribute__((weak));

bool sandbox_has_sanitizer(void) {
    return __sanitizer_set_report_path != NULL;
}

/* Only root has much to lose. */
static void say_missing(const char *what, int code) {
    log_line(geteuid() == 0 ? LOG_NORMAL : LOG_VERBOSE, "cannot %s (%s); going on without", what,
             strerror(code));
}

/* Capabilities */

static int drop_capabilities(uint32_t kept) {
    /* These fail without CAP_SETPCAP, and then no_new_privs does their job. */
    for (int number = 0; prctl(PR_CAPBSET_READ, number, 0, 0, 0) >= 0; number++)
        prctl(PR_CAPBSET_DROP, number, 0, 0, 0);

    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    if (syscall(SYS_capget, &header, sets) < 0) return -1;
    kept &= sets[0].effective;
    memset(sets, 0, sizeof sets);
    sets[0].effective = sets[0].permitted = kept;
    return (int)syscall(SYS_capset, &header, sets);
}

/* Files: root owns most of them, and needs no capability to write what it owns. */

static void reveal(int ruleset, const char *dir, uint64_t access) {
    struct landlock_path_beneath_attr rule = {access, open(dir, O_PATH | O_DIRECTORY | O_CLOEXEC)};
    if (rule.parent_fd < 0) return;
    syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
    close(rule.parent_fd);
}

/* For memory_room. */
static void reveal_memory_figures(int ruleset) {
    reveal(ruleset, "/proc", LANDLOCK_ACCESS_FS_READ_FILE);
    FILE *mounts = setmntent("/proc/self/mounts", "re");
    if (!mounts) return;
    for (const struct mntent *mount; (mount = getmntent(mounts));)
        if (strncmp(mount->mnt_type, "cgroup", strlen("cgroup")) == 0)
            reveal(ruleset, mount->mnt_dir, LANDLOCK_ACCESS_FS_READ_FILE);
    endmntent(mounts);
}

static int hide_files(const char *address) {
    /* All the rights that Landlock has had from its start, in Linux 5.13. */
    struct landlock_ruleset_attr rights = {.handled_access_fs =
                                               2 * LANDLOCK_ACCESS_FS_MAKE_SYM - 1};
    int ruleset = (int)syscall(SYS_landlock_create_ruleset, &rights, sizeof rights, 0);
    if (ruleset < 0) return -1;
    reveal_memory_figures(ruleset);
    reveal(ruleset, "/dev/shm",
           LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_READ_FILE |
               LANDLOCK_ACCESS_FS_WRITE_FILE | LANDLOCK_ACCESS_FS_REMOVE_FILE);
    char *path = xstrdup(address);
    if (address[0] != '@') reveal(ruleset, dirname(path), LANDLOCK_ACCESS_FS_REMOVE_FILE);
    free(path);
    int result = (int)syscall(SYS_landlock_restrict_self, ruleset, 0);
    close(ruleset);
    return result;
}

void sandbox_drop_privileges(const char *address, bool pins_memory) {
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    /* Many kernels are built without Landlock, so that is no news. */
    if (!sandbox_has_sanitizer() && hide_files(address) < 0)
        log_debug("cannot hide the file system with Landlock (%s)", strerror(errno));
    if (drop_capabilities(pins_memory ? CAP_TO_MASK(CAP_IPC_LOCK) : 0) < 0)
        say_missing("drop capabilities", errno);
}

/* System calls. Those that an architecture lacks are passed over. */

static const char serving_calls[] =
    /* memory, threads that are still starting, time, signals and the end */
    "brk munmap mremap madvise futex rseq set_robust_list sched_yield sched_getaffinity getrandom "
    "clock_gettime clock_nanosleep nanosleep restart_syscall rt_sigaction rt_sigprocmask "
    "rt_sigreturn getpid gettid getuid geteuid exit exit_group "
    /* the loop, and its peers */
    "epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2 read write close accept4 getsockopt "
    "sendmsg sendto timerfd_settime "
    /* sources and regions */
    "pread64 preadv preadv2 pwrite64 io_uring_enter lseek fstat lstat newfstatat statx statfs "
    "sysinfo "
    "memfd_create ftruncate unlink unlinkat";

static const char sanitizer_calls[] =
    "clone clone3 fork vfork execve wait4 ptrace prctl arch_prctl set_tid_address getppid kill "
    "sigaltstack open openat access stat mkdir readlink getcwd getdents getdents64 pipe pipe2 dup "
    "dup2 mmap mprotect getrlimit prlimit64 gettimeofday";

/* Returns minus an errno, as do the next few. */
static int allow_calls(scmp_filter_ctx filter, const char *names) {
    char *copy = xstrdup(names), *rest = copy;
    int status = 0;
    for (const char *name; status == 0 && (name = strsep(&rest, " "));) {
        int number = seccomp_syscall_resolve_name(name);
        if (number >= 0) status = seccomp_rule_add(filter, SCMP_ACT_ALLOW, number, 0);
    }
    free(copy);
    return status;
}

static int allow_some_uses(scmp_filter_ctx filter) {
    const uint32_t all = UINT32_MAX, self = (uint32_t)getpid();
    const struct {
        int number;
        unsigned argument;
        uint32_t mask, value;
    } uses[] = {
        {SCMP_SYS(mmap), 2, PROT_EXEC, 0},
        {SCMP_SYS(mprotect), 2, PROT_EXEC, 0},
        /* No file that exists can be opened for writing. */
        {SCMP_SYS(openat), 2, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY},
        {SCMP_SYS(openat), 2, O_CREAT | O_EXCL, O_CREAT | O_EXCL},
        {SCMP_SYS(fchmod), 1, all, S_IRUSR},
        {SCMP_SYS(fcntl), 1, all, F_ADD_SEALS},
        {SCMP_SYS(fcntl), 1, all, F_GETFL},
        {SCMP_SYS(fcntl), 1, all, F_SETFL},
        {SCMP_SYS(ioctl), 1, all, TCGETS},
        {SCMP_SYS(ioctl), 1, all, FIONBIO},
        {SCMP_SYS(ioctl), 1, all, VFIO_IOMMU_MAP_DMA},
        {SCMP_SYS(ioctl), 1, all, VFIO_IOMMU_UNMAP_DMA},
        {SCMP_SYS(ioctl), 1, all, VFIO_DEVICE_RESET},
        {SCMP_SYS(prctl), 0, all, PR_SET_NAME},
        {SCMP_SYS(process_vm_readv), 0, all, self},
        {SCMP_SYS(tgkill), 0, all, self},
    };
    int status = 0;
    for (size_t i = 0; status == 0 && i < ARRAY_SIZE(uses); i++)
        status = seccomp_rule_add(
            filter, SCMP_ACT_ALLOW, uses[i].number, 1,
            SCMP_CMP(uses[i].argument, SCMP_CMP_MASKED_EQ, uses[i].mask, uses[i].value));
    return status;
}

static int allow_serving(scmp_filter_ctx filter) {
    int status = allow_calls(filter, serving_calls);
    if (status == 0 && sandbox_has_sanitizer()) status = allow_calls(filter, sanitizer_calls);
    return status < 0 ? status : allow_some_uses(filter);
}

static int forbid_rings(scmp_filter_ctx filter) {
    return seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(io_uring_setup), 0);
}

static int install_filter(uint32_t otherwise, int (*add_rules)(scmp_filter_ctx filter)) {
    scmp_filter_ctx filter = seccomp_init(otherwise);
    if (!filter) return -ENOMEM;
    seccomp_attr_set(filter, SCMP_FLTATR_API_SYSRAWRC, 1); /* to be told the kernel's reason */
    int status = seccomp_attr_set(filter, SCMP_FLTATR_CTL_TSYNC, 1);
    if (status == 0) status = add_rules(filter);
    if (status == 0) status = seccomp_load(filter);
    seccomp_release(filter);
    return status;
}

void sandbox_forbid_new_rings(void) {
    /* If this fails, so does the last step, which says so. */
    install_filter(SCMP_ACT_ALLOW, forbid_rings);
}

/* ENOSYS and not death: a newer libc that tries a newer call then falls back on the old one. */
void sandbox_filter_calls(void) {
    int status = install_filter(SCMP_ACT_ERRNO(ENOSYS), allow_serving);
    if (status < 0) say_missing("filter system calls with seccomp", -status);
}
