#include "shared/trace/span.h"

#include <stddef.h>

const struct trace_kind_spec trace_kinds[TRACE_N_KINDS] = {
    [TRACE_NOTHING] = {"nothing", NULL, TRACE_ON_DEVICE, false},
    [TRACE_READ] = {"read", "bytes", TRACE_ON_STORAGE, false},
    [TRACE_LOAD] = {"load", NULL, TRACE_ON_ENGINE, false},
    [TRACE_REQUEST] = {"request", NULL, TRACE_ON_ENGINE, false},
    [TRACE_PASS] = {"pass", "tokens", TRACE_ON_ENGINE, false},
    [TRACE_DRAFT_PASS] = {"draft pass", "tokens", TRACE_ON_ENGINE, false},
    [TRACE_COPY_FROM_RAM] = {"copy from RAM", "bytes", TRACE_ON_LINK, true},
    [TRACE_COPY_FROM_STORAGE] = {"copy from storage", "bytes", TRACE_ON_LINK, true},
    [TRACE_QKV] = {"qkv", "bytes", TRACE_ON_DEVICE, true},
    [TRACE_ATTENTION] = {"attention", NULL, TRACE_ON_DEVICE, true},
    [TRACE_ATTN_OUT] = {"attention output", "bytes", TRACE_ON_DEVICE, true},
    [TRACE_DELTA_IN] = {"delta net input", "bytes", TRACE_ON_DEVICE, true},
    [TRACE_DELTA_NET] = {"delta net", NULL, TRACE_ON_DEVICE, true},
    [TRACE_DELTA_OUT] = {"delta net output", "bytes", TRACE_ON_DEVICE, true},
    [TRACE_GATE_UP] = {"gate and up", "bytes", TRACE_ON_DEVICE, true},
    [TRACE_DOWN] = {"down", "bytes", TRACE_ON_DEVICE, true},
    [TRACE_ROUTE] = {"route", NULL, TRACE_ON_DEVICE, true},
    [TRACE_EXPERTS] = {"experts", "bytes", TRACE_ON_DEVICE, true},
    [TRACE_MIX] = {"mix", NULL, TRACE_ON_DEVICE, true},
    [TRACE_NORM] = {"norm", NULL, TRACE_ON_DEVICE, true},
    [TRACE_MTP_IN] = {"MTP input", "bytes", TRACE_ON_DEVICE, true},
    [TRACE_OUTPUT] = {"output", "bytes", TRACE_ON_DEVICE, false},
    [TRACE_HAND_OFF] = {"hand-off", NULL, TRACE_ON_DEVICE, false},
    [TRACE_WAIT_LINK] = {"wait for the link", NULL, TRACE_ON_DEVICE, true},
    [TRACE_WAIT_STORAGE] = {"wait for storage", NULL, TRACE_ON_DEVICE, true},
    [TRACE_WAIT_CPU] = {"wait for the CPU", NULL, TRACE_ON_DEVICE, true},
    [TRACE_SAMPLE] = {"sample", "tokens", TRACE_ON_FRONTEND, false},
    [TRACE_DRAFT] = {"draft", "tokens", TRACE_ON_SPECULATION, false},
};
