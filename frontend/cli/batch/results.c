#include "frontend/cli/batch/results.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "frontend/cli/batch/matching.h"
#include "frontend/cli/batch/records.h"
#include "frontend/cli/output.h"
#include "frontend/cli/replace.h"
#include "shared/log.h"
#include "shared/util.h"

#define CURE "give --overwrite to start again, or name another output"
#define RESUME "run it again, without --overwrite, to resume"

enum { HTTP_OK = 200 };

struct results {
    const char *path;
    const struct job *job;
    enum results_keeping keeping;
    int fd;
    struct stat opened;
    struct records_end end; /* of what is to be kept */
    uint8_t *done_lines;    /* a bit for each */
    struct results_count count;

    /* From results_open to results_begin */
    struct matching matching;
    uint64_t version_1_input; /* the sum in such records, if there are any */
    uint32_t n_version_1, n_stale;
    bool needs_rewriting;
};

bool results_has(const struct results *results, uint32_t line) {
    return results->done_lines[line / 8] >> line % 8 & 1;
}

static void mark_done(struct results *results, uint32_t line, bool has_failed) {
    results->done_lines[line / 8] |= (uint8_t)(1U << line % 8);
    results->count.n_done++;
    results->count.n_failed += has_failed;
}

struct results_count results_count(const struct results *results) {
    return results->count;
}

/* Reading what is there */

static bool is_to_be_retried(const struct results *results, bool has_failed) {
    return has_failed && results->keeping == RESULTS_KEEP_ANSWERS;
}

static int keep(struct results *results, uint32_t line, bool has_failed, struct err *err) {
    if (results_has(results, line))
        return err_set(err, EEXIST, "has two records for line %u", line);
    if (is_to_be_retried(results, has_failed))
        results->needs_rewriting = true;
    else
        mark_done(results, line, has_failed);
    return 0;
}

static int another_input(struct err *err) {
    return err_set(err, ESTALE, "was written from a different input");
}

/* A record of version 1 names no request, so it can only stay with its line's number. */
static int note_record(void *context, const struct record *record, struct err *err) {
    struct results *results = context;
    if (record->version > 1) {
        matching_add(&results->matching, record->line, record->has_failed);
        return 0;
    }
    if (results->n_version_1++ == 0) results->version_1_input = record->line.sum;
    if (record->line.sum != results->version_1_input ||
        record->line.number > results->job->last_line)
        return another_input(err);
    return keep(results, record->line.number, record->has_failed, err);
}

static int keep_matches(struct results *results, struct err *err) {
    const struct matching *matching = &results->matching;
    size_t n_matched = results->n_version_1;
    for (size_t i = 0; i < matching->count; i++) {
        struct match match = matching->items[i];
        if (match.line && keep(results, match.line, match.has_failed, err) < 0) return -1;
        n_matched += match.line > 0;
        results->n_stale += !match.line && !match.has_failed;
        results->needs_rewriting |= match.line != match.old_line;
    }
    return results->n_stale && !n_matched ? another_input(err) : 0;
}

/* Such an error goes on from the file's name. */
static int refuse(const struct results *results, struct err *err) {
    return err_set(err, err->code, "%s %s; " CURE, results->path, err->text);
}

static int read_records(struct results *results, struct input *input, struct err *err) {
    if (records_read(results->fd, results->job, note_record, results, &results->end, err) < 0)
        return refuse(results, err);
    int is_same =
        results->n_version_1 ? job_input_starts_with(input, results->version_1_input, err) : 1;
    if (is_same < 0 || matching_run(&results->matching, results->job, input, err) < 0)
        return err->code == EEXIST ? refuse(results, err) : -1;
    return (is_same ? keep_matches(results, err) : another_input(err)) < 0 ? refuse(results, err)
                                                                           : 0;
}

static int open_private(const char *path, int flags, struct err *err) {
    int fd = open(path, flags | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, S_IRUSR | S_IWUSR);
    return fd < 0 ? err_sys(err, "cannot open %s", path) : fd;
}

static int open_locked(struct results *results, struct err *err) {
    const char *path = results->path;
    results->fd = open_private(path, O_RDWR, err);
    if (results->fd < 0) return -1;
    /* Where the file system has no locks, check_untouched still stops one of two runs. */
    if (flock(results->fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        return err_set(err, EBUSY,
                       "another `ntx batch` is writing %s; each shard needs an output of its own",
                       path);
    return fstat(results->fd, &results->opened) < 0 ? err_sys(err, "cannot examine %s", path) : 0;
}

struct results *results_open(const char *path, const struct job *job, struct input *input,
                             enum results_keeping keeping, struct err *err) {
    struct results *results = xcalloc(1, sizeof *results);
    *results = (struct results){.path = path, .job = job, .keeping = keeping};
    results->done_lines = xcalloc(job->last_line / 8 + 1, 1);
    if (open_locked(results, err) == 0 &&
        (keeping == RESULTS_KEEP_NONE || read_records(results, input, err) == 0))
        return results;
    results_close(results);
    return NULL;
}

void results_close(struct results *results) {
    if (!results) return;
    if (results->fd >= 0) close(results->fd);
    matching_fini(&results->matching);
    free(results->done_lines);
    free(results);
}

/* Writing */

static int cannot_write(const struct results *results, struct err *err) {
    return err_set(err, errno, "cannot write %s: %s; " RESUME, results->path, strerror(errno));
}

/* Locks bind only other runs. After `rm`, `sed -i` or an editor's save, we would be writing to a
 * file that has no name; after `>`, to one that lacks records which we count as done. */
static int check_untouched(const struct results *results, off_t size, struct err *err) {
    struct stat now;
    const char *how = NULL;
    if (stat(results->path, &now) < 0)
        how = "removed or moved";
    else if (now.st_dev != results->opened.st_dev || now.st_ino != results->opened.st_ino)
        how = "replaced";
    else if (now.st_size != size)
        how = now.st_size < size ? "cut short" : "written by another program";
    if (!how) return 0;
    return err_set(err, ESTALE, "%s was %s during the run; " RESUME, results->path, how);
}

static int append(struct results *results, struct span text, struct err *err) {
    if (check_untouched(results, results->end.size, err) < 0) return -1;
    for (size_t done = 0; done < text.size;) {
        ssize_t size = write(results->fd, text.data + done, text.size - done);
        if (size < 0) {
            cannot_write(results, err);
            if (ftruncate(results->fd, results->end.size) < 0)
                log_debug("the next run will drop the torn end of %s", results->path);
            return -1;
        }
        done += (size_t)size;
    }
    results->end.size += (off_t)text.size;
    return 0;
}

struct rewriting {
    const struct results *results;
    FILE *kept, *stale;
};

static int sort_record(void *context, const struct record *record, struct err *err) {
    const struct rewriting *rewriting = context;
    const struct results *results = rewriting->results;
    const struct match *match =
        record->version > 1 ? matching_find(&results->matching, record->line) : NULL;
    struct job_line line = {record->line.sum, match ? match->line : record->line.number};
    if (is_to_be_retried(results, record->has_failed) || (!line.number && record->has_failed))
        return 0;
    struct buffer text = {0};
    int status = 0;
    if (line.number && line.number != record->line.number) {
        status = record_format(record->json, results->job, line, &text, err);
    } else {
        buffer_append(&text, record->text);
        buffer_push(&text, '\n');
    }
    fwrite(text.data, 1, text.size, line.number ? rewriting->kept : rewriting->stale);
    buffer_fini(&text);
    return status;
}

/* The stale records are on the disk before the file that had them is replaced. */
static int sort_records(FILE *file, void *context) {
    struct rewriting *rewriting = context;
    const struct results *results = rewriting->results;
    struct records_end end;
    struct err err;
    rewriting->kept = file;
    if (records_read(results->fd, results->job, sort_record, rewriting, &end, &err) < 0) {
        errno = err.code;
        return -1;
    }
    FILE *stale = rewriting->stale;
    return stale && (fflush(stale) != 0 || ferror(stale) || fsync(fileno(stale)) < 0) ? -1 : 0;
}

static int open_stale(const struct results *results, FILE **stale, struct err *err) {
    char *path = xasprintf("%s.stale", results->path);
    int fd = open_private(path, O_WRONLY | O_NONBLOCK, err);
    *stale = fd < 0 ? NULL : fdopen(fd, "a");
    if (fd >= 0 && !*stale) {
        err_format_errno(err, "cannot open %s", path);
        close(fd);
    }
    if (*stale)
        log_note("moving %u answer%s to %s, since the input no longer has %s", results->n_stale,
                 results->n_stale == 1 ? "" : "s", path,
                 results->n_stale == 1 ? "that request" : "those requests");
    free(path);
    return *stale ? 0 : -1;
}

static int rewrite(struct results *results, struct err *err) {
    struct rewriting rewriting = {.results = results};
    if (results->n_stale && open_stale(results, &rewriting.stale, err) < 0) return -1;
    int status = replace_file(results->path, sort_records, &rewriting, err);
    if (rewriting.stale) fclose(rewriting.stale);
    if (status < 0) return -1;
    close(results->fd);
    if (open_locked(results, err) < 0) return -1;
    results->end = (struct records_end){.size = results->opened.st_size};
    return 0;
}

int results_begin(struct results *results, struct err *err) {
    if (check_untouched(results, results->opened.st_size, err) < 0 ||
        (results->needs_rewriting && rewrite(results, err) < 0))
        return -1;
    matching_fini(&results->matching);
    if (results->opened.st_size != results->end.size &&
        ftruncate(results->fd, results->end.size) < 0)
        return cannot_write(results, err);
    return results->end.lacks_newline ? append(results, span_of("\n"), err) : 0;
}

/* Takes over `response` and `error`, one of which is NULL. */
static int add_record(struct results *results, struct job_line line, json_t *custom_id,
                      json_t *response, json_t *error, struct err *err) {
    json_t *record = json_pack("{s:n,s:O?,s:n,s:o?,s:o?}", "id", "custom_id", custom_id, "line",
                               "response", response, "error", error);
    struct buffer text = {0};
    int status = record_format(record, results->job, line, &text, err);
    if (status == 0) status = append(results, buffer_span(&text), err);
    if (status == 0) mark_done(results, line.number, error != NULL);
    buffer_fini(&text);
    json_decref(record);
    return status;
}

int results_add_response(struct results *results, struct job_line line, json_t *custom_id,
                         json_t *body, struct err *err) {
    json_t *response = json_pack("{s:i,s:O?,s:O}", "status_code", HTTP_OK, "request_id",
                                 json_object_get(body, "id"), "body", body);
    return add_record(results, line, custom_id, response, NULL, err);
}

int results_add_error(struct results *results, struct job_line line, json_t *custom_id,
                      const struct api_error *error, struct err *err) {
    const char *usual = error->status < API_SERVER_ERROR ? "invalid_request" : "server_error";
    json_t *details =
        json_pack("{s:s,s:o,s:s?}", "code", error->code ? error->code : usual, "message",
                  output_json_text(error->err.text), "param", error->param);
    return add_record(results, line, custom_id, NULL, details, err);
}

int results_sync(struct results *results, struct err *err) {
    if (fdatasync(results->fd) < 0 && errno != EINVAL) return cannot_write(results, err);
    return check_untouched(results, results->end.size, err);
}
