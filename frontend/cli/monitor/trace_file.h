/* Writes spans as a JSON array in Chrome's Trace Event Format, which Perfetto opens. That format
 * lets the closing bracket be missing, so a run that is killed still leaves a trace. */
#ifndef NTX_FRONTEND_CLI_MONITOR_TRACE_FILE_H
#define NTX_FRONTEND_CLI_MONITOR_TRACE_FILE_H

#include <stdbool.h>

#include "shared/ipc/work_proto.h"
#include "shared/trace/span.h"

struct trace_file;

/* Keeps `path`. Refuses to replace a file that has content and is not a trace. */
struct trace_file *trace_file_open(const char *path, const struct work_model *model,
                                   const struct work_stats *stats, struct err *err);

void trace_file_add(struct trace_file *file, const struct trace_span *span);

/* Returns false once the file has reached its limit or could not be written. */
bool trace_file_flush(struct trace_file *file);

/* Fails if any write did. `n_lost` counts the spans that are missing. */
int trace_file_close(struct trace_file *file, uint64_t n_lost, struct err *err);

#endif
