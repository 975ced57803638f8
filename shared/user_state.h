/* The folder of what ntx remembers for one user: $XDG_STATE_HOME/ntx, or ~/.local/state/ntx. */
#ifndef NTX_SHARED_USER_STATE_H
#define NTX_SHARED_USER_STATE_H

/* The path of `name` in it, or NULL if the environment names no home. The caller frees it. */
char *user_state_path(const char *name);

/* Makes the folders above such a path, for the user alone. A failure shows when it is written. */
void user_state_make_folders(char *path);

#endif
