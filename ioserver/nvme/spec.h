/* What the driver uses of the NVM Express Base Specification 1.4, whose sections are cited. */
#ifndef NTX_IOSERVER_NVME_SPEC_H
#define NTX_IOSERVER_NVME_SPEC_H

#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "NVMe's structures are little-endian");

enum { NVME_PAGE_BYTES = 4096 }; /* CC.MPS = 0 */

/* 3.1: the registers, as offsets in BAR0 */
enum {
    NVME_CAP = 0x00,
    NVME_VS = 0x08,
    NVME_CC = 0x14,
    NVME_CSTS = 0x1c,
    NVME_AQA = 0x24,
    NVME_ASQ = 0x28,
    NVME_ACQ = 0x30,
    NVME_DOORBELLS = 0x1000,
};

enum {
    NVME_VS_1_1 = 0x10100,

    NVME_CC_ENABLE = 1 << 0,
    NVME_CC_SHUT_DOWN = 1 << 14,             /* SHN: normally */
    NVME_CC_ENTRY_SIZES = 6 << 16 | 4 << 20, /* IOSQES and IOCQES: 64 and 16 bytes */

    NVME_CSTS_READY = 1 << 0,
    NVME_CSTS_FATAL = 1 << 1,
    NVME_CSTS_SHUTDOWN_STATE = 3 << 2,
    NVME_CSTS_SHUT_DOWN = 2 << 2,
};

/* Section 5, and 6.9. The other opcodes are absent so that nothing can name them. */
enum nvme_opcode {
    NVME_ADMIN_DELETE_SQ = 0x00,
    NVME_ADMIN_CREATE_SQ = 0x01,
    NVME_ADMIN_DELETE_CQ = 0x04,
    NVME_ADMIN_CREATE_CQ = 0x05,
    NVME_ADMIN_IDENTIFY = 0x06,
    NVME_ADMIN_SET_FEATURES = 0x09,
    NVME_IO_READ = 0x02,
};

enum {
    NVME_IDENTIFY_NAMESPACE = 0,
    NVME_IDENTIFY_CONTROLLER = 1,
    NVME_IDENTIFY_ACTIVE_NAMESPACES = 2,

    NVME_FEATURE_N_QUEUES = 7,

    NVME_QUEUE_CONTIGUOUS = 1 << 0,
    NVME_QUEUE_INTERRUPTS = 1 << 1,
};

/* 4.2 */
struct nvme_command {
    uint8_t opcode, flags;
    uint16_t id;
    uint32_t namespace_id;
    uint64_t reserved, metadata;
    uint64_t prp[2];
    uint32_t dword10, dword11, dword12, dword13, dword14, dword15;
};

/* 4.6 */
struct nvme_completion {
    uint32_t result, reserved;
    uint16_t sq_head, sq_id;
    uint16_t id;
    uint16_t status;
};

enum {
    NVME_STATUS_PHASE = 1 << 0,
    NVME_STATUS_CODE = 0x7ff << 1, /* SCT and SC: 0 for success */
    NVME_STATUS_DO_NOT_RETRY = 1 << 15,
};

/* 5.15.2.2 */
struct nvme_controller_data {
    uint16_t vendor, subsystem_vendor;
    char serial[20], model[40], firmware[8];
    uint8_t unused[5];
    uint8_t max_transfer_log2; /* MDTS, in pages; 0 for no limit */
};

/* 5.15.2.1 */
struct nvme_namespace_data {
    uint64_t n_blocks;
    uint8_t unused[18];
    uint8_t format; /* FLBAS: bits 6:5 and 3:0 are an index into `formats` */
    uint8_t unused_too[101];
    struct nvme_format {
        uint16_t metadata_bytes;
        uint8_t block_bytes_log2, performance;
    } formats[64];
};

_Static_assert(sizeof(struct nvme_command) == 64, "as in 4.2");
_Static_assert(sizeof(struct nvme_completion) == 16, "as in 4.6");
_Static_assert(sizeof(struct nvme_controller_data) == 78, "MDTS is byte 77");
_Static_assert(sizeof(struct nvme_namespace_data) == 384, "the formats are bytes 128 to 383");

#endif
