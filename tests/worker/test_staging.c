/* The staging ring against a simulated device that runs its two streams in any order that the
 * events allow. A real device mostly takes the lucky order, and so hides a missing wait. */
#include "gpuworker/weights/staging.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "tests/worker/random.h"

enum { MAX_WORK = 4096, MAX_UNITS = 48, MAX_UNIT_BYTES = 8 * KERN_ALIGN, N_PASSES = 4 };

struct backend_event {
    enum backend_stream stream;
    size_t n_before;
};

struct work {
    enum { COPY, USE, WAIT } kind;
    uint8_t *device;
    const uint8_t *host; /* a USE expects these bytes */
    size_t size;
    struct backend_event awaited;
};

static struct queue {
    struct work work[MAX_WORK];
    size_t n_given, n_done;
} queues[2];

static int give(enum backend_stream stream, struct work work) {
    assert_true(queues[stream].n_given < MAX_WORK);
    queues[stream].work[queues[stream].n_given++] = work;
    return 0;
}

static bool advance(enum backend_stream stream) {
    struct queue *queue = &queues[stream];
    if (queue->n_done == queue->n_given) return false;
    const struct work *work = &queue->work[queue->n_done];
    if (work->kind == WAIT && queues[work->awaited.stream].n_done < work->awaited.n_before)
        return false;
    if (work->kind == COPY) memcpy(work->device, work->host, work->size);
    if (work->kind == USE) assert_memory_equal(work->device, work->host, work->size);
    queue->n_done++;
    return true;
}

static struct backend_event *event_new(struct backend *b, struct err *err) {
    (void)b, (void)err;
    return xcalloc(1, sizeof(struct backend_event));
}

static void event_free(struct backend *b, struct backend_event *event) {
    (void)b;
    free(event);
}

static int record(struct backend *b, enum backend_stream stream, struct backend_event *event,
                  struct err *err) {
    (void)b, (void)err;
    *event = (struct backend_event){stream, queues[stream].n_given};
    return 0;
}

static int wait_for(struct backend *b, enum backend_stream stream, struct backend_event *event,
                    struct err *err) {
    (void)b, (void)err;
    return give(stream, (struct work){WAIT, .awaited = *event});
}

static int query(struct backend *b, struct backend_event *event, struct err *err) {
    (void)b, (void)event, (void)err;
    return 0; /* nothing runs until all has been given */
}

static int copy(struct backend *b, void *device, const void *host, size_t size, struct err *err) {
    (void)b, (void)err;
    return give(BACKEND_COPY, (struct work){COPY, device, host, .size = size});
}

static const struct backend_ops simulated_ops = {.event_new = event_new,
                                                 .event_free = event_free,
                                                 .record = record,
                                                 .wait = wait_for,
                                                 .query = query,
                                                 .timer_new = event_new,
                                                 .copy = copy};

struct trial {
    struct backend backend;
    struct transfers transfers;
    size_t n_units;
    struct unit described[MAX_UNITS];
    struct residency table[MAX_UNITS];
    struct dense units[MAX_UNITS];
    uint8_t ram[MAX_UNITS][MAX_UNIT_BYTES], staging[2 * MAX_UNIT_BYTES];
    struct staging *ring;
};

static struct trial *trial_new(uint64_t *seed) {
    struct trial *t = xcalloc(1, sizeof *t);
    memset(queues, 0, sizeof queues);
    t->backend.ops = &simulated_ops;
    t->backend.stopwatch = stopwatch_new(&t->backend);
    struct err err;
    assert_int_equal(transfers_init(&t->transfers, &t->backend, NULL, &err), 0);
    t->n_units = 1 + random_below(seed, MAX_UNITS);

    size_t largest = 0;
    for (size_t i = 0; i < t->n_units; i++) {
        size_t size = (size_t)KERN_ALIGN * (1 + random_below(seed, MAX_UNIT_BYTES / KERN_ALIGN));
        t->described[i] = (struct unit){.n_tensors = 1, .device_bytes = size};
        t->described[i].tensors[0].extent.size_bytes = size;
        t->units[i] = dense_of(&t->described[i], &t->table[i]);
        t->table[i].data[WORK_TIER_RAM] = t->ram[i];
        memset(t->ram[i], (int)i + 1, size);
        largest = max_u64(largest, size);
    }
    struct vram_block staging = {t->staging, 2 * largest, true};
    t->ring = staging_new(&t->transfers, t->units, t->n_units, &staging, NULL, &err);
    assert_non_null(t->ring);
    return t;
}

static void trial_free(struct trial *t) {
    staging_free(t->ring);
    transfers_fini(&t->transfers);
    stopwatch_free(t->backend.stopwatch);
    free(t);
}

static void use_next(struct trial *t, size_t index) {
    struct err err;
    const struct dense *dense = &t->units[index % t->n_units];
    const uint8_t *device = staging_acquire(t->ring, dense, &err);
    assert_in_range(device - t->staging, 0, sizeof t->staging - dense->unit->device_bytes);
    give(BACKEND_COMPUTE, (struct work){USE, (uint8_t *)device, dense->where->data[WORK_TIER_RAM],
                                        .size = dense->unit->device_bytes});
}

static void release(struct trial *t) {
    struct err err;
    assert_int_equal(staging_release(t->ring, &err), 0);
}

static void kernels_see_their_weights_in_any_order(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (uint32_t round = 0; round < 300; round++) {
        struct trial *t = trial_new(&seed);
        for (size_t i = 0; i < N_PASSES * t->n_units; i++) {
            use_next(t, i);
            release(t);
        }
        /* In turn: copies as early as they may be, kernels as early, and neither. */
        for (bool moved = true; moved;) {
            enum backend_stream first = round % 3 == 2 ? random_below(&seed, 2) : round % 3;
            moved = advance(first) || advance(!first);
        }
        assert_int_equal(queues[BACKEND_COMPUTE].n_done, queues[BACKEND_COMPUTE].n_given);
        assert_int_equal(queues[BACKEND_COPY].n_done, queues[BACKEND_COPY].n_given);
        trial_free(t);
    }
}

static void the_next_unit_is_copied_while_one_is_in_use(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (int round = 0; round < 300; round++) {
        struct trial *t = trial_new(&seed);
        uint64_t needed_bytes = t->described[0].device_bytes;
        for (size_t i = 0; i < N_PASSES * t->n_units; i++) {
            use_next(t, i);
            needed_bytes +=
                t->described[(i + 1) % t->n_units].device_bytes; /* into the next pass too */
            assert_true(t->transfers.copied_bytes >= needed_bytes);
            release(t);
        }
        trial_free(t);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_see_their_weights_in_any_order),
        cmocka_unit_test(the_next_unit_is_copied_while_one_is_in_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
