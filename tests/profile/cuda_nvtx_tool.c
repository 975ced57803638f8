/* Stands in for Nsight: NVTX loads it as it would that, and it prints the ranges that it gets. */
#define NVTX_NO_IMPL
#include <errno.h>
#include <inttypes.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int push(const nvtxEventAttributes_t *range) {
    fprintf(stderr, "nvtx\t%s\t%s\t%" PRIu64 "\n", program_invocation_short_name,
            range->message.ascii, range->payload.ullValue);
    return 0;
}

static int pop(void) {
    fprintf(stderr, "nvtx\t%s\n", program_invocation_short_name);
    return 0;
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table);

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
    const NvtxExportTableCallbacks *callbacks = get_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable functions;
    unsigned count;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &count)) return 0;
    *functions[NVTX_CBID_CORE_RangePushEx] = (NvtxFunctionPointer)push;
    *functions[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
