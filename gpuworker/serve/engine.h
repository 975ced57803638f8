/* The thread that loads the model and runs its passes, so that the server's loop never waits for
 * either. The loop's thread calls everything here. */
#ifndef NTX_GPUWORKER_SERVE_ENGINE_H
#define NTX_GPUWORKER_SERVE_ENGINE_H

#include "gpuworker/arch/models.h"
#include "gpuworker/io/client.h"
#include "gpuworker/serve/job.h"
#include "gpuworker/serve/settings.h"

struct engine;

/* Blocks until the back end is open and there is a plan; loading goes on in the background. The
 * engine uses `io` from now on. It calls `notify`, from its own thread, when it has finished jobs
 * or broken. */
struct engine *engine_start(const struct settings *settings, struct io_client *io,
                            const struct models *models, void (*notify)(void *context),
                            void *context, struct err *err);

/* Abandons loading. Steps under way run to their end unless they are cancelled, and no more jobs
 * may be submitted. */
void engine_stop(struct engine *engine);

/* Waits for the thread, and frees the jobs that were not collected. */
void engine_free(struct engine *engine);

void engine_submit(struct engine *engine, struct job *job);
void engine_cancel(struct engine *engine, struct job *job);

/* The jobs that have their replies. */
struct job_list engine_collect(struct engine *engine);

/* All but what concerns the sources. */
void engine_describe(struct engine *engine, struct work_model *model);

struct engine_state {
    struct work_stats stats; /* but for the processes and the bytes read */
    uint64_t loaded_bytes, load_bytes;
};

void engine_state(struct engine *engine, struct engine_state *state);

/* Whether the engine has broken. Every job then fails with this error. */
bool engine_failure(struct engine *engine, struct err *err);

#endif
