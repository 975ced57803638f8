/* Access to a device's registers, and order between the CPU and the device's DMA. */
#ifndef NTX_IOSERVER_NVME_MMIO_H
#define NTX_IOSERVER_NVME_MMIO_H

#include <stddef.h>
#include <stdint.h>

/* The device sees all accesses before this ahead of all those after it. C11's fences promise that
 * only between CPUs. */
static inline void dma_barrier(void) {
#ifdef __aarch64__
    __asm__ volatile("dmb osh" ::: "memory");
#elif defined __x86_64__
    __asm__ volatile("" ::: "memory"); /* only a store and a later load may swap; we need no such */
#else
    __sync_synchronize();
#endif
}

static inline uint32_t mmio_read(const volatile uint8_t *bar, size_t at) {
    return *(const volatile uint32_t *)(bar + at);
}

static inline void mmio_write(volatile uint8_t *bar, size_t at, uint32_t value) {
    dma_barrier();
    *(volatile uint32_t *)(bar + at) = value;
}

/* In halves, the low one first: some drives mistake an access of 64 bits. */
static inline uint64_t mmio_read64(const volatile uint8_t *bar, size_t at) {
    uint64_t low = mmio_read(bar, at);
    return low | (uint64_t)mmio_read(bar, at + 4) << 32;
}

static inline void mmio_write64(volatile uint8_t *bar, size_t at, uint64_t value) {
    mmio_write(bar, at, (uint32_t)value);
    mmio_write(bar, at + 4, (uint32_t)(value >> 32));
}

#endif
