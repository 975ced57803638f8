/* Lines for the user on standard error, each written whole, since three processes share it.
 * Control characters in them are shown, not obeyed. */
#ifndef NTX_SHARED_LOG_H
#define NTX_SHARED_LOG_H

enum log_level {
    LOG_QUIET,   /* errors only */
    LOG_NORMAL,  /* and what was done instead of what was asked or expected */
    LOG_VERBOSE, /* and what was decided */
};

/* `program` starts every line and must stay valid. Call before starting threads. */
void log_init(const char *program, enum log_level level);
enum log_level log_level(void);

void log_line(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_error(...) log_line(LOG_QUIET, __VA_ARGS__)
#define log_note(...) log_line(LOG_NORMAL, __VA_ARGS__)
#define log_debug(...) log_line(LOG_VERBOSE, __VA_ARGS__)

#endif
