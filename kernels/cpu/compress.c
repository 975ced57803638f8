#include "kernels/cpu/ops.h"
#include "shared/model/half.h"

struct cpu_compress_job {
    const struct isa *isa;
    const struct kern_compress *op;
};

static void store_inputs(const void *argument, uint32_t begin, uint32_t end) {
    const struct cpu_compress_job *job = argument;
    const struct kern_compress *op = job->op;
    uint32_t width = compress_width(op);
    for (uint32_t token = begin; token < end; token++) {
        struct token_path path = path_of(op->input_spans, op->tables, token);
        uint16_t *row = compress_inputs_at(op, path, path.position);
        job->isa->to_halves(op->values + (size_t)token * width, row, width);
        if (op->gates) job->isa->to_halves(op->gates + (size_t)token * width, row + width, width);
    }
}

struct compress_member {
    const uint16_t *values, *gates;
    const float *biases;
};

static float weighted_mean(const struct compress_member *members, size_t count, size_t d) {
    float scores[KERN_COMPRESS_MAX_INPUTS], most = -INFINITY, total = 0, sum = 0;
    for (size_t i = 0; i < count; i++) {
        scores[i] = half_to_float(members[i].gates[d]) + members[i].biases[d];
        most = fmaxf(most, scores[i]);
    }
    for (size_t i = 0; i < count; i++) {
        float weight = expf(scores[i] - most);
        total += weight;
        sum += weight * half_to_float(members[i].values[d]);
    }
    return sum / total;
}

static void make_key(const struct cpu_compress_job *job, uint32_t token) {
    const struct kern_compress *op = job->op;
    struct token_path path = path_of(op->input_spans, op->tables, token);
    struct compress_range range = compress_range_of(op, path);
    if (range.end == 0) return;

    struct compress_member members[KERN_COMPRESS_MAX_INPUTS];
    size_t width = compress_width(op), count = 0;
    for (uint32_t position = range.first; position < range.end; position++) {
        uint32_t col = compress_first_col(op, range, position);
        const uint16_t *values = compress_inputs_at(op, path, position) + col;
        members[count++] = (struct compress_member){
            values, values + width,
            op->position_bias + position % op->keys.block_size * width + col};
    }
    float key[KERN_MAX_HEAD_SIZE];
    for (size_t d = 0; d < op->size; d++) key[d] = weighted_mean(members, count, d);
    cpu_turn_head(&op->form, token, key, op->size);
    job->isa->to_halves(key, compress_key_of(op, token), op->size);
}

static void make_keys(const void *job, uint32_t begin, uint32_t end) {
    for (uint32_t token = begin; token < end; token++) make_key(job, token);
}

void cpu_compress(const struct cpu *cpu, const struct kern_compress *op) {
    struct cpu_compress_job job = {cpu->isa, op};
    pool_run(cpu->pool, op->n_tokens, store_inputs, &job);
    if (op->gates) pool_run(cpu->pool, op->n_tokens, make_keys, &job);
}
