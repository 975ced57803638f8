/* A read is cut into commands that the drive accepts, each in a slot whose place is its id. A
 * command that fails is sent again at the next tick. One that is late, or an answer that makes no
 * sense, resets the controller, for only that ends the drive's right to write to the memory. */
#include "ioserver/nvme/drive_source.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "ioserver/nvme/controller.h"
#include "ioserver/nvme/status.h"
#include "ioserver/thread_pool.h"
#include "shared/log.h"
#include "shared/util.h"

enum { MAX_TRIES = 4, TICK_MS = 100 };

/* A read under way. */
struct drive_read {
    struct source_read *read;
    uint32_t size_bytes; /* the read's, less what lies past the end of the drive */
    uint32_t cut_bytes;  /* given to slots so far */
    uint32_t n_holders;  /* its slots, and the waiting queue while it is there */
    bool has_failed;
    struct err err;
    struct queue_link link;
};

struct slot {
    enum { SLOT_FREE, SLOT_SENT, SLOT_FAILED } state;
    struct drive_read *transfer;
    uint32_t at, size_bytes; /* in the transfer */
    uint32_t n_tries;
    uint64_t deadline_ns;
    uint64_t canary;
};

struct drive {
    struct source source;
    struct controller *controller;
    const struct geometry *geometry;
    struct drive_options options;

    uv_poll_t interrupt;
    uv_idle_t kick;  /* sends what has been submitted, all with one doorbell */
    uv_timer_t tick; /* runs while there is work, which keeps the loop alive */
    int n_handles;

    struct queue waiting;
    struct slot slots[PAIR_MAX_ENTRIES];
    size_t n_transfers;

    enum { DRIVE_UP, DRIVE_RESETTING, DRIVE_DOWN } state;
    struct thread_pool *pool;
    struct thread_pool_job reset; /* has the controller and `trouble` to itself while it runs */
    bool has_recovered;
    struct err trouble; /* why the controller is reset, and then why that failed */
};

/* Transfers */

static bool is_wanted(const struct drive_read *transfer) {
    return !transfer->has_failed && !atomic_load(transfer->read->is_abandoned);
}

static void fail_transfer(const struct drive *drive, struct drive_read *transfer, uint32_t at,
                          const struct err *why) {
    if (transfer->has_failed) return;
    transfer->has_failed = true;
    transfer->err = *why;
    err_prefix(&transfer->err, "cannot read %s at byte %" PRIu64, drive->source.info.name,
               transfer->read->offset + at);
}

static void let_go(struct drive *drive, struct drive_read *transfer) {
    if (--transfer->n_holders > 0) return;
    if (--drive->n_transfers == 0) uv_timer_stop(&drive->tick);
    transfer->read->on_done(transfer->read, transfer->has_failed ? &transfer->err : NULL);
    free(transfer);
}

static struct drive_read *first_waiting(const struct drive *drive) {
    return CONTAINER_OF(drive->waiting.first, struct drive_read, link);
}

static void drop_first_waiting(struct drive *drive, const struct err *why) {
    struct drive_read *transfer = first_waiting(drive);
    queue_pop(&drive->waiting);
    fail_transfer(drive, transfer, transfer->cut_bytes, why);
    let_go(drive, transfer);
}

/* Slots */

static const struct err cancelled = {ECANCELED, "cancelled"};

static void free_slot(struct drive *drive, struct slot *slot) {
    slot->state = SLOT_FREE;
    let_go(drive, slot->transfer);
}

static void give_up(struct drive *drive, struct slot *slot, const struct err *why) {
    fail_transfer(drive, slot->transfer, slot->at, why);
    free_slot(drive, slot);
}

static void fail_try(struct drive *drive, struct slot *slot, const struct err *why) {
    slot->state = SLOT_FAILED;
    if (slot->n_tries < MAX_TRIES) return;
    struct err last;
    err_format(&last, why->code, "%s, at the last of %d tries", why->text, MAX_TRIES);
    give_up(drive, slot, &last);
}

/* A drive cannot tell that the IOMMU has dropped its writes, and reports success. So each command
 * has to overwrite a word that no model holds, in the last place that it writes. */
static volatile uint64_t *canary_of(const struct slot *slot) {
    return (uint64_t *)(slot->transfer->read->data + slot->at + slot->size_bytes) - 1;
}

static void send_slot(struct drive *drive, struct slot *slot) {
    const struct source_read *read = slot->transfer->read;
    uint64_t now = now_ns();
    slot->state = SLOT_SENT;
    slot->n_tries++;
    slot->deadline_ns = now + drive->options.timeout_ms * UINT64_C(1000000);
    *canary_of(slot) = slot->canary = now * UINT64_C(0x9e3779b97f4a7c15);
    uint64_t block =
        drive->options.first_block + (read->offset + slot->at) / drive->geometry->block_bytes;
    controller_queue_read(drive->controller, (uint16_t)(slot - drive->slots), block,
                          slot->size_bytes, read->dma_address + slot->at);
}

static void fill_slot(struct drive *drive, struct slot *slot) {
    struct drive_read *transfer = first_waiting(drive);
    *slot =
        (struct slot){.transfer = transfer,
                      .at = transfer->cut_bytes,
                      .size_bytes = (uint32_t)min_u64(transfer->size_bytes - transfer->cut_bytes,
                                                      drive->geometry->max_read_bytes)};
    transfer->cut_bytes += slot->size_bytes;
    if (transfer->cut_bytes == transfer->size_bytes)
        queue_pop(&drive->waiting); /* the slot holds it in the queue's stead */
    else
        transfer->n_holders++;
    send_slot(drive, slot);
}

#define FOR_EACH_SLOT(slot, drive)                                                                 \
    for (struct slot * (slot) = (drive)->slots;                                                    \
         (slot) < (drive)->slots + (drive)->geometry->max_reads; (slot)++)

static void send_waiting(struct drive *drive) {
    FOR_EACH_SLOT(slot, drive) {
        while (drive->waiting.first && !is_wanted(first_waiting(drive)))
            drop_first_waiting(drive, &cancelled);
        if (!drive->waiting.first) break;
        if (slot->state == SLOT_FREE) fill_slot(drive, slot);
    }
    pair_ring(controller_reads(drive->controller));
}

static void send_failed_again(struct drive *drive) {
    FOR_EACH_SLOT(slot, drive) {
        if (slot->state != SLOT_FAILED) continue;
        if (is_wanted(slot->transfer))
            send_slot(drive, slot);
        else
            give_up(drive, slot, &cancelled);
    }
}

static void complete(struct drive *drive, struct slot *slot, uint16_t status) {
    struct err why;
    if (status_check(status, &why) == 0) {
        if (*canary_of(slot) != slot->canary) {
            free_slot(drive, slot);
            return;
        }
        err_format(&why, EIO, "the drive reports success, but its data did not arrive");
    }
    log_line(slot->n_tries == 1 ? LOG_NORMAL : LOG_VERBOSE, "%s, byte %" PRIu64 ": %s",
             drive->source.info.name, slot->transfer->read->offset + slot->at, why.text);
    if (status & NVME_STATUS_DO_NOT_RETRY)
        give_up(drive, slot, &why);
    else
        fail_try(drive, slot, &why);
}

static int take_completions(struct drive *drive, struct err *err) {
    struct nvme_completion completion;
    while (pair_pop(controller_reads(drive->controller), &completion)) {
        if (completion.id >= drive->geometry->max_reads ||
            drive->slots[completion.id].state != SLOT_SENT)
            return err_set(err, EPROTO, "the drive has answered a command that was not sent");
        complete(drive, &drive->slots[completion.id], completion.status);
    }
    return 0;
}

static int check_deadlines(struct drive *drive, uint64_t now, struct err *err) {
    FOR_EACH_SLOT(slot, drive) {
        if (slot->state == SLOT_SENT && slot->deadline_ns < now)
            return err_set(err, ETIMEDOUT, "the drive has not answered in %u ms",
                           drive->options.timeout_ms);
    }
    return 0;
}

/* Resets */

static void run_reset(struct thread_pool_job *job) {
    struct drive *drive = CONTAINER_OF(job, struct drive, reset);
    struct err failure;
    drive->has_recovered = controller_reset(drive->controller, &failure) == 0;
    if (!drive->has_recovered)
        err_format(&drive->trouble, failure.code, "a reset has failed: %s", failure.text);
}

static void on_reset(struct thread_pool_job *job) {
    struct drive *drive = CONTAINER_OF(job, struct drive, reset);
    drive->state = drive->has_recovered ? DRIVE_UP : DRIVE_DOWN;
    FOR_EACH_SLOT(slot, drive) {
        if (slot->state != SLOT_FREE && !drive->has_recovered)
            give_up(drive, slot, &drive->trouble);
        else if (slot->state == SLOT_SENT)
            fail_try(drive, slot, &drive->trouble);
    }
    while (drive->waiting.first && !drive->has_recovered)
        drop_first_waiting(drive, &drive->trouble);
}

static void start_reset(struct drive *drive) {
    log_note("%s: %s; resetting it", drive->source.info.name, drive->trouble.text);
    drive->state = DRIVE_RESETTING;
    drive->reset = (struct thread_pool_job){.run = run_reset, .on_done = on_reset};
    thread_pool_submit(drive->pool, &drive->reset);
}

/* Events */

static void on_interrupt(uv_poll_t *handle, int status, int events) {
    (void)status, (void)events;
    struct drive *drive = handle->data;
    eventfd_read(vfio_interrupt_fd(controller_vfio(drive->controller)), &(eventfd_t){0});
    if (drive->state != DRIVE_UP) return;
    if (take_completions(drive, &drive->trouble) < 0)
        start_reset(drive);
    else
        send_waiting(drive);
}

static void on_kick(uv_idle_t *handle) {
    struct drive *drive = handle->data;
    uv_idle_stop(handle);
    if (drive->state == DRIVE_UP) send_waiting(drive);
}

/* Looks at the queue before the clock, so neither a lost interrupt nor a stall of this process
 * passes for a time-out. A drive that is down gets another chance whenever it is asked to read. */
static void on_tick(uv_timer_t *timer) {
    struct drive *drive = timer->data;
    if (drive->state == DRIVE_RESETTING) return;
    uint64_t now = now_ns();
    struct err *trouble = &drive->trouble;
    if (drive->state == DRIVE_DOWN || take_completions(drive, trouble) < 0 ||
        controller_check(drive->controller, trouble) < 0 ||
        check_deadlines(drive, now, trouble) < 0) {
        start_reset(drive);
        return;
    }
    send_failed_again(drive);
    send_waiting(drive);
}

/* The source */

static void submit(struct source *source, struct source_read *read) {
    struct drive *drive = CONTAINER_OF(source, struct drive, source);
    struct drive_read *transfer = xcalloc(1, sizeof *transfer);
    transfer->read = read;
    transfer->size_bytes = min_u64(read->size_bytes, source->info.size_bytes - read->offset);
    transfer->n_holders = 1;
    queue_push(&drive->waiting, &transfer->link);
    if (drive->n_transfers++ == 0) uv_timer_start(&drive->tick, on_tick, TICK_MS, TICK_MS);
    uv_idle_start(&drive->kick, on_kick);
}

static struct vfio *vfio_of(struct source *source) {
    return controller_vfio(CONTAINER_OF(source, struct drive, source)->controller);
}

static int attach(struct source *source, struct region *region, struct err *err) {
    region->dma_address = vfio_map(vfio_of(source), region->data, region->size_bytes, err);
    return region->dma_address ? 0 : -1;
}

static void detach(struct source *source, struct region *region) {
    vfio_unmap(vfio_of(source), region->dma_address, region->size_bytes);
}

static int start(struct source *source, uv_loop_t *loop, struct err *err) {
    struct drive *drive = CONTAINER_OF(source, struct drive, source);
    drive->pool = thread_pool_open(loop, "ntx-reset", 1, err);
    if (!drive->pool) return -1;
    int status = uv_poll_init(loop, &drive->interrupt, vfio_interrupt_fd(vfio_of(source)));
    if (status < 0)
        return err_set(err, -status, "cannot watch an interrupt: %s", strerror(-status));
    uv_idle_init(loop, &drive->kick);
    uv_timer_init(loop, &drive->tick);
    drive->interrupt.data = drive->kick.data = drive->tick.data = drive;
    drive->n_handles = 3;
    uv_unref((uv_handle_t *)&drive->interrupt);
    uv_poll_start(&drive->interrupt, UV_READABLE, on_interrupt);
    return 0;
}

static void free_if_unused(struct drive *drive) {
    if (drive->n_handles > 0) return;
    controller_close(drive->controller);
    free(drive);
}

static void on_closed(uv_handle_t *handle) {
    struct drive *drive = handle->data;
    drive->n_handles--;
    free_if_unused(drive);
}

static void close_source(struct source *source) {
    struct drive *drive = CONTAINER_OF(source, struct drive, source);
    thread_pool_close(drive->pool);
    if (drive->n_handles > 0) {
        uv_close((uv_handle_t *)&drive->interrupt, on_closed);
        uv_close((uv_handle_t *)&drive->kick, on_closed);
        uv_close((uv_handle_t *)&drive->tick, on_closed);
    }
    free_if_unused(drive);
}

static const struct source_ops drive_ops = {
    .start = start, .submit = submit, .attach = attach, .detach = detach, .close = close_source};

static int describe(struct drive *drive, struct err *err) {
    const struct geometry *geometry = drive->geometry = controller_geometry(drive->controller);
    uint64_t first_block = drive->options.first_block;
    if (first_block >= geometry->n_blocks)
        return err_set(err, EINVAL,
                       "there is no block %" PRIu64 ": it has %" PRIu64 " blocks of %u bytes",
                       first_block, geometry->n_blocks, geometry->block_bytes);
    struct io_source *info = &drive->source.info;
    snprintf(info->name, sizeof info->name, "nvme:%s@%" PRIu64, drive->options.address.text,
             first_block);
    snprintf(info->method, sizeof info->method, "vfio");
    info->size_bytes = (geometry->n_blocks - first_block) * geometry->block_bytes;
    log_debug("reading %s: %s in blocks of %u bytes, with up to %u commands of %s", info->name,
              format_size(info->size_bytes).text, geometry->block_bytes, geometry->max_reads,
              format_size(geometry->max_read_bytes).text);
    return 0;
}

struct source *drive_source_open(const struct drive_options *options, struct err *err) {
    struct drive *drive = xcalloc(1, sizeof *drive);
    drive->source.ops = &drive_ops;
    drive->options = *options;
    drive->controller = controller_open(&options->address, err);
    if (drive->controller && describe(drive, err) == 0) return &drive->source;
    err_prefix(err, "cannot use the drive at %s", options->address.text);
    close_source(&drive->source);
    return NULL;
}
