/* How a model's makers want it sampled, from generation_config.json to GGUF's keys. */
#ifndef NTX_FRONTEND_HUB_CONVERT_SAMPLING_H
#define NTX_FRONTEND_HUB_CONVERT_SAMPLING_H

#include <jansson.h>

#include "frontend/hub/convert/header.h"

/* `generation` may be NULL. Refuses, by name, a setting that the file could not keep. */
int sampling_write(const json_t *generation, struct header *header, struct err *err);

#endif
