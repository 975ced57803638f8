/* The tensors of one or more safetensors files. Each file is a 64-bit length, a JSON table of that
 * length, and the data. */
#ifndef NTX_FRONTEND_HUB_CONVERT_SAFETENSORS_H
#define NTX_FRONTEND_HUB_CONVERT_SAFETENSORS_H

#include "frontend/hub/convert/shape.h"
#include "shared/err.h"
#include "shared/model/quant.h"

struct safetensors;

struct safetensor {
    int fd;
    enum quant_type type; /* F32, F16 or BF16 */
    uint64_t offset, row_bytes;
};

struct safetensors *safetensors_new(void);
void safetensors_free(struct safetensors *set);

int safetensors_add_file(struct safetensors *set, const char *path, struct err *err);

/* Removes a tensor of this shape from the table. */
int safetensors_take(struct safetensors *set, const char *name, struct tensor_shape shape,
                     struct safetensor *tensor, struct err *err);
/* Removes every tensor whose name ends so. */
void safetensors_drop(struct safetensors *set, const char *suffix);
/* The name of any tensor still in the table, or NULL. */
const char *safetensors_any_left(const struct safetensors *set);

/* Valid until the set is freed. */
int safetensors_read_row(const struct safetensor *tensor, uint64_t row, void *bytes,
                         struct err *err);

#endif
