/* Random matrix products, and their reference in float64. */
#ifndef NTX_TESTS_KERNELS_MATMUL_CASE_H
#define NTX_TESTS_KERNELS_MATMUL_CASE_H

#include "tests/kernels/rig.h"

enum matmul_input {
    INPUT_EXACT, /* survives rounding to 8 bits unchanged, which leaves very little tolerance */
    INPUT_NORMAL,
    INPUT_OUTLIERS, /* a few channels are 1,000 times the others */
    INPUT_HUGE,     /* exact; from token to token far above a half's range, within it, far below */
    INPUT_ZEROS,    /* exact; some tokens, blocks of tokens and rows of weights are all zero */
    INPUT_END,
};

struct matmul_spec {
    uint32_t n_tokens, n_cols;
    enum matmul_input input;
    bool has_norm;
    enum kern_epilogue epilogue;
    uint32_t n_matrices;
    struct kern_matrix w[KERN_MAX_MATRICES]; /* without data */
    bool has_bias[KERN_MAX_MATRICES];
};

extern const enum quant_type matmul_types[25];
enum quant_type matmul_type_at(uint32_t turn); /* each of those in turn */

/* With exact input and no norm. Columns are rounded up to whole blocks. */
struct matmul_spec matmul_spec_of(enum quant_type type, enum kern_epilogue epilogue,
                                  uint32_t n_tokens, uint32_t n_rows, uint32_t n_cols);

/* Makes a valid block of any bytes, by setting its scales. */
void matmul_random_scales(enum quant_type type, void *block, uint64_t *seed);
void matmul_random_block(enum quant_type type, void *block, uint64_t *seed);

/* Whole multiples of a power of two, the largest of them 127 times it and near `size`. */
void matmul_random_exact_group(float *x, size_t n, float size, uint64_t *seed);

struct matmul_case;

struct matmul_case *matmul_case_new(const struct matmul_spec *spec);
void matmul_case_free(struct matmul_case *c);
const char *matmul_case_name(const struct matmul_case *c);

/* Puts a new copy of all arrays on the device. */
struct kern_matmul matmul_case_place(const struct matmul_case *c, struct rig *rig);

/* Compares every output of an operation that has run once with the reference. */
bool matmul_case_check(const struct matmul_case *c, struct rig *rig, const struct kern_matmul *op);

static inline uint32_t matmul_n_outputs(const struct kern_matmul *op) {
    return op->epilogue == KERN_STORE ? op->n_matrices : 1;
}

#endif
