#include "gpuworker/pass/synthetic_routing.h"

#include "shared/util.h"

enum { HOT_DIVISOR = 5, COLD_ONE_IN = 10 }; /* as enum work_routing says */

struct synthetic_routing {
    const struct model *model;
    uint32_t n_hot; /* 0 if the routing is uniform */
    uint64_t state;
    uint16_t orders[][KERN_MAX_EXPERTS]; /* each layer's experts, shuffled; the hot sets lead */
};

/* The high bits of Knuth's MMIX generator. */
static uint32_t random_below(struct synthetic_routing *s, uint32_t end) {
    s->state = s->state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)((s->state >> 32) * end >> 32);
}

struct synthetic_routing *synthetic_routing_new(const struct model *model,
                                                enum work_routing routing) {
    struct synthetic_routing *s = xcalloc(1, sizeof *s + model->n_expert_rows * sizeof *s->orders);
    s->model = model;
    s->n_hot = routing == WORK_ROUTING_SKEWED ? max_u64(model->n_experts / HOT_DIVISOR, 1) : 0;
    for (uint32_t layer = 0; layer < model->n_expert_rows; layer++)
        for (uint32_t i = 0; i < model->n_experts; i++) {
            uint32_t other = random_below(s, i + 1);
            s->orders[layer][i] = s->orders[layer][other];
            s->orders[layer][other] = (uint16_t)i;
        }
    return s;
}

static void choose_for_token(struct synthetic_routing *s, const uint16_t *order, uint32_t first_hot,
                             struct kern_choice *choices) {
    uint32_t n_experts = s->model->n_experts, n_choices = s->model->n_choices;
    uint32_t n_cold = n_experts - s->n_hot, n_hot_taken = 0;
    bool is_taken[KERN_MAX_EXPERTS] = {0};
    for (uint32_t i = 0, place; i < n_choices; i++) {
        bool is_hot =
            n_hot_taken < s->n_hot && (i - n_hot_taken == n_cold || random_below(s, COLD_ONE_IN));
        do place = is_hot ? random_below(s, s->n_hot) : s->n_hot + random_below(s, n_cold);
        while (is_taken[place]);
        is_taken[place] = true;
        n_hot_taken += is_hot;
        choices[i] =
            (struct kern_choice){order[(first_hot + place) % n_experts], 1.0f / (float)n_choices};
    }
}

void synthetic_routing_choose(struct synthetic_routing *s, uint32_t layer, bool is_shifted,
                              uint32_t n_tokens, struct kern_choice *choices) {
    for (size_t token = 0; token < n_tokens; token++)
        choose_for_token(s, s->orders[layer], is_shifted ? s->n_hot : 0,
                         choices + token * s->model->n_choices);
}
