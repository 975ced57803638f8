/* What makes two runs the same job, so that one may finish what the other began. Nothing is stored
 * but the records, whose ids name their request and their job:
 *
 *     batch_req_VERSION-REQUEST-HEADER-WEIGHTS-OPTIONS-SHARD-LINE
 *
 * The four after the version are the first digits of SHA-256 sums. In version 1, REQUEST covers the
 * whole input, and WEIGHTS only the first shard, or is "x" for unknown. */
#ifndef NTX_FRONTEND_CLI_BATCH_JOB_H
#define NTX_FRONTEND_CLI_BATCH_JOB_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/cli/batch/input.h"
#include "frontend/cli/options.h"
#include "frontend/engine/model.h"
#include "shared/err.h"

#define JOB_ID_PREFIX "batch_req_"

enum { JOB_MAX_SHARDS = 1000000, JOB_PART_BYTES = 24 };

enum job_part { JOB_HEADER, JOB_WEIGHTS, JOB_OPTIONS, JOB_SHARD, JOB_N_PARTS };

struct job {
    char parts[JOB_N_PARTS][JOB_PART_BYTES];
    uint32_t shard, n_shards;
    uint32_t n_requests; /* in this shard */
    uint32_t last_line;  /* the number of the last of them */
};

/* A request, as its record names it. */
struct job_line {
    uint64_t sum; /* of its text */
    uint32_t number;
};

/* `shard` is "I/N", or NULL for the whole. */
int job_init(struct job *job, const char *shard, struct err *err);

/* Between them these complete the job. The first reads the whole input and rewinds it. */
int job_add_input(struct job *job, struct input *input, struct err *err);
int job_add_model(struct job *job, const struct model *model, const struct options *options,
                  struct err *err);

bool job_includes(const struct job *job, const struct input_line *line);
struct job_line job_line_of(const struct input_line *line);

/* The caller frees it. */
char *job_record_id(const struct job *job, struct job_line line);

/* Returns the id's version. Fails with EILSEQ if it is no id of ours, and with ESTALE, saying how
 * the other job differs, if it is another's. */
int job_parse_id(const struct job *job, const char *id, struct job_line *line, struct err *err);

/* Whether the input is, or starts with, the one that had this sum in version 1; or -1. Rewinds it.
 */
int job_input_starts_with(struct input *input, uint64_t sum, struct err *err);

#endif
