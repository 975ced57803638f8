/* Passes floats and keys between the blocks of one launch, in half of the time that a barrier and a
 * load would take. A word is 0 until it is posted, so readers poll the data itself.
 *
 * Launches take turns with two boxes, and each empties the one that the next will use. They must
 * all have the same grid, whose blocks run at once. */
#ifndef NTX_KERNELS_CUDA_MAILBOX_CUH
#define NTX_KERNELS_CUDA_MAILBOX_CUH

#include "kernels/cuda/polling.cuh"

constexpr int MAX_MAILBOX_BLOCKS = 256;

/* In global memory, where it starts as zeros. */
template <class Box>
struct mailboxes {
    Box boxes[2];
    uint32_t turns[MAX_MAILBOX_BLOCKS];

    /* By all threads, after await_inputs. */
    DEVICE uint32_t my_turn() const { return __ldcg(&turns[blockIdx.x]); }

    /* The same, after a barrier that follows my_turn. */
    DEVICE void end_turn(uint32_t turn) {
        static_assert(sizeof(Box) % CHUNK == 0 && alignof(Box) >= CHUNK);
        for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < sizeof(Box) / CHUNK;
             i += gridDim.x * blockDim.x)
            ((uint4 *)&boxes[!turn])[i] = {};
        if (threadIdx.x == 0) turns[blockIdx.x] = !turn;
    }
};

/* The one float that would be 0 is a NaN, and becomes another. */
DEVICE uint32_t word_of(float value) {
    return max(~__float_as_uint(value), 1u);
}

DEVICE float float_of(uint32_t word) {
    return __uint_as_float(~word);
}

DEVICE void post_word(uint32_t *place, uint32_t word) {
    *(volatile uint32_t *)place = word;
}

DEVICE uint32_t await_word(const uint32_t *place) {
    uint32_t word;
    do word = peek_one(place);
    while (word == 0);
    return word;
}

/* N runs of eight floats, `stride` apart, all polled at once. Those from `end` on are zeros. */
template <int N>
DEVICE void await_floats(float (&to)[N][8], const uint32_t *words, uint32_t first, uint32_t stride,
                         uint32_t end) {
    uint4 fours[2 * N] = {};
    auto place = [&](int i) { return first + i / 2 * stride + i % 2 * 4; };
    auto is_due = [&](int i) {
        return place(i) < end && min(min(fours[i].x, fours[i].y), min(fours[i].z, fours[i].w)) == 0;
    };
    for (bool has_polled = true; has_polled;) {
        has_polled = false;
#pragma unroll
        for (int i = 0; i < 2 * N; i++)
            if (is_due(i)) fours[i] = peek_four(words + place(i)), has_polled = true;
    }
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
        uint32_t four[] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
        for (int k = 0; k < 4; k++)
            to[i / 2][i % 2 * 4 + k] = place(i) < end ? float_of(four[k]) : 0;
    }
}

#endif
