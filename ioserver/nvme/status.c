#include "ioserver/nvme/status.h"

#include <errno.h>

#include "ioserver/nvme/spec.h"

/* NVMe 1.4, 4.6.1.2: those that a read can get. */
static const char *meaning(unsigned code) {
    switch (code) {
    case 0x002: return "an invalid field";
    case 0x004: return "a failed transfer";
    case 0x005: return "a loss of power";
    case 0x006: return "an internal error";
    case 0x00b: return "an invalid namespace";
    case 0x080: return "a block out of range";
    case 0x082: return "a namespace that is not ready";
    case 0x281: return "an unrecovered read error";
    case 0x286: return "access denied, as when it is locked";
    case 0x287: return "a block that was never written";
    default: return "a failure";
    }
}

int status_check(uint16_t status, struct err *err) {
    unsigned code = (status & NVME_STATUS_CODE) >> 1;
    if (code == 0) return 0;
    return err_set(err, EIO, "the drive reports %s (status 0x%03x)", meaning(code), code);
}
