/* A back end's memory, transfers and events. */
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/kernels/matmul_case.h"
#include "tests/kernels/suite.h"

static void *fill(void *memory, size_t size, uint64_t seed) {
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t bits = random_next(&seed);
        memcpy((char *)memory + at, &bits, min_u64(sizeof bits, size - at));
    }
    return memory;
}

static void assert_device_holds(struct rig *rig, const void *device, const void *wanted,
                                size_t size) {
    void *got = rig_get(rig, device, size);
    int order = memcmp(got, wanted, size);
    free(got);
    assert_int_equal(order, 0);
}

static struct backend_event *new_event(struct rig *rig) {
    return rig_require_new(rig, "event_new", rig->backend->ops->event_new(rig->backend, &rig->err));
}

static void finish_copies(struct rig *rig) {
    struct backend *b = rig->backend;
    struct backend_event *event = new_event(rig);
    RIG_DO(rig, record, BACKEND_COPY, event);
    RIG_DO(rig, sync, event);
    assert_int_equal(b->ops->query(b, event, &rig->err), 1);
    b->ops->event_free(b, event);
}

static void mappings_come_and_go_beside_each_other(void **state) {
    struct rig *rig = *state;
    struct backend *b = rig->backend;
    size_t page = b->page_bytes, reserved = 64 * GIB;
    char *host = fill(xcalloc(3, page), 3 * page, 1);
    char *base = RIG_NEW(rig, reserve, reserved), *device = base + 5 * GIB;
    assert_int_equal((uintptr_t)base % page, 0);

    RIG_DO(rig, map, device, page);
    RIG_DO(rig, map, device + page, 2 * page);
    RIG_DO(rig, copy, device, host, 3 * page);
    finish_copies(rig);
    b->ops->unmap(b, device, page);
    assert_device_holds(rig, device + page, host + page, 2 * page);

    RIG_DO(rig, map, device, page);
    RIG_DO(rig, copy, device, fill(host, page, 2), page);
    finish_copies(rig);
    assert_device_holds(rig, device, host, 3 * page);

    b->ops->unmap(b, device, page);
    b->ops->unmap(b, device + page, 2 * page);
    b->ops->unreserve(b, base, reserved);
    free(host);
}

static void uploads_and_downloads_keep_their_order(void **state) {
    static const size_t sizes[] = {4, 12, 252, 4100, 300004};
    struct rig *rig = *state;
    foreach (size, sizes) {
        char *host = fill(RIG_NEW(rig, host_alloc, 4 * *size), 4 * *size, *size);
        char *device = (char *)rig_put(rig, NULL, *size + 4) + 4;
        assert_int_equal((uintptr_t)host % KERN_ALIGN, 0);
        for (size_t i = 0; i < 2; i++) {
            RIG_DO(rig, upload, device, host + i * *size, *size);
            RIG_DO(rig, download, host + (2 + i) * *size, device, *size);
        }
        rig_sync(rig);
        assert_int_equal(memcmp(host, host + 2 * *size, 2 * *size), 0);
        assert_true(rig_clear(rig));
        rig->backend->ops->host_free(rig->backend, host);
    }
}

/* More of them than a queue is likely to hold. */
static void copies_take_any_alignment(void **state) {
    enum { SIZE = 100000 };
    struct rig *rig = *state;
    char *host = fill(xcalloc(SIZE + 3, 1), SIZE + 3, 3), *device = rig_put(rig, NULL, SIZE);
    for (size_t at = 0, size = 1; at < SIZE; at += size, size = size % 37 + 1)
        RIG_DO(rig, copy, device + at, host + 3 + at, min_u64(size, SIZE - at));
    finish_copies(rig);
    assert_device_holds(rig, device, host + 3, SIZE);
    assert_true(rig_clear(rig));
    free(host);
}

/* As weights arrive: shared memory behind a descriptor that cannot write. */
static void *map_read_only(const void *content, size_t size) {
    int writable = memfd_create("weights", MFD_CLOEXEC);
    assert_int_equal(write(writable, content, size), size);
    char *path = xasprintf("/proc/self/fd/%d", writable);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    void *mapping = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    assert_ptr_not_equal(mapping, MAP_FAILED);
    close(fd);
    close(writable);
    free(path);
    return mapping;
}

static void copies_from_a_read_only_mapping(void **state) {
    struct rig *rig = *state;
    struct backend *b = rig->backend;
    size_t size = 4 * MIB;
    void *content = fill(xcalloc(size, 1), size, 4), *device = rig_put(rig, NULL, size - 64);
    char *shared = map_read_only(content, size);
    bool pinned = b->ops->pin(b, shared, size, false, &rig->err) == 0;
    if (!pinned) printf("not pinned: %s\n", rig->err.text);

    RIG_DO(rig, copy, device, shared + 32, size - 64);
    finish_copies(rig);
    assert_device_holds(rig, device, shared + 32, size - 64);
    assert_true(rig_clear(rig));
    assert_true(pinned || !b->pins_read_only);
    if (pinned) b->ops->unpin(b, shared);
    munmap(shared, size);
    free(content);
}

static void a_new_event_is_done(void **state) {
    struct rig *rig = *state;
    struct backend *b = rig->backend;
    struct backend_event *event = new_event(rig);
    assert_int_equal(b->ops->query(b, event, &rig->err), 1);
    RIG_DO(rig, wait, BACKEND_COMPUTE, event);
    RIG_DO(rig, wait, BACKEND_COPY, event);
    RIG_DO(rig, sync, event);
    finish_copies(rig);
    b->ops->event_free(b, event);
}

/* The weight pipeline in small. Without either wait, a buffer is read too early or too late. */
static void events_order_a_double_buffer(void **state) {
    enum { N_PIECES = 12 };
    struct rig *rig = *state;
    struct backend *b = rig->backend;
    size_t piece = rig->is_quick ? 64 * KIB : 2 * MIB, size = N_PIECES * piece;
    char *source = fill(RIG_NEW(rig, host_alloc, size), size, 5),
         *seen = RIG_NEW(rig, host_alloc, size);
    void *buffers[] = {rig_put(rig, NULL, piece), rig_put(rig, NULL, piece)};
    struct backend_event *filled[] = {new_event(rig), new_event(rig)};
    struct backend_event *drained[] = {new_event(rig), new_event(rig)};

    for (size_t i = 0; i <= N_PIECES; i++) {
        size_t next = i % 2, ready = 1 - next;
        if (i < N_PIECES) {
            RIG_DO(rig, wait, BACKEND_COPY, drained[next]);
            RIG_DO(rig, copy, buffers[next], source + i * piece, piece);
            RIG_DO(rig, record, BACKEND_COPY, filled[next]);
        }
        if (i > 0) {
            RIG_DO(rig, wait, BACKEND_COMPUTE, filled[ready]);
            RIG_DO(rig, download, seen + (i - 1) * piece, buffers[ready], piece);
            RIG_DO(rig, record, BACKEND_COMPUTE, drained[ready]);
        }
    }
    rig_sync(rig);
    assert_int_equal(memcmp(seen, source, size), 0);
    assert_true(rig_clear(rig));

    foreach (event, filled) b->ops->event_free(b, *event);
    foreach (event, drained) b->ops->event_free(b, *event);
    b->ops->host_free(b, seen);
    b->ops->host_free(b, source);
}

enum delivery { RESIDENT, COPIED, UPLOADED };
enum { N_LINKS = 6, LINK_ROWS = 8 }; /* so many rows keep a matrix aligned */

/* Multiplies x by square parts of the matrix, each twice and each LINK_ROWS further down. Resident
 * parts are used one operation at a time; the others all pass through one buffer, with no pause. */
static float *run_chain(struct rig *rig, const struct matmul_case *c, enum delivery delivery) {
    struct backend *b = rig->backend;
    struct kern_matmul op = matmul_case_place(c, rig);
    const char *resident = op.w[0].data;
    size_t row_bytes = quant_bytes(op.w[0].type, op.n_cols), size = op.n_cols * row_bytes;
    char *host = RIG_NEW(rig, host_alloc, op.w[0].n_rows * row_bytes);
    void *buffer = rig_put(rig, NULL, size);
    float *vectors[] = {(float *)op.x, op.y[0]};
    struct backend_event *filled = new_event(rig), *drained = new_event(rig);
    RIG_DO(rig, download, host, resident, op.w[0].n_rows * row_bytes);
    rig_sync(rig);

    op.w[0].n_rows = op.n_cols;
    for (size_t link = 0; link < N_LINKS; link++) {
        size_t at = link * LINK_ROWS * row_bytes;
        if (delivery == UPLOADED) RIG_DO(rig, upload, buffer, host + at, size);
        if (delivery == COPIED) {
            RIG_DO(rig, record, BACKEND_COMPUTE, drained);
            RIG_DO(rig, wait, BACKEND_COPY, drained);
            RIG_DO(rig, copy, buffer, host + at, size);
            RIG_DO(rig, record, BACKEND_COPY, filled);
            RIG_DO(rig, wait, BACKEND_COMPUTE, filled);
        }
        op.w[0].data = delivery == RESIDENT ? resident + at : buffer;
        for (int i = 0; i < 2; i++) {
            op.x = vectors[i];
            op.y[0] = vectors[1 - i];
            RIG_DO(rig, matmul, &op);
            if (delivery == RESIDENT) rig_sync(rig);
        }
    }
    float *result = rig_get(rig, vectors[0], (size_t)op.n_tokens * op.n_cols * sizeof *result);
    b->ops->event_free(b, drained);
    b->ops->event_free(b, filled);
    b->ops->host_free(b, host);
    return result;
}

/* A GPU starts a kernel, and reads its weights, before the one before has ended. */
static void operations_wait_for_inputs_and_weights(void **state) {
    static const uint32_t batches[] = {1, 3, 20, 130};
    struct rig *rig = *state;
    uint32_t n = rig->is_cpu || rig->is_quick ? 256 : 4096;
    foreach (n_tokens, batches) {
        struct matmul_case *c = matmul_case_new(&(struct matmul_spec){
            .n_tokens = *n_tokens,
            .n_cols = n,
            .input = INPUT_NORMAL,
            .has_norm = true,
            .n_matrices = 1,
            .w = {{.type = QUANT_Q8_0, .n_rows = n + N_LINKS * LINK_ROWS}},
        });
        float *wanted = run_chain(rig, c, RESIDENT);
        bool passed = isnormal(wanted[0]);
        for (enum delivery delivery = COPIED; delivery <= UPLOADED; delivery++) {
            float *got = run_chain(rig, c, delivery);
            passed &= same_bits(delivery == COPIED ? "copied" : "uploaded", got, wanted,
                                (size_t)*n_tokens * n);
            free(got);
        }
        suite_count(rig_clear(rig) && passed, matmul_case_name(c));
        free(wanted);
        matmul_case_free(c);
    }
    suite_finish();
}

struct late_word {
    uint32_t word;
    _Atomic uint32_t flag;
};

static void *write_late(void *argument) {
    struct late_word *late = argument;
    usleep(20000);
    late->word = 42;
    late->flag = 7;
    return NULL;
}

static void the_stream_waits_for_another_thread(void **state) {
    struct rig *rig = *state;
    struct late_word *late = RIG_NEW(rig, host_alloc, sizeof *late);
    *late = (struct late_word){.flag = 6};
    void *device = rig_put(rig, NULL, sizeof late->word);
    pthread_t writer;
    assert_int_equal(pthread_create(&writer, NULL, write_late, late), 0);
    RIG_DO(rig, await_host, &late->flag, 7);
    RIG_DO(rig, upload, device, &late->word, sizeof late->word);
    assert_device_holds(rig, device, &(uint32_t){42}, sizeof late->word);
    pthread_join(writer, NULL);
    assert_true(rig_clear(rig));
    rig->backend->ops->host_free(rig->backend, late);
}

/* Each round passes a word down a line of cells. Its words differ, and in some its start too. */
static void held_work_follows_its_arguments(void **state) {
    enum { N_CELLS = 300, N_ROUNDS = 16 };
    struct rig *rig = *state;
    uint32_t *cells = rig_put(rig, NULL, N_CELLS * sizeof *cells);
    uint32_t *words = RIG_NEW(rig, host_alloc, N_ROUNDS * sizeof *words);
    for (uint32_t round = 0; round < N_ROUNDS; round++) {
        uint32_t *word = &words[round / 5];
        *word = 100 + round;
        rig->backend->ops->hold(rig->backend);
        RIG_DO(rig, upload, cells, word, sizeof *word);
        for (size_t i = 1; i < N_CELLS; i++) RIG_DO(rig, move, cells + i, cells + i - 1, 4);
        if (round % 5 == 4) assert_device_holds(rig, cells + N_CELLS - 1, word, sizeof *word);
        struct err err;
        assert_int_equal(rig->backend->ops->submit(rig->backend, &err), 0);
        assert_device_holds(rig, cells + N_CELLS - 1, word, sizeof *word);
    }
    assert_true(rig_clear(rig));
    rig->backend->ops->host_free(rig->backend, words);
}

int main(int argc, char **argv) {
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(mappings_come_and_go_beside_each_other),
        cmocka_unit_test(uploads_and_downloads_keep_their_order),
        cmocka_unit_test(copies_take_any_alignment),
        cmocka_unit_test(copies_from_a_read_only_mapping),
        cmocka_unit_test(a_new_event_is_done),
        cmocka_unit_test(events_order_a_double_buffer),
        cmocka_unit_test(operations_wait_for_inputs_and_weights),
        cmocka_unit_test(the_stream_waits_for_another_thread),
        cmocka_unit_test(held_work_follows_its_arguments),
    };
    return suite_main(argc, argv, tests, ARRAY_SIZE(tests));
}
