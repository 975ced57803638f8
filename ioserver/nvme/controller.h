/* An NVMe controller, set up with one pair of queues for reading its first active namespace. One
 * thread at a time may use it. Errors do not name the drive. */
#ifndef NTX_IOSERVER_NVME_CONTROLLER_H
#define NTX_IOSERVER_NVME_CONTROLLER_H

#include <stdint.h>

#include "ioserver/nvme/pair.h"
#include "ioserver/nvme/pci.h"
#include "ioserver/nvme/vfio.h"
#include "shared/err.h"

/* Constant once open: a reset that finds it changed fails. */
struct geometry {
    uint64_t n_blocks;
    uint32_t block_bytes; /* from 512 to 4096 */
    uint32_t namespace_id;
    uint32_t max_read_bytes; /* of one command: whole pages */
    uint32_t max_reads;      /* in flight: fewer than PAIR_MAX_ENTRIES */
};

struct controller;

/* These three block for as long as the drive takes. */
struct controller *controller_open(const struct pci_address *address, struct err *err);
void controller_close(struct controller *controller); /* tells the drive to shut down */

/* Forgets all commands. Whether or not it fails, none of them writes to memory afterwards. */
int controller_reset(struct controller *controller, struct err *err);

const struct geometry *controller_geometry(const struct controller *controller);
struct vfio *controller_vfio(const struct controller *controller);

/* Where reads complete, and what to ring once they are queued. */
struct pair *controller_reads(struct controller *controller);

/* Queues a read of whole blocks into the pages that vfio_map calls `address`. `id` is below
 * max_reads, and is that of no other read in flight. */
void controller_queue_read(struct controller *controller, uint16_t id, uint64_t block,
                           uint32_t size_bytes, uint64_t address);

/* Fails if the controller has given up, or has gone. Never blocks. */
int controller_check(const struct controller *controller, struct err *err);

#endif
