#include "ioserver/gather.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

enum {
    MAX_SLOTS = IO_GATHER_WINDOW_BYTES / (2 * IO_ALIGN), /* a row may cross a block's edge */
    ROWS_A_TURN = 256,       /* of the loop: other requests wait about 200 us for them */
    MAX_STRETCHES = 8,       /* half of the readers' threads */
    MIN_STRETCH_ROWS = 1024, /* a millisecond's work, which is worth waking one for */
};

/* A part of the window, and the read into it. */
struct window_slot {
    struct source_read read;
    struct gather *gather;
    uint32_t index, lead_bytes; /* the row's, in the list and in the read */
};

/* Those of a run of the list that have yet to be begun. */
struct stretch {
    struct thread_pool_job job;
    struct gather *gather;
    uint32_t next, end;
};

struct gather {
    struct gather_request *request;
    uv_idle_t next_turn;
    struct stretch stretches[MAX_STRETCHES];
    uint32_t n_on_threads; /* stretches */
    uint32_t n_left;       /* rows to begin, as of the stretches that are back */
    uint32_t slot_bytes, n_slots, n_free;
    struct window_slot *free[MAX_SLOTS], slots[MAX_SLOTS];
    bool has_failed;
    struct err failure;
};

static uint8_t *row_of(const struct gather *g, uint32_t index) {
    const struct gather_request *r = g->request;
    return r->region->data + io_gather_row_at(&r->rows, index);
}

static void advance(struct gather *g);

static void on_read(struct source_read *read, const struct err *failure) {
    struct window_slot *slot = CONTAINER_OF(read, struct window_slot, read);
    struct gather *g = slot->gather;
    if (failure && !g->has_failed) g->failure = *failure;
    g->has_failed |= failure != NULL;
    memcpy(row_of(g, slot->index), read->data + slot->lead_bytes, g->request->rows.row_bytes);
    g->free[g->n_free++] = slot;
    advance(g);
}

static void read_into_window(struct gather *g, uint32_t index, uint64_t offset) {
    const struct gather_request *r = g->request;
    struct window_slot *slot = g->free[--g->n_free];
    size_t at = (size_t)(slot - g->slots) * g->slot_bytes;
    uint32_t lead_bytes = offset % IO_ALIGN;
    struct source_read read = {.offset = offset - lead_bytes,
                               .size_bytes = round_up(lead_bytes + r->rows.row_bytes, IO_ALIGN),
                               .data = r->region->data + at,
                               .dma_address = r->region->dma_address + at,
                               .is_checked_later = true,
                               .is_abandoned = r->is_abandoned,
                               .on_done = on_read};
    *slot = (struct window_slot){read, g, index, lead_bytes};
    r->source->ops->submit(r->source, &slot->read);
}

static int find_row(const struct gather_request *r, uint32_t index, uint64_t *offset,
                    struct err *err) {
    const struct source *source = r->source;
    if (*r->is_abandoned) return err_set(err, ECANCELED, "cancelled");
    /* The peer may change the list at any time, so it is read once. */
    uint32_t number = __atomic_load_n(io_gather_list(r->region->data) + index, __ATOMIC_RELAXED);
    uint64_t at = (uint64_t)number * r->rows.row_bytes;
    if (at + r->rows.row_bytes > sub_or_zero(source->info.size_bytes, r->rows.offset))
        return err_set(err, EINVAL, "cannot read row %u of a table in %s: that is past its end",
                       number, source->info.name);
    *offset = r->rows.offset + at;
    return 0;
}

static int begin_row(struct gather *g, uint32_t index, struct err *err) {
    const struct gather_request *r = g->request;
    struct source *source = r->source;
    uint64_t at;
    if (find_row(r, index, &at, err) < 0) return -1;
    if (!source->ops->read_cached ||
        !source->ops->read_cached(source, row_of(g, index), r->rows.row_bytes, at))
        read_into_window(g, index, at);
    return 0;
}

static void on_closed(uv_handle_t *handle) {
    free(handle->data);
}

static void finish(struct gather *g) {
    struct source *source = g->request->source;
    if (!g->has_failed && source->ops->check_unchanged)
        g->has_failed = source->ops->check_unchanged(source, &g->failure) < 0;
    uv_close((uv_handle_t *)&g->next_turn, on_closed);
    g->request->on_done(g->request, g->has_failed ? &g->failure : NULL);
}

static bool can_begin_row(const struct gather *g) {
    return !g->has_failed && g->n_left > 0 && g->n_free > 0;
}

static uint32_t take_row(struct gather *g) {
    struct stretch *s = g->stretches;
    while (s->next == s->end) s++;
    g->n_left--;
    return s->next++;
}

static void on_next_turn(uv_idle_t *handle) {
    advance(handle->data);
}

static void advance(struct gather *g) {
    for (int i = 0; i < ROWS_A_TURN && can_begin_row(g); i++)
        g->has_failed = begin_row(g, take_row(g), &g->failure) < 0;
    if (can_begin_row(g))
        uv_idle_start(&g->next_turn, on_next_turn);
    else if (g->n_free < g->n_slots)
        uv_idle_stop(&g->next_turn);
    else
        finish(g);
}

/* Whatever stops it, the loop will meet again. */
static void copy_cached_rows(struct thread_pool_job *job) {
    struct stretch *s = CONTAINER_OF(job, struct stretch, job);
    const struct gather_request *r = s->gather->request;
    struct err ignored;
    uint32_t next = s->next; /* apart from the neighbours' cache line */
    for (uint64_t at; next < s->end; next++)
        if (find_row(r, next, &at, &ignored) < 0 ||
            !r->source->ops->read_cached(r->source, row_of(s->gather, next), r->rows.row_bytes, at))
            break;
    s->next = next;
}

static void on_stretch_back(struct thread_pool_job *job) {
    struct stretch *s = CONTAINER_OF(job, struct stretch, job);
    s->gather->n_left += s->end - s->next;
    if (--s->gather->n_on_threads == 0) advance(s->gather);
}

/* A writable region is a memfd, which the peer cannot shrink under us. */
int gather_check(const struct gather_request *r, struct err *err) {
    const struct io_gather *rows = &r->rows;
    if (rows->row_bytes == 0 || rows->row_bytes > IO_GATHER_WINDOW_BYTES - IO_ALIGN)
        return err_set(err, EINVAL, "rows of %u bytes are out of range", rows->row_bytes);
    uint64_t size_bytes = io_gather_row_at(rows, rows->n_rows);
    if (r->region->is_writable && size_bytes <= r->region->size_bytes) return 0;
    return err_set(err, EINVAL, "those rows need a writable region of %" PRIu64 " bytes",
                   size_bytes);
}

void gather_start(uv_loop_t *loop, struct gather_request *request) {
    struct gather *g = xcalloc(1, sizeof *g);
    g->request = request;
    g->slot_bytes = round_up(request->rows.row_bytes, IO_ALIGN) + IO_ALIGN;
    g->n_free = g->n_slots = IO_GATHER_WINDOW_BYTES / g->slot_bytes;
    for (uint32_t i = 0; i < g->n_slots; i++) g->free[i] = &g->slots[i];
    uv_idle_init(loop, &g->next_turn);
    g->next_turn.data = g;

    struct source *source = request->source;
    uint64_t n_rows = request->rows.n_rows;
    uint32_t count = source->ops->run_aside ? min_u64(n_rows / MIN_STRETCH_ROWS, MAX_STRETCHES) : 0;
    if (count < 2) {
        g->stretches->end = g->n_left = n_rows;
        advance(g);
        return;
    }
    g->n_on_threads = count;
    for (uint32_t i = 0; i < count; i++) {
        g->stretches[i] = (struct stretch){{.run = copy_cached_rows, .on_done = on_stretch_back},
                                           g,
                                           n_rows * i / count,
                                           n_rows * (i + 1) / count};
        source->ops->run_aside(source, &g->stretches[i].job);
    }
}
