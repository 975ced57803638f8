#include "shared/draft/speed.h"

#include <math.h>

enum {
    MAX_WIDTH = 16,
    MAX_DEPTH = 16,
};

/* A level of w nodes holds the right token with w^0.3 times the odds of one node. With that, the
 * tokens a pass of SmolLM2's chains give those of its trees of 16 by 16, greedy and sampled. */
#define WIDTH_EXPONENT 0.3

/* A small model's step on a GPU takes about twice its projected pass, with the choice of candidates
 * and the round trip to the frontend (SmolLM2-135M on an H100). */
#define GPU_STEP_FACTOR 2

/* cost_pass_s leaves out the arithmetic, which is what a large tree costs. */
static double pass_s(const struct pass_load *load, const struct rates *rates, bool is_on_gpu,
                     uint32_t n_tokens) {
    double token_s =
        load->dense_gb / rates->device_gb_s + load->experts_gb * load->chosen / rates->experts_gb_s;
    return fmax(cost_pass_s(load, rates, n_tokens),
                cost_device_work(is_on_gpu, n_tokens) * token_s);
}

double draft_tok_s(const struct draft_pair *pair, const struct rates *rates) {
    bool is_on_gpu = pair->is_on_gpu;
    double best = 1 / cost_pass_s(&pair->target, rates, 1);
    for (uint32_t width = 1; width <= MAX_WIDTH; width *= 2) {
        double right = pair->acceptance * pow(width, WIDTH_EXPONENT);
        double chance = right / (right + 1 - pair->acceptance); /* of getting a level further */
        double step_s =
            pass_s(&pair->draft, rates, is_on_gpu, width) * (is_on_gpu ? GPU_STEP_FACTOR : 1);
        double n_tokens = 1;
        for (uint32_t depth = 1; depth <= MAX_DEPTH; depth++) {
            n_tokens += pow(chance, depth);
            double verify_s = pass_s(&pair->target, rates, is_on_gpu, 1 + width * depth);
            best = fmax(best, n_tokens / (depth * step_s + verify_s));
        }
    }
    return best;
}

double draft_model_tok_s(const struct work_model *model, const struct pass_load *load,
                         const struct rates *rates) {
    if (!model->draft_ctx_size) return 1 / cost_pass_s(load, rates, 1);
    struct draft_pair pair = {*load, cost_resident_load(model->draft_bytes, model->n_draft_layers),
                              model->draft_acceptance, work_is_on_gpu(model)};
    return draft_tok_s(&pair, rates);
}
