/* What the kernels for a few tokens' experts share: finding a matrix, and a shared expert's blocks.
 */
#ifndef NTX_KERNELS_CUDA_EXPERT_GEMV_CUH
#define NTX_KERNELS_CUDA_EXPERT_GEMV_CUH

#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/gemv.cuh"

/* The experts of a launch. Unless the device has a table, they travel in the kernel's parameters,
 * which have room for 4 KiB. So an address takes 48 bits, and the other matrices lie at about the
 * same distances from the gate in all of them. In a slot of the cache a matrix keeps its offset
 * from a page of the file, so the rest of the distance repeats every few experts. */
struct expert_table {
    static constexpr uint32_t PERIOD = 32;

    const kern_expert *on_device; /* or NULL */
    bool has_all;
    ptrdiff_t distances[2]; /* of up and down */
    int16_t rests[PERIOD][2];
    uint32_t low[KERN_MAX_EXPERTS]; /* of the address, in units of KERN_EXPERT_ALIGN; or 0 */
    uint16_t high[KERN_MAX_EXPERTS];

    DEVICE const uint8_t *gate(uint32_t expert) const { /* unless the table is on the device */
        return (const uint8_t *)(((uint64_t)high[expert] << 32 | low[expert]) * KERN_EXPERT_ALIGN);
    }

    DEVICE const uint8_t *matrix(uint32_t expert, uint32_t which) const {
        if (on_device) return (const uint8_t *)__ldcg((const uint64_t *)&on_device[expert] + which);
        return gate(expert) + distance(expert, which);
    }

    __host__ __device__ ptrdiff_t distance(uint32_t expert, uint32_t which) const {
        return which == KERN_GATE ? 0 : distances[which - 1] + rests[expert % PERIOD][which - 1];
    }

    DEVICE bool has(uint32_t expert) const {
        return has_all ||
               (on_device ? matrix(expert, KERN_GATE) != nullptr : low[expert] | high[expert]);
    }

    /* Calls launch() for each set of the operation's experts that fit one table. */
    template <class Launch>
    int for_each_set(const kern_experts &op, Launch launch) {
        if ((on_device = op.device_experts)) return launch();
        bool is_done[KERN_MAX_EXPERTS] = {};
        for (uint32_t count, n_listed = 0; n_listed < op.n_experts && (count = fill(op, is_done));
             n_listed += count) {
            has_all = count == op.n_experts;
            if (launch() < 0) return -1;
        }
        return 0;
    }

    /* With the experts that are not done and are laid out like the first, which then are done too.
     */
    uint32_t fill(const kern_experts &op, bool *is_done) {
        uint32_t count = 0, known_rests = 0;
        for (uint32_t i = 0; i < op.n_experts; i++) {
            const void *const *matrices = op.host_experts[i].matrices;
            bool fits = matrices[KERN_GATE] && !is_done[i];
            for (int m = KERN_UP; fits && m < KERN_EXPERT_MATRICES; m++) {
                ptrdiff_t found = (intptr_t)matrices[m] - (intptr_t)matrices[KERN_GATE];
                if (count == 0) distances[m - 1] = found;
                if (!(known_rests >> i % PERIOD & 1))
                    rests[i % PERIOD][m - 1] = (int16_t)(found - distances[m - 1]);
                fits = found == distance(i, m);
            }
            known_rests |= (uint32_t)fits << i % PERIOD;
            uint64_t units = fits ? (uintptr_t)matrices[KERN_GATE] / KERN_EXPERT_ALIGN : 0;
            low[i] = (uint32_t)units, high[i] = (uint16_t)(units >> 32);
            is_done[i] |= fits, count += fits;
        }
        return count;
    }
};

/* The part of the work that is not a shared expert's. A weight's arithmetic costs about as much as
 * half a byte. */
inline double routed_share(const kern_experts &op) {
    if (!op.shared[0]) return 1;
    auto cost = [](quant_type type, uint64_t n_weights) {
        return quant_bytes(type, n_weights) + n_weights / 2.0;
    };
    double routed = 0, shared = 0, n_groups = min_u64(op.n_tokens * op.n_choices, op.n_experts);
    for (quant_type type : op.types)
        routed += n_groups * cost(type, (uint64_t)op.n_embd * op.n_ffn);
    for (const kern_matmul *product : op.shared)
        for (uint32_t m = 0; m < product->n_matrices; m++)
            shared += cost(product->w[m].type, (uint64_t)product->n_cols * product->w[m].n_rows);
    return routed / (routed + shared);
}

#endif
