/* Who may talk to whom. Root and a process's own user always may, since they could take it over
 * anyway. The kernel vouches for a socket's peer, so the mode of its file decides nothing. */
#ifndef NTX_SHARED_IPC_TRUST_H
#define NTX_SHARED_IPC_TRUST_H

#include <stdbool.h>
#include <sys/types.h>

#include "shared/err.h"

/* The run directory of a user who has named none. Anyone could make it first. */
#define TRUST_GUESSABLE_DIR "/tmp/ntx-%u"

/* Ends an abstract address to say whose server is expected there. */
#define TRUST_ADDRESS_OWNER "-of-%u"

/* A name from the system's lists, or any number. */
int trust_parse_user(const char *name, uid_t *user, struct err *err);
int trust_parse_group(const char *name, gid_t *group, struct err *err);

bool trust_is_own(uid_t user);

/* Whom else a server admits. */
struct trust_guests {
    uid_t user;  /* or -1 */
    gid_t group; /* or -1 */
};

/* Either name may be NULL. */
int trust_guests_init(struct trust_guests *guests, const char *user, const char *group,
                      struct err *err);

/* Whether the peer of an accepted socket may be served. */
bool trust_client(const struct trust_guests *guests, int socket);

/* Whether a client may confide in a server of `user` at `address`. To name a folder is to trust its
 * owner, and, if that is root, whomever root has let in. */
bool trust_server(uid_t user, const char *address);

#endif
