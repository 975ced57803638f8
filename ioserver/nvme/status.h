/* The status of a command that has failed, for people. */
#ifndef NTX_IOSERVER_NVME_STATUS_H
#define NTX_IOSERVER_NVME_STATUS_H

#include <stdint.h>

#include "shared/err.h"

/* Returns 0 if a completion's `status` means success. */
int status_check(uint16_t status, struct err *err);

#endif
