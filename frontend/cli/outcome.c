#include "frontend/cli/outcome.h"

#include <signal.h>

#include "frontend/cli/limits.h"
#include "frontend/cli/output.h"
#include "shared/log.h"

enum { STATUS_FAILED = 1, STATUS_USAGE = 2, STATUS_FAILED_LINES = 3 };

int outcome_interrupted(struct err *err) {
    return err_set(err, OUTCOME_INTERRUPTED, "interrupted");
}

int outcome_status(const struct err *failure, int signal_number) {
    if (signal_number) return OUTCOME_SIGNALLED + signal_number;
    if (!failure) return 0;
    switch (failure->code) {
    case OUTCOME_USAGE: return STATUS_USAGE;
    case OUTCOME_FAILED_LINES: return STATUS_FAILED_LINES;
    case OUTCOME_INTERRUPTED: return OUTCOME_SIGNALLED + SIGINT;
    case OUTCOME_NO_READER: return OUTCOME_SIGNALLED + SIGPIPE;
    default: return STATUS_FAILED;
    }
}

void outcome_report(const struct options *options, const struct err *failure) {
    if (failure->code == OUTCOME_NO_READER || failure->code == OUTCOME_FINDINGS) return;
    struct err told = *failure;
    limits_explain(&told);
    if (told.code != OUTCOME_INTERRUPTED) log_error("%s", told.text);
    struct err ignored; /* the first failure is the one to tell */
    if (is_given(options->json) && !output_has_json())
        output_json(json_pack("{s:o}", "error", output_json_text(told.text)), &ignored);
}
