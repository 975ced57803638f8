/* Qwen3.8-Flash-Next: Qwen 3.5's mixture with four residual streams, sparse attention, and an
 * n-gram table that one early layer reads. */
#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/indexer.h"
#include "gpuworker/blocks/mtp.h"
#include "gpuworker/blocks/ngram.h"
#include "kernels/indexer.h"

/* Published files have zeros throughout if llama.cpp's converter met a transformers that has
 * renamed these layers. The model was trained with blocks of 4 all the same. */
static void check_block_sizes(struct builder *b, const uint32_t *is_recurrent) {
    static const char key[] = "attention.compress_ratios";
    uint32_t n_blocks = key_count(b, "block_count", WORK_MAX_LAYERS, 0);
    uint32_t sizes[WORK_MAX_LAYERS] = {0};
    bool is_blank = key_list(b, key, sizes, n_blocks);
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) is_blank &= sizes[layer] == 0;
    for (uint32_t layer = is_blank ? b->model->n_layers : 0; layer < n_blocks; layer++)
        if ((layer >= b->model->n_layers || !is_recurrent[layer]) &&
            sizes[layer] != KERN_INDEX_BLOCK)
            key_refuse(b, key, "attention in other than blocks of 4 tokens");
}

/* Returns the layer that reads the table, or BUILD_NO_LAYER. */
static uint32_t read_ngrams(struct builder *b, const uint32_t *is_recurrent) {
    uint32_t layer;
    if (!key_list(b, "ple.layers", &layer, 1)) return BUILD_NO_LAYER;
    if (layer >= b->model->n_layers || !is_recurrent[layer])
        key_refuse(b, "ple.layers", "n-grams in a layer that is no delta net");
    ngram_table_read(b);
    return layer;
}

void build_qwen4exp(struct builder *b) {
    struct qwen35_shape s = qwen35_read(b, FFN_EXPERTS, DELTA_NET_TILED);
    s.delta_net.has_sigmoid_gate = true;
    s.attention.n_best_blocks = indexer_read(b);
    check_block_sizes(b, s.is_recurrent);
    hyper_read(b, MIXING_GATED);
    uint32_t ngram_layer = read_ngrams(b, s.is_recurrent);

    add_ends(b, TENSOR_ABSENT);
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) {
        if (layer == ngram_layer) add_ngram(b, layer);
        hyper_begin(b, layer, "hc_attn", false);
        if (s.is_recurrent[layer])
            add_delta_net(b, layer, &s.delta_net);
        else
            add_attention(b, layer, &s.attention);
        hyper_end(b);
        add_ffn_between_streams(b, layer, &s.ffn);
    }
    add_mtp(b, &s.attention, &s.ffn);
}
