/* Inkling 2. Its layers come in groups, and each block reads a mix of the groups' sums. A looped
 * model runs its middle layers in several rounds, each of which starts afresh, has its own state,
 * and gets messages from the round before. */
#include <errno.h>
#include <math.h>

#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/depth.h"
#include "gpuworker/blocks/relative.h"
#include "kernels/depth.h"

enum { Q, K, V, FFN, N_INPUTS };

/* Files name a loop's parts in two ways: llama.cpp's, and the earlier one that Unsloth's have. */
struct loop_names {
    const char *count, *start, *end;
    const char *gates[N_INPUTS];
};

static const struct loop_names by_layer = {
    "loop.count",
    "loop.start",
    "loop.end",
    {"loop_q_ctrl", "loop_k_ctrl", "loop_v_ctrl", "loop_ffn_ctrl"}};

/* These files count a layer, and list its keys, each time that it runs. */
static const struct loop_names by_visit = {
    "num_loops", "loop.core_start", "loop.core_end", {"loop_attn", "loop_k", "loop_v", "loop_mlp"}};

struct inkling {
    const struct loop_names *names;
    struct relative_shape attention[2]; /* without a window, and with one */
    struct ffn_shape ffn;
    uint32_t has_window[WORK_MAX_LAYERS], group_size;
    uint32_t loop_start, loop_end, n_rounds, rank;

    uint32_t latest_sum;
    uint64_t sums, last_round; /* that the next block reads, and that its messages do */
};

static float key_positive(struct builder *b, const char *key) {
    float value = key_real(b, key, NAN);
    if (value == 0) key_refuse(b, key, "a limit of 0");
    return value;
}

static struct relative_shape read_attention(struct builder *b, const uint32_t *has_window,
                                            bool windowed) {
    uint32_t n_heads = key_of_kind(b, "attention.head_count", has_window, windowed, 0);
    uint32_t n_kv_heads = key_of_kind(b, "attention.head_count_kv", has_window, windowed, n_heads);
    bool has_own_size = windowed && key_u32(b, "attention.key_length_swa", 0);
    key_count(b, has_own_size ? "attention.key_length_swa" : "attention.key_length",
              KERN_MAX_RELATIVE_SIZE, b->model->n_embd / n_heads);

    struct relative_shape s = {
        .heads = attention_read_heads(b, n_heads, n_kv_heads, has_own_size ? "_swa" : "")};
    s.heads.norms_values = true;
    s.n_terms = key_count(b, "attention.relative_length", KERN_MAX_PLAIN_SIZE, 0);
    if (s.n_terms % 4) key_refuse(b, "attention.relative_length", "a bias of other than 4n terms");
    s.n_distances = key_count(
        b, windowed ? "attention.sliding_window" : "attention.relative_extent", INT32_MAX, 0);
    s.heads.window_size = windowed ? s.n_distances : 0;
    s.head_limit = key_positive(b, "attention.qk_clip");
    s.terms_limit = key_positive(b, "attention.relative_clip");
    return s;
}

static struct ffn_shape read_experts(struct builder *b) {
    struct ffn_shape ffn = ffn_read(b, FFN_SIGMOID_EXPERTS);
    if (!key_bool(b, "expert_weights_norm", true))
        key_refuse(b, "expert_weights_norm", "leaving the experts' weights unnormalized");
    ffn.sigmoid.normalizes = KERN_NORMALIZES_ANY_SUM;
    ffn.caps.gate = key_positive(b, "activation.situ_beta");
    ffn.caps.up = key_positive(b, "activation.situ_linear_beta");
    ffn.replaces_input = true;
    return ffn;
}

static void read_loop(struct builder *b, struct inkling *s) {
    s->n_rounds = key_count(b, s->names->count, KERN_MAX_SUMS, 0);
    s->loop_end = key_count(b, s->names->end, b->model->n_layers, 0);
    s->loop_start = key_count(b, s->names->start, s->loop_end - 1, 0);
    s->rank = key_count(b, "loop.gate_rank", KERN_MAX_COLS, 0);
    if (s->loop_start % s->group_size || s->loop_end % s->group_size)
        key_refuse(b, s->loop_start % s->group_size ? s->names->start : s->names->end,
                   "a loop over a part of a group of layers");
    if (s->n_rounds == 1) shards_ignore(b->shards, "*loop_*");
}

/* Leaves the layers that have weights, of all that `block_count` has counted. */
static void drop_later_rounds(struct builder *b, struct inkling *s) {
    struct model *m = b->model;
    uint32_t n_looped = s->loop_end - s->loop_start, n_later = (s->n_rounds - 1) * n_looped;
    if (s->loop_end + n_later > m->n_layers)
        key_refuse(b, "block_count", "fewer layers than the loop runs");
    if (b->has_failed) return;
    for (uint32_t visit = s->loop_end; visit < s->loop_end + n_later; visit++)
        if (s->has_window[visit] != s->has_window[visit - n_looped])
            key_refuse(b, "attention.sliding_window_pattern", "a window in only some rounds");
    m->n_layers -= n_later;
    for (uint32_t layer = s->loop_end; layer < m->n_layers; layer++)
        s->has_window[layer] = s->has_window[layer + n_later];
}

static struct depth_mix take_message_query(struct builder *b, const struct inkling *s,
                                           uint32_t layer, uint32_t input) {
    uint32_t n_embd = b->model->n_embd;
    if (s->names == &by_layer)
        return (struct depth_mix){
            s->last_round, build_vector(b, "loop_msg_query.weight", n_embd, N_INPUTS), input};

    /* Two tensors have two rows for each looped layer: one for Q and FFN, and one for K and V. */
    const char *name =
        input == K || input == V ? "loop_kv_res_query.weight" : "loop_res_query.weight";
    b->layer = BUILD_NO_LAYER;
    const struct vector *all = build_vector(b, name, n_embd, 2 * (s->loop_end - s->loop_start));
    return (struct depth_mix){s->last_round, all, 2 * (layer - s->loop_start) + (input >= V)};
}

static void add_input(struct builder *b, const struct inkling *s, uint32_t layer, uint32_t input,
                      const struct vector *queries, uint32_t row) {
    static const enum depth_input places[] = {DEPTH_RESIDUAL, DEPTH_KEYS, DEPTH_VALUES,
                                              DEPTH_RESIDUAL};
    struct depth_message message = {.rank = s->rank, .prefix = s->names->gates[input]};
    if (b->is_repeating) message.mix = take_message_query(b, s, layer, input);
    add_depth_read(b, layer, places[input], (struct depth_mix){s->sums, queries, row},
                   b->is_repeating ? &message : NULL);
}

static void add_layer(struct builder *b, struct inkling *s, uint32_t layer) {
    bool has_window = s->has_window[layer], starts_group = layer % s->group_size == 0;
    bool has_three_inputs = layer > 0 && (!has_window || b->is_repeating);
    uint32_t n_embd = b->model->n_embd;
    b->layer = layer;
    const struct vector *queries =
        build_vector_if(b, layer > 0 ? TENSOR_NEEDED : TENSOR_ABSENT, "attn_res_query.weight",
                        n_embd, has_window ? 1 : 3);
    for (uint32_t input = Q; input <= (has_three_inputs ? V : Q); input++)
        add_input(b, s, layer, input, queries, has_window ? 0 : input);
    add_relative_attention(b, layer, &s->attention[has_window], has_three_inputs);

    if (starts_group) s->sums |= UINT64_C(1) << ++s->latest_sum;
    add_depth_write(b, layer, "attn_post_conv.weight", s->latest_sum, !starts_group);
    add_input(b, s, layer, FFN, build_vector(b, "ffn_res_query.weight", n_embd, 1), 0);
    add_ffn(b, layer, &s->ffn);
    add_depth_write(b, layer, "ffn_post_conv.weight", s->latest_sum, true);
}

static void add_layers(struct builder *b, struct inkling *s) {
    const uint32_t n_layers = b->model->n_layers;
    uint64_t n_groups = div_up(n_layers, s->group_size) +
                        (uint64_t)(s->n_rounds - 1) * (s->loop_end - s->loop_start) / s->group_size;
    if (DEPTH_FIRST_SUM + n_groups >= KERN_MAX_SUMS)
        key_refuse(b, s->n_rounds > 1 ? s->names->count : "attn_res.block_size",
                   "running more than 61 groups of layers");
    if (b->has_failed) return;

    add_depth_start(b);
    s->latest_sum = DEPTH_FIRST_SUM;
    s->sums = UINT64_C(1) << DEPTH_FIRST_SUM;
    for (uint32_t layer = 0; layer < s->loop_start; layer++) add_layer(b, s, layer);
    const uint64_t before_loop = s->sums;
    for (uint32_t round = 0; round < s->n_rounds; round++) {
        b->is_repeating = round > 0;
        s->last_round = s->sums & ~before_loop;
        s->sums = before_loop;
        for (uint32_t layer = s->loop_start; layer < s->loop_end; layer++) add_layer(b, s, layer);
    }
    b->is_repeating = false;
    for (uint32_t layer = s->loop_end; layer < n_layers; layer++) add_layer(b, s, layer);

    b->layer = BUILD_NO_LAYER;
    const struct vector *query = build_vector(b, "output_res_query.weight", b->model->n_embd, 1);
    add_depth_read(b, n_layers - 1, DEPTH_RESIDUAL, (struct depth_mix){s->sums, query, 0}, NULL);
}

static void build(struct builder *b, bool has_loop) {
    struct model *m = b->model;
    bool counts_visits = key_u32(b, by_visit.count, 0) > 0;
    struct inkling s = {counts_visits ? &by_visit : &by_layer, .n_rounds = 1};
    if (key_count(b, "shortconv.l_cache", KERN_MAX_COLS, 0) != KERN_CONVOLUTION_TAPS)
        key_refuse(b, "shortconv.l_cache", "a convolution with other than 4 taps");
    key_each_layer(b, "attention.sliding_window_pattern", s.has_window);
    for (int windowed = 0; windowed < 2; windowed++)
        s.attention[windowed] = read_attention(b, s.has_window, windowed);
    s.ffn = read_experts(b);
    s.group_size = key_count(b, "attn_res.block_size", UINT32_MAX, 0);
    if (has_loop || counts_visits) read_loop(b, &s);
    if (counts_visits) drop_later_rounds(b, &s);
    m->rope.query_step = key_count(b, "attention.log_scale_floor", UINT32_MAX, 0);
    m->rope.query_growth = key_real(b, "attention.log_scale_alpha", NAN);
    m->rope.grows_smoothly = true;

    add_ends(b, TENSOR_ABSENT)->logit_cap = key_real(b, "final_logit_softcapping", 0);
    if (m->is_tied) build_fail(b, EINVAL, "tensor output.weight is missing");
    model_limit_vocabulary(m, key_count(b, "vocab_size_unpadded", m->n_vocab, 0));
    add_layers(b, &s);
}

void build_inkling2(struct builder *b) {
    build(b, key_u32(b, by_layer.count, 0) > 0);
}

void build_inkling2_loop(struct builder *b) {
    build(b, true);
}
