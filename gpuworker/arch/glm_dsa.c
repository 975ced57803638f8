/* GLM-5 to 5.2: DeepSeek V3's form, in which a token attends only to those that an indexer chooses.
 * In 5.2, most layers take the choice of an earlier one. */
#include "gpuworker/arch/families.h"
#include "gpuworker/blocks/latent.h"
#include "gpuworker/blocks/lightning.h"
#include "gpuworker/blocks/mtp.h"

/* Early files do not list the layers with an indexer. llama.cpp then knows 5.2 by its context. */
static void read_choosers(struct builder *b, uint32_t *chooses) {
    bool is_shared = b->model->train_ctx_size >= 1 << 20;
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++)
        chooses[layer] = !is_shared || layer < 2 || layer % 4 == 2;
    lightning_read_choosers(b, chooses);
}

void build_glm_dsa(struct builder *b) {
    struct ffn_shape ffn = ffn_read_deepseek(b, FFN_SIGMOID_EXPERTS);
    struct attention_shape dense = latent_read(b), sparse = dense;
    sparse.lightning = lightning_read(b, 1, 1);
    uint32_t chooses[WORK_MAX_LAYERS] = {0};
    read_choosers(b, chooses);

    add_ends(b, TENSOR_ABSENT);
    for (uint32_t layer = 0; layer < b->model->n_layers; layer++) {
        if (chooses[layer]) sparse.lightning.chooser = layer;
        add_attention(b, layer, &sparse);
        add_ffn(b, layer, &ffn);
    }
    add_mtp(b, &dense, &ffn); /* as in llama.cpp, it leaves its indexer unused */
    if (b->mtp_shards) build_ignore(b, "indexer.*");
}
