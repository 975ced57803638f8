/* Which draft the runner plans for. Unless one was asked for, it plans with each that there is, and
 * compares the speeds that follow: the MTP layer comes first, then the fastest candidate, and then
 * none. It says so if it takes a candidate, or if one that could be downloaded would gain. */
#ifndef NTX_GPUWORKER_SERVE_DRAFT_CHOICE_H
#define NTX_GPUWORKER_SERVE_DRAFT_CHOICE_H

#include "gpuworker/serve/runner.h"

/* Makes the first plan, once the machine's rates are known. */
int draft_choose_and_plan(struct runner *runner, struct err *err);

#endif
