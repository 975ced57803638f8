/* Finding a listed model by a part of its name. */
#ifndef NTX_FRONTEND_HUB_MATCH_H
#define NTX_FRONTEND_HUB_MATCH_H

#include "frontend/hub/hub.h"

/* The one model whose name holds `part`, in any letter case. A whole name wins over longer ones,
 * also without its "hf:" or "ollama:", and without Ollama's default tag. Fails with ENOENT if there
 * is none, and with ENOTUNIQ, naming them, if there are several. */
const struct hub_model *match_model(const struct hub_models *models, const char *part,
                                    struct err *err);

#endif
