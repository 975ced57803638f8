/* The drive's source against a controller that does what QEMU's will not: it answers in any order,
 * forbids a retry, or answers a command that was never sent. */
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "ioserver/nvme/controller.h"
#include "ioserver/nvme/drive_source.h"
#include "shared/log.h"
#include "shared/util.h"
#include "tests/io/check.h"

enum { N_READS = 300, MAX_PAGES = 7, DEPTH = 13, FIRST_BLOCK = 5, READ_ERROR = 0x281 << 1 };

static const struct geometry geometry = {
    .n_blocks = 1 << 20, .block_bytes = 512, .max_read_bytes = 2 * IO_ALIGN, .max_reads = DEPTH};

static struct controller {
    pthread_mutex_t lock; /* a reset comes from another thread */
    struct pair_memory memory;
    struct pair pair;
    uint32_t doorbells[2], n_answers;
    int interrupt;
    struct command {
        uint16_t id;
        uint64_t offset;
        uint32_t size_bytes;
        uint64_t *data;
    } held[DEPTH];
    int n_held, n_resets;
    unsigned short seed[3];
    bool (*misbehave)(const struct command *command); /* returns whether it has answered */
} fake;

static struct attempt {
    struct source_read read;
    uint64_t data[MAX_PAGES * IO_ALIGN / 8];
    int n_ends;
    struct err failure;
} attempts[N_READS];

static atomic_bool is_abandoned;

/* These stand in for controller.c and vfio.c. An address for DMA is the process's own. */

struct controller *controller_open(const struct pci_address *address, struct err *err) {
    (void)address, (void)err;
    fake.interrupt = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    fake.pair = (struct pair){PAIR_IO, DEPTH + 1, &fake.memory,
                              .doorbells = (uint8_t *)fake.doorbells, .stride_bytes = 4};
    pair_clear(&fake.pair);
    return &fake;
}

void controller_close(struct controller *controller) {
    close(controller->interrupt);
}

int controller_reset(struct controller *controller, struct err *err) {
    (void)err;
    pthread_mutex_lock(&controller->lock);
    pair_clear(&controller->pair);
    controller->n_answers = controller->n_held = 0;
    controller->n_resets++;
    pthread_mutex_unlock(&controller->lock);
    return 0;
}

const struct geometry *controller_geometry(const struct controller *controller) {
    (void)controller;
    return &geometry;
}

struct vfio *controller_vfio(const struct controller *controller) {
    (void)controller;
    return NULL;
}

struct pair *controller_reads(struct controller *controller) {
    return &controller->pair;
}

void controller_queue_read(struct controller *controller, uint16_t id, uint64_t block,
                           uint32_t size_bytes, uint64_t address) {
    for (int i = 0; i < controller->n_held; i++) assert_int_not_equal(controller->held[i].id, id);
    assert_true(id < DEPTH && size_bytes <= geometry.max_read_bytes);
    controller->held[controller->n_held++] = (struct command){
        id, (block - FIRST_BLOCK) * 512, size_bytes, (uint64_t *)(uintptr_t)address};
}

int controller_check(const struct controller *controller, struct err *err) {
    (void)controller, (void)err;
    return 0;
}

int vfio_interrupt_fd(const struct vfio *vfio) {
    (void)vfio;
    return fake.interrupt;
}

uint64_t vfio_map(struct vfio *vfio, void *data, size_t size_bytes, struct err *err) {
    (void)vfio, (void)size_bytes, (void)err;
    return (uintptr_t)data;
}

void vfio_unmap(struct vfio *vfio, uint64_t address, size_t size_bytes) {
    (void)vfio, (void)address, (void)size_bytes;
}

/* The drive, on which every word holds its own offset */

static void answer(uint16_t id, uint16_t status) {
    uint32_t n = fake.n_answers++;
    fake.memory.completions[n % (DEPTH + 1)] =
        (struct nvme_completion){.id = id, .status = status | (n / (DEPTH + 1) % 2 == 0)};
    eventfd_write(fake.interrupt, 1);
}

static void finish_any_command(uv_timer_t *timer) {
    (void)timer;
    pthread_mutex_lock(&fake.lock);
    for (int n = (int)(nrand48(fake.seed) % DEPTH); n > 0 && fake.n_held > 0; n--) {
        struct command *place = &fake.held[nrand48(fake.seed) % fake.n_held], command = *place;
        *place = fake.held[--fake.n_held];
        assert_int_equal(
            attempts[((char *)command.data - (char *)attempts) / sizeof *attempts].n_ends, 0);
        if (fake.misbehave(&command)) continue;
        for (uint32_t i = 0; i < command.size_bytes / 8; i++)
            command.data[i] = command.offset + 8 * i;
        answer(command.id, 0);
    }
    pthread_mutex_unlock(&fake.lock);
}

static void on_done(struct source_read *read, const struct err *failure) {
    struct attempt *attempt = CONTAINER_OF(read, struct attempt, read);
    attempt->n_ends++;
    if (failure) attempt->failure = *failure;
    for (uint32_t i = 0; !failure && i < read->size_bytes / 8; i++)
        assert_int_equal(attempt->data[i], read->offset + 8 * i);
}

/* Returns how many reads have failed. `error` is that of the first. */
static int read_all(bool (*misbehave)(const struct command *command)) {
    fake = (struct controller){PTHREAD_MUTEX_INITIALIZER, .seed = {1}, .misbehave = misbehave};
    is_abandoned = false;
    uv_loop_t loop;
    uv_timer_t drive;
    uv_loop_init(&loop);
    uv_timer_init(&loop, &drive);
    uv_timer_start(&drive, finish_any_command, 1, 1);
    uv_unref((uv_handle_t *)&drive);

    struct drive_options options = {.first_block = FIRST_BLOCK, .timeout_ms = 3600000};
    struct source *source = drive_source_open(&options, &error);
    assert_ok(source && source->ops->start(source, &loop, &error) == 0);
    for (uint32_t i = 0; i < N_READS; i++) {
        attempts[i] = (struct attempt){.read = {.offset = i * MIB,
                                                .size_bytes = (1 + i % MAX_PAGES) * IO_ALIGN,
                                                .data = (uint8_t *)attempts[i].data,
                                                .dma_address = (uintptr_t)attempts[i].data,
                                                .is_abandoned = &is_abandoned,
                                                .on_done = on_done}};
        source->ops->submit(source, &attempts[i].read);
    }
    uv_run(&loop, UV_RUN_DEFAULT);
    source->ops->close(source);
    uv_close((uv_handle_t *)&drive, NULL);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);

    int n_failed = 0;
    for (const struct attempt *attempt = attempts; attempt < attempts + N_READS; attempt++) {
        assert_int_equal(attempt->n_ends, 1);
        if (attempt->failure.code && n_failed++ == 0) error = attempt->failure;
    }
    return n_failed;
}

/* With an error, or with a success and no data. */
static bool fail_now_and_then(const struct command *command) {
    if (nrand48(fake.seed) % 100 != 0) return false;
    answer(command->id, nrand48(fake.seed) % 2 ? READ_ERROR : 0);
    return true;
}

TEST(answers_in_any_order_and_passing_faults_give_the_right_bytes) {
    assert_int_equal(read_all(fail_now_and_then), 0);
    assert_int_equal(fake.n_resets, 0);
}

static bool forbid_a_retry(const struct command *command) {
    static bool has_refused;
    if (command->offset != 6 * MIB + 2 * IO_ALIGN || has_refused) return false;
    answer(command->id, READ_ERROR | NVME_STATUS_DO_NOT_RETRY);
    return has_refused = true;
}

TEST(a_command_that_must_not_be_retried_fails_its_read_alone) {
    assert_error(read_all(forbid_a_retry) == 1, EIO, "at byte 6299648: the drive reports an unrec");
}

static bool answer_for_another(const struct command *command) {
    if (command->offset != 100 * MIB || fake.n_resets > 0) return false;
    answer(UINT16_MAX, 0);
    return true;
}

TEST(an_answer_to_no_command_resets_the_drive_and_loses_nothing) {
    assert_int_equal(read_all(answer_for_another), 0);
    assert_int_equal(fake.n_resets, 1);
}

static bool abandon(const struct command *command) {
    (void)command;
    is_abandoned = true;
    return false;
}

TEST(abandoned_reads_end_as_soon_as_the_drive_has_done_with_them) {
    assert_error(read_all(abandon) >= N_READS - DEPTH, ECANCELED, "cancelled");
    assert_int_equal(fake.n_answers, DEPTH);
}

int main(void) {
    log_init("test", LOG_QUIET);
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(answers_in_any_order_and_passing_faults_give_the_right_bytes),
        SCRATCH_TEST(a_command_that_must_not_be_retried_fails_its_read_alone),
        SCRATCH_TEST(an_answer_to_no_command_resets_the_drive_and_loses_nothing),
        SCRATCH_TEST(abandoned_reads_end_as_soon_as_the_drive_has_done_with_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
