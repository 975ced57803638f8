/* Models that Ollama has downloaded. Its store holds manifests/HOST/NAMESPACE/NAME/TAG, each of
 * which names blobs by their SHA-256; a model's blob is a plain GGUF file. */
#ifndef NTX_FRONTEND_HUB_OLLAMA_H
#define NTX_FRONTEND_HUB_OLLAMA_H

#include "frontend/hub/hub.h"

/* `name` is [[HOST/]NAMESPACE/]NAME[:TAG]. */
int ollama_find(const char *name, struct hub_files *files, struct err *err);

/* The shortest name of every manifest. One that is in two stores comes twice. */
struct hub_files ollama_names(void);

#endif
