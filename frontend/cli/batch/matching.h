/* Which line of the input each record of an earlier run answers now. Lines are known by their text,
 * so they may have been corrected, added, removed or moved since. */
#ifndef NTX_FRONTEND_CLI_BATCH_MATCHING_H
#define NTX_FRONTEND_CLI_BATCH_MATCHING_H

#include "frontend/cli/batch/job.h"

struct match {
    uint64_t sum;
    uint32_t old_line;
    uint32_t line : 31; /* 0 if there is none */
    uint32_t has_failed : 1;
};

struct matching {
    struct match *items;
    size_t count, capacity;
};

/* Starts as {0}. */
void matching_add(struct matching *matching, struct job_line record, bool has_failed);
void matching_fini(struct matching *matching);

/* Sets each record's `line`, and rewinds the input. If two records are the same it fails with
 * EEXIST, and an error that goes on from the output's name. */
int matching_run(struct matching *matching, const struct job *job, struct input *input,
                 struct err *err);

/* Afterwards: the match of a record that was added, or NULL. */
const struct match *matching_find(const struct matching *matching, struct job_line record);

#endif
