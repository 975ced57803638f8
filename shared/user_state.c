#include "shared/user_state.h"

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
