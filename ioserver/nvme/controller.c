#include "ioserver/nvme/controller.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ioserver/nvme/mmio.h"
#include "ioserver/nvme/prp.h"
#include "ioserver/nvme/status.h"
#include "shared/ipc/io_proto.h"
#include "shared/log.h"
#include "shared/util.h"

enum {
    ADMIN_ENTRIES = 32,
    ADMIN_TIMEOUT_MS = 30000,
    SHUTDOWN_TIMEOUT_MS = 60000,     /* CAP.TO does not cover it; Linux waits no longer than this */
    MAX_BYTES_IN_FLIGHT = 128 << 20, /* 10 ms of the fastest drives */
    POLL_US = 200,
};

/* All that the drive can reach, apart from regions. */
struct dma_memory {
    struct pair_memory pairs[PAIR_N_IDS];
    alignas(NVME_PAGE_BYTES) union {
        struct nvme_controller_data controller;
        struct nvme_namespace_data namespace;
        uint32_t namespace_ids[NVME_PAGE_BYTES / sizeof(uint32_t)];
    } identity;
    uint64_t prp_lists[PAIR_MAX_ENTRIES][PRP_LIST_ENTRIES(IO_MAX_READ_BYTES)]; /* by command id */
};

_Static_assert(offsetof(struct dma_memory, prp_lists) % NVME_PAGE_BYTES == 0, "lists are pages");

struct controller {
    struct vfio *vfio;
    volatile uint8_t *registers;
    uint32_t ready_timeout_ms;
    struct dma_memory *memory;
    uint64_t memory_address;
    struct pair pairs[PAIR_N_IDS];
    struct geometry geometry;
    bool is_up;
};

static uint64_t address_of(const struct controller *controller, const void *in_memory) {
    return controller->memory_address + ((uintptr_t)in_memory - (uintptr_t)controller->memory);
}

static uint64_t deadline_after(uint32_t timeout_ms) {
    return now_ns() + timeout_ms * UINT64_C(1000000);
}

/* Registers */

static int read_status(const struct controller *controller, uint32_t *status, struct err *err) {
    *status = mmio_read(controller->registers, NVME_CSTS);
    return *status == UINT32_MAX ? err_set(err, ENODEV, "the drive has dropped off the PCI bus")
                                 : 0;
}

int controller_check(const struct controller *controller, struct err *err) {
    uint32_t status;
    if (read_status(controller, &status, err) < 0) return -1;
    if ((status & (NVME_CSTS_READY | NVME_CSTS_FATAL)) == NVME_CSTS_READY) return 0;
    return err_set(err, EIO, "the controller has stopped (CSTS 0x%x)", status);
}

/* Writes CC, and waits until the bits of CSTS in `mask` are as `wanted`. */
static int configure(const struct controller *controller, uint32_t value, uint32_t mask,
                     uint32_t wanted, struct err *err) {
    mmio_write(controller->registers, NVME_CC, value);
    uint32_t timeout_ms =
        value & NVME_CC_SHUT_DOWN ? SHUTDOWN_TIMEOUT_MS : controller->ready_timeout_ms;
    for (uint64_t deadline_ns = deadline_after(timeout_ms);; usleep(POLL_US)) {
        bool is_late = now_ns() > deadline_ns;
        uint32_t status;
        if (read_status(controller, &status, err) < 0) return -1;
        if ((status & mask) == wanted) return 0;
        if (is_late)
            return err_set(err, ETIMEDOUT, "the controller has not %s in %u ms (CSTS 0x%x)",
                           wanted == NVME_CSTS_READY ? "started" : "stopped", timeout_ms, status);
    }
}

static int disable(struct controller *controller, struct err *err) {
    controller->is_up = false;
    return configure(controller, NVME_CC_ENTRY_SIZES, NVME_CSTS_READY, 0, err);
}

static int enable(struct controller *controller, struct err *err) {
    for (int id = 0; id < PAIR_N_IDS; id++) pair_clear(&controller->pairs[id]);
    const struct pair_memory *admin = controller->pairs[PAIR_ADMIN].memory;
    mmio_write(controller->registers, NVME_AQA, (ADMIN_ENTRIES - 1) << 16 | (ADMIN_ENTRIES - 1));
    mmio_write64(controller->registers, NVME_ASQ, address_of(controller, admin->commands));
    mmio_write64(controller->registers, NVME_ACQ, address_of(controller, admin->completions));
    return configure(controller, NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE, NVME_CSTS_READY,
                     NVME_CSTS_READY, err);
}

/* 3.1.1 */
static int read_capabilities(struct controller *controller, struct err *err) {
    size_t bar_bytes;
    controller->registers = vfio_bar0(controller->vfio, &bar_bytes);
    uint64_t cap = mmio_read64(controller->registers, NVME_CAP);
    uint32_t max_entries = (cap & 0xffff) + 1, stride_bytes = 4U << (cap >> 32 & 0xf);
    bool has_nvm_commands = cap >> 37 & 1, has_small_pages = (cap >> 48 & 0xf) == 0;
    if (!has_nvm_commands || !has_small_pages || max_entries < 2 ||
        NVME_DOORBELLS + 2 * PAIR_N_IDS * stride_bytes > bar_bytes)
        return err_set(err, ENOTSUP, "this kind of controller is not supported (CAP 0x%" PRIx64 ")",
                       cap);
    controller->ready_timeout_ms = ((cap >> 24 & 0xff) + 1) * 500;

    for (enum pair_id id = 0; id < PAIR_N_IDS; id++)
        controller->pairs[id] = (struct pair){
            .id = id,
            .n_entries = id == PAIR_ADMIN ? ADMIN_ENTRIES : min_u64(max_entries, PAIR_MAX_ENTRIES),
            .memory = &controller->memory->pairs[id],
            .doorbells = controller->registers + NVME_DOORBELLS + 2 * id * stride_bytes,
            .stride_bytes = stride_bytes,
        };
    return 0;
}

/* Admin commands, one at a time */

static int await_completion(struct controller *controller, struct nvme_completion *completion,
                            struct err *err) {
    for (uint64_t deadline_ns = deadline_after(ADMIN_TIMEOUT_MS);; usleep(POLL_US)) {
        bool is_late = now_ns() > deadline_ns;
        if (pair_pop(&controller->pairs[PAIR_ADMIN], completion)) return 0;
        if (controller_check(controller, err) < 0) return -1;
        if (is_late)
            return err_set(err, ETIMEDOUT, "the drive has not answered in %d ms", ADMIN_TIMEOUT_MS);
    }
}

static int run(struct controller *controller, const char *name, struct nvme_command command,
               struct err *err) {
    struct pair *admin = &controller->pairs[PAIR_ADMIN];
    pair_push(admin, &command);
    pair_ring(admin);
    struct nvme_completion completion;
    if (await_completion(controller, &completion, err) < 0) return err_wrap(err, "%s", name);
    pair_ring(admin);
    return status_check(completion.status, err) < 0 ? err_wrap(err, "%s", name) : 0;
}

/* Fills memory->identity. */
static int identify(struct controller *controller, uint32_t subject, uint32_t namespace_id,
                    struct err *err) {
    memset(&controller->memory->identity, 0, sizeof controller->memory->identity);
    struct nvme_command command = {.opcode = NVME_ADMIN_IDENTIFY,
                                   .namespace_id = namespace_id,
                                   .prp = {address_of(controller, &controller->memory->identity)},
                                   .dword10 = subject};
    return run(controller, "Identify", command, err);
}

static int find_limits(struct controller *controller, struct geometry *geometry, struct err *err) {
    if (identify(controller, NVME_IDENTIFY_CONTROLLER, 0, err) < 0) return -1;
    uint8_t log2 = controller->memory->identity.controller.max_transfer_log2;
    geometry->max_read_bytes = IO_MAX_READ_BYTES;
    if (log2 > 0 && log2 < 32)
        geometry->max_read_bytes = min_u64((uint64_t)NVME_PAGE_BYTES << log2, IO_MAX_READ_BYTES);
    geometry->max_reads = min_u64(controller->pairs[PAIR_IO].n_entries - 1,
                                  MAX_BYTES_IN_FLIGHT / geometry->max_read_bytes);
    return 0;
}

static int find_namespace(struct controller *controller, struct geometry *geometry,
                          struct err *err) {
    geometry->namespace_id = 1;
    if (mmio_read(controller->registers, NVME_VS) >= NVME_VS_1_1) {
        if (identify(controller, NVME_IDENTIFY_ACTIVE_NAMESPACES, 0, err) < 0) return -1;
        geometry->namespace_id = controller->memory->identity.namespace_ids[0];
        if (!geometry->namespace_id) return err_set(err, ENODEV, "the drive has no namespace");
    }
    if (identify(controller, NVME_IDENTIFY_NAMESPACE, geometry->namespace_id, err) < 0) return -1;

    const struct nvme_namespace_data *data = &controller->memory->identity.namespace;
    struct nvme_format format = data->formats[(data->format & 0xf) | (data->format >> 1 & 0x30)];
    /* Metadata would arrive between the blocks, or wherever a null pointer leads. */
    if (format.metadata_bytes || format.block_bytes_log2 < 9 || format.block_bytes_log2 > 12)
        return err_set(err, ENOTSUP,
                       "its blocks have 2^%u bytes and %u of metadata; only blocks of 512 to 4096 "
                       "bytes without metadata are supported",
                       format.block_bytes_log2, format.metadata_bytes);
    geometry->block_bytes = 1U << format.block_bytes_log2;
    geometry->n_blocks = min_u64(data->n_blocks, INT64_MAX / geometry->block_bytes);
    return 0;
}

/* Their interrupts come on vector 0, the one that every drive has. */
static int create_queues(struct controller *controller, struct err *err) {
    const struct pair *pair = &controller->pairs[PAIR_IO];
    uint32_t size_and_id = (pair->n_entries - 1) << 16 | PAIR_IO;
    struct nvme_command ask_for_one = {.opcode = NVME_ADMIN_SET_FEATURES,
                                       .dword10 = NVME_FEATURE_N_QUEUES};
    struct nvme_command create_cq = {.opcode = NVME_ADMIN_CREATE_CQ,
                                     .prp = {address_of(controller, pair->memory->completions)},
                                     .dword10 = size_and_id,
                                     .dword11 = NVME_QUEUE_CONTIGUOUS | NVME_QUEUE_INTERRUPTS};
    struct nvme_command create_sq = {.opcode = NVME_ADMIN_CREATE_SQ,
                                     .prp = {address_of(controller, pair->memory->commands)},
                                     .dword10 = size_and_id,
                                     .dword11 = PAIR_IO << 16 | NVME_QUEUE_CONTIGUOUS};
    if (run(controller, "Set Features", ask_for_one, err) < 0 ||
        run(controller, "Create I/O Completion Queue", create_cq, err) < 0)
        return -1;
    return run(controller, "Create I/O Submission Queue", create_sq, err);
}

/* The whole life */

/* 7.6.1 */
static int bring_up(struct controller *controller, struct geometry *geometry, struct err *err) {
    controller->is_up = disable(controller, err) == 0 && enable(controller, err) == 0 &&
                        find_limits(controller, geometry, err) == 0 &&
                        find_namespace(controller, geometry, err) == 0 &&
                        create_queues(controller, err) == 0;
    return controller->is_up ? 0 : -1;
}

/* 7.6.2. Without it the drive counts an unsafe shutdown when the power goes. */
static int shut_down(struct controller *controller, struct err *err) {
    struct nvme_command delete_sq = {.opcode = NVME_ADMIN_DELETE_SQ, .dword10 = PAIR_IO};
    struct nvme_command delete_cq = {.opcode = NVME_ADMIN_DELETE_CQ, .dword10 = PAIR_IO};
    if (controller->is_up && (run(controller, "Delete I/O Submission Queue", delete_sq, err) < 0 ||
                              run(controller, "Delete I/O Completion Queue", delete_cq, err) < 0))
        return -1;
    return configure(controller, NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE | NVME_CC_SHUT_DOWN,
                     NVME_CSTS_SHUTDOWN_STATE, NVME_CSTS_SHUT_DOWN, err);
}

static int map_memory(struct controller *controller, struct err *err) {
    void *memory = mmap(NULL, sizeof *controller->memory, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return err_sys(err, "cannot allocate its queues");
    controller->memory = memory;
    controller->memory_address =
        vfio_map(controller->vfio, memory, sizeof *controller->memory, err);
    return controller->memory_address ? 0 : -1;
}

struct controller *controller_open(const struct pci_address *address, struct err *err) {
    int group = pci_find_drive(address, err);
    if (group < 0) return NULL;
    struct controller *controller = xcalloc(1, sizeof *controller);
    controller->vfio = vfio_open(address->text, group, err);
    if (controller->vfio && map_memory(controller, err) == 0 &&
        read_capabilities(controller, err) == 0 &&
        bring_up(controller, &controller->geometry, err) == 0)
        return controller;
    controller_close(controller);
    return NULL;
}

void controller_close(struct controller *controller) {
    if (!controller) return;
    struct err err;
    bool is_running = controller->registers && controller_check(controller, &err) == 0;
    if (is_running && shut_down(controller, &err) < 0)
        log_note("cannot shut the drive down: %s", err.text);
    vfio_close(controller->vfio);
    if (controller->memory) munmap(controller->memory, sizeof *controller->memory);
    free(controller);
}

int controller_reset(struct controller *controller, struct err *err) {
    disable(controller, err); /* some drives hang if reset while enabled; a deaf one is reset too */
    vfio_stop(controller->vfio);

    struct geometry found = {0};
    if (vfio_start(controller->vfio, err) == 0 && bring_up(controller, &found, err) == 0) {
        if (memcmp(&found, &controller->geometry, sizeof found) == 0) return 0;
        err_format(err, ESTALE, "the drive has changed its size or format");
    }
    controller->is_up = false;
    vfio_stop(controller->vfio);
    return -1;
}

/* Reads */

const struct geometry *controller_geometry(const struct controller *controller) {
    return &controller->geometry;
}

struct vfio *controller_vfio(const struct controller *controller) {
    return controller->vfio;
}

struct pair *controller_reads(struct controller *controller) {
    return &controller->pairs[PAIR_IO];
}

void controller_queue_read(struct controller *controller, uint16_t id, uint64_t block,
                           uint32_t size_bytes, uint64_t address) {
    struct nvme_command command = {.opcode = NVME_IO_READ,
                                   .id = id,
                                   .namespace_id = controller->geometry.namespace_id,
                                   .dword10 = (uint32_t)block,
                                   .dword11 = (uint32_t)(block >> 32),
                                   .dword12 = size_bytes / controller->geometry.block_bytes - 1};
    uint64_t *list = controller->memory->prp_lists[id];
    prp_describe(command.prp, address, size_bytes, list, address_of(controller, list));
    pair_push(controller_reads(controller), &command);
}
