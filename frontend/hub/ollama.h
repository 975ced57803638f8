/* Models that Ollama has downloaded. Its store holds manifests/HOST/NAMESPACE/NAME/TAG, each of
 * which names blobs by their SHA-256; a model's blob is a plain GGUF file. */
#ifndef NTX_FRONTEND_HUB_OLLAMA_H
#define NTX_FRONTEND_HUB_OLLAMA_H

#include <jansson.h>

#include "frontend/hub/hub.h"

#define OLLAMA_PREFIX "ollama:"

/* In the run directory of `ntx up`, a link to its model's manifest, if that has one. */
#define OLLAMA_MANIFEST_LINK "ollama-manifest"

/* `name` is [[HOST/]NAMESPACE/]NAME[:TAG]. */
int ollama_find(const char *name, struct hub_files *files, struct err *err);

/* The shortest name of every manifest. One that is in two stores comes twice. */
struct hub_files ollama_names(void);

/* Adds the path of every manifest's weights, unread. */
void ollama_add_weights(struct hub_files *files);

/* What a manifest keeps of a model's Modelfile. All but the first two may be NULL. */
struct modelfile {
    char *name, *weights_path;
    char *system, *template;
    json_t *parameters, *messages; /* as read_json gives them */
};

/* `manifest` is its path, or a link to that. Call modelfile_fini even after a failure. */
int modelfile_read(struct modelfile *modelfile, const char *manifest, struct err *err);
void modelfile_fini(struct modelfile *modelfile);

#endif
