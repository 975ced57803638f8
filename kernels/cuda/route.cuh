/* From a token's scores to its choices, for route.cu and expert_token.cu. */
#ifndef NTX_KERNELS_CUDA_ROUTE_CUH
#define NTX_KERNELS_CUDA_ROUTE_CUH

#include "kernels/cuda/matmul.cuh"

/* A single token's score is added up by so many warps, eight columns a thread. */
constexpr int SCORE_WARPS = 8;

enum weighing { BY_SOFTMAX, BY_SIGMOID, BY_ROOT };

/* Keys have the order of their scores, and a place for every NaN. None is 0. */
DEVICE uint32_t key_of(float score) {
    return max(ordered_bits(score), 1u);
}

struct ranked {
    uint32_t key, expert;
};

/* By one warp, in which a lane holds the keys of every 32nd expert. The best one's becomes 0. */
template <int N_KEYS>
DEVICE ranked take_best(uint32_t (&keys)[N_KEYS]) {
    uint32_t lane = threadIdx.x % WARP, key = 0, expert = 0;
#pragma unroll
    for (int i = 0; i < N_KEYS; i++)
        if (keys[i] > key) key = keys[i], expert = i * WARP + lane;
    uint32_t best = __reduce_max_sync(ALL_LANES, key);
    expert = __reduce_min_sync(ALL_LANES, key == best ? expert : UINT32_MAX);
#pragma unroll
    for (int i = 0; i < N_KEYS; i++)
        if (expert == i * WARP + lane) keys[i] = 0;
    return {best, expert};
}

/* Lane c has choice c, and gets its weight. So it is with weigh_by_share. */
DEVICE float weigh_by_softmax(const kern_route &op, uint32_t expert, float score) {
    float highest = __shfl_sync(ALL_LANES, score, 0);
    float power = threadIdx.x % WARP < op.n_choices ? expf(score - highest) : 0;
    float weight = power / lanes_sum<KERN_MAX_CHOICES>(power);
    return op.expert_scales ? weight * op.expert_scales[expert] : weight;
}

DEVICE float weigh_by_share(const kern_route &op, float weight) {
    float total = lanes_sum<KERN_MAX_CHOICES>(threadIdx.x % WARP < op.n_choices ? weight : 0);
    float divisor = op.sigmoid.normalizes ? fmaxf(total, kern_least_sum(&op.sigmoid)) : 1;
    return weight * (op.sigmoid.scale / divisor);
}

/* Without contraction, so that every kernel ranks alike. */
DEVICE float sigmoid_rank(float score, float bias) {
    return __fadd_rn(sigmoid(score), bias);
}

template <int N_KEYS>
DEVICE kern_choice choose_by_softmax(const kern_route &op, const uint32_t *all_keys) {
    uint32_t lane = threadIdx.x % WARP, keys[N_KEYS], my_key = 0, my_expert = 0;
#pragma unroll
    for (int i = 0; i < N_KEYS; i++)
        keys[i] = i * WARP + lane < op.n_experts ? __ldcg(all_keys + i * WARP + lane) : 0;

#pragma unroll 1
    for (uint32_t c = 0; c < op.n_choices; c++) {
        ranked best = take_best(keys);
        if (lane == c) my_key = best.key, my_expert = best.expert;
    }

    return {my_expert, weigh_by_softmax(op, my_expert, from_ordered_bits(my_key))};
}

/* Lane g ranks group g, and the keys in all but the best groups become 0. */
template <int N_KEYS>
DEVICE void keep_best_groups(const kern_route &op, uint32_t (&keys)[N_KEYS]) {
    static_assert(KERN_MAX_GROUPS <= WARP);
    uint32_t lane = threadIdx.x % WARP, size = op.n_experts / op.sigmoid.n_groups;
    uint32_t group_key[1] = {0}, kept[N_KEYS] = {};
    auto is_in = [&](uint32_t group, int i) { return i * WARP + lane - group * size < size; };
#pragma unroll 1
    for (uint32_t group = 0; group < op.sigmoid.n_groups; group++) {
        uint32_t members[N_KEYS];
#pragma unroll
        for (int i = 0; i < N_KEYS; i++) members[i] = is_in(group, i) ? keys[i] : 0;
        float first = from_ordered_bits(take_best(members).key),
              second = from_ordered_bits(take_best(members).key);
        if (lane == group) group_key[0] = key_of(first + second);
    }
#pragma unroll 1
    for (uint32_t place = 0; place < op.sigmoid.n_best_groups; place++) {
        uint32_t group = take_best(group_key).expert;
#pragma unroll
        for (int i = 0; i < N_KEYS; i++)
            if (is_in(group, i)) kept[i] = keys[i];
    }
#pragma unroll
    for (int i = 0; i < N_KEYS; i++) keys[i] = kept[i];
}

/* Past the last expert, that one is loaded again, so that no load waits. */
template <int N_KEYS, weighing HOW>
DEVICE kern_choice choose_by_sigmoid(const kern_route &op, uint32_t token,
                                     const uint32_t *all_keys) {
    auto weight_of = [&](uint32_t expert) {
        float score = from_ordered_bits(__ldcg(all_keys + expert));
        return HOW == BY_ROOT ? kern_root_weight(&op, token, expert, score) : sigmoid(score);
    };
    auto rank_of = [&](uint32_t expert) {
        float score = from_ordered_bits(__ldcg(all_keys + expert));
        return HOW == BY_ROOT ? kern_root_rank(&op, token, expert, score)
                              : sigmoid_rank(score, op.rank_bias[expert]);
    };
    uint32_t lane = threadIdx.x % WARP, keys[N_KEYS], my_expert = 0;
#pragma unroll
    for (int i = 0; i < N_KEYS; i++) {
        uint32_t expert = min(i * WARP + lane, op.n_experts - 1);
        uint32_t key = key_of(rank_of(expert));
        keys[i] = i * WARP + lane < op.n_experts ? key : 0;
    }
    if (op.sigmoid.n_groups) keep_best_groups(op, keys);

#pragma unroll 1
    for (uint32_t c = 0; c < op.n_choices; c++) {
        uint32_t expert = take_best(keys).expert;
        if (lane == c) my_expert = expert;
    }

    return {my_expert, weigh_by_share(op, weight_of(my_expert))};
}

/* By one warp. Lane c gets choice c. */
template <weighing HOW, int N_KEYS = 4>
DEVICE kern_choice choose(const kern_route &op, uint32_t token, const uint32_t *all_keys) {
    if constexpr (N_KEYS * WARP < KERN_MAX_EXPERTS)
        if (op.n_experts > N_KEYS * WARP) return choose<HOW, 2 * N_KEYS>(op, token, all_keys);
    if constexpr (HOW == BY_SOFTMAX)
        return choose_by_softmax<N_KEYS>(op, all_keys);
    else
        return choose_by_sigmoid<N_KEYS, HOW>(op, token, all_keys);
}

/* A shared expert counts as one after the others. Past the last expert, that one repeats. */
DEVICE const float *router_row(const kern_route &op, uint32_t expert) {
    if (expert >= op.n_experts && op.shared_router) return op.shared_router;
    return op.router + min(expert, op.n_experts - 1) * op.n_embd;
}

/* Whether the last launch is held, and routes a few tokens. If so, its operation is copied. */
bool is_route_held(const kern_cuda *gpu, kern_route *op);

#endif
