#include "gpuworker/serve/kv_budget.h"

#include <errno.h>

#include "gpuworker/serve/placement.h"
#include "shared/util.h"

/* Memory goes back once it has been unused for a whole period, so that weights do not move to and
 * fro between one request and the next. Spilling pauses after a slice, for requests to get in. */
#define TIDY_PERIOD_NS UINT64_C(1000000000)
#define TIDY_SLICE_NS UINT64_C(50000000)

#define MOST_AUTOMATIC_CACHE_RAM_BYTES (16 * GIB)

enum {
    /* Computing a long prompt again costs more than the weights that its state displaces. */
    RECENT_PREFIXES = 4,
    RECENT_CHECKPOINTS = 2, /* one turn's: before its answer, and after */

    LEAST_STATES = 4, /* a chat, and the side requests that agents make */
    MOST_STATES = 2 * WORK_MAX_SEQUENCES,
    MOST_GUESSES = 4 * WORK_MAX_TREE_NODES,
};

#define FOR_EACH_KIND(kind, k)                                                                     \
    for (int(kind) = 0; (kind) < STATE_N_KINDS; (kind)++)                                          \
        if ((k)->loans[kind].store)

void kv_budget_init(struct kv_budget *k, struct runner *runner, enum work_role role) {
    *k = (struct kv_budget){runner, role, .tidy_ns = UINT64_MAX};
}

static const struct state_layout *layout_of(const struct kv_budget *k) {
    return &k->runner->programs[k->role].state;
}

static uint64_t others_bytes(const struct kv_loan *loan) {
    uint64_t total = 0;
    for (int kind = 0; kind < STATE_N_KINDS; kind++) total += loan->budget->loans[kind].size_bytes;
    return total - loan->size_bytes;
}

static struct page_limits limits_of(const struct kv_budget *k, enum state_kind kind,
                                    struct kv_room room);

/* Before `needy` grows at the weights' expense, idle checkpoints in other stores leave the device.
 * They are copied once, but a weight that has lost its place is copied in every pass. */
static int spill_checkpoints(const struct kv_loan *needy, uint64_t size_bytes, struct err *err) {
    struct kv_budget *k = needy->budget;
    for (int kind = STATE_WINDOWED; kind <= STATE_RECURRENT; kind++) {
        struct kv_room room = placement_kv_room(k->runner, k->role);
        if (room.is_one_memory || others_bytes(needy) + size_bytes <= room.spare_bytes) break;
        struct pages *pages = cache_pages(k->cache, kind);
        if (!pages || &k->loans[kind] == needy || pages_count(pages).n_idle == 0) continue;
        room.spare_bytes = sub_or_zero(room.spare_bytes, size_bytes - needy->size_bytes);
        struct page_limits limits = limits_of(k, kind, room);
        if (pages_trim(pages, &limits, 0, UINT64_MAX, err) < 0) return -1;
    }
    return 0;
}

static int resize(void *context, uint64_t size_bytes, struct err *err) {
    struct kv_loan *loan = context;
    struct kv_budget *k = loan->budget;
    if (size_bytes > loan->size_bytes && spill_checkpoints(loan, size_bytes, err) < 0) return -1;
    if (placement_resize_kv(k->runner, k->role, others_bytes(loan) + size_bytes, err) < 0)
        return -1;
    loan->size_bytes = size_bytes;
    return 0;
}

static int make_room(void *context, struct err *err) {
    const struct kv_loan *loan = context;
    if (placement_make_room(loan->budget->runner, err) == 0) return 0;
    if (err->code == ENOMEM) err->code = ENOSPC;
    return -1;
}

/* Only that of keys and values is a promise. For the others, memory runs out first. */
static uint32_t most_frames(uint32_t kv_tokens, enum state_kind kind) {
    uint32_t n_pages = kv_tokens / KERN_PAGE_SLOTS;
    if (kind == STATE_PAGED) return n_pages;
    if (kind == STATE_WINDOWED) return n_pages + WORK_MAX_SEQUENCES;
    return kind == STATE_RECURRENT ? MOST_STATES : MOST_GUESSES / KERN_DELTA_PAGE_GUESSES;
}

int kv_budget_open(struct kv_budget *k, struct err *err) {
    if (k->cache) return 0;
    struct runner *r = k->runner;
    struct store *stores[STATE_N_KINDS] = {0};
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        size_t page_bytes = state_page_bytes(layout_of(k), kind);
        k->loans[kind].budget = k;
        if (page_bytes == 0) continue;
        stores[kind] = k->loans[kind].store =
            store_new(r->backend, page_bytes, most_frames(r->most_kv_tokens, kind),
                      (struct store_lender){resize, make_room, &k->loans[kind]}, err);
        if (!stores[kind]) {
            kv_budget_close(k);
            return -1;
        }
        pass_set_frames(r->passes[k->role], kind, store_data(stores[kind]));
    }
    k->cache = cache_new(layout_of(k), stores);
    return 0;
}

void kv_budget_close(struct kv_budget *k) {
    cache_free(k->cache);
    FOR_EACH_KIND(kind, k) store_free(k->loans[kind].store);
    kv_budget_init(k, k->runner, k->role);
}

/* Checkpoints, if there are any, get half of the memory. The target and the draft see the same
 * tokens, so each gets as many pages as the other. */
static uint32_t n_host_pages(const struct runner *r, enum state_kind kind, uint64_t size_bytes) {
    uint64_t page_bytes[STATE_N_KINDS] = {0};
    for (int role = 0; role < runner_n_caches(r); role++)
        for (int each = 0; each < STATE_GUESSES; each++)
            page_bytes[each] += state_page_bytes(&r->programs[role].state, each);
    uint32_t n_kinds = (page_bytes[STATE_WINDOWED] > 0) + (page_bytes[STATE_RECURRENT] > 0);
    if (page_bytes[kind] == 0) return 0;
    if (n_kinds) size_bytes /= kind == STATE_PAGED ? 2 : 2 * n_kinds;
    return (uint32_t)min_u64(size_bytes / page_bytes[kind], INT32_MAX);
}

void kv_budget_cap_spill(struct kv_budget *k, uint64_t host_bytes) {
    FOR_EACH_KIND(kind, k) {
        pages_cap_spill(cache_pages(k->cache, kind), n_host_pages(k->runner, kind, host_bytes));
    }
}

/* The other half is for the weights that a prefix displaces on its way back. */
static uint64_t cache_ram_bytes(const struct settings *settings, uint64_t host_bytes) {
    return settings->cache_ram_bytes == WORK_SIZE_AUTO
               ? min_u64(host_bytes / 2, MOST_AUTOMATIC_CACHE_RAM_BYTES)
               : min_u64(host_bytes, settings->cache_ram_bytes);
}

/* A --cache-ram that is given bounds checkpoints too, but for those on their way to the disk. */
static uint32_t n_recent(const struct settings *settings, enum state_kind kind) {
    if (kind == STATE_PAGED) return RECENT_PREFIXES;
    bool is_bounded = settings->cache_ram_bytes != WORK_SIZE_AUTO && !settings->cache_disk_bytes;
    return is_bounded ? 0 : RECENT_CHECKPOINTS;
}

static struct page_limits limits_of(const struct kv_budget *k, enum state_kind kind,
                                    struct kv_room room) {
    const struct runner *r = k->runner;
    const struct kv_loan *loan = &k->loans[kind];
    uint32_t n_host = n_host_pages(r, kind, cache_ram_bytes(r->settings, room.host_bytes));
    struct page_limits limits = {
        .n_frames = most_frames(r->kv_tokens, kind),
        .n_spare =
            store_frames_within(loan->store, sub_or_zero(room.spare_bytes, others_bytes(loan))),
        .n_recent = n_recent(r->settings, kind),
    };
    /* In one memory, spilling would only add a copy. Elsewhere, half of the spare room stays clear
     * for other state, which could not have it without moving weights. */
    limits.n_idle = room.is_one_memory ? n_host : limits.n_spare / 2;
    limits.n_saved = room.is_one_memory ? 0 : n_host;
    return limits;
}

struct cache_limits kv_budget_limits(const struct kv_budget *k) {
    struct kv_room room = placement_kv_room(k->runner, k->role);
    struct cache_limits limits = {.n_states = WORK_MAX_SEQUENCES};
    FOR_EACH_KIND(kind, k) limits.kinds[kind] = limits_of(k, kind, room);
    /* More sequences at once would not make up for streaming a model that fits. */
    if (!plan_is_streamed(k->runner->plan))
        limits.n_states = (uint32_t)max_u64(limits.kinds[STATE_RECURRENT].n_spare, LEAST_STATES);
    return limits;
}

static uint32_t n_used(const struct kv_budget *k, enum state_kind kind) {
    return pages_count(cache_pages(k->cache, kind)).n_used;
}

void kv_budget_note_use(struct kv_budget *k) {
    FOR_EACH_KIND(kind, k) {
        k->loans[kind].n_peak = (uint32_t)max_u64(k->loans[kind].n_peak, n_used(k, kind));
    }
    if (k->tidy_ns == UINT64_MAX) k->tidy_ns = now_ns() + TIDY_PERIOD_NS;
}

int kv_budget_tidy(struct kv_budget *k, struct err *err) {
    uint64_t until_ns = now_ns() + TIDY_SLICE_NS;
    int result = 0;
    FOR_EACH_KIND(kind, k) {
        struct page_limits limits = kv_budget_limits(k).kinds[kind];
        if (result == 0)
            result = pages_trim(cache_pages(k->cache, kind), &limits, k->loans[kind].n_peak,
                                until_ns, err);
    }
    if (result > 0) return 0;

    k->tidy_ns = UINT64_MAX;
    FOR_EACH_KIND(kind, k) {
        if (n_used(k, kind) < k->loans[kind].n_peak) k->tidy_ns = now_ns() + TIDY_PERIOD_NS;
        k->loans[kind].n_peak = n_used(k, kind);
    }
    return result;
}

int kv_budget_shed(struct kv_budget *k, struct err *err) {
    FOR_EACH_KIND(kind, k) {
        struct page_limits limits = kv_budget_limits(k).kinds[kind];
        limits.n_spare = 0;
        if (pages_trim(cache_pages(k->cache, kind), &limits, 0, UINT64_MAX, err) < 0) return -1;
    }
    return 0;
}

void kv_budget_add_stats(const struct kv_budget *k, struct work_stats *stats) {
    FOR_EACH_KIND(kind, k) {
        struct page_counts count = pages_count(cache_pages(k->cache, kind));
        uint64_t page_bytes = state_page_bytes(layout_of(k), kind);
        stats->kv_bytes += k->loans[kind].size_bytes;
        stats->cache_ram_bytes += count.n_saved * page_bytes;
        if (kind != STATE_PAGED) {
            stats->checkpoint_bytes += (count.n_idle + count.n_saved) * page_bytes;
        } else if (k->role == WORK_TARGET) {
            stats->kv_used_tokens = (uint64_t)count.n_used * KERN_PAGE_SLOTS;
            stats->kv_idle_tokens = (uint64_t)count.n_idle * KERN_PAGE_SLOTS;
        }
    }
}
