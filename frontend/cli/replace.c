#include "frontend/cli/replace.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/util.h"

/* Finds the permissions for the new file. */
static int check_target(const char *target, mode_t *mode, struct err *err) {
    struct stat old;
    *mode = S_IRUSR | S_IWUSR;
    if (lstat(target, &old) < 0) return 0;
    if (!S_ISREG(old.st_mode)) return err_set(err, EINVAL, "it is not a regular file");
    if (access(target, W_OK) < 0) return err_set(err, errno, "%s", strerror(errno));
    *mode = old.st_mode & ACCESSPERMS;
    return 0;
}

/* Closes `fd`. */
static bool write_draft(int fd, mode_t mode, int (*fill)(FILE *, void *), void *context) {
    fchmod(fd, mode); /* some file systems have no permissions */
    FILE *file = fdopen(fd, "w");
    bool is_written =
        file && fill(file, context) >= 0 && fflush(file) == 0 && !ferror(file) && fsync(fd) == 0;
    return (file ? fclose(file) : close(fd)) == 0 && is_written;
}

static int replace_target(const char *target, mode_t mode, int (*fill)(FILE *, void *),
                          void *context, struct err *err) {
    const char *slash = strrchr(target, '/');
    char *draft = xasprintf("%.*s.ntx-XXXXXX", slash ? (int)(slash - target) + 1 : 0, target);
    int fd = mkostemp(draft, O_CLOEXEC);
    bool is_done = fd >= 0 && write_draft(fd, mode, fill, context) && rename(draft, target) == 0;
    if (!is_done) err_format(err, errno, "%s", strerror(errno));
    if (!is_done && fd >= 0) unlink(draft);
    free(draft);
    return is_done ? 0 : -1;
}

int replace_file(const char *path, int (*fill)(FILE *file, void *context), void *context,
                 struct err *err) {
    char *resolved = realpath(path, NULL);
    const char *target = resolved ? resolved : path;
    mode_t mode;
    int status = check_target(target, &mode, err);
    if (status == 0) status = replace_target(target, mode, fill, context, err);
    free(resolved);
    return status < 0 ? err_wrap(err, "cannot write %s", path) : 0;
}
