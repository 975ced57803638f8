#include "gpuworker/serve/kv_budget.h"

#include <errno.h>

#include "shared/util.h"

/* Memory goes back once it has been unused for a whole period, so that weights do not move to and
 * fro between one request and the next. Spilling pauses after a slice, for requests to get in. */
#define TIDY_PERIOD_NS UINT64_C(1000000000)
#define TIDY_SLICE_NS UINT64_C(50000000)

#define MOST_AUTOMATIC_CACHE_RAM_BYTES (16 * GIB)

void kv_budget_init(struct kv_budget *t, struct runner *runner, enum work_role role) {
    *t = (struct kv_budget){runner, role, .tidy_ns = UINT64_MAX};
}

static int resize(void *context, uint64_t size_bytes, struct err *err) {
    struct kv_budget *t = context;
    return runner_resize_kv(t->runner, t->role, size_bytes, &t->is_broken, err);
}

int kv_budget_enter(struct kv_budget *t, struct err *err) {
    if (t->cache) return 0;
    struct runner *r = t->runner;
    struct kern_kv *kv = &r->actors[t->role].kv;
    uint64_t most_bytes = r->kv_tokens / KERN_PAGE_SLOTS * kern_kv_page_bytes(kv);
    t->store = store_new(r->backend, kv, most_bytes, (struct store_lender){resize, t}, err);
    if (!t->store) return -1;
    t->cache = cache_new(t->store);
    return 0;
}

void kv_budget_leave(struct kv_budget *t) {
    cache_free(t->cache);
    store_free(t->store);
    kv_budget_init(t, t->runner, t->role);
}

/* The target and the draft see the same tokens, so each gets as many pages as the other. */
static uint32_t n_host_pages(const struct runner *r, uint64_t size_bytes) {
    uint64_t page_bytes = kern_kv_page_bytes(&r->actors[WORK_TARGET].kv);
    if (r->actors[WORK_DRAFT].model) page_bytes += kern_kv_page_bytes(&r->actors[WORK_DRAFT].kv);
    return (uint32_t)min_u64(size_bytes / page_bytes, INT32_MAX);
}

void kv_budget_cap_spill(struct kv_budget *t, uint64_t host_bytes) {
    if (t->cache) cache_cap_spill(t->cache, n_host_pages(t->runner, host_bytes));
}

/* The other half is for the weights that a prefix displaces on its way back. */
static uint64_t cache_ram_bytes(const struct settings *settings, uint64_t host_bytes) {
    return settings->cache_ram_bytes == WORK_SIZE_AUTO
               ? min_u64(host_bytes / 2, MOST_AUTOMATIC_CACHE_RAM_BYTES)
               : min_u64(host_bytes, settings->cache_ram_bytes);
}

static struct page_limits limits_of(const struct kv_budget *t) {
    struct runner_kv_room room = runner_kv_room(t->runner, t->role);
    uint32_t n_host =
        n_host_pages(t->runner, cache_ram_bytes(t->runner->settings, room.host_bytes));
    struct page_limits limits = {
        .n_frames = t->runner->kv_tokens / KERN_PAGE_SLOTS,
        .n_spare = store_frames_within(t->store, room.spare_bytes),
    };
    /* In one memory, spilling would only add a copy. Elsewhere, half of the spare room stays clear
     * for the other model, which could not have it without moving weights. */
    limits.n_idle = room.is_one_memory ? n_host : limits.n_spare / 2;
    limits.n_saved = room.is_one_memory ? 0 : n_host;
    return limits;
}

static void note_use(struct kv_budget *t) {
    t->n_peak = (uint32_t)max_u64(t->n_peak, cache_count(t->cache).n_used);
    if (t->tidy_ns == UINT64_MAX) t->tidy_ns = now_ns() + TIDY_PERIOD_NS;
}

int kv_budget_fit(struct kv_budget *t, struct sequence *seq, struct err *err) {
    struct page_limits limits = limits_of(t);
    int result = cache_fit(t->cache, &limits, seq, err);
    note_use(t);
    /* ENOSPC says to wait. After the budgets were cut, there may be nobody to wait for. */
    if (result < 0 && err->code == ENOSPC && cache_n_open(t->cache) == 1) err->code = ENOMEM;
    return result;
}

void kv_budget_close(struct kv_budget *t, struct sequence *seq) {
    note_use(t);
    cache_close(t->cache, seq);
}

int kv_budget_tidy(struct kv_budget *t, struct err *err) {
    struct page_limits limits = limits_of(t);
    int result = cache_trim(t->cache, &limits, t->n_peak, now_ns() + TIDY_SLICE_NS, err);
    if (result > 0) return 0;
    uint32_t n_used = cache_count(t->cache).n_used;
    t->tidy_ns = n_used < t->n_peak ? now_ns() + TIDY_PERIOD_NS : UINT64_MAX;
    t->n_peak = n_used;
    return result;
}

int kv_budget_shed(struct kv_budget *t, struct err *err) {
    if (!t->cache) return 0;
    struct page_limits limits = limits_of(t);
    limits.n_spare = 0;
    return cache_trim(t->cache, &limits, 0, UINT64_MAX, err);
}
