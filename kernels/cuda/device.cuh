/* The instructions that CUDA C++ has no words for, and sums over lanes. */
#ifndef NTX_KERNELS_CUDA_DEVICE_CUH
#define NTX_KERNELS_CUDA_DEVICE_CUH

#include <cuda_fp16.h>
#include <stdint.h>
#include <string.h>

/* Arrays stay in registers only if everything that touches them is inlined. */
#define DEVICE __device__ __forceinline__

/* Limits a kernel's registers so that n_blocks of its blocks fit on a multiprocessor, which on some
 * cards holds only 1,536 threads. */
#define KERNEL(n_threads, n_blocks) __global__ __launch_bounds__(n_threads, n_blocks)
#define JOB(type) const __grid_constant__ type

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = ~0u;

__host__ __device__ constexpr uint32_t ceil_div(uint32_t value, uint32_t step) {
    return (value + step - 1) / step;
}

template <class To, class From>
DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy((void *)&to, &from, sizeof to);
    return to;
}

/* As unsigned numbers, these have the order of their floats, and -0 ties with 0. */
DEVICE uint32_t ordered_bits(float value) {
    uint32_t bits = value == 0 ? 0 : __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float from_ordered_bits(uint32_t bits) {
    return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

/* The largest power of two that is at most `magnitude`, but large enough to divide by. */
DEVICE float power_of_two_below(float magnitude) {
    return __uint_as_float(__float_as_uint(fmaxf(magnitude, 0x1p-100f)) & 0x7f800000);
}

/* (set & mask) | (clear & ~mask), as one instruction that the compiler will not take apart. */
DEVICE uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
    asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(set), "r"(clear));
    return mask;
}

/* Keeps the compiler from taking an address apart, to redo its sum for each offset from it. */
template <class T>
DEVICE T *opaque(T *address) {
    asm("" : "+l"(address));
    return address;
}

/* The same value, which the compiler now takes to change with a loop's counter, below 2^31. */
DEVICE uint32_t unhoisted(uint32_t value, uint32_t counter) {
    return select_bits(1u << 31, counter, value);
}

/* __dp4a for unsigned bytes times signed ones. */
DEVICE int dp4a_unsigned(uint32_t a, int b, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

/* exp2f without its detour for results that are all but zero. */
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

/* threadIdx.x / WARP, for all lanes at once. The compiler then knows that they agree, and needs
 * neither a register in each for what follows from it, nor code for their parting. */
DEVICE uint32_t warp_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

/* Over each N neighbouring lanes, all of which get the same bits. */
template <int N = WARP, class T>
DEVICE T lanes_sum(T value) {
#pragma unroll
    for (int step = N / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

template <int N = WARP>
DEVICE float lanes_max(float value) {
#pragma unroll
    for (int step = N / 2; step; step /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

/* Waits until the kernel before has ended, and lets the next one start. Until then a kernel writes
 * no device memory, and reads only what struct kern_cuda allows. The other order would let three
 * kernels compete for multiprocessors, and spreads their blocks unevenly. */
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Whether this is the last of n_blocks to arrive, which then sees what the others wrote before. One
 * thread of each calls it, between two barriers. The counter starts and ends at 0. */
DEVICE bool count_arrival(uint32_t *counter, uint32_t n_blocks) {
    uint32_t n_before;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(n_before)
                 : "l"(counter), "r"(n_blocks - 1)
                 : "memory");
    return n_before == n_blocks - 1;
}

constexpr int CACHE_LINE_BYTES = 128;

/* L2 is coherent, so this is safe whoever still writes there. */
DEVICE void prefetch_line(const void *data) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

/* By one warp. */
DEVICE void prefetch(const void *data, uint32_t size) {
#pragma unroll 1
    for (uint32_t at = threadIdx.x % WARP * CACHE_LINE_BYTES; at < size;
         at += WARP * CACHE_LINE_BYTES)
        prefetch_line((const char *)data + at);
}

DEVICE uint32_t shared_address(const void *shared) {
    return (uint32_t)__cvta_generic_to_shared(shared);
}

/* The same pointer, which the compiler will keep in a register, and not work out again and again.
 */
template <class T>
DEVICE T *kept_shared(T *shared) {
    uint32_t address = shared_address(shared);
    asm("" : "+r"(address));
    return (T *)__cvta_shared_to_generic(address);
}

/* Copies to shared memory move aligned chunks, and run in the background. A thread closes a batch
 * of them with fetch_commit, and fetch_wait<N> waits for all but its last N batches. */
constexpr int CHUNK = 16;

DEVICE void fetch_chunk(void *shared, const void *global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(global)
                 : "memory");
}

/* Reads only the first n_bytes, and fills up with zeros. */
DEVICE void fetch_chunk(void *shared, const void *global, int n_bytes) {
    asm volatile(
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
        "l"(global), "r"(n_bytes)
        : "memory");
}

DEVICE void fetch_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int N>
DEVICE void fetch_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory");
}

DEVICE uint32_t half_pair(float first, float second) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
}

/* Tensor cores: c[16][8] += a[16][16] * b[16][8], on pairs of halves.
 * Lane 4g + t holds, with k = 2t and 2t + 1 in each pair,
 *     a[g][k], a[g + 8][k], a[g][k + 8], a[g + 8][k + 8];  b[k][g], b[k + 8][g];
 *     c[g][2t], c[g][2t + 1], c[g + 8][2t], c[g + 8][2t + 1]. */
DEVICE void mma_halves(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

/* The same with one TF32 number in place of each pair: a float, cut to a half's precision. */
DEVICE void mma_tf32(float (&c)[4], uint4 a, float2 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(__float_as_uint(b.x)),
          "r"(__float_as_uint(b.y)));
}

/* Half as deep. */
DEVICE void mma_tf32(float (&c)[4], uint2 a, uint32_t b) {
    asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(b));
}

/* c = start + a * b in integers, with four signed bytes in place of each pair of halves. */
DEVICE void mma_bytes(uint32_t (&c)[4], uint4 a, uint2 b, uint32_t start) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(start));
}

/* Half as deep. */
DEVICE void mma_bytes(uint32_t (&c)[4], uint2 a, uint32_t b, uint32_t start) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
        : "r"(a.x), "r"(a.y), "r"(b), "r"(start));
}

/* Rounded to the nearest, in place of being cut. */
DEVICE float to_tf32(float x) {
    uint32_t bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return __uint_as_float(bits);
}

/* Four 8 x 8 tiles of halves. Lane 8i + r names row r of tile i; lane 4g + t gets elements 2t and
 * 2t + 1 of each tile's row g, or of its column g. */
DEVICE uint4 load_tile_rows(const void *shared) {
    uint4 tiles;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles.x), "=r"(tiles.y), "=r"(tiles.z), "=r"(tiles.w)
                 : "r"(shared_address(shared))
                 : "memory");
    return tiles;
}

DEVICE uint4 load_tile_columns(const void *shared) {
    uint4 tiles;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(tiles.x), "=r"(tiles.y), "=r"(tiles.z), "=r"(tiles.w)
                 : "r"(shared_address(shared))
                 : "memory");
    return tiles;
}

#endif
