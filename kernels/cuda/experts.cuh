/* What the two ways to compute a mixture's experts share. */
#ifndef NTX_KERNELS_CUDA_EXPERTS_CUH
#define NTX_KERNELS_CUDA_EXPERTS_CUH

#include "kernels/cuda/matmul.cuh"

/* The addresses of matrices travel in kernels' parameters, which have room for 4 KiB. So each
 * launch computes one shelf of a mixture's experts. */
constexpr uint32_t SHELF_EXPERTS = 128;

struct expert_shelf {
    uint32_t first_expert, n_present;
    uint32_t present[SHELF_EXPERTS / 32]; /* a bit for each place */

    expert_shelf(const kern_experts &op, uint32_t first)
        : first_expert(first), n_present(0), present() {
        for (uint32_t place = 0; place < min_u64(SHELF_EXPERTS, op.n_experts - first); place++)
            if (op.host_experts[first + place].matrices[KERN_GATE])
                present[place / 32] |= 1u << place % 32, n_present++;
    }

    __host__ __device__ bool has(uint32_t place) const {
        return place < SHELF_EXPERTS && present[place / 32] >> place % 32 & 1;
    }

    DEVICE uint32_t place_of(const kern_choice *choice) const {
        return __ldcg(&choice->expert) - first_expert;
    }
};

inline input input_of(const kern_experts &op) {
    return {op.x, op.norm, op.norm_eps, op.n_embd, op.n_embd};
}

/* Teams are for one token or a few. Whether they suit does not depend on which experts are present.
 */
bool teams_suit(const kern_cuda *gpu, const kern_experts &op);
int teams(kern_cuda *gpu, const kern_experts &op, const expert_shelf &shelf, err *err);
size_t teams_scratch_bytes(const kern_limits *limits);

#endif
