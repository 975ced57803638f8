#include "shared/ipc/trust.h"

#include <errno.h>
#include <grp.h>
#include <libgen.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/util.h"

static int parse_id(const char *kind, const char *name, uint32_t *id, struct err *err) {
    int64_t number;
    if (parse_int(name, 0, UINT32_MAX - 1, &number, err) < 0)
        return err_set(err, ENOENT, "there is no %s named '%s'", kind, name);
    *id = (uint32_t)number;
    return 0;
}

int trust_parse_user(const char *name, uid_t *user, struct err *err) {
    const struct passwd *entry = getpwnam(name);
    if (!entry) return parse_id("user", name, user, err);
    *user = entry->pw_uid;
    return 0;
}

int trust_parse_group(const char *name, gid_t *group, struct err *err) {
    const struct group *entry = getgrnam(name);
    if (!entry) return parse_id("group", name, group, err);
    *group = entry->gr_gid;
    return 0;
}

bool trust_is_own(uid_t user) {
    return user == 0 || user == geteuid();
}

int trust_guests_init(struct trust_guests *guests, const char *user, const char *group,
                      struct err *err) {
    *guests = (struct trust_guests){(uid_t)-1, (gid_t)-1};
    if (user && trust_parse_user(user, &guests->user, err) < 0) return -1;
    return group ? trust_parse_group(group, &guests->group, err) : 0;
}

static bool has_supplementary_group(int socket, gid_t group) {
    socklen_t size = 0;
    getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &size); /* fails, but gives the size */
    gid_t *groups = xcalloc(size + 1, 1);
    bool is_member = false;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &size) == 0)
        for (size_t i = 0; i < size / sizeof *groups; i++) is_member |= groups[i] == group;
    free(groups);
    return is_member;
}

bool trust_client(const struct trust_guests *guests, int socket) {
    struct ucred peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
        return false;
    if (trust_is_own(peer.uid) || peer.uid == guests->user) return true;
    return guests->group != (gid_t)-1 &&
           (peer.gid == guests->group || has_supplementary_group(socket, guests->group));
}

static bool is_guessable(const struct stat *folder) {
    char *path = xasprintf(TRUST_GUESSABLE_DIR, geteuid());
    struct stat guessable;
    bool is_same = stat(path, &guessable) == 0 && guessable.st_dev == folder->st_dev &&
                   guessable.st_ino == folder->st_ino;
    free(path);
    return is_same;
}

static bool names_owner(const char *address, uid_t user) {
    char ending[24];
    size_t length = (size_t)snprintf(ending, sizeof ending, TRUST_ADDRESS_OWNER, user);
    return strlen(address) > length && strcmp(address + strlen(address) - length, ending) == 0;
}

bool trust_server(uid_t user, const char *address) {
    if (trust_is_own(user)) return true;
    if (address[0] == '@') return names_owner(address, user);
    char *path = xstrdup(address);
    struct stat folder;
    bool has_folder = stat(dirname(path), &folder) == 0;
    free(path);
    if (!has_folder || is_guessable(&folder)) return false;
    return folder.st_uid == user || (folder.st_uid == 0 && !(folder.st_mode & S_IWOTH));
}
