/* A chunk of 32 tokens of one head of a delta net on tensor cores, for delta_chunks.cu.
 *
 * Let G be the sum of g since the state S, and let j be the tokens that token i follows. Then
 *
 *     d[i] = b[i] (v[i] - exp(G[i]) S^T k[i] - sum of exp(G[i] - G[j]) (k[i] . k[j]) d[j])
 *     o[i] =              exp(G[i]) S^T q[i] + sum of exp(G[i] - G[j]) (q[i] . k[j]) d[j]
 *
 * where the second sum includes i itself. All of that is matrix products, but for d standing on
 * both sides, which is a triangular system. Columns of S do not depend on each other, so a warp
 * keeps 16 of them in its registers and computes the same columns of d and o, all transposed: the
 * results of one product then are the left operand of the next as they are.
 *
 * Operands are rounded to TF32, which has a half's precision and a float's range. */
#ifndef NTX_KERNELS_CUDA_DELTA_TILES_CUH
#define NTX_KERNELS_CUDA_DELTA_TILES_CUH

#include "kernels/cuda/delta.cuh"

constexpr int CHUNK_TOKENS = WARP, N_OCTETS = CHUNK_TOKENS / 8;
constexpr int WARP_COLS = 16, N_WARPS = DELTA_SIZE / WARP_COLS, N_THREADS = N_WARPS * WARP;

/* The tensor cores' lane 4g + t. */
DEVICE uint32_t lane_g() {
    return threadIdx.x % WARP / 4;
}

DEVICE uint32_t lane_t() {
    return threadIdx.x % 4;
}

/* Rows g and g + 8 of a warp's transposed matrices are this column of S, and the next. */
DEVICE uint32_t lane_col() {
    return threadIdx.x / WARP * WARP_COLS + 2 * lane_g();
}

DEVICE uint4 as_operand(const float (&c)[4]) {
    return bit_cast<uint4>(float4{to_tf32(c[0]), to_tf32(c[2]), to_tf32(c[1]), to_tf32(c[3])});
}

/* A head of q, k or v for each token. Within each 32 floats a row is shuffled, so that operands can
 * be read along rows or across them without bank conflicts. */
struct head_tile {
    float rows[CHUNK_TOKENS][DELTA_SIZE];

    /* The token and the column come as a constant and a lane's part, whose bits do not overlap. */
    template <class T>
    DEVICE T &at(int octet, uint32_t row, int first_col, uint32_t col) {
        uint32_t shuffle = row % 2 * 16 ^ row / 2 % 4 * 8;
        return *(T *)(rows[8 * octet + row] + first_col / 32 * 32 +
                      ((first_col % 32 + col) ^ shuffle));
    }

    DEVICE float4 &my_four(uint32_t token) {
        return at<float4>(0, token, 0, threadIdx.x % WARP * 4);
    }

    /* Elements 16m + 4t ... of token 8 * octet + g. */
    DEVICE float4 operand(int octet, int m) {
        return at<float4>(octet, lane_g(), 16 * m, 4 * lane_t());
    }
};

/* A token j as others see it. */
struct ancestor {
    float log_decay;    /* G[j] */
    uint32_t followers; /* a bit for each token of the chunk that is j or comes after it */
};

/* What multiplies d[j] in d[i] or o[i], as [i][j]. The padding spreads banks. */
struct weight_tile {
    float rows[CHUNK_TOKENS][CHUNK_TOKENS + 8];

    DEVICE float2 &operand(int i_octet, int j_octet) {
        return *(float2 *)&rows[8 * i_octet + lane_g()][8 * j_octet + 2 * lane_t()];
    }
};

struct chunk_tiles {
    head_tile parts[DELTA_PARTS]; /* o replaces v */
    weight_tile for_d, for_o;
    ancestor tokens[CHUNK_TOKENS];
    float betas[CHUNK_TOKENS]; /* 0 past the last token */
};

/* By one warp. The weights among 8 tokens, W, become the inverse of I - W, which solves for their d
 * in one product. A lane finds a column, in two such blocks on the diagonal. */
DEVICE void invert_diagonal(weight_tile &w, uint32_t first_octet) {
    uint32_t first = 8 * (first_octet + threadIdx.x / 8 % 2), col = threadIdx.x % 8;
    float column[8];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i++) {
        column[i] = i == col;
#pragma unroll
        for (int j = 0; j < i; j++) column[i] += w.rows[first + i][first + j] * column[j];
    }
    __syncwarp();
    if (threadIdx.x % WARP >= 16) return;
#pragma unroll
    for (int i = 0; i < 8; i++) w.rows[first + i][first + col] = to_tf32(column[i]);
}

/* By the whole block, with a quarter of one of the two for each warp: the weights of 32 ancestors,
 * which have these keys. ARE_OWN says that they are the chunk's own tokens. */
template <bool ARE_OWN>
DEVICE void find_weights(chunk_tiles &tiles, head_tile &keys, const ancestor *ancestors) {
    uint32_t warp = threadIdx.x / WARP, i_octet = warp % 2 * 2, j_octet = warp / 2 % 2 * 2;
    bool is_for_d = warp < N_WARPS / 2;
    if (ARE_OWN && j_octet > i_octet) return;

    head_tile &left = tiles.parts[is_for_d ? DELTA_K : DELTA_Q];
    float sums[2][2][4] = {}; /* two of each, as one would wait for itself */
#pragma unroll
    for (int m = 0; m < DELTA_SIZE / 16; m++) {
        float4 upper = left.operand(i_octet, m), lower = left.operand(i_octet + 1, m);
#pragma unroll
        for (int n = 0; n < 2; n++) {
            float4 k = keys.operand(j_octet + n, m);
            mma_tf32(sums[n][0], bit_cast<uint4>(float4{upper.x, lower.x, upper.y, lower.y}),
                     {k.x, k.y});
            mma_tf32(sums[n][1], bit_cast<uint4>(float4{upper.z, lower.z, upper.w, lower.w}),
                     {k.z, k.w});
        }
    }

    weight_tile &weights = is_for_d ? tiles.for_d : tiles.for_o;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        uint32_t i = 8 * (i_octet + r) + lane_g();
        float log_decay = tiles.tokens[i].log_decay, factor = is_for_d ? -tiles.betas[i] : 1;
#pragma unroll
        for (int n = 0; n < 2; n++) {
            auto weight = [&](int e) {
                ancestor j = ancestors[8 * (j_octet + n) + 2 * lane_t() + e];
                float sum = sums[n][0][2 * r + e] + sums[n][1][2 * r + e];
                return j.followers >> i & 1
                           ? to_tf32(factor * __expf(log_decay - j.log_decay) * sum)
                           : 0;
            };
            weights.operand(i_octet + r, j_octet + n) = {weight(0), weight(1)};
        }
    }
    if (ARE_OWN && is_for_d && i_octet == j_octet) invert_diagonal(weights, i_octet);
}

/* A warp's columns of d and o, as the tensor cores' c: a lane has tokens 8n + 2t and the next. */
struct warp_results {
    float d[N_OCTETS][4], o[N_OCTETS][4];

    static DEVICE uint32_t token(int n, int e) { return 8 * n + 2 * lane_t() + e; }

    static DEVICE float2 &place(head_tile &tile, int n, int e) {
        return tile.at<float2>(n, 2 * lane_t() + e, 0, lane_col());
    }

    /* What 8 ancestors, with this d, give to the tokens from `first_octet` on. */
    DEVICE void add_ancestors(chunk_tiles &tiles, int j_octet, uint4 their_d, int first_octet) {
#pragma unroll
        for (int n = 0; n < N_OCTETS; n++) {
            if (n < first_octet) continue;
            mma_tf32(d[n], their_d, tiles.for_d.operand(n, j_octet));
            mma_tf32(o[n], their_d, tiles.for_o.operand(n, j_octet));
        }
    }

    /* Adds what the chunk's own tokens give each other, 8 at a time, and leaves o in v's place. */
    DEVICE void solve(chunk_tiles &tiles) {
#pragma unroll
        for (int n = 0; n < N_OCTETS; n++) {
            uint4 known = as_operand(d[n]);
            memset(d[n], 0, sizeof d[n]);
            mma_tf32(d[n], known, tiles.for_d.operand(n, n));
            uint4 solved = as_operand(d[n]);
            add_ancestors(tiles, n, solved, n + 1);
            mma_tf32(o[n], solved, tiles.for_o.operand(n, n));
#pragma unroll
            for (int e = 0; e < 2; e++) place(tiles.parts[DELTA_V], n, e) = {o[n][e], o[n][2 + e]};
        }
    }
};

/* A warp's columns of S, as the tensor cores' c. Keys come in the order in which k is read: a lane
 * has key 16m + 4t + 2e + p in s[m][p][e], and in s[m][p][2 + e] for its second column. */
struct warp_state {
    static constexpr int N_GROUPS = DELTA_SIZE / 16;
    float s[N_GROUPS][2][4];

    template <class Visit>
    DEVICE void for_each_pair(delta_matrix &matrix, Visit visit) {
        float *mine =
            &matrix.strips[lane_col() / DELTA_STRIP][4 * lane_t()][lane_col() % DELTA_STRIP];
#pragma unroll
        for (int m = 0; m < N_GROUPS; m++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                visit(*(float2 *)(mine + (16 * m + i) * DELTA_STRIP), s[m][i % 2][i / 2],
                      s[m][i % 2][2 + i / 2]);
    }

    DEVICE void load(delta_matrix &matrix) {
        for_each_pair(matrix, [](float2 pair, float &a, float &b) { a = pair.x, b = pair.y; });
    }

    DEVICE void store(delta_matrix &matrix) {
        for_each_pair(matrix, [](float2 &pair, float a, float b) { pair = {a, b}; });
    }

    /* d and o as they would be if each token came right after the state, and wrote nothing. */
    DEVICE warp_results read(chunk_tiles &tiles) const {
        warp_results r = {};
#pragma unroll
        for (int m = 0; m < N_GROUPS; m++) {
            uint4 even = as_operand(s[m][0]), odd = as_operand(s[m][1]);
#pragma unroll
            for (int n = 0; n < N_OCTETS; n++) {
                float4 k = tiles.parts[DELTA_K].operand(n, m),
                       q = tiles.parts[DELTA_Q].operand(n, m);
                mma_tf32(r.d[n], even, {k.x, k.z});
                mma_tf32(r.o[n], even, {q.x, q.z});
                mma_tf32(r.d[n], odd, {k.y, k.w});
                mma_tf32(r.o[n], odd, {q.y, q.w});
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * N_OCTETS; i++) {
            int n = i / 2, e = i % 2;
            float decay = __expf(tiles.tokens[r.token(n, e)].log_decay),
                  beta = tiles.betas[r.token(n, e)];
            float2 v = r.place(tiles.parts[DELTA_V], n, e);
            r.d[n][e] = beta * (v.x - decay * r.d[n][e]);
            r.d[n][2 + e] = beta * (v.y - decay * r.d[n][2 + e]);
            r.o[n][e] *= decay, r.o[n][2 + e] *= decay;
        }
        return r;
    }

    /* To the end of a chain: S = exp(G) S + sum of exp(G - G[j]) k[j] d[j]^T. */
    DEVICE void advance(chunk_tiles &tiles, const warp_results &r) {
        float log_decay = tiles.tokens[CHUNK_TOKENS - 1].log_decay, decay = expf(log_decay);
#pragma unroll
        for (int i = 0; i < N_GROUPS * 8; i++) s[i / 8][i / 4 % 2][i % 4] *= decay;
#pragma unroll
        for (int n = 0; n < N_OCTETS; n++) {
            float faded[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                faded[i] =
                    r.d[n][i] * __expf(log_decay - tiles.tokens[r.token(n, i % 2)].log_decay);
            uint4 d = as_operand(faded);
#pragma unroll
            for (int m = 0; m < N_GROUPS; m++) {
                head_tile &keys = tiles.parts[DELTA_K];
                float2 first = keys.at<float2>(n, 2 * lane_t(), 16 * m, 2 * lane_g());
                float2 second = keys.at<float2>(n, 2 * lane_t() + 1, 16 * m, 2 * lane_g());
                mma_tf32(s[m][0], d, {first.x, second.x});
                mma_tf32(s[m][1], d, {first.y, second.y});
            }
        }
    }
};

#endif
