/* Matrix products. A batch is taken in slabs of tokens: the threads first normalize and quantize a
 * slab into scratch memory, and then share out the matrices' rows. */
#include <string.h>

#include "kernels/cpu/ops.h"
#include "shared/util.h"

enum {
    SLAB_TOKENS =
        4 * ISA_TOKENS,     /* enough to hide reading the weights, and its tiles stay cached */
    ITEM_ROWS = 16,         /* a cache line of outputs */
    LOOKAHEAD_BYTES = 2048, /* covers memory's latency */
};

struct slab {
    const struct isa *isa;
    const struct kern_matmul *op;
    uint32_t first_token, n_tokens, n_tiles;
    const float *x;     /* [n_tokens][n_cols], after the norm */
    float *normed;      /* where the norm puts it */
    struct tile *tiles; /* NULL if no matrix is quantized; else for each ISA_TOKENS as in dots */
};

static size_t normed_bytes(uint32_t n_tokens, uint32_t n_cols) {
    return round_up(min_u64(n_tokens, SLAB_TOKENS) * n_cols * sizeof(float), KERN_ALIGN);
}

size_t cpu_scratch_bytes(const struct kern_limits *limits) {
    size_t n_tiles = min_u64(limits->n_tokens, SLAB_TOKENS) * div_up(limits->n_cols, TILE_COLS);
    return normed_bytes(limits->n_tokens, limits->n_cols) + n_tiles * sizeof(struct tile);
}

static bool is_quantized(enum quant_type type) {
    return quant_info(type)->block_weights > 1;
}

static void quantize_token(const struct slab *s, uint32_t token) {
    size_t n_cols = s->op->n_cols, first = round_down(token, ISA_TOKENS), at = 0;
    size_t stride = min_u64(ISA_TOKENS, s->n_tokens - first);
    const float *x = s->x + token * n_cols;
    struct tile *tile = s->tiles + first * s->n_tiles + (token - first);
    for (; at + TILE_COLS <= n_cols; at += TILE_COLS, tile += stride)
        s->isa->quantize(x + at, tile);
    if (at < n_cols) {
        float padded[TILE_COLS] = {0};
        memcpy(padded, x + at, (n_cols - at) * sizeof *x);
        s->isa->quantize(padded, tile);
    }
}

static void prepare_tokens(const void *job, uint32_t begin, uint32_t end) {
    const struct slab *s = job;
    const struct kern_matmul *op = s->op;
    for (uint32_t token = begin; token < end; token++) {
        if (op->norm)
            s->isa->normalize(op->x + (size_t)(s->first_token + token) * op->n_cols, op->norm,
                              op->norm_eps, s->normed + (size_t)token * op->n_cols, op->n_cols);
        if (s->tiles) quantize_token(s, token);
    }
}

/* A piece of one output, small enough for a call of the inner loops. */
struct patch {
    uint32_t first_row, n_rows, first_token, n_tokens;
};

static void multiply(const struct slab *s, const struct kern_matrix *w, struct patch p,
                     float (*out)[ISA_ROWS]) {
    size_t n_cols = s->op->n_cols;
    size_t row_bytes = quant_bytes(w->type, n_cols);
    const char *rows = (const char *)w->data + p.first_row * row_bytes;
    bool streams = p.n_tokens == 1 && is_quantized(w->type);
    struct dots dots = {
        .rows = rows,
        .next = rows + (streams ? LOOKAHEAD_BYTES : ISA_PANEL_ROWS * row_bytes),
        .type = w->type,
        .n_rows = p.n_rows,
        .n_cols = s->op->n_cols,
        .n_tokens = p.n_tokens,
        .out = out,
    };
    if (is_quantized(w->type)) {
        dots.tiles = s->tiles + (size_t)p.first_token * s->n_tiles;
        s->isa->dot_tiles(&dots);
    } else {
        dots.floats = s->x + p.first_token * n_cols;
        s->isa->dot_floats(&dots);
    }
}

static void compute_patch(const struct slab *s, uint32_t output, struct patch p) {
    const struct kern_matmul *op = s->op;
    _Alignas(64) float out[ISA_TOKENS][ISA_ROWS], up[ISA_TOKENS][ISA_ROWS];
    multiply(s, &op->w[output], p, out);
    if (op->epilogue == KERN_SWIGLU) multiply(s, &op->w[1], p, up);

    size_t width = op->w[output].n_rows;
    float *y = op->y[output] + (s->first_token + p.first_token) * width + p.first_row;
    for (uint32_t t = 0; t < p.n_tokens; t++, y += width) {
        if (op->epilogue == KERN_SWIGLU) s->isa->swiglu(out[t], up[t], p.n_rows);
        if (op->epilogue == KERN_ADD)
            for (uint32_t r = 0; r < p.n_rows; r++) y[r] += out[t][r];
        else
            memcpy(y, out[t], p.n_rows * sizeof *y);
    }
}

static void compute_rows(const struct slab *s, uint32_t output, uint32_t begin, uint32_t end) {
    for (uint32_t row = begin; row < end; row += ISA_ROWS)
        for (uint32_t token = 0; token < s->n_tokens; token += ISA_TOKENS)
            compute_patch(s, output,
                          (struct patch){row, (uint32_t)min_u64(ISA_ROWS, end - row), token,
                                         (uint32_t)min_u64(ISA_TOKENS, s->n_tokens - token)});
}

static uint32_t count_outputs(const struct kern_matmul *op) {
    return op->epilogue == KERN_STORE ? op->n_matrices : 1;
}

/* Items run through the rows of one output after the other. */
static void compute_items(const void *job, uint32_t begin, uint32_t end) {
    const struct slab *s = job;
    uint64_t first_item = 0;
    for (uint32_t output = 0; output < count_outputs(s->op); output++) {
        uint32_t n_rows = s->op->w[output].n_rows;
        compute_rows(s, output,
                     (uint32_t)min_u64(sub_or_zero(begin, first_item) * ITEM_ROWS, n_rows),
                     (uint32_t)min_u64(sub_or_zero(end, first_item) * ITEM_ROWS, n_rows));
        first_item += div_up(n_rows, ITEM_ROWS);
    }
}

void cpu_matmul(const struct cpu *cpu, const struct kern_matmul *op) {
    struct slab s = {
        .isa = cpu->isa,
        .op = op,
        .n_tiles = (uint32_t)div_up(op->n_cols, TILE_COLS),
        .normed = op->scratch,
    };
    uint32_t n_items = 0;
    for (uint32_t i = 0; i < op->n_matrices; i++) {
        if (i < count_outputs(op)) n_items += (uint32_t)div_up(op->w[i].n_rows, ITEM_ROWS);
        if (is_quantized(op->w[i].type))
            s.tiles = (void *)((char *)op->scratch + normed_bytes(op->n_tokens, op->n_cols));
    }
    for (; s.first_token < op->n_tokens; s.first_token += SLAB_TOKENS) {
        s.n_tokens = (uint32_t)min_u64(SLAB_TOKENS, op->n_tokens - s.first_token);
        s.x = op->norm ? s.normed : op->x + (size_t)s.first_token * op->n_cols;
        pool_run(cpu->pool, s.n_tokens, prepare_tokens, &s);
        pool_run(cpu->pool, n_items, compute_items, &s);
    }
}
