/* What each of the target's layers is worth, judged by how far it turns the residual stream. That
 * says which to skip, and which to keep in VRAM when the model drafts for itself. */
#ifndef NTX_GPUWORKER_SERVE_LAYERS_H
#define NTX_GPUWORKER_SERVE_LAYERS_H

#include "gpuworker/arch/models.h"
#include "gpuworker/pass/pass.h"
#include "gpuworker/serve/settings.h"

static inline bool layers_need_judging(const struct settings *settings) {
    return settings->skip_threshold > 0 || settings->draft == WORK_DRAFT_SELF;
}

/* Runs a sample through all the layers, says which are to be skipped, and returns the worth of each
 * as struct demand takes it, or 0 for a skipped one. The caller frees that. */
float *layers_judge(const struct settings *settings, const struct models *models, struct pass *pass,
                    const struct progress *progress, struct err *err);

#endif
