#include <string.h>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/shortlist.h"

struct cpu_select_job {
    const struct isa *isa;
    const struct kern_select *op;
};

/* Offers up to ISA_ROWS blocks. */
static void score_blocks(const struct cpu_select_job *job, const struct select_list *list,
                         uint32_t first, uint32_t count, struct shortlist *best) {
    const struct kern_select *op = job->op;
    _Alignas(64) uint16_t keys[ISA_ROWS][KERN_INDEX_SIZE];
    _Alignas(64) float products[ISA_TOKENS][ISA_ROWS];
    float scores[ISA_ROWS] = {0};
    for (uint32_t i = 0; i < count; i++)
        memcpy(keys[i], select_key_of(op, list, first + i), sizeof *keys);
    for (uint32_t head = 0; head < op->n_heads; head += ISA_TOKENS) {
        size_t at = (size_t)list->token * op->n_heads + head;
        uint32_t n_heads = (uint32_t)min_u64(op->n_heads - head, ISA_TOKENS);
        job->isa->dot_floats(&(struct dots){.rows = keys,
                                            .next = keys,
                                            .type = QUANT_F16,
                                            .n_rows = count,
                                            .n_cols = KERN_INDEX_SIZE,
                                            .n_tokens = n_heads,
                                            .floats = op->q + at * KERN_INDEX_SIZE,
                                            .out = products});
        for (uint32_t h = 0; h < n_heads; h++)
            for (uint32_t i = 0; i < count; i++)
                scores[i] += op->weights[at + h] * (products[h][i] > 0 ? products[h][i] : 0);
    }
    for (uint32_t i = 0; i < count; i++) shortlist_offer(best, first + i, scores[i]);
}

static void put_best(const struct cpu_select_job *job, const struct select_list *list) {
    struct shortlist best;
    shortlist_begin(&best, list->n_chosen);
    for (uint32_t first = 0; first < list->n_whole; first += ISA_ROWS)
        score_blocks(job, list, first, (uint32_t)min_u64(list->n_whole - first, ISA_ROWS), &best);
    shortlist_end(&best);
    for (uint32_t i = 0; i < best.count; i++)
        select_put_block(job->op, list, i, best.blocks[i].index);
}

static void list_tokens(const void *argument, uint32_t begin, uint32_t end) {
    const struct cpu_select_job *job = argument;
    for (uint32_t token = begin; token < end; token++) {
        struct select_list list = select_list_of(job->op, token);
        if (list.n_chosen < list.n_whole)
            put_best(job, &list);
        else
            for (uint32_t i = 0; i < list.n_whole; i++) select_put_block(job->op, &list, i, i);
        select_put_nearest(job->op, &list, 0, 1);
    }
}

void cpu_select(const struct cpu *cpu, const struct kern_select *op) {
    pool_run(cpu->pool, op->n_tokens, list_tokens, &(struct cpu_select_job){cpu->isa, op});
}
