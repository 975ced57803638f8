/* How large the KV caches can become, in bytes and in tokens. */
#ifndef NTX_GPUWORKER_PLAN_CAPACITY_H
#define NTX_GPUWORKER_PLAN_CAPACITY_H

#include "gpuworker/plan/machine.h"

enum {
    CAPACITY_LEAST_TOKENS = 512,  /* any budget must hold, unless --ctx-size says otherwise */
    CAPACITY_USUAL_TOKENS = 4096, /* may soon come */
};

struct kv_cost { /* of the caches of both roles together */
    uint64_t page_bytes;
    uint64_t window_page_bytes, n_window_pages; /* a sequence has no more of those in a pass */
    uint64_t slack_bytes; /* what they grow by at a time, and one recurrent state */
};

uint64_t capacity_kv_bytes(struct kv_cost cost, uint32_t n_tokens);

/* The most that the demand's kv_bytes could be with no weight leaving VRAM. */
uint64_t capacity_spare_bytes(const struct machine *machine, struct demand demand);

/* Whether there is a plan in which no weight is streamed. */
bool capacity_is_resident(const struct machine *machine, const struct demand *demand);

struct capacity {
    uint32_t ctx_size, kv_tokens; /* in one sequence, and in all together */
};

/* The most tokens in one sequence that the model allows, and the user, who may want 0: any. */
uint32_t capacity_longest(struct capacity wanted, const struct model *model);

/* No budget on this machine makes kv_tokens larger. */
uint32_t capacity_most_tokens(struct capacity wanted, const struct machine *machine,
                              const struct model *model, struct kv_cost cost);

/* Fails, naming the least budget that works, unless there is room for the least context. */
int capacity_choose(struct capacity wanted, const struct machine *machine, struct demand demand,
                    struct kv_cost cost, struct capacity *capacity, struct err *err);

/* The most tokens that memory holds beside the demand, which may be none. */
uint32_t capacity_longest_fitting(const struct machine *machine, struct demand demand,
                                  struct kv_cost cost, bool must_be_resident);

/* What a model needs so as to lose nothing by sharing the machine with others: room for so many
 * tokens, and the budgets with which `demand` is met without streaming, whatever the machine has.
 */
uint32_t capacity_needed_tokens(struct capacity wanted, const struct model *model);
int capacity_need(const struct machine *machine, struct demand demand, struct work_memory *need,
                  struct err *err);

#endif
