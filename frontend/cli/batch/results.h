/* A batch's output, which is also its journal: a line of the input is done if and only if the file
 * has a whole record for it. Records are appended, or the whole file is replaced at once, so the
 * worst that a kill can leave is a part of the last one. */
#ifndef NTX_FRONTEND_CLI_BATCH_RESULTS_H
#define NTX_FRONTEND_CLI_BATCH_RESULTS_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "frontend/cli/batch/job.h"
#include "frontend/server/api/error.h"
#include "shared/err.h"

struct results;

/* Which of the records that are there count as done. */
enum results_keeping { RESULTS_KEEP_ALL, RESULTS_KEEP_ANSWERS, RESULTS_KEEP_NONE };

/* Creates or opens the file and locks it. If it is to keep any, it matches its records to the input
 * and refuses what is not this job's. Changes nothing in it. `path` and `job` must outlive it. */
struct results *results_open(const char *path, const struct job *job, struct input *input,
                             enum results_keeping keeping, struct err *err);
void results_close(struct results *results); /* accepts NULL */

/* Before the first record: leaves only those that count as done, each with its line's new number.
 * Answers to lines that the input no longer has move to PATH.stale. */
int results_begin(struct results *results, struct err *err);

struct results_count {
    uint32_t n_done, n_failed; /* the first includes the second */
};
struct results_count results_count(const struct results *results);
bool results_has(const struct results *results, uint32_t line);

/* Each appends a record whole or not at all, and fails if someone else has changed the file. The
 * JSON is only lent; `custom_id` may be NULL. */
int results_add_response(struct results *results, struct job_line line, json_t *custom_id,
                         json_t *body, struct err *err);
int results_add_error(struct results *results, struct job_line line, json_t *custom_id,
                      const struct api_error *error, struct err *err);

/* Waits until the records are on the disk. */
int results_sync(struct results *results, struct err *err);

#endif
