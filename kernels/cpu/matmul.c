/* Matrix products. A batch is taken in slabs of tokens: the threads first normalize and quantize a
 * slab into scratch memory, and then share out the matrices' rows. */
#include <string.h>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/product.h"
#include "shared/util.h"

struct matmul_job {
    const struct isa *isa;
    const struct kern_matmul *op;
    uint32_t first_token;
    struct token_slab x; /* after the norm; without one, its floats are the operation's own */
};

size_t cpu_matmul_scratch_bytes(uint32_t n_tokens, uint32_t n_cols) {
    return slab_bytes(min_u64(n_tokens, SLAB_TOKENS), n_cols);
}

static void prepare_tokens(const void *job, uint32_t begin, uint32_t end) {
    const struct matmul_job *j = job;
    const struct kern_matmul *op = j->op;
    for (uint32_t token = begin; token < end; token++) {
        if (op->norm)
            j->isa->normalize(op->x + (size_t)(j->first_token + token) * op->n_cols, op->norm,
                              op->norm_eps, j->x.floats + (size_t)token * op->n_cols, op->n_cols);
        slab_quantize(j->isa, &j->x, token);
    }
}

static void compute_patch(const struct matmul_job *j, uint32_t output, struct patch p) {
    const struct kern_matmul *op = j->op;
    _Alignas(64) float out[ISA_TOKENS][ISA_ROWS], up[ISA_TOKENS][ISA_ROWS];
    patch_multiply(j->isa, &j->x, &op->w[output], op->scales[output], op->biases[output], p, out);
    if (op->epilogue == KERN_SWIGLU)
        patch_multiply(j->isa, &j->x, &op->w[1], op->scales[1], NULL, p, up);

    size_t width = op->w[output].n_rows;
    float *y = op->y[output] + (j->first_token + p.first_token) * width + p.first_row;
    for (uint32_t t = 0; t < p.n_tokens; t++, y += width) {
        if (op->epilogue == KERN_SWIGLU) apply_gating(j->isa, op->gating, out[t], up[t], p.n_rows);
        if (op->epilogue == KERN_ADD)
            for (uint32_t r = 0; r < p.n_rows; r++) y[r] += out[t][r];
        else
            memcpy(y, out[t], p.n_rows * sizeof *y);
    }
}

static void compute_rows(const struct matmul_job *j, uint32_t output, uint32_t begin,
                         uint32_t end) {
    for (struct patch p = patch_first(&j->x, begin, end); p.n_rows; p = patch_next(&j->x, p, end))
        compute_patch(j, output, p);
}

static uint32_t count_outputs(const struct kern_matmul *op) {
    return op->epilogue == KERN_STORE ? op->n_matrices : 1;
}

/* Strips run through the rows of one output after the other. */
static void compute_strips(const void *job, uint32_t begin, uint32_t end) {
    const struct matmul_job *j = job;
    uint64_t first_strip = 0;
    for (uint32_t output = 0; output < count_outputs(j->op); output++) {
        uint32_t n_rows = j->op->w[output].n_rows;
        compute_rows(j, output,
                     (uint32_t)min_u64(sub_or_zero(begin, first_strip) * STRIP_ROWS, n_rows),
                     (uint32_t)min_u64(sub_or_zero(end, first_strip) * STRIP_ROWS, n_rows));
        first_strip += div_up(n_rows, STRIP_ROWS);
    }
}

size_t cpu_stack_scratch_bytes(uint32_t n_heads, uint32_t n_cols) {
    return n_heads * slab_bytes(ISA_TOKENS, n_cols);
}

/* In a stack, a thread takes whole heads, each with a slab of its own. */
static void compute_head(const struct matmul_job *j, uint32_t head, uint32_t first_token) {
    const struct kern_matmul *op = j->op;
    uint32_t n_tokens = (uint32_t)min_u64(ISA_TOKENS, op->n_tokens - first_token);
    uint32_t n_rows = op->w[0].n_rows / op->n_heads;
    void *memory = (char *)op->scratch + cpu_stack_scratch_bytes(head, op->n_cols);
    struct matmul_job mine = {j->isa, op, first_token,
                              slab_at(memory, n_tokens, op->n_cols, is_quantized(op->w[0].type))};
    for (uint32_t token = 0; token < n_tokens; token++) {
        size_t row = (size_t)(first_token + token) * op->n_heads + head;
        memcpy(mine.x.floats + (size_t)token * op->n_cols, op->x + row * op->x_stride,
               op->n_cols * sizeof *op->x);
        slab_quantize(j->isa, &mine.x, token);
    }
    compute_rows(&mine, 0, head * n_rows, (head + 1) * n_rows);
}

static void compute_heads(const void *job, uint32_t begin, uint32_t end) {
    const struct matmul_job *j = job;
    for (uint32_t head = begin; head < end; head++)
        for (uint32_t first = 0; first < j->op->n_tokens; first += ISA_TOKENS)
            compute_head(j, head, first);
}

void cpu_matmul(const struct cpu *cpu, const struct kern_matmul *op) {
    if (op->n_heads) {
        pool_run(cpu->pool, op->n_heads, compute_heads, &(struct matmul_job){cpu->isa, op, 0, {0}});
        return;
    }
    uint32_t n_strips = 0;
    bool has_tiles = false;
    for (uint32_t i = 0; i < op->n_matrices; i++) {
        if (i < count_outputs(op)) n_strips += (uint32_t)div_up(op->w[i].n_rows, STRIP_ROWS);
        has_tiles |= is_quantized(op->w[i].type);
    }
    for (struct matmul_job j = {cpu->isa, op, 0, {0}}; j.first_token < op->n_tokens;
         j.first_token += SLAB_TOKENS) {
        uint32_t n_tokens = (uint32_t)min_u64(SLAB_TOKENS, op->n_tokens - j.first_token);
        j.x = slab_at(op->scratch, n_tokens, op->n_cols, has_tiles);
        if (!op->norm) j.x.floats = (float *)op->x + (size_t)j.first_token * op->n_cols;
        pool_run(cpu->pool, n_tokens, prepare_tokens, &j);
        pool_run(cpu->pool, n_strips, compute_strips, &j);
    }
}
