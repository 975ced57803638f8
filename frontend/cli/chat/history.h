/* What the user has typed, for the arrow keys. It is kept from one run to the next in libedit's
 * format, in $XDG_STATE_HOME/ntx/history. A file that cannot be written costs one note. */
#ifndef NTX_FRONTEND_CLI_CHAT_HISTORY_H
#define NTX_FRONTEND_CLI_CHAT_HISTORY_H

#include <histedit.h>

enum { HISTORY_MAX_ENTRIES = 1000, HISTORY_MAX_ENTRY_BYTES = 4096 };

struct history_log {
    History *entries;
    char *path; /* NULL if nothing is stored */
};

/* The locale must be a UTF-8 one. */
void history_log_init(struct history_log *log);
void history_log_fini(struct history_log *log);

/* Stores the entry at once, after those that other conversations have stored meanwhile. */
void history_log_add(struct history_log *log, const char *entry);

#endif
