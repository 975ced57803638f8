#include "shared/trace/trace.h"

#if defined(HAVE_CUDA) && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

void trace_push(enum trace_kind kind, uint32_t layer) {
    nvtxRangePushEx(&(nvtxEventAttributes_t){
        .version = NVTX_VERSION,
        .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
        .payloadType =
            trace_kinds[kind].has_layer ? NVTX_PAYLOAD_TYPE_UNSIGNED_INT64 : NVTX_PAYLOAD_UNKNOWN,
        .payload.ullValue = layer,
        .messageType = NVTX_MESSAGE_TYPE_ASCII,
        .message.ascii = trace_kinds[kind].name,
    });
}

void trace_pop(void) {
    nvtxRangePop();
}
#else
void trace_push(enum trace_kind kind, uint32_t layer) {
    (void)kind, (void)layer;
}

void trace_pop(void) {}
#endif

uint64_t trace_begin(enum trace_kind kind) {
    trace_push(kind, 0);
    return trace_ring_begin();
}

void trace_end(enum trace_kind kind, uint64_t start_ns, uint64_t amount) {
    trace_ring_end(kind, start_ns, amount);
    trace_pop();
}
