#include "frontend/cli/batch/results.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "frontend/cli/output.h"
#include "frontend/text/buffer.h"
#include "shared/log.h"
#include "shared/util.h"

#define RECORD_START "{\"id\":\"" JOB_ID_PREFIX
#define CURE "give --overwrite to start again, or name another output"

enum { MAX_RECORD_BYTES = 256 << 20, BLOCK_BYTES = 64 << 10, HTTP_OK = 200 };

struct results {
    const char *path;
    const struct job *job;
    int fd;
    off_t size;          /* of what is to be kept */
    bool lacks_newline;  /* after its last record, which is whole otherwise */
    uint8_t *done_lines; /* a bit for each */
    struct results_count count;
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

static int not_a_record(const struct results *results, struct err *err) {
    if (results->count.n_done == 0)
        return err_set(err, EEXIST, "%s exists and is not an output of `ntx batch`; " CURE,
                       results->path);
    return err_set(err, EILSEQ, "%s: line %u is not a record of `ntx batch`; remove it, " CURE,
                   results->path, results->count.n_done + 1);
}

static int take_record(struct results *results, const json_t *record, struct err *err) {
    const char *id = json_string_value(json_object_get(record, "id"));
    uint32_t line;
    if (job_check_id(results->job, id ? id : "", &line, err) < 0) {
        if (err->code != ESTALE) return not_a_record(results, err);
        struct err difference = *err;
        return err_set(err, ESTALE, "%s was written %s; " CURE, results->path, difference.text);
    }
    if (results_has(results, line))
        return err_set(err, EEXIST, "%s has two records for line %u; remove one, " CURE,
                       results->path, line);
    mark_done(results, line, json_is_object(json_object_get(record, "error")));
    return 0;
}

/* A power cut can leave zeros in place of what was last written. */
static bool is_torn_record(const struct results *results, struct span text) {
    const struct span start = span_of(RECORD_START);
    text.size = strnlen(text.data, text.size);
    if (text.size == 0) return results->count.n_done > 0;
    return span_starts_with(text, start) || span_starts_with(start, text);
}

static int take_line(struct results *results, struct span text, bool has_newline, struct err *err) {
    json_t *record = json_loadb(text.data, text.size, JSON_ALLOW_NUL, NULL);
    if (!record && !has_newline && is_torn_record(results, text)) return 0;
    int status = take_record(results, record, err);
    json_decref(record);
    results->size += (off_t)text.size + has_newline;
    results->lacks_newline = !has_newline;
    return status;
}

static int take_block(struct results *results, struct buffer *line, struct span block,
                      struct err *err) {
    for (const char *end; (end = memchr(block.data, '\n', block.size));) {
        size_t size = (size_t)(end - block.data);
        buffer_append(line, span_slice(block, 0, size));
        if (take_line(results, buffer_span(line), true, err) < 0) return -1;
        line->size = 0;
        block = span_slice(block, size + 1, block.size);
    }
    buffer_append(line, block);
    return line->size > MAX_RECORD_BYTES ? not_a_record(results, err) : 0;
}

static int read_records(struct results *results, struct err *err) {
    char block[BLOCK_BYTES];
    struct buffer line = {0};
    int status = 0;
    for (ssize_t size; status == 0 && (size = read(results->fd, block, sizeof block)) != 0;)
        status = size < 0 ? err_sys(err, "cannot read %s", results->path)
                          : take_block(results, &line, (struct span){block, (size_t)size}, err);
    if (status == 0 && line.size) status = take_line(results, buffer_span(&line), false, err);
    buffer_fini(&line);
    return status;
}

static int open_locked(struct results *results, struct err *err) {
    const char *path = results->path;
    results->fd = open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, 0666);
    if (results->fd < 0) return err_sys(err, "cannot open %s", path);
    if (flock(results->fd, LOCK_EX | LOCK_NB) == 0) return 0;
    if (errno == EWOULDBLOCK)
        return err_set(err, EBUSY,
                       "another `ntx batch` is writing %s; each shard needs an output of its own",
                       path);
    log_note("cannot lock %s (%s), so take care that no other run writes it", path,
             strerror(errno));
    return 0;
}

struct results *results_open(const char *path, const struct job *job, bool overwrite,
                             struct err *err) {
    struct results *results = xcalloc(1, sizeof *results);
    results->path = path;
    results->job = job;
    results->done_lines = xcalloc(job->last_line / 8 + 1, 1);
    if (open_locked(results, err) == 0 && (overwrite || read_records(results, err) == 0))
        return results;
    results_close(results);
    return NULL;
}

void results_close(struct results *results) {
    if (!results) return;
    if (results->fd >= 0) close(results->fd);
    free(results->done_lines);
    free(results);
}

/* Writing */

static int cannot_write(const struct results *results, struct err *err) {
    return err_set(err, errno, "cannot write %s: %s; run it again, without --overwrite, to resume",
                   results->path, strerror(errno));
}

static int append(struct results *results, struct span text, struct err *err) {
    for (size_t done = 0; done < text.size;) {
        ssize_t size = write(results->fd, text.data + done, text.size - done);
        if (size < 0) {
            cannot_write(results, err);
            if (ftruncate(results->fd, results->size) < 0)
                log_debug("the next run will drop the torn end of %s", results->path);
            return -1;
        }
        done += (size_t)size;
    }
    results->size += (off_t)text.size;
    return 0;
}

int results_begin(struct results *results, struct err *err) {
    if (lseek(results->fd, 0, SEEK_END) != results->size &&
        ftruncate(results->fd, results->size) < 0)
        return cannot_write(results, err);
    return results->lacks_newline ? append(results, span_of("\n"), err) : 0;
}

static int collect(const char *text, size_t size, void *buffer) {
    buffer_append(buffer, (struct span){text, size});
    return 0;
}

/* Takes over `response` and `error`, one of which is NULL. */
static int add_record(struct results *results, uint32_t line, json_t *custom_id, json_t *response,
                      json_t *error, struct err *err) {
    char *id = job_record_id(results->job, line);
    json_t *record = json_pack("{s:s,s:O?,s:I,s:o?,s:o?}", "id", id, "custom_id", custom_id, "line",
                               (json_int_t)line, "response", response, "error", error);
    struct buffer text = {0};
    int status = json_dump_callback(record, collect, &text, JSON_COMPACT);
    buffer_push(&text, '\n');
    status = status < 0 ? err_set(err, EINVAL, "cannot encode the record for line %u", line)
                        : append(results, buffer_span(&text), err);
    if (status == 0) mark_done(results, line, error != NULL);
    buffer_fini(&text);
    json_decref(record);
    free(id);
    return status;
}

int results_add_response(struct results *results, uint32_t line, json_t *custom_id, json_t *body,
                         struct err *err) {
    json_t *response = json_pack("{s:i,s:O?,s:O}", "status_code", HTTP_OK, "request_id",
                                 json_object_get(body, "id"), "body", body);
    return add_record(results, line, custom_id, response, NULL, err);
}

int results_add_error(struct results *results, uint32_t line, json_t *custom_id,
                      const struct openai_error *error, struct err *err) {
    const char *usual = error->status < OPENAI_SERVER_ERROR ? "invalid_request" : "server_error";
    json_t *details =
        json_pack("{s:s,s:o,s:s?}", "code", error->code ? error->code : usual, "message",
                  output_json_text(error->err.text), "param", error->param);
    return add_record(results, line, custom_id, NULL, details, err);
}

int results_sync(struct results *results, struct err *err) {
    return fdatasync(results->fd) < 0 && errno != EINVAL ? cannot_write(results, err) : 0;
}
