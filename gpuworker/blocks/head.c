#include "gpuworker/blocks/head.h"

#include <errno.h>

#include "gpuworker/blocks/hyper.h"
#include "gpuworker/pass/forward.h"

static void emit(const struct block *block, struct forward *f, uint32_t slot) {
    (void)slot;
    const struct head_block *head = head_of(block);
    struct kern_matmul op = forward_from_residual(f, head->norm);
    op.y[0] = (float *)(f->memory + f->ws->logits_at);
    op.biases[0] = forward_vector(f, head->bias);
    forward_matmul(f, block->first_unit, op);
    struct kern_softcap cap = {op.y[0], f->n_tokens * f->program->model->n_vocab, head->logit_cap};
    if (cap.cap > 0) schedule_softcap(f->schedule, cap);
}

struct head_block *add_head(struct builder *b, uint32_t layer) {
    static const struct block_ops ops = {.emit = emit};
    return build_block(b, &ops, sizeof(struct head_block), layer);
}

uint32_t add_embedding(struct builder *b, const char *role) {
    struct tensor table = build_take(b, role, b->model->n_embd, b->model->n_vocab);
    return build_unit(b, (struct unit){UNIT_TABLE, .n_tensors = 1, .tensors = {table}});
}

struct head_block *add_ends(struct builder *b, enum presence output_bias) {
    static const char embedding[] = "token_embd.weight", output[] = "output.weight";
    struct model *m = b->model;
    const struct gguf_tensor *table = shards_find(b->shards, embedding);
    if (table && table->dims[1] > WORK_MAX_VOCAB)
        build_fail(b, ERANGE, "the vocabulary is above the limit of %d", WORK_MAX_VOCAB);
    m->n_vocab = table ? (uint32_t)table->dims[1] : 0;
    m->is_tied = !build_has(b, output);
    m->layers.embedding = add_embedding(b, embedding);

    hyper_begin(b, BUILD_NO_LAYER, "output_hc", true);
    struct head_block *head = add_head(b, BUILD_NO_LAYER);
    head->norm = build_input_norm(b, "output_norm.weight");
    head->bias = build_vector_if(b, output_bias, "output.bias", m->n_vocab, 1);
    build_product(b, TRACE_OUTPUT, m->is_tied ? embedding : output, m->n_embd, m->n_vocab);
    m->layers.head = hyper_end(b);
    m->layers.first_block = m->n_blocks;
    return head;
}
