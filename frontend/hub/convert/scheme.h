/* Recognises the algorithm that a tokenizer.json defines. GGUF can only name an algorithm, so a
 * definition that is not exactly a known one is refused. */
#ifndef NTX_FRONTEND_HUB_CONVERT_SCHEME_H
#define NTX_FRONTEND_HUB_CONVERT_SCHEME_H

#include <jansson.h>
#include <stdbool.h>

#include "shared/err.h"

struct scheme {
    bool is_sentencepiece; /* else byte-level BPE */
    bool add_space_prefix;
    const char *pre; /* for tokenizer.ggml.pre */
    bool wants_nfc;
};

int scheme_recognise(struct scheme *scheme, const json_t *tokenizer, struct err *err);

#endif
