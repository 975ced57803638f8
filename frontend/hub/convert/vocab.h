/* A repository's tokenizer, special tokens and chat template, as GGUF's tokenizer.* keys. */
#ifndef NTX_FRONTEND_HUB_CONVERT_VOCAB_H
#define NTX_FRONTEND_HUB_CONVERT_VOCAB_H

#include "frontend/hub/convert/header.h"
#include "frontend/hub/convert/source.h"

/* `config` is config.json, and `generation` is generation_config.json or NULL. The vocabulary is
 * padded to `vocab_size`, the embedding table's rows. */
int vocab_write(const struct convert_source *source, const json_t *config, const json_t *generation,
                uint32_t vocab_size, struct header *header, struct err *err);

#endif
