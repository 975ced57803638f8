/* The modes of the terminal on standard input, which chat and top change and every way out must
 * put back. The launcher saves them too, for a frontend that is killed. */
#ifndef NTX_FRONTEND_CLI_TERMINAL_H
#define NTX_FRONTEND_CLI_TERMINAL_H

#include <stdbool.h>
#include <stdnoreturn.h>

/* What surrounds pasted text between terminal_take and terminal_restore. */
#define TERMINAL_PASTE_START "\033[200~"
#define TERMINAL_PASTE_END "\033[201~"

/* Whether terminals understand escape sequences, going by $TERM. */
bool terminal_has_escapes(void);

/* Call before any of the rest. Returns a descriptor that writes to the terminal. */
int terminal_save(void);

/* Has pasted text marked, and from now on restores the terminal when Ctrl-Z stops the process or
 * when SIGHUP, SIGQUIT or its parent's death ends it. */
void terminal_take(void);

/* In place of the two above: reading standard input then gives the keys pressed so far, unechoed,
 * and never waits. */
void terminal_take_keys(void);

/* Whether another job has the terminal, so that reading it would stop us. */
bool terminal_is_anothers(void);

/* Does nothing while another job has the terminal. Both are safe in a signal handler. */
void terminal_restore(void);
noreturn void terminal_restore_and_die(int signal_number);

/* Whether that has happened since the last call. Either one interrupts a poll. */
bool terminal_was_resized(void);
bool terminal_was_resumed(void);

#endif
