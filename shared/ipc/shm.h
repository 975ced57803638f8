/* Shared memory that is handed to another process as a descriptor and has no name to leave behind.
 */
#ifndef NTX_SHARED_IPC_SHM_H
#define NTX_SHARED_IPC_SHM_H

#include <stddef.h>

#include "shared/err.h"

enum { SHM_HUGE_PAGE_BYTES = 2 << 20 };

/* A descriptor of `size` zero bytes that nobody can resize, so no mapping of them raises SIGBUS.
 * `label` shows in /proc/PID/maps. */
int shm_create(const char *label, size_t size, struct err *err);

/* From now on only the mappings that exist can write to memory from shm_create. */
int shm_seal_read_only(int fd, struct err *err);

/* From now on no holder of the descriptor can take away the right to write. */
int shm_seal_writable(int fd, struct err *err);

/* A descriptor of a sealed copy of `data`, which nobody can change or resize. */
int shm_seal_copy(const void *data, size_t size, struct err *err);

/* Maps the first `size` bytes shared, with mmap's `protection`, once sure that there are so many.
 */
void *shm_map(int fd, size_t size, int protection, struct err *err);

#endif
