/* A submission queue and its completion queue (NVMe 1.4, 4.1). Every command that reaches the drive
 * goes through pair_push, which admits none that could change it. One thread at a time. */
#ifndef NTX_IOSERVER_NVME_PAIR_H
#define NTX_IOSERVER_NVME_PAIR_H

#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>

#include "ioserver/nvme/spec.h"

enum { PAIR_MAX_ENTRIES = 128 };

enum pair_id { PAIR_ADMIN, PAIR_IO, PAIR_N_IDS };

/* What the drive sees. It ignores the low bits of a queue's address. */
struct pair_memory {
    alignas(NVME_PAGE_BYTES) struct nvme_command commands[PAIR_MAX_ENTRIES];
    alignas(NVME_PAGE_BYTES) struct nvme_completion completions[PAIR_MAX_ENTRIES];
};

/* The caller sets the first group, and then calls pair_clear. */
struct pair {
    enum pair_id id;
    uint32_t n_entries;
    struct pair_memory *memory;
    volatile uint8_t *doorbells; /* the submission queue's, and `stride_bytes` on the other's */
    uint32_t stride_bytes;

    uint32_t tail, head, told_tail, told_head;
    uint16_t phase;
};

/* Empties both queues, which the drive must not be using. */
void pair_clear(struct pair *pair);

/* Fewer than `n_entries` commands may be unanswered, this one included. Aborts unless the command
 * is a read, or one of the few that set a controller up. */
void pair_push(struct pair *pair, const struct nvme_command *command);

/* False if no completion is waiting. Once true, the command's data may be read. */
bool pair_pop(struct pair *pair, struct nvme_completion *completion);

/* Tells the drive of all that has been pushed and popped. */
void pair_ring(struct pair *pair);

#endif
