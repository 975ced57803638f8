/* The GGUF files of one model, as one set of metadata and one table of tensors. */
#ifndef NTX_GPUWORKER_MODEL_SHARDS_H
#define NTX_GPUWORKER_MODEL_SHARDS_H

#include <stdbool.h>
#include <stdint.h>

#include "gpuworker/io/reader.h"
#include "shared/err.h"
#include "shared/model/gguf.h"
#include "shared/model/quant.h"

struct vector;

struct tensor {
    enum quant_type type;
    uint32_t n_cols, n_rows;
    struct io_extent extent;
    const struct vector *scale; /* NVFP4: a factor for each matrix of its stack; or NULL */
};

static inline size_t tensor_n_weights(const struct tensor *tensor) {
    return (size_t)tensor->n_cols * tensor->n_rows;
}

/* Some of its rows, as a tensor of their own. */
static inline struct tensor tensor_rows(struct tensor tensor, uint32_t first, uint32_t n_rows) {
    uint64_t row_bytes = tensor.extent.size_bytes / max_u64(tensor.n_rows, 1);
    tensor.n_rows = n_rows;
    tensor.extent.offset += first * row_bytes;
    tensor.extent.size_bytes = n_rows * row_bytes;
    return tensor;
}

struct shards;

/* Reads the header of `count` of the ioserver's sources, and checks that they form one model. */
struct shards *shards_read(struct io_client *io, uint32_t first, uint32_t count, struct err *err);
void shards_free(struct shards *shards);

const struct gguf *shards_metadata(const struct shards *shards);

/* NULL if no shard has it. */
const struct gguf_tensor *shards_find(const struct shards *shards, const char *name);

/* Looks up a tensor that must be `count` matrices of this shape and a supported type, marks it as
 * taken, and gives the first of them. */
int shards_take(struct shards *shards, const char *name, uint32_t n_cols, uint32_t n_rows,
                uint32_t count, struct tensor *tensor, struct err *err);

/* The same for one matrix of type I32. It is given as F32, which decoding copies bit for bit. */
int shards_take_indices(struct shards *shards, const char *name, uint32_t n_cols, uint32_t n_rows,
                        struct tensor *tensor, struct err *err);

/* Whether any tensor's name fits a pattern of the shell's; and counting those as taken. */
bool shards_has(const struct shards *shards, const char *pattern);
void shards_ignore(struct shards *shards, const char *pattern);

/* The name of a tensor that was never taken, or NULL. */
const char *shards_untaken(const struct shards *shards);

#endif
