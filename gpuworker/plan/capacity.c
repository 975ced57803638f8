#include "gpuworker/plan/capacity.h"

#include <stdlib.h>

#include "shared/util.h"

#define BEYOND_ANY_MEMORY_BYTES (UINT64_C(1) << 48)

uint64_t capacity_kv_bytes(struct kv_cost cost, uint32_t n_tokens) {
    uint64_t n_pages = div_up(n_tokens, KERN_PAGE_SLOTS);
    return n_pages * cost.page_bytes +
           min_u64(n_pages, cost.n_window_pages) * cost.window_page_bytes + cost.slack_bytes;
}

static uint64_t tokens_within(struct kv_cost cost, uint64_t size_bytes) {
    uint64_t room_bytes = sub_or_zero(size_bytes, cost.slack_bytes);
    uint64_t n_window_pages =
        min_u64(room_bytes / (cost.page_bytes + cost.window_page_bytes), cost.n_window_pages);
    if (n_window_pages < cost.n_window_pages) return n_window_pages * KERN_PAGE_SLOTS;
    return (room_bytes - n_window_pages * cost.window_page_bytes) / cost.page_bytes *
           KERN_PAGE_SLOTS;
}

static struct plan *try_plan(const struct machine *machine, const struct demand *demand) {
    struct err ignored;
    return machine_plan(machine, demand, &ignored);
}

/* The most kv_bytes that have a plan, and one `like` this if that is given. The planner has the
 * last word on what fits, and takes microseconds, so it is simply asked. */
static uint64_t most_kv_bytes(const struct machine *machine, struct demand demand,
                              const struct plan *like) {
    uint64_t fits = demand.kv_bytes, too_many = BEYOND_ANY_MEMORY_BYTES;
    while (fits + 1 < too_many) {
        demand.kv_bytes = fits + (too_many - fits) / 2;
        struct plan *plan = try_plan(machine, &demand);
        *(plan && (!like || plan_has_same_vram(plan, like)) ? &fits : &too_many) = demand.kv_bytes;
        free(plan);
    }
    return fits;
}

uint64_t capacity_spare_bytes(const struct machine *machine, struct demand demand) {
    struct plan *plan = try_plan(machine, &demand);
    uint64_t spare_bytes = plan ? most_kv_bytes(machine, demand, plan) : demand.kv_bytes;
    free(plan);
    return spare_bytes;
}

static int check(const struct machine *machine, struct demand demand, struct kv_cost cost,
                 uint32_t n_tokens, struct err *err) {
    demand.kv_bytes = capacity_kv_bytes(cost, n_tokens);
    struct plan *plan = machine_plan(machine, &demand, err);
    int result = plan ? 0 : -1;
    free(plan);
    return result;
}

uint32_t capacity_longest(struct capacity wanted, const struct model *model) {
    if (wanted.ctx_size) return wanted.ctx_size;
    uint64_t n_tokens = min_u64(model->train_ctx_size, WORK_MAX_CTX);
    return (uint32_t)(wanted.kv_tokens ? min_u64(n_tokens, wanted.kv_tokens) : n_tokens);
}

uint32_t capacity_most_tokens(struct capacity wanted, const struct machine *machine,
                              const struct model *model, struct kv_cost cost) {
    uint64_t of_one = round_up(capacity_longest(wanted, model), KERN_PAGE_SLOTS);
    uint64_t n_wanted = wanted.kv_tokens
                            ? max_u64(round_up(wanted.kv_tokens, KERN_PAGE_SLOTS), of_one)
                            : WORK_MAX_SEQUENCES * of_one;
    uint64_t memory_bytes =
        machine_has_gpu(machine) ? machine->device->free_bytes : machine->ram_available_bytes;
    return (uint32_t)min_u64(n_wanted, tokens_within(cost, memory_bytes));
}

bool capacity_is_resident(const struct machine *machine, const struct demand *demand) {
    struct plan *plan = try_plan(machine, demand);
    bool fits = plan && !plan_is_streamed(plan);
    free(plan);
    return fits;
}

/* A model that fits is many times faster than one that is streamed, and more sequences at once
 * would not make up for that. So unless one long context needs it to, it stays. */
static uint64_t worthwhile_tokens(const struct machine *machine, struct demand demand,
                                  struct kv_cost cost) {
    if (!capacity_is_resident(machine, &demand)) return UINT64_MAX;
    return tokens_within(cost, capacity_spare_bytes(machine, demand));
}

int capacity_choose(struct capacity wanted, const struct machine *machine, struct demand demand,
                    struct kv_cost cost, struct capacity *capacity, struct err *err) {
    uint32_t longest = capacity_longest(wanted, demand.programs[WORK_TARGET]->model);
    uint32_t least = wanted.ctx_size ? longest : (uint32_t)min_u64(longest, CAPACITY_LEAST_TOKENS);
    if (check(machine, demand, cost, least, err) < 0) return -1;
    uint64_t n_wanted = wanted.kv_tokens ? round_up(wanted.kv_tokens, KERN_PAGE_SLOTS)
                                         : worthwhile_tokens(machine, demand, cost);
    demand.kv_bytes = capacity_kv_bytes(cost, least);
    uint64_t most = tokens_within(cost, most_kv_bytes(machine, demand, NULL));

    capacity->ctx_size = (uint32_t)min_u64(longest, most);
    uint64_t of_one = round_up(capacity->ctx_size, KERN_PAGE_SLOTS);
    capacity->kv_tokens =
        (uint32_t)min_u64(max_u64(n_wanted, of_one), min_u64(most, WORK_MAX_SEQUENCES * of_one));
    return 0;
}

uint32_t capacity_longest_fitting(const struct machine *machine, struct demand demand,
                                  struct kv_cost cost, bool must_be_resident) {
    if (must_be_resident && !capacity_is_resident(machine, &demand)) return 0;
    uint64_t kv_bytes = must_be_resident ? capacity_spare_bytes(machine, demand)
                                         : most_kv_bytes(machine, demand, NULL);
    return (uint32_t)min_u64(tokens_within(cost, kv_bytes), WORK_MAX_CTX);
}

uint32_t capacity_needed_tokens(struct capacity wanted, const struct model *model) {
    /* Eight usual requests at once, so that a short context does not make them take turns. */
    uint32_t n_shared = wanted.kv_tokens ? wanted.kv_tokens : 8 * CAPACITY_USUAL_TOKENS;
    return (uint32_t)max_u64(capacity_longest(wanted, model), n_shared);
}

int capacity_need(const struct machine *machine, struct demand demand, struct work_memory *need,
                  struct err *err) {
    struct machine vast = *machine;
    vast.is_imagined = true;
    vast.ram_available_bytes = BEYOND_ANY_MEMORY_BYTES;
    bool is_one_memory = machine_is_one_memory(machine, demand.budgets);
    bool has_ram = demand.budgets.ram_bytes > 0;
    demand.budgets = (struct budgets){is_one_memory ? WORK_SIZE_AUTO : BEYOND_ANY_MEMORY_BYTES,
                                      BEYOND_ANY_MEMORY_BYTES};
    demand.growth_bytes = 0;
    struct plan *plan = machine_plan(&vast, &demand, err);
    if (!plan) return -1;
    /* Beside a device, RAM holds the ring that loads it, and idle prefixes. */
    uint64_t other_bytes = is_one_memory ? demand.workspace_bytes + demand.kv_bytes
                                         : plan->ring_bytes + demand.kv_bytes / 2;
    *need = (struct work_memory){is_one_memory ? 0 : plan->vram_total_bytes,
                                 has_ram ? plan->ram_total_bytes + other_bytes : 0};
    free(plan);
    return 0;
}
