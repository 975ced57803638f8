/* A PCI function's address, and what sysfs says of it. Nothing here touches the device. */
#ifndef NTX_IOSERVER_NVME_PCI_H
#define NTX_IOSERVER_NVME_PCI_H

#include "shared/err.h"

struct pci_address {
    char text[20]; /* as Linux writes it: "0000:01:00.0" */
};

/* Takes either letter case, and no domain for domain 0, as lspci prints it. */
int pci_parse(const char *text, struct pci_address *address, struct err *err);

/* Returns the IOMMU group of an NVMe controller that is bound to vfio-pci. For anything else, the
 * error says what it is and what to do. */
int pci_find_drive(const struct pci_address *address, struct err *err);

#endif
