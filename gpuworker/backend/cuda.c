/* The back end for NVIDIA GPUs.
 *
 * It links only the static runtime, and gets the driver's own functions from that,
 * so the program also starts on a machine with no driver. */
#include "gpuworker/backend/backend.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpuworker/backend/nvml.h"
#include "gpuworker/backend/stopwatch.h"
#include "kernels/cuda/cuda.h"
#include "shared/ipc/yield.h"
#include "shared/log.h"
#include "shared/util.h"

enum {
    MIN_MAJOR = 8, /* of the compute capability */
    CLOCK_STREAM = BACKEND_N_STREAMS,
    N_STREAMS,
    ANCHOR_LIFE_NS = 250000000, /* the two clocks drift apart by some microseconds in that time */
    ANCHOR_SLACK_NS = 100000,
    SPIN_NS = 100000, /* covers a layer */
    NAP_NS = 10000,   /* to which Linux adds up to 50 us */
};

#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuGetErrorString)                                                                            \
    X(cuMemAddressFree)                                                                            \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemCreate)                                                                                 \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemMap)                                                                                    \
    X(cuMemRelease)                                                                                \
    X(cuMemSetAccess)                                                                              \
    X(cuMemUnmap)                                                                                  \
    X(cuStreamWaitValue32)

struct driver {
#define DECLARE(name) __typeof__(name) *(name);
    DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
};

struct pinned_range {
    uintptr_t start, end;
};

struct cuda_backend {
    struct backend base;
    struct driver driver;
    CUmemAllocationProp memory_kind;
    cudaStream_t streams[N_STREAMS]; /* by enum backend_stream, and one for the anchor alone */
    cudaEvent_t anchor; /* a moment that is known on the GPU's clock and on the host's */
    uint64_t anchor_ns;
    struct kern_cuda kernels;
    struct yield_backoff backoff;
    struct pinned_range *pins;
    size_t n_pins;
};

static struct cuda_backend *cuda_of(struct backend *b) {
    return CONTAINER_OF(b, struct cuda_backend, base);
}

static int check(cudaError_t status, const char *what, struct err *err) {
    if (status == cudaSuccess) return 0;
    cudaGetLastError(); /* or a later call would report it again */
    return err_set(err, status == cudaErrorMemoryAllocation ? ENOMEM : EIO, "%s: %s", what,
                   cudaGetErrorString(status));
}

static const char *driver_error(const struct cuda_backend *c, CUresult status) {
    const char *cause = NULL;
    c->driver.cuGetErrorString(status, &cause);
    return cause ? cause : "unknown error";
}

static int check_driver(const struct cuda_backend *c, CUresult status, const char *what,
                        size_t size, struct err *err) {
    if (status == CUDA_SUCCESS) return 0;
    return err_set(err, status == CUDA_ERROR_OUT_OF_MEMORY ? ENOMEM : EIO,
                   "cannot %s %s of GPU memory: %s", what, format_size(size).text,
                   driver_error(c, status));
}

static void *cuda_reserve(struct backend *b, size_t size, struct err *err) {
    struct cuda_backend *c = cuda_of(b);
    CUdeviceptr address = 0;
    CUresult status = c->driver.cuMemAddressReserve(&address, size, b->page_bytes, 0, 0);
    if (check_driver(c, status, "reserve addresses for", size, err) < 0) return NULL;
    return (void *)address; /* NOLINT(performance-no-int-to-ptr): the driver's type for pointers */
}

static void cuda_unreserve(struct backend *b, void *device, size_t size) {
    cuda_of(b)->driver.cuMemAddressFree((CUdeviceptr)device, size);
}

static void cuda_unmap(struct backend *b, void *device, size_t size) {
    cuda_of(b)->driver.cuMemUnmap((CUdeviceptr)device, size);
}

static int cuda_map(struct backend *b, void *device, size_t size, struct err *err) {
    struct cuda_backend *c = cuda_of(b);
    CUmemGenericAllocationHandle memory;
    CUresult status = c->driver.cuMemCreate(&memory, size, &c->memory_kind, 0);
    if (check_driver(c, status, "allocate", size, err) < 0) return -1;
    status = c->driver.cuMemMap((CUdeviceptr)device, size, 0, memory, 0);
    c->driver.cuMemRelease(memory); /* it now lives as long as the mapping */
    if (check_driver(c, status, "map", size, err) < 0) return -1;

    CUmemAccessDesc access = {c->memory_kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    status = c->driver.cuMemSetAccess((CUdeviceptr)device, size, &access, 1);
    if (status != CUDA_SUCCESS) cuda_unmap(b, device, size);
    return check_driver(c, status, "map", size, err);
}

static void *cuda_host_alloc(struct backend *b, size_t size, struct err *err) {
    (void)b;
    void *host = NULL;
    cudaError_t status = cudaHostAlloc(&host, max_u64(size, 1), cudaHostAllocMapped);
    return check(status, "cannot allocate pinned host memory", err) < 0 ? NULL : host;
}

static void cuda_host_free(struct backend *b, void *host) {
    (void)b;
    cudaFreeHost(host);
}

static int cuda_pin(struct backend *b, const void *host, size_t size, bool is_written,
                    struct err *err) {
    struct cuda_backend *c = cuda_of(b);
    /* Copies only read, so the flag suits writable mappings too. */
    unsigned flags = cudaHostRegisterMapped;
    if (b->pins_read_only && !is_written) flags |= cudaHostRegisterReadOnly;
    if (check(cudaHostRegister((void *)host, size, flags), "cannot pin host memory", err) < 0)
        return -1;
    c->pins = xrealloc(c->pins, c->n_pins + 1, sizeof *c->pins);
    c->pins[c->n_pins++] = (struct pinned_range){(uintptr_t)host, (uintptr_t)host + size};
    return 0;
}

static void cuda_unpin(struct backend *b, const void *host) {
    struct cuda_backend *c = cuda_of(b);
    for (size_t i = 0; i < c->n_pins; i++) {
        if (c->pins[i].start != (uintptr_t)host) continue;
        cudaStreamSynchronize(c->streams[BACKEND_COPY]); /* which may be fetching ahead */
        cudaHostUnregister((void *)host);
        c->pins[i] = c->pins[--c->n_pins];
        return;
    }
}

/* How many of the bytes come before the next edge of a pinned range, which no copy may cross. */
static size_t bytes_before_edge(const struct cuda_backend *c, uintptr_t start, size_t size) {
    for (size_t i = 0; i < c->n_pins; i++) {
        uintptr_t edge = c->pins[i].start > start ? c->pins[i].start : c->pins[i].end;
        if (edge > start) size = min_u64(size, edge - start);
    }
    return size;
}

static int cuda_copy(struct backend *b, void *device, const void *host, size_t size,
                     struct err *err) {
    struct cuda_backend *c = cuda_of(b);
    for (size_t done = 0, part; done < size; done += part) {
        part = bytes_before_edge(c, (uintptr_t)host + done, size - done);
        cudaError_t status = cudaMemcpyAsync((char *)device + done, (const char *)host + done, part,
                                             cudaMemcpyHostToDevice, c->streams[BACKEND_COPY]);
        if (check(status, "cannot copy to the GPU", err) < 0) return -1;
    }
    return 0;
}

/* Upload, download and move: mapped host memory has the same address on the device. */
static int cuda_transfer(struct backend *b, void *to, const void *from, size_t size,
                         struct err *err) {
    return kern_cuda_copy(&cuda_of(b)->kernels, to, from, size, err);
}

static cudaEvent_t create_event(unsigned flags, struct err *err) {
    cudaEvent_t event = NULL;
    cudaError_t status = cudaEventCreateWithFlags(&event, flags);
    return check(status, "cannot create a GPU event", err) < 0 ? NULL : event;
}

static struct backend_event *cuda_event_new(struct backend *b, struct err *err) {
    (void)b;
    return (struct backend_event *)create_event(cudaEventDisableTiming, err);
}

static struct backend_event *cuda_timer_new(struct backend *b, struct err *err) {
    (void)b;
    return (struct backend_event *)create_event(cudaEventDefault, err);
}

static void cuda_event_free(struct backend *b, struct backend_event *event) {
    (void)b;
    if (event) cudaEventDestroy((cudaEvent_t)event);
}

static int fence(struct cuda_backend *c, enum backend_stream stream, struct err *err) {
    return stream == BACKEND_COMPUTE ? kern_cuda_fence(&c->kernels, err) : 0;
}

static int cuda_record(struct backend *b, enum backend_stream stream, struct backend_event *event,
                       struct err *err) {
    struct cuda_backend *c = cuda_of(b);
    if (fence(c, stream, err) < 0) return -1;
    return check(cudaEventRecord((cudaEvent_t)event, c->streams[stream]), "the GPU failed", err);
}

static int cuda_wait(struct backend *b, enum backend_stream stream, struct backend_event *event,
                     struct err *err) {
    struct cuda_backend *c = cuda_of(b);
    if (fence(c, stream, err) < 0) return -1;
    cudaError_t status = cudaStreamWaitEvent(c->streams[stream], (cudaEvent_t)event, 0);
    return check(status, "the GPU failed", err);
}

static void cuda_hold(struct backend *b) {
    kern_cuda_hold(&cuda_of(b)->kernels);
}

static int cuda_submit(struct backend *b, struct err *err) {
    return kern_cuda_submit(&cuda_of(b)->kernels, err);
}

static int cuda_query(struct backend *b, struct backend_event *event, struct err *err) {
    (void)b;
    cudaError_t status = cudaEventQuery((cudaEvent_t)event);
    if (status == cudaErrorNotReady) return 0;
    return check(status, "the GPU failed", err) < 0 ? -1 : 1;
}

/* The runtime's own wait spins. On a busy machine that uses up this thread's share of a core, which
 * it then lacks for a time slice while the GPU is idle. */
static int cuda_sync(struct backend *b, struct backend_event *event, struct err *err) {
    uint64_t start_ns = now_ns();
    int is_done;
    while ((is_done = cuda_query(b, event, err)) == 0)
        if (now_ns() - start_ns > SPIN_NS) yield_or_sleep(&cuda_of(b)->backoff, NAP_NS);
    return is_done < 0 ? -1 : 0;
}

/* No kernel runs meanwhile, so a display's watchdog lets it take any time. */
static int cuda_await_host(struct backend *b, const _Atomic uint32_t *flag, uint32_t value,
                           struct err *err) {
    struct cuda_backend *c = cuda_of(b);
    if (fence(c, BACKEND_COMPUTE, err) < 0) return -1;
    CUresult status = c->driver.cuStreamWaitValue32(c->streams[BACKEND_COMPUTE], (CUdeviceptr)flag,
                                                    value, CU_STREAM_WAIT_VALUE_EQ);
    if (status == CUDA_SUCCESS) return 0;
    return err_set(err, EIO, "cannot make the GPU wait for the CPU: %s", driver_error(c, status));
}

/* A slow round trip may mean that this thread was not running when the event passed. */
static int drop_anchor(struct cuda_backend *c, struct err *err) {
    for (int n_tries = 0; n_tries < 3; n_tries++) {
        uint64_t start_ns = now_ns();
        if (check(cudaEventRecord(c->anchor, c->streams[CLOCK_STREAM]), "the GPU failed", err) <
                0 ||
            check(cudaEventSynchronize(c->anchor), "the GPU failed", err) < 0)
            return -1;
        c->anchor_ns = now_ns();
        if (c->anchor_ns - start_ns < ANCHOR_SLACK_NS) break;
    }
    return 0;
}

/* CUDA tells only the time between two events, which is negative if the timer came first. */
static int cuda_read_timer(struct backend *b, struct backend_event *timer, uint64_t *time_ns,
                           struct err *err) {
    struct cuda_backend *c = cuda_of(b);
    if (now_ns() - c->anchor_ns > ANCHOR_LIFE_NS && drop_anchor(c, err) < 0) return -1;
    float ms;
    if (check(cudaEventElapsedTime(&ms, c->anchor, (cudaEvent_t)timer), "the GPU failed", err) < 0)
        return -1;
    *time_ns = min_u64(c->anchor_ns + (uint64_t)(int64_t)(1e6 * ms), now_ns());
    return 0;
}

static int cuda_matmul(struct backend *b, const struct kern_matmul *op, struct err *err) {
    return kern_cuda_matmul(&cuda_of(b)->kernels, op, err);
}

static int cuda_norm(struct backend *b, const struct kern_norm *op, struct err *err) {
    return kern_cuda_norm(&cuda_of(b)->kernels, op, err);
}

static int cuda_attention(struct backend *b, const struct kern_attention *op, struct err *err) {
    return kern_cuda_attention(&cuda_of(b)->kernels, op, err);
}

static int cuda_delta_net(struct backend *b, const struct kern_delta_net *op, struct err *err) {
    return kern_cuda_delta_net(&cuda_of(b)->kernels, op, err);
}

static int cuda_delta_commit(struct backend *b, const struct kern_delta_commit *op,
                             struct err *err) {
    return kern_cuda_delta_commit(&cuda_of(b)->kernels, op, err);
}

static int cuda_softcap(struct backend *b, const struct kern_softcap *op, struct err *err) {
    return kern_cuda_softcap(&cuda_of(b)->kernels, op, err);
}

static int cuda_hyper_read(struct backend *b, const struct kern_hyper_read *op, struct err *err) {
    return kern_cuda_hyper_read(&cuda_of(b)->kernels, op, err);
}

static int cuda_hyper_write(struct backend *b, const struct kern_hyper_write *op, struct err *err) {
    return kern_cuda_hyper_write(&cuda_of(b)->kernels, op, err);
}

static int cuda_ngram(struct backend *b, const struct kern_ngram *op, struct err *err) {
    return kern_cuda_ngram(&cuda_of(b)->kernels, op, err);
}

static int cuda_history_commit(struct backend *b, const struct kern_history_commit *op,
                               struct err *err) {
    return kern_cuda_history_commit(&cuda_of(b)->kernels, op, err);
}

static int cuda_clip(struct backend *b, const struct kern_clip *op, struct err *err) {
    return kern_cuda_clip(&cuda_of(b)->kernels, op, err);
}

static int cuda_convolution(struct backend *b, const struct kern_convolution *op, struct err *err) {
    return kern_cuda_convolution(&cuda_of(b)->kernels, op, err);
}

static int cuda_depth_mix(struct backend *b, const struct kern_depth_mix *op, struct err *err) {
    return kern_cuda_depth_mix(&cuda_of(b)->kernels, op, err);
}

static int cuda_depth_update(struct backend *b, const struct kern_depth_update *op,
                             struct err *err) {
    return kern_cuda_depth_update(&cuda_of(b)->kernels, op, err);
}

static int cuda_indexer(struct backend *b, const struct kern_indexer *op, struct err *err) {
    return kern_cuda_indexer(&cuda_of(b)->kernels, op, err);
}

static int cuda_gate(struct backend *b, const struct kern_gate *op, struct err *err) {
    return kern_cuda_gate(&cuda_of(b)->kernels, op, err);
}

static int cuda_turn(struct backend *b, const struct kern_turn *op, struct err *err) {
    return kern_cuda_turn(&cuda_of(b)->kernels, op, err);
}

static int cuda_compress(struct backend *b, const struct kern_compress *op, struct err *err) {
    return kern_cuda_compress(&cuda_of(b)->kernels, op, err);
}

static int cuda_select(struct backend *b, const struct kern_select *op, struct err *err) {
    return kern_cuda_select(&cuda_of(b)->kernels, op, err);
}

static int cuda_mhc(struct backend *b, const struct kern_mhc *op, struct err *err) {
    return kern_cuda_mhc(&cuda_of(b)->kernels, op, err);
}

static int cuda_top(struct backend *b, const struct kern_top *op, struct err *err) {
    return kern_cuda_top(&cuda_of(b)->kernels, op, err);
}

static int cuda_kv_move(struct backend *b, const struct kern_kv_move *op, struct err *err) {
    return kern_cuda_kv_move(&cuda_of(b)->kernels, op, err);
}

static int cuda_route(struct backend *b, const struct kern_route *op, struct err *err) {
    return kern_cuda_route(&cuda_of(b)->kernels, op, err);
}

static int cuda_fetch(struct backend *b, const struct kern_fetch *op, struct err *err) {
    return kern_cuda_fetch(&cuda_of(b)->kernels, op, err);
}

static int cuda_experts(struct backend *b, const struct kern_experts *op, struct err *err) {
    return kern_cuda_experts(&cuda_of(b)->kernels, op, err);
}

static int cuda_mix(struct backend *b, const struct kern_mix *op, struct err *err) {
    return kern_cuda_mix(&cuda_of(b)->kernels, op, err);
}

static void cuda_close(struct backend *b) {
    if (!b) return;
    struct cuda_backend *c = cuda_of(b);
    for (int i = 0; i < N_STREAMS; i++) {
        if (!c->streams[i]) continue;
        cudaStreamSynchronize(c->streams[i]);
        cudaStreamDestroy(c->streams[i]);
    }
    kern_cuda_fini(&c->kernels);
    stopwatch_free(b->stopwatch);
    if (c->anchor) cudaEventDestroy(c->anchor);
    free(c->pins);
    free(c);
}

const struct backend_ops backend_cuda_ops = {
    .batch_tokens = 2048, /* computing them takes about twice as long as streaming the weights */
    .close = cuda_close,
    .reserve = cuda_reserve,
    .unreserve = cuda_unreserve,
    .map = cuda_map,
    .unmap = cuda_unmap,
    .host_alloc = cuda_host_alloc,
    .host_free = cuda_host_free,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .copy = cuda_copy,
    .upload = cuda_transfer,
    .download = cuda_transfer,
    .move = cuda_transfer,
    .event_new = cuda_event_new,
    .event_free = cuda_event_free,
    .record = cuda_record,
    .wait = cuda_wait,
    .query = cuda_query,
    .sync = cuda_sync,
    .hold = cuda_hold,
    .submit = cuda_submit,
    .await_host = cuda_await_host,
    .timer_new = cuda_timer_new,
    .read_timer = cuda_read_timer,
    .scratch_bytes = kern_cuda_scratch_bytes,
    .matmul = cuda_matmul,
    .norm = cuda_norm,
    .attention = cuda_attention,
    .delta_net = cuda_delta_net,
    .delta_commit = cuda_delta_commit,
    .softcap = cuda_softcap,
    .hyper_read = cuda_hyper_read,
    .hyper_write = cuda_hyper_write,
    .ngram = cuda_ngram,
    .history_commit = cuda_history_commit,
    .clip = cuda_clip,
    .convolution = cuda_convolution,
    .depth_mix = cuda_depth_mix,
    .depth_update = cuda_depth_update,
    .indexer = cuda_indexer,
    .gate = cuda_gate,
    .turn = cuda_turn,
    .compress = cuda_compress,
    .select = cuda_select,
    .mhc = cuda_mhc,
    .top = cuda_top,
    .kv_move = cuda_kv_move,
    .route = cuda_route,
    .fetch = cuda_fetch,
    .experts = cuda_experts,
    .mix = cuda_mix,
};

static int count_devices(unsigned *n_devices, struct err *err) {
    int count = 0, version = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    *n_devices = (unsigned)count;
    if (status == cudaSuccess && count > 0) return 0;
    cudaGetLastError();
    cudaDriverGetVersion(&version);
    if (version == 0) return err_set(err, ENODEV, "no NVIDIA driver is installed");
    if (status == cudaErrorInsufficientDriver)
        return err_set(err, ENODEV,
                       "the NVIDIA driver supports CUDA %d.%d, but this build needs %d; update the "
                       "driver, or build with an older CUDA Toolkit",
                       version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
    return err_set(err, ENODEV, "no usable NVIDIA GPU: %s",
                   cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
}

static int choose_device(unsigned device, struct cudaDeviceProp *card, struct err *err) {
    unsigned n_devices;
    if (count_devices(&n_devices, err) < 0) return -1;
    if (device >= n_devices)
        return err_set(err, EINVAL, "there is no GPU %u: this machine has %u, counted from 0",
                       device, n_devices);
    if (check(cudaGetDeviceProperties(card, (int)device), "cannot query the GPU", err) < 0)
        return -1;
    if (card->major < MIN_MAJOR)
        return err_set(err, n_devices == 1 ? ENODEV : ENOTSUP,
                       "GPU %u, %s, has compute capability %d.%d, and ntx needs %d.0 or later",
                       device, card->name, card->major, card->minor, MIN_MAJOR);
    if (card->major > NTX_CUDA_PTX_ARCH / 10)
        log_note(
            "the %s is newer than this build's kernels, so at its first start the driver "
            "compiles them, for about a minute; building with a newer CUDA Toolkit avoids that",
            card->name);
    return 0;
}

static int find_function(const char *name, void *function, struct err *err) {
    void **found = function;
#if CUDART_VERSION >= 12050
    enum { API_VERSION = 12000 }; /* none of these functions has changed since */
    cudaError_t status =
        cudaGetDriverEntryPointByVersion(name, found, API_VERSION, cudaEnableDefault, NULL);
#elif CUDART_VERSION >= 12000
    cudaError_t status = cudaGetDriverEntryPoint(name, found, cudaEnableDefault, NULL);
#else
    cudaError_t status = cudaGetDriverEntryPoint(name, found, cudaEnableDefault);
#endif
    if (check(status, name, err) < 0) return -1;
    return *found ? 0 : err_set(err, ENOTSUP, "the NVIDIA driver lacks %s; update it", name);
}

static int open_virtual_memory(struct cuda_backend *c, int device, struct err *err) {
#define FIND(name)                                                                                 \
    if (find_function(#name, (void *)&c->driver.name, err) < 0) return -1;
    DRIVER_FUNCTIONS(FIND)
#undef FIND
    c->memory_kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    c->memory_kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    c->memory_kind.location.id = device;
    if (c->driver.cuMemGetAllocationGranularity(&c->base.page_bytes, &c->memory_kind,
                                                CU_MEM_ALLOC_GRANULARITY_MINIMUM) != CUDA_SUCCESS)
        return err_set(err, ENOTSUP, "the driver offers no virtual memory management");
    return 0;
}

static int open_kernels(struct cuda_backend *c, struct err *err) {
    for (int i = 0; i < N_STREAMS; i++)
        if (check(cudaStreamCreateWithFlags(&c->streams[i], cudaStreamNonBlocking),
                  "cannot create a stream", err) < 0)
            return -1;
    c->anchor = create_event(cudaEventDefault, err);
    return c->anchor ? kern_cuda_init(&c->kernels, c->streams[BACKEND_COMPUTE], err) : -1;
}

static int attribute(enum cudaDeviceAttr which, int device) {
    int value = 0;
    if (cudaDeviceGetAttribute(&value, which, device) != cudaSuccess) cudaGetLastError();
    return value;
}

/* What is in use now may be a desktop's too. Ours is what came while we opened the card, or, as
 * another program may have started meanwhile, at most a generous size for a context. The margin is
 * for events and the like, which come later. Page tables for pinned memory are extra. */
static int measure_memory(struct cuda_backend *c, const struct cudaDeviceProp *card,
                          uint64_t growth_bytes, struct err *err) {
    size_t free_bytes, total_bytes;
    if (check(cudaMemGetInfo(&free_bytes, &total_bytes), "cannot query its memory", err) < 0)
        return -1;
    uint64_t n_threads = (uint64_t)card->multiProcessorCount * card->maxThreadsPerMultiProcessor;
    uint64_t context_bytes = 320 * MIB + n_threads * (KIB + c->kernels.stack_bytes);
    if (growth_bytes) context_bytes = min_u64(context_bytes, growth_bytes);
    c->base.free_bytes = free_bytes;
    c->base.overhead_bytes = min_u64(total_bytes - free_bytes, context_bytes) + 32 * MIB;
    return 0;
}

static int open_context(struct cuda_backend *c, int device, const struct cudaDeviceProp *card,
                        enum kern_matmul_mode matmul, struct err *err) {
    char bus_id[32];
    if (check(cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, device), "cannot query it", err) < 0)
        return -1;
    struct nvml *nvml = nvml_open(bus_id);
    bool is_open = check(cudaSetDevice(device), "cannot use the GPU", err) == 0 &&
                   open_kernels(c, err) == 0 && open_virtual_memory(c, device, err) == 0 &&
                   kern_cuda_choose_matmul(&c->kernels, matmul, err) == 0 &&
                   measure_memory(c, card, nvml_growth_bytes(nvml), err) == 0;
    nvml_close(nvml);
    return is_open ? 0 : -1;
}

static double estimate_gb_s(int device) {
    const double share_of_peak = 0.8;
    double transfers_s = 2e3 * attribute(cudaDevAttrMemoryClockRate, device); /* from kHz */
    return share_of_peak * transfers_s * attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8e9;
}

struct backend *backend_cuda_open(unsigned device, enum kern_matmul_mode matmul, struct err *err) {
    struct cudaDeviceProp card;
    if (choose_device(device, &card, err) < 0) return NULL;

    struct cuda_backend *c = xcalloc(1, sizeof *c);
    struct backend *b = &c->base;
    b->ops = &backend_cuda_ops;
    b->stopwatch = stopwatch_new(b);
    snprintf(b->device_name, sizeof b->device_name, "%.*s", (int)sizeof b->device_name - 1,
             card.name);
    b->memory_gb_s = estimate_gb_s((int)device);
    b->pins_read_only = attribute(cudaDevAttrHostRegisterReadOnlySupported, (int)device);
    b->reaches_pinned = attribute(cudaDevAttrCanUseHostPointerForRegisteredMem, (int)device);
    if (open_context(c, (int)device, &card, matmul, err) < 0) {
        err_prefix(err, "GPU %u, %s", device, b->device_name);
        cuda_close(b);
        return NULL;
    }
    b->narrow_in_int8 = c->kernels.narrow_in_int8, b->tiles_in_int8 = c->kernels.tiles_in_int8;
    log_debug("small batches are multiplied in %s, and large ones in %s",
              b->narrow_in_int8 ? "int8" : "f16", b->tiles_in_int8 ? "int8" : "f16");
    return b;
}
