/* An NVMe drive as a source. It writes straight into regions, and its interrupt wakes the loop. */
#ifndef NTX_IOSERVER_NVME_DRIVE_SOURCE_H
#define NTX_IOSERVER_NVME_DRIVE_SOURCE_H

#include "ioserver/nvme/pci.h"
#include "ioserver/source.h"

struct drive_options {
    struct pci_address address;
    uint64_t first_block; /* the source runs from here to the end of the namespace */
    uint32_t timeout_ms;  /* for one command to read */
};

struct source *drive_source_open(const struct drive_options *options, struct err *err);

#endif
