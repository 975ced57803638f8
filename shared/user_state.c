#include "shared/user_state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "shared/util.h"

char *user_state_path(const char *name) {
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (state && state[0] == '/') return xasprintf("%s/ntx/%s", state, name);
    return home && *home ? xasprintf("%s/.local/state/ntx/%s", home, name) : NULL;
}

void user_state_make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

int user_state_open(const char *name, int flags) {
    char *path = user_state_path(name);
    if (!path) {
        errno = ENOENT;
        return -1;
    }
    if (flags & O_CREAT) user_state_make_folders(path);
    int fd = open(path, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, S_IRUSR | S_IWUSR);
    free(path);
    return fd;
}
