#include "gpuworker/serve/demand.h"

#include "gpuworker/state/store.h"
#include "shared/util.h"

int demand_n_caches(const struct runner *r, const struct demand *demand) {
    return demand->is_draft_unloaded ? 1 : runner_n_caches(r);
}

struct kv_cost demand_kv_cost(const struct runner *r, const struct demand *demand) {
    struct kv_cost cost = {0};
    for (int role = 0; role < demand_n_caches(r, demand); role++) {
        const struct state_layout *state = &r->programs[role].state;
        uint64_t n_in_window =
            state->window_size + max_u64(r->workspaces[role].usual.n_tokens, WORK_ASSURED_NODES);
        cost.page_bytes += state_page_bytes(state, STATE_PAGED);
        cost.window_page_bytes += state_page_bytes(state, STATE_WINDOWED);
        cost.n_window_pages =
            max_u64(cost.n_window_pages, div_up(n_in_window, KERN_PAGE_SLOTS) + 1);
        for (int kind = 0; kind < STATE_GUESSES; kind++)
            cost.slack_bytes +=
                store_piece_bytes(state_page_bytes(state, kind), r->machine.device->page_bytes);
    }
    return cost;
}

uint64_t demand_turn_bytes(const struct runner *r) {
    const uint64_t n_checkpoints = 2, n_guess_pages = 64 / KERN_DELTA_PAGE_GUESSES;
    const struct state_layout *state = &r->programs[WORK_TARGET].state;
    return n_checkpoints * state_page_bytes(state, STATE_RECURRENT) +
           n_guess_pages * state_page_bytes(state, STATE_GUESSES);
}

uint64_t demand_guest_bytes(const struct runner *r, const struct demand *demand) {
    uint64_t total = demand->workspace_bytes + demand->kv_bytes;
    const struct model *draft = demand->is_draft_unloaded ? NULL : demand->draft_model;
    if (draft) total += round_up(model_device_bytes(draft), r->machine.device->page_bytes);
    return total;
}

struct demand demand_at_rest(const struct runner *r, struct demand demand) {
    demand.kv_bytes = demand_kv_cost(r, &demand).slack_bytes;
    return demand;
}

struct demand demand_with_workspace(const struct runner *r, struct demand demand,
                                    const struct workspace *ws) {
    size_t page_bytes = r->machine.device->page_bytes;
    demand.workspace_bytes = round_up(ws->size_bytes, page_bytes);
    if (demand_n_caches(r, &demand) > 1)
        demand.workspace_bytes += round_up(r->workspaces[WORK_DRAFT].usual.size_bytes, page_bytes);
    return demand;
}

struct demand demand_with_draft(const struct runner *r, bool is_wanted) {
    struct demand demand = r->demand;
    demand.is_draft_unloaded = !is_wanted || r->draft == WORK_DRAFT_NONE;
    return demand_with_workspace(r, demand, &r->workspaces[WORK_TARGET].usual);
}

struct demand demand_afresh(const struct runner *r, bool has_draft) {
    struct demand demand = demand_at_rest(r, demand_with_draft(r, has_draft));
    demand.budgets = r->budgets;
    return demand;
}

struct demand demand_with_like_caches(const struct runner *r, bool has_draft) {
    struct demand demand = demand_with_draft(r, has_draft);
    struct kv_cost cost = demand_kv_cost(r, &demand);
    uint64_t page_bytes = state_page_bytes(&r->programs[WORK_TARGET].state, STATE_PAGED);
    uint64_t held_bytes = r->kv_bytes[WORK_TARGET];
    uint64_t drafts_bytes = held_bytes / max_u64(page_bytes, 1) * (cost.page_bytes - page_bytes);
    demand.kv_bytes = max_u64(cost.slack_bytes, held_bytes + drafts_bytes);
    return demand;
}
