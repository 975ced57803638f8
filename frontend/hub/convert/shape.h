/* The shape of a vector, a matrix, or a stack of matrices, one for each expert. */
#ifndef NTX_FRONTEND_HUB_CONVERT_SHAPE_H
#define NTX_FRONTEND_HUB_CONVERT_SHAPE_H

#include "shared/util.h"

struct tensor_shape {
    uint64_t dims[3]; /* columns, rows and experts; 0 for those that it lacks */
};

static inline uint32_t shape_n_dims(struct tensor_shape shape) {
    return 1 + (shape.dims[1] > 0) + (shape.dims[2] > 0);
}

static inline uint64_t shape_n_rows(struct tensor_shape shape) {
    return max_u64(shape.dims[1], 1) * max_u64(shape.dims[2], 1);
}

#endif
