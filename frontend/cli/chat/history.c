#include "frontend/cli/chat/history.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "frontend/cli/replace.h"
#include "shared/log.h"
#include "shared/user_state.h"

static History *load(const char *path) {
    History *entries = history_init();
    if (!entries) abort(); /* out of memory */
    HistEvent event;
    history(entries, &event, H_SETSIZE, HISTORY_MAX_ENTRIES);
    history(entries, &event, H_SETUNIQUE, 1);
    struct stat file;
    if (path && stat(path, &file) == 0 && S_ISREG(file.st_mode))
        history(entries, &event, H_LOAD, path);
    return entries;
}

void history_log_init(struct history_log *log) {
    log->path = user_state_path("history");
    log->entries = load(log->path);
}

void history_log_fini(struct history_log *log) {
    history_end(log->entries);
    free(log->path);
}

static int write_entries(FILE *file, void *entries) {
    fchmod(fileno(file), S_IRUSR | S_IWUSR);
    return history(entries, &(HistEvent){0}, H_SAVE_FP, file);
}

static int store(char *path, const char *entry, struct err *err) {
    struct stat file;
    if (stat(path, &file) == 0 && S_ISCHR(file.st_mode)) return 0; /* a link to /dev/null */
    user_state_make_folders(path);
    History *stored = load(path);
    history(stored, &(HistEvent){0}, H_ENTER, entry);
    int status = replace_file(path, write_entries, stored, err);
    history_end(stored);
    return status;
}

void history_log_add(struct history_log *log, const char *entry) {
    if (strlen(entry) > HISTORY_MAX_ENTRY_BYTES) return;
    history(log->entries, &(HistEvent){0}, H_ENTER, entry);
    struct err err;
    if (!log->path || store(log->path, entry, &err) == 0) return;
    log_note("the history will not be kept: %s", err.text);
    free(log->path);
    log->path = NULL;
}
