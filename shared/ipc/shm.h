/* Shared memory that is handed to another process as a descriptor and has no name to leave behind.
 */
#ifndef NTX_SHARED_IPC_SHM_H
#define NTX_SHARED_IPC_SHM_H

#include <stddef.h>

#include "shared/err.h"

/* A descriptor of a sealed copy of `data`, which nobody can change or resize. */
int shm_seal_copy(const void *data, size_t size, struct err *err);

#endif
