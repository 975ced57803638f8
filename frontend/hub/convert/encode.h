/* From floats to the types that a conversion writes, bit for bit as llama.cpp's converter does. */
#ifndef NTX_FRONTEND_HUB_CONVERT_ENCODE_H
#define NTX_FRONTEND_HUB_CONVERT_ENCODE_H

#include "shared/err.h"
#include "shared/model/quant.h"

/* `type` is F32, F16, BF16 or Q8_0. Fails for a weight that the type cannot hold. */
int encode_weights(enum quant_type type, const float *weights, size_t n_weights, void *blocks,
                   struct err *err);

#endif
