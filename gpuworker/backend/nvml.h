/* A card's memory as NVML sees it, which unlike CUDA can tell without taking any. */
#ifndef NTX_GPUWORKER_BACKEND_NVML_H
#define NTX_GPUWORKER_BACKEND_NVML_H

#include <stdint.h>

struct nvml;

/* Returns NULL if the driver lacks the library, as in some containers. The others accept that. */
struct nvml *nvml_open(const char *pci_bus_id);
void nvml_close(struct nvml *nvml);

/* By how much the use of the card's memory has grown since then; 0 if that is not known. */
uint64_t nvml_growth_bytes(const struct nvml *nvml);

#endif
