/* fetch.h's operation, with this thread as the only lane. */
#include <time.h>

#include "kernels/cpu/one_lane.h"
#include "kernels/cpu/ops.h"

LANES uint32_t peek(const uint32_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

LANES void post(uint32_t *word, uint32_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

/* What it waits for takes a thread that may want this core. */
LANES void idle(void) {
    nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
}

#include "kernels/fetch_plan.h"

void cpu_fetch(const struct kern_fetch *op) {
    struct fetch_room room;
    struct fetching f = {op, &room, *op->cache, 0};
    f.cache.n_landed = peek(&op->cache->n_landed);
    fetch_close_last_report(op);
    fetch_prepare(op, &room);
    fetch_look_ahead(&f, fetch_decide(&f));

    uint64_t start_ns = now_ns(), read_wait_ns = 0;
    for (const struct kern_move *move = op->plan->moves; move < op->plan->moves + op->plan->n_moves;
         move++) {
        if (!fetch_await(op, *move, &read_wait_ns)) continue;
        memcpy(move->to, move->from, op->layer.slot_bytes);
        op->report->n_moved++;
    }
    op->report->read_wait_ns = read_wait_ns;
    op->report->link_wait_ns = op->plan->n_moves ? now_ns() - start_ns - read_wait_ns : 0;
}
