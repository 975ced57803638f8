/* Tells what a file is when it was given as a GGUF file and is not one. */
#ifndef NTX_SHARED_MODEL_GGUF_SNIFF_H
#define NTX_SHARED_MODEL_GGUF_SNIFF_H

#include <stddef.h>
#include <stdint.h>

/* From the file's first bytes, a phrase that completes "this is ...", or NULL. */
const char *gguf_sniff(const uint8_t *start, size_t size);

#endif
