/* The folder of what ntx remembers for one user: $XDG_STATE_HOME/ntx, or ~/.local/state/ntx. */
#ifndef NTX_SHARED_USER_STATE_H
#define NTX_SHARED_USER_STATE_H

/* The path of `name` in it, or NULL if the environment names no home. The caller frees it. */
char *user_state_path(const char *name);

/* Makes the folders above such a path, for the user alone. A failure shows when it is written. */
void user_state_make_folders(char *path);

/* As open, for a small record of that name. O_CREAT makes it, and its folders, for the user alone.
 * It follows no link, and does not wait for a FIFO. */
int user_state_open(const char *name, int flags);

#endif
