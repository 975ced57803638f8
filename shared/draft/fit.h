/* Whether one model can draft for another, as far as their headers tell. */
#ifndef NTX_SHARED_DRAFT_FIT_H
#define NTX_SHARED_DRAFT_FIT_H

#include "shared/err.h"
#include "shared/model/gguf.h"

/* Of the small models that nobody has named, the launcher offers the worker at most so many. Each
 * is at most that part of the model's size: with a larger one, guessing takes about as long as it
 * saves. */
enum { DRAFT_MAX_CANDIDATES = 4, DRAFT_SIZE_DIVISOR = 3 };

/* Fails, with the reason, unless an id means the same text to both models. Special tokens may have
 * other names, as between Llama 3 and 3.1, and one list may be padded. */
int draft_check_vocabulary(const struct gguf *target, const struct gguf *draft, struct err *err);

#endif
