/* Puts a model together from its files' tensors, block by block.
 *
 * The first failure sticks: later calls do nothing and return harmless values. So a family's file
 * can describe its model without checking each step. */
#ifndef NTX_GPUWORKER_MODEL_BUILDER_H
#define NTX_GPUWORKER_MODEL_BUILDER_H

#include "gpuworker/model/model.h"

#define BUILD_NO_LAYER UINT32_MAX

struct builder {
    struct model *model;
    const char *architecture; /* in general.architecture, and before each of its keys */
    const struct gguf *metadata;
    struct shards *shards;     /* that tensors are taken from */
    struct shards *mtp_shards; /* that hold the MTP layer, or NULL */
    uint32_t layer;            /* that the roles below are of, or BUILD_NO_LAYER */
    /* The blocks run a layer once more, and share the units and vectors that it has already. */
    bool is_repeating;

    bool has_failed;
    struct err *err;
};

void build_fail(struct builder *b, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Adds a zeroed block of `size_bytes`. The tensors that are taken from now on are of its layer, and
 * the units that are added are its own. */
void *build_block(struct builder *b, const struct block_ops *ops, size_t size_bytes,
                  uint32_t layer);

/* A role is a tensor's name without "blk.N.". */
bool build_has(const struct builder *b, const char *role);
bool build_is_stack(const struct builder *b, const char *role); /* of several matrices */
/* Counts as taken the layer's tensors that fit a pattern of the shell's. */
void build_ignore(struct builder *b, const char *pattern);
struct tensor build_take(struct builder *b, const char *role, uint32_t n_cols, uint32_t n_rows);
/* The first of `count` matrices in one tensor. */
struct tensor build_take_stack(struct builder *b, const char *role, uint32_t n_cols,
                               uint32_t n_rows, uint32_t count);
/* The factors beside the tensor of that role, or NULL. NVFP4 tensors come with theirs. */
const struct vector *build_take_scale(struct builder *b, const char *role, uint32_t count);
/* All of them, one's rows after the other's. */
struct tensor build_take_whole_stack(struct builder *b, const char *role, uint32_t n_cols,
                                     uint32_t n_rows, uint32_t count);
/* Only products apply a tensor's `scale`. Whatever else reads a tensor calls this. */
void build_refuse_scale(struct builder *b, const struct tensor *tensor, const char *what);

/* Converters write some tensors either apart or joined, one's rows after the other's. */
struct tensor_part {
    const char *role;
    uint32_t n_rows;
};
void build_take_parts(struct builder *b, const char *joined_role, uint32_t n_cols,
                      const struct tensor_part *parts, uint32_t count, struct tensor *tensors);

/* Returns its number. `unit` needs no layer, index or packing. */
uint32_t build_unit(struct builder *b, struct unit unit);
/* A movable unit of one matrix. */
uint32_t build_product(struct builder *b, enum trace_kind product, const char *role,
                       uint32_t n_cols, uint32_t n_rows);

/* Room for so many halves in each slot of that cache. Returns where it starts among the extra ones.
 */
uint32_t build_extra(struct builder *b, enum state_kind kind, uint32_t n_halves);

enum presence { TENSOR_ABSENT, TENSOR_OPTIONAL, TENSOR_NEEDED };

/* Whether to take a tensor. One that is left is refused in the end. */
static inline bool build_wants(const struct builder *b, enum presence presence, const char *role) {
    return presence == TENSOR_NEEDED || (presence == TENSOR_OPTIONAL && build_has(b, role));
}

/* Vectors lie in the order in which they are taken, each at a multiple of KERN_ALIGN. */
struct vector *build_vector_of(struct builder *b, struct tensor tensor);
struct vector *build_vector(struct builder *b, const char *role, uint32_t n_cols, uint32_t n_rows);
/* A row, once for each residual stream. */
struct vector *build_vector_for_streams(struct builder *b, const char *role);
/* A table of numbers below `limit`. */
struct vector *build_indices(struct builder *b, const char *role, uint32_t n_cols, uint32_t n_rows,
                             uint32_t limit);
/* NULL if it is not wanted. */
struct vector *build_vector_if(struct builder *b, enum presence presence, const char *role,
                               uint32_t n_cols, uint32_t n_rows);
/* The gain of a block's RMSNorm of the residual; NULL if it has gated streams, which come normed.
 */
struct vector *build_input_norm(struct builder *b, const char *role);
/* Gives the CPU's share a copy. It accepts NULL, and returns its argument. */
struct vector *build_for_cpu(struct builder *b, struct vector *vector);

#endif
