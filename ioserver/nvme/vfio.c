#include "ioserver/nvme/vfio.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ioserver/nvme/iova.h"
#include "shared/ipc/shm.h"
#include "shared/util.h"

enum {
    BUSY_TRIES = 100, /* a holder that was killed lets go only once its memory is unpinned */
    BUSY_PAUSE_US = 20000,
    WAKE_US = 10000,       /* from D3hot to D0, by the PCI power management specification */
    MAX_CAPABILITIES = 48, /* all that fit; a broken list may be a loop */
};

/* Below this lie the window for interrupts and the ranges that firmware keeps for itself. */
#define FIRST_IOVA (4 * GIB)

struct vfio {
    int container, group, device, interrupt;
    uint64_t config_offset; /* in `device` */
    void *bar0;
    size_t bar0_bytes;

    pthread_mutex_t lock; /* guards `addresses` */
    struct iova_space addresses;
};

/* The IOMMU */

static int open_node(const char *path, struct err *err) {
    int fd, n_tries = 0;
    while ((fd = open(path, O_RDWR | O_CLOEXEC)) < 0 && errno == EBUSY && ++n_tries < BUSY_TRIES)
        usleep(BUSY_PAUSE_US);
    if (fd >= 0) return fd;
    if (errno == EBUSY) return err_set(err, EBUSY, "another process is using it, through %s", path);
    if (errno == EACCES) return err_set(err, EACCES, "this user may not open %s; use sudo", path);
    return err_sys(err, "cannot open %s", path);
}

static int open_iommu(struct vfio *vfio, int group, struct err *err) {
    char path[32];
    snprintf(path, sizeof path, "/dev/vfio/%d", group);
    if ((vfio->container = open_node("/dev/vfio/vfio", err)) < 0 ||
        (vfio->group = open_node(path, err)) < 0)
        return -1;
    if (ioctl(vfio->container, VFIO_GET_API_VERSION) != VFIO_API_VERSION ||
        ioctl(vfio->container, VFIO_CHECK_EXTENSION, VFIO_TYPE1v2_IOMMU) != 1)
        return err_set(err, ENOTSUP, "VFIO has no IOMMU driver; run `modprobe vfio_iommu_type1`");

    struct vfio_group_status status = {.argsz = sizeof status};
    if (ioctl(vfio->group, VFIO_GROUP_GET_STATUS, &status) < 0)
        return err_sys(err, "cannot examine %s", path);
    if (!(status.flags & VFIO_GROUP_FLAGS_VIABLE))
        return err_set(err, EBUSY,
                       "it shares IOMMU group %d with a device that Linux is using; move it to a "
                       "slot that is wired to the CPU",
                       group);
    if (ioctl(vfio->group, VFIO_GROUP_SET_CONTAINER, &vfio->container) < 0)
        return err_sys(err, "cannot use %s", path);
    if (ioctl(vfio->container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU) == 0) return 0;
    if (errno == EPERM)
        return err_set(err, EPERM, "VFIO needs interrupt remapping; turn it on in the firmware");
    return err_sys(err, "cannot set up the IOMMU");
}

/* Where the run of valid addresses that holds FIRST_IOVA ends. Linux before 5.4 does not say. */
static uint64_t find_iova_end(int container) {
    union {
        struct vfio_iommu_type1_info info;
        uint8_t bytes[4096];
    } answer = {.info.argsz = sizeof answer};
    bool has_list = ioctl(container, VFIO_IOMMU_GET_INFO, &answer) == 0 &&
                    answer.info.flags & VFIO_IOMMU_INFO_CAPS;

    struct vfio_iommu_type1_info_cap_iova_range ranges; /* copied out, since it is not aligned */
    for (size_t at = has_list ? answer.info.cap_offset : 0; at; at = ranges.header.next) {
        memcpy(&ranges, answer.bytes + at, sizeof ranges);
        if (ranges.header.id != VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE) continue;
        for (size_t i = 0; i < ranges.nr_iovas; i++) {
            struct vfio_iova_range range;
            memcpy(&range, answer.bytes + at + sizeof ranges + i * sizeof range, sizeof range);
            if (range.start <= FIRST_IOVA && FIRST_IOVA <= range.end) return range.end;
        }
    }
    return UINT64_C(1) << 39;
}

static void give_back(struct vfio *vfio, uint64_t address) {
    pthread_mutex_lock(&vfio->lock);
    iova_give_back(&vfio->addresses, address);
    pthread_mutex_unlock(&vfio->lock);
}

uint64_t vfio_map(struct vfio *vfio, void *data, size_t size_bytes, struct err *err) {
    size_t page_bytes = (size_t)getpagesize();
    size_bytes = round_up(size_bytes, page_bytes);
    /* Aligned as a huge page is, it takes one entry in the IOMMU's tables and not 512. */
    size_t alignment = size_bytes >= SHM_HUGE_PAGE_BYTES ? SHM_HUGE_PAGE_BYTES : page_bytes;
    pthread_mutex_lock(&vfio->lock);
    uint64_t address = iova_take(&vfio->addresses, size_bytes, alignment);
    pthread_mutex_unlock(&vfio->lock);
    if (!address) {
        err_format(err, ENOMEM, "the IOMMU has no addresses left for %s",
                   format_size(size_bytes).text);
        return 0;
    }

    struct vfio_iommu_type1_dma_map map = {
        .argsz = sizeof map,
        .flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
        .vaddr = (uintptr_t)data,
        .iova = address,
        .size = size_bytes,
    };
    if (ioctl(vfio->container, VFIO_IOMMU_MAP_DMA, &map) == 0) return address;
    err_format_errno(err, "cannot pin %s for DMA%s", format_size(size_bytes).text,
                     errno == ENOMEM ? " (which takes root, or room under `ulimit -l`)" : "");
    give_back(vfio, address);
    return 0;
}

void vfio_unmap(struct vfio *vfio, uint64_t address, size_t size_bytes) {
    struct vfio_iommu_type1_dma_unmap unmap = {
        .argsz = sizeof unmap,
        .iova = address,
        .size = round_up(size_bytes, (size_t)getpagesize()),
    };
    /* An address that may still lead to the old pages must never name new ones. */
    if (ioctl(vfio->container, VFIO_IOMMU_UNMAP_DMA, &unmap) == 0) give_back(vfio, address);
}

/* The device */

static int find_region(const struct vfio *vfio, uint32_t index, struct vfio_region_info *region) {
    *region = (struct vfio_region_info){.argsz = sizeof *region, .index = index};
    return ioctl(vfio->device, VFIO_DEVICE_GET_REGION_INFO, region);
}

static int open_device(struct vfio *vfio, const char *name, struct err *err) {
    struct vfio_region_info config, bar0;
    vfio->device = ioctl(vfio->group, VFIO_GROUP_GET_DEVICE_FD, name);
    if (vfio->device < 0 || find_region(vfio, VFIO_PCI_CONFIG_REGION_INDEX, &config) < 0 ||
        find_region(vfio, VFIO_PCI_BAR0_REGION_INDEX, &bar0) < 0)
        return err_sys(err, "cannot open it through VFIO");
    vfio->config_offset = config.offset;

    void *registers =
        mmap(NULL, bar0.size, PROT_READ | PROT_WRITE, MAP_SHARED, vfio->device, (off_t)bar0.offset);
    if (registers == MAP_FAILED) return err_sys(err, "cannot map its registers");
    vfio->bar0 = registers;
    vfio->bar0_bytes = bar0.size;
    return 0;
}

static int connect_interrupt(struct vfio *vfio, struct err *err) {
    vfio->interrupt = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (vfio->interrupt < 0) return err_sys(err, "cannot make an eventfd");
    union {
        struct vfio_irq_set set;
        uint8_t bytes[sizeof(struct vfio_irq_set) + sizeof(int)];
    } request = {.set = {.argsz = sizeof request,
                         .flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
                         .index = VFIO_PCI_MSIX_IRQ_INDEX,
                         .count = 1}};
    memcpy(request.bytes + sizeof request.set, &vfio->interrupt, sizeof(int));
    if (ioctl(vfio->device, VFIO_DEVICE_SET_IRQS, &request) < 0)
        return err_sys(err, "cannot turn on its MSI-X interrupts");
    return 0;
}

/* All ones if it cannot be read, which is also what a device that has gone gives. */
static uint16_t read_config(const struct vfio *vfio, unsigned at) {
    uint16_t value;
    ssize_t count = pread(vfio->device, &value, sizeof value, (off_t)(vfio->config_offset + at));
    return count == sizeof value ? value : UINT16_MAX;
}

static bool write_config(const struct vfio *vfio, unsigned at, uint16_t value) {
    return pwrite(vfio->device, &value, sizeof value, (off_t)(vfio->config_offset + at)) ==
           sizeof value;
}

/* Its place in the configuration space, which differs from drive to drive; or 0. */
static unsigned find_capability(const struct vfio *vfio, uint8_t id) {
    if (!(read_config(vfio, PCI_STATUS) & PCI_STATUS_CAP_LIST)) return 0;
    unsigned at = read_config(vfio, PCI_CAPABILITY_LIST) & 0xfc;
    for (int i = 0; at && i < MAX_CAPABILITIES; i++) {
        uint16_t id_and_next = read_config(vfio, at);
        if ((id_and_next & 0xff) == id) return at;
        at = id_and_next >> 8 & 0xfc;
    }
    return 0;
}

static bool wake(const struct vfio *vfio) {
    unsigned capability = find_capability(vfio, PCI_CAP_ID_PM);
    if (!capability) return true;
    unsigned at = capability + PCI_PM_CTRL;
    uint16_t control = read_config(vfio, at);
    if (!(control & PCI_PM_CTRL_STATE_MASK)) return true;
    if (!write_config(vfio, at, control & ~PCI_PM_CTRL_STATE_MASK)) return false;
    usleep(WAKE_US);
    return !(read_config(vfio, at) & PCI_PM_CTRL_STATE_MASK);
}

int vfio_start(struct vfio *vfio, struct err *err) {
    if (read_config(vfio, PCI_COMMAND) == UINT16_MAX)
        return err_set(err, ENODEV, "the drive has dropped off the PCI bus");
    if (!wake(vfio)) return err_set(err, EIO, "the drive does not wake from its low-power state");
    uint16_t command = read_config(vfio, PCI_COMMAND) | PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER;
    if (!write_config(vfio, PCI_COMMAND, command)) return err_sys(err, "cannot allow it DMA");
    return 0;
}

void vfio_stop(struct vfio *vfio) {
    write_config(vfio, PCI_COMMAND, read_config(vfio, PCI_COMMAND) & ~PCI_COMMAND_MASTER);
    ioctl(vfio->device, VFIO_DEVICE_RESET); /* Linux restores the configuration, and MSI-X */
}

struct vfio *vfio_open(const char *name, int group, struct err *err) {
    struct vfio *vfio = xcalloc(1, sizeof *vfio);
    vfio->container = vfio->group = vfio->device = vfio->interrupt = -1;
    pthread_mutex_init(&vfio->lock, NULL);
    if (open_iommu(vfio, group, err) < 0 || open_device(vfio, name, err) < 0 ||
        vfio_start(vfio, err) < 0 || connect_interrupt(vfio, err) < 0) {
        vfio_close(vfio);
        return NULL;
    }
    vfio->addresses.start = FIRST_IOVA;
    vfio->addresses.end = find_iova_end(vfio->container);
    return vfio;
}

void vfio_close(struct vfio *vfio) {
    if (!vfio) return;
    if (vfio->bar0) munmap(vfio->bar0, vfio->bar0_bytes);
    const int fds[] = {vfio->device, vfio->interrupt, vfio->group, vfio->container};
    for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
        if (fds[i] >= 0) close(fds[i]);
    iova_fini(&vfio->addresses);
    pthread_mutex_destroy(&vfio->lock);
    free(vfio);
}

volatile uint8_t *vfio_bar0(const struct vfio *vfio, size_t *size_bytes) {
    *size_bytes = vfio->bar0_bytes;
    return vfio->bar0;
}

int vfio_interrupt_fd(const struct vfio *vfio) {
    return vfio->interrupt;
}
