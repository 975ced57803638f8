#include "ioserver/nvme/pair.h"

#include <stdlib.h>
#include <string.h>

#include "ioserver/nvme/mmio.h"

void pair_clear(struct pair *pair) {
    memset(pair->memory, 0, sizeof *pair->memory);
    pair->tail = pair->head = pair->told_tail = pair->told_head = 0;
    pair->phase = NVME_STATUS_PHASE;
}

/* An opcode's meaning depends on its queue: what creates a queue on one is Write on the other. */
static bool is_harmless(enum pair_id id, const struct nvme_command *command) {
    if (id != PAIR_ADMIN) return command->opcode == NVME_IO_READ;
    switch (command->opcode) {
    case NVME_ADMIN_IDENTIFY:
    case NVME_ADMIN_CREATE_CQ:
    case NVME_ADMIN_CREATE_SQ:
    case NVME_ADMIN_DELETE_SQ:
    case NVME_ADMIN_DELETE_CQ: return true;
    case NVME_ADMIN_SET_FEATURES: return command->dword10 == NVME_FEATURE_N_QUEUES; /* not saved */
    default: return false;
    }
}

void pair_push(struct pair *pair, const struct nvme_command *command) {
    if (!is_harmless(pair->id, command)) abort(); /* not assert, which a build can turn off */
    pair->memory->commands[pair->tail] = *command;
    pair->tail = (pair->tail + 1) % pair->n_entries;
}

bool pair_pop(struct pair *pair, struct nvme_completion *completion) {
    const volatile struct nvme_completion *entry = &pair->memory->completions[pair->head];
    if ((entry->status & NVME_STATUS_PHASE) != pair->phase) return false;
    dma_barrier(); /* the drive writes the phase last, after the data and the rest of the entry */
    *completion = *entry;
    pair->head = (pair->head + 1) % pair->n_entries;
    if (pair->head == 0) pair->phase ^= NVME_STATUS_PHASE;
    return true;
}

void pair_ring(struct pair *pair) {
    if (pair->told_head != pair->head) mmio_write(pair->doorbells, pair->stride_bytes, pair->head);
    if (pair->told_tail != pair->tail) mmio_write(pair->doorbells, 0, pair->tail);
    pair->told_head = pair->head;
    pair->told_tail = pair->tail;
}
