/* What `attend` does for a relative bias. The tensor cores score the keys, and each lane adds the
 * biases of its own slots. Pages that lie beyond the table cost nothing more. */
#ifndef NTX_KERNELS_CUDA_ATTENTION_RELATIVE_CUH
#define NTX_KERNELS_CUDA_ATTENTION_RELATIVE_CUH

#include "kernels/cuda/attention.cuh"

/* One of a lane's two rows. A key's distance is the number of later slots that the row sees, which
 * holds in a tree too. */
struct relative_row {
    const float4 *terms;
    uint32_t n_later; /* after the last page that it has taken */

    DEVICE void begin(const kern_attention &op, const query_tile &t, uint32_t row) {
        uint32_t i = t.token(row), first_slot = t.first_page * PAGE;
        terms = (const float4 *)(op.relative.terms + t.head(op, row) * op.relative.n_terms);
        n_later = first_slot > t.span.first_slot + i
                      ? 0
                      : kern_span_n_seen(&t.span, op.tables, i, first_slot);
    }

    /* Turns row r's products with the next page's keys into scores in base 2. `visible` has a bit
     * for each slot, as if there were no window. */
    template <int D, int ROWS>
    DEVICE void score(const kern_relative &relative, warp_rows<D, ROWS> &rows, int r, float factor,
                      uint64_t visible) {
        constexpr int COUNT = warp_rows<D, ROWS>::SLOTS / 4;
        n_later -= __popcll(visible);
        visible >>= rows.first_slot() + threadIdx.x % 4 * 2;
        float biases[COUNT] = {};
        uint32_t n_quads = n_later < relative.n_distances ? relative.n_terms / 4 : 0;
        for (uint32_t quad = 0; quad < n_quads; quad++) {
            float4 a = terms[quad];
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                uint32_t distance = n_later + __popcll(visible >> (i / 2 * 8 + i % 2) >> 1);
                if (distance >= relative.n_distances) continue;
                float4 b = ((const float4 *)relative.table)[(size_t)distance * n_quads + quad];
                biases[i] += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
            }
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float &s = rows.scores[i / 2][2 * r + i % 2];
            s = s * factor + biases[i] * (float)M_LOG2E;
        }
    }
};

#endif
