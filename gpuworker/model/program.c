#include "gpuworker/model/program.h"

#include <stdlib.h>

#include "shared/util.h"

static void begin(struct program *program, const struct model *model, const struct stack *stack,
                  struct state_layout state) {
    program->model = model;
    program->embedding = stack->embedding;
    program->n_residual = stack->n_narrow ? stack->n_narrow : model_n_residual(model);
    program->n_blocks = 0;
    program->blocks = xrealloc(program->blocks, stack->n_blocks + 1, sizeof *program->blocks);
    program->head = stack->head;
    program->state = state;
}

static void append(struct program *program, const struct block *block) {
    uint32_t slot = block->ops->add_state ? block->ops->add_state(block, &program->state) : 0;
    program->blocks[program->n_blocks++] = (struct program_block){block, slot};
}

void program_of_layers(struct program *program, const struct model *model,
                       struct program_choice choice) {
    struct kern_kv kv = {.n_kv_heads = 1, .head_size = 2, .type = choice.kv_type};
    begin(program, model, &model->layers, (struct state_layout){.kv = {kv, kv}});
    for (uint32_t i = 0; i < model->layers.n_blocks; i++) {
        const struct block *block = model->blocks[model->layers.first_block + i];
        if (!choice.runs || choice.runs[block->layer]) append(program, block);
    }
    if (choice.feeds_mtp) append(program, model->mtp_store);

    /* Prefixes are found by their pages, so even a model that attends to no token has some. */
    if (program->state.kv[STATE_PAGED].n_layers == 0) program->state.kv[STATE_PAGED].n_layers = 1;
}

void program_of_mtp(struct program *program, const struct program *target) {
    const struct model *model = target->model;
    uint32_t slot = target->blocks[target->n_blocks - 1].slot;
    begin(program, model, &model->mtp, target->state);
    for (uint32_t i = 0; i < model->mtp.n_blocks; i++)
        program->blocks[program->n_blocks++] =
            (struct program_block){model->blocks[model->mtp.first_block + i], slot};
}

void program_fini(struct program *program) {
    free(program->blocks);
    *program = (struct program){0};
}

void program_narrow(struct program *program, const bool *runs) {
    uint32_t n_kept = 0;
    for (uint32_t i = 0; i < program->n_blocks; i++)
        if (runs[program->blocks[i].block->layer]) program->blocks[n_kept++] = program->blocks[i];
    program->n_blocks = n_kept;
}

static void mark_units(const struct block *block, bool *uses) {
    for (; block; block = block->inner)
        for (uint32_t i = 0; i < block->n_units; i++) uses[block->first_unit + i] = true;
}

void program_mark_units(const struct program *program, bool *uses) {
    uses[program->embedding] = true;
    for (uint32_t i = 0; i < program->n_blocks; i++) mark_units(program->blocks[i].block, uses);
    mark_units(program->head, uses);
}

uint64_t program_weight_bytes(const struct program *program) {
    const struct model *model = program->model;
    bool *uses = xcalloc(model->n_units, sizeof *uses);
    program_mark_units(program, uses);
    uint64_t total = 0;
    for (uint32_t i = 0; i < model->n_units; i++)
        if (uses[i] && i != program->embedding) total += unit_weight_bytes(&model->units[i]);
    free(uses);
    return total;
}

bool program_has_layer(const struct program *program, uint32_t layer) {
    for (uint32_t i = 0; i < program->n_blocks; i++)
        if (program->blocks[i].block->layer == layer) return true;
    return false;
}

uint32_t program_mark_layers(const struct program *program, bool *runs) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < program->n_blocks; i++) {
        uint32_t layer = program->blocks[i].block->layer;
        count += i == 0 || layer != program->blocks[i - 1].block->layer;
        runs[layer] = true;
    }
    return count;
}
