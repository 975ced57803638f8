/* Reads and writes the lines of a batch's output. */
#ifndef NTX_FRONTEND_CLI_BATCH_RECORDS_H
#define NTX_FRONTEND_CLI_BATCH_RECORDS_H

#include <jansson.h>
#include <sys/types.h>

#include "frontend/cli/batch/job.h"
#include "frontend/text/buffer.h"

struct record {
    struct span text; /* without its newline */
    json_t *json;
    int version;
    struct job_line line;
    bool has_failed;
};

struct records_end {
    off_t size; /* without a torn last record */
    bool lacks_newline;
};

typedef int record_fn(void *context, const struct record *record, struct err *err);

/* Lends `take` each record in the file. Fails with EILSEQ at a line that is none, and with ESTALE
 * at another job's; those errors go on from the file's name. */
int records_read(int fd, const struct job *job, record_fn *take, void *context,
                 struct records_end *end, struct err *err);

/* Sets the `id` and `line` of a record, and appends it to `out` as one line. */
int record_format(json_t *json, const struct job *job, struct job_line line, struct buffer *out,
                  struct err *err);

#endif
