#include "frontend/cli/batch/records.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define RECORD_START "{\"id\":\"" JOB_ID_PREFIX

enum { MAX_RECORD_BYTES = 256 << 20, BLOCK_BYTES = 64 << 10 };

struct record_scan {
    const struct job *job;
    record_fn *take;
    void *context;
    struct records_end *end;
    uint32_t n_lines, n_records;
};

static int not_a_record(const struct record_scan *reading, struct err *err) {
    if (reading->n_records == 0)
        return err_set(err, EILSEQ, "exists and is not an output of `ntx batch`");
    return err_set(err, EILSEQ, "has something other than a record of `ntx batch` on line %u",
                   reading->n_lines + 1);
}

static int take_record(struct record_scan *reading, struct record *record, struct err *err) {
    const char *id = json_string_value(json_object_get(record->json, "id"));
    record->version = job_parse_id(reading->job, id ? id : "", &record->line, err);
    if (record->version < 0) return err->code == ESTALE ? -1 : not_a_record(reading, err);
    record->has_failed = json_is_object(json_object_get(record->json, "error"));
    reading->n_records++;
    return reading->take(reading->context, record, err);
}

/* A power cut can leave zeros in place of what was last written. */
static bool is_torn_record(const struct record_scan *reading, struct span text) {
    const struct span start = span_of(RECORD_START);
    text.size = strnlen(text.data, text.size);
    if (text.size == 0) return reading->n_records > 0;
    json_error_t fault;
    json_t *whole = json_loadb(text.data, text.size, JSON_ALLOW_NUL, &fault);
    json_decref(whole);
    if (!whole && json_error_code(&fault) == json_error_end_of_input_expected)
        return false; /* records that have lost the newlines between them */
    return span_starts_with(text, start) || span_starts_with(start, text);
}

/* Users delete records with editors, which may leave blank lines and a byte order mark. */
static int take_line(struct record_scan *reading, struct span whole, bool has_newline,
                     struct err *err) {
    struct record record = {.text = input_trim(whole)};
    if (record.text.size) {
        record.json = json_loadb(record.text.data, record.text.size, JSON_ALLOW_NUL, NULL);
        if (!record.json && !has_newline && is_torn_record(reading, record.text)) return 0;
        int status = take_record(reading, &record, err);
        json_decref(record.json);
        if (status < 0) return -1;
    }
    reading->n_lines++;
    reading->end->size += (off_t)whole.size + has_newline;
    reading->end->lacks_newline = !has_newline;
    return 0;
}

static int take_block(struct record_scan *reading, struct buffer *line, struct span block,
                      struct err *err) {
    for (const char *end; (end = memchr(block.data, '\n', block.size));) {
        size_t size = (size_t)(end - block.data);
        buffer_append(line, span_slice(block, 0, size));
        if (take_line(reading, buffer_span(line), true, err) < 0) return -1;
        line->size = 0;
        block = span_slice(block, size + 1, block.size);
    }
    buffer_append(line, block);
    return line->size > MAX_RECORD_BYTES ? not_a_record(reading, err) : 0;
}

int records_read(int fd, const struct job *job, record_fn *take, void *context,
                 struct records_end *end, struct err *err) {
    *end = (struct records_end){0};
    struct record_scan reading = {.job = job, .take = take, .context = context, .end = end};
    char block[BLOCK_BYTES];
    struct buffer line = {0};
    int status = 0;
    off_t offset = 0;
    for (ssize_t size; status == 0 && (size = pread(fd, block, sizeof block, offset)) != 0;
         offset += size)
        status = size < 0 ? err_sys(err, "cannot be read")
                          : take_block(&reading, &line, (struct span){block, (size_t)size}, err);
    if (status == 0 && line.size) status = take_line(&reading, buffer_span(&line), false, err);
    buffer_fini(&line);
    return status;
}

static int collect(const char *text, size_t size, void *buffer) {
    buffer_append(buffer, (struct span){text, size});
    return 0;
}

int record_format(json_t *json, const struct job *job, struct job_line line, struct buffer *out,
                  struct err *err) {
    char *id = job_record_id(job, line);
    json_object_set_new(json, "id", json_string(id));
    json_object_set_new(json, "line", json_integer(line.number));
    free(id);
    if (json_dump_callback(json, collect, out, JSON_COMPACT) < 0)
        return err_set(err, EINVAL, "cannot encode the record for line %u", line.number);
    buffer_push(out, '\n');
    return 0;
}
