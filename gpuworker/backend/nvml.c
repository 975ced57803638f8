/* The library comes with the driver and not with the toolkit, so it is loaded at run time. Its
 * functions return 0 for success. */
#include "gpuworker/backend/nvml.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "shared/util.h"

struct nvml_memory {
    unsigned long long total_bytes, free_bytes, used_bytes;
};

struct nvml {
    int (*get_memory)(void *device, struct nvml_memory *memory);
    int (*shut_down)(void);
    void *device;
    struct nvml_memory at_start;
};

struct nvml *nvml_open(const char *pci_bus_id) {
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (!library) return NULL;
    struct nvml found = {0};
    int (*init)(void), (*find_device)(const char *pci_bus_id, void **device);
    *(void **)&init = dlsym(library, "nvmlInit_v2");
    *(void **)&find_device = dlsym(library, "nvmlDeviceGetHandleByPciBusId_v2");
    *(void **)&found.get_memory = dlsym(library, "nvmlDeviceGetMemoryInfo");
    *(void **)&found.shut_down = dlsym(library, "nvmlShutdown");
    if (!init || !find_device || !found.get_memory || !found.shut_down || init()) return NULL;

    struct nvml *nvml = xcalloc(1, sizeof *nvml);
    *nvml = found;
    if (find_device(pci_bus_id, &nvml->device) == 0 &&
        nvml->get_memory(nvml->device, &nvml->at_start) == 0)
        return nvml;
    nvml_close(nvml);
    return NULL;
}

void nvml_close(struct nvml *nvml) {
    if (nvml) nvml->shut_down();
    free(nvml);
}

uint64_t nvml_growth_bytes(const struct nvml *nvml) {
    struct nvml_memory now;
    if (!nvml || nvml->get_memory(nvml->device, &now)) return 0;
    return sub_or_zero(nvml->at_start.free_bytes, now.free_bytes);
}
