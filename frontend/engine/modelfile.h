/* Gives a model of Ollama's the name, system message and parameters of its Modelfile. */
#ifndef NTX_FRONTEND_ENGINE_MODELFILE_H
#define NTX_FRONTEND_ENGINE_MODELFILE_H

#include "frontend/engine/model.h"

/* Before the first turn. `manifest` is as for modelfile_read; if nothing is there, nothing changes.
 * What cannot be applied, such as a Go template, is named in a note. */
int model_apply_modelfile(struct model *model, const char *manifest, struct err *err);

#endif
