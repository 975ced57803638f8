/* A PCI device in our hands, through Linux's VFIO: its registers, one interrupt, and the IOMMU,
 * which lets it reach the memory mapped here and no other. All calls may block. Errors do not name
 * the device. */
#ifndef NTX_IOSERVER_NVME_VFIO_H
#define NTX_IOSERVER_NVME_VFIO_H

#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"

struct vfio;

/* `name` is the device's PCI address, and `group` its IOMMU group. */
struct vfio *vfio_open(const char *name, int group, struct err *err);
void vfio_close(struct vfio *vfio); /* stops the device, and undoes all mappings */

volatile uint8_t *vfio_bar0(const struct vfio *vfio, size_t *size_bytes);
int vfio_interrupt_fd(const struct vfio *vfio); /* an eventfd, for MSI-X vector 0 */

/* Brings the device to full power, and lets it start DMA. */
int vfio_start(struct vfio *vfio, struct err *err);

/* Ends all DMA, and resets the device if it has a way to be reset alone. */
void vfio_stop(struct vfio *vfio);

/* Pins whole pages, lets the device read and write them, and returns its address for them, or 0.
 * Any thread may call these two. */
uint64_t vfio_map(struct vfio *vfio, void *data, size_t size_bytes, struct err *err);
void vfio_unmap(struct vfio *vfio, uint64_t address, size_t size_bytes);

#endif
