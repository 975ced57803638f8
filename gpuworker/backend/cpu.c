/* The CPU as a device. The compute stream is the calling thread with its pool, so it is never
 * behind; the copy stream is a thread of its own. */
#include "gpuworker/backend/cpu.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpuworker/backend/cpu_copier.h"
#include "gpuworker/backend/cpu_cores.h"
#include "gpuworker/backend/stopwatch.h"
#include "kernels/cpu/ops.h"
#include "shared/util.h"

#define HUGE_PAGE_BYTES (2 * MIB)

struct cpu_backend {
    struct backend base;
    struct cpu cpu;
    struct copier *copier;
    uint64_t last_copy;
};

struct backend_event {
    uint64_t copy; /* the number of the last copy that it stands for, or 0 */
    bool is_timer;
    uint64_t time_ns;
};

static struct cpu_backend *self(struct backend *b) {
    return CONTAINER_OF(b, struct cpu_backend, base);
}

static void *map_nothing(void *at, size_t size, int flags) {
    return mmap(at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
}

/* Aligned for huge pages, which older kernels do not see to. */
static void *cpu_reserve(struct backend *b, size_t size, struct err *err) {
    (void)b;
    char *wide = map_nothing(NULL, size + HUGE_PAGE_BYTES, 0);
    if (wide == MAP_FAILED) {
        err_format_errno(err, "cannot reserve %s of addresses", format_size(size).text);
        return NULL;
    }
    size_t before = round_up((uintptr_t)wide, HUGE_PAGE_BYTES) - (uintptr_t)wide;
    if (before) munmap(wide, before);
    munmap(wide + before + size, HUGE_PAGE_BYTES - before);
    return wide + before;
}

static void cpu_unreserve(struct backend *b, void *device, size_t size) {
    (void)b;
    munmap(device, size);
}

static int cpu_map(struct backend *b, void *device, size_t size, struct err *err) {
    (void)b;
    if (mprotect(device, size, PROT_READ | PROT_WRITE) < 0)
        return err_sys(err, "cannot allocate %s of memory", format_size(size).text);
    madvise(device, size, MADV_HUGEPAGE); /* only faster, so it may fail */
    return 0;
}

/* A new mapping in its place gives the memory back, and makes a stale use fault. */
static void cpu_unmap(struct backend *b, void *device, size_t size) {
    (void)b;
    if (map_nothing(device, size, MAP_FIXED) == MAP_FAILED) madvise(device, size, MADV_DONTNEED);
}

static void *cpu_host_alloc(struct backend *b, size_t size, struct err *err) {
    (void)b;
    void *host;
    if (posix_memalign(&host, KERN_ALIGN, max_u64(size, 1)) == 0) return host;
    err_format(err, ENOMEM, "cannot allocate %s of memory", format_size(size).text);
    return NULL;
}

static void cpu_host_free(struct backend *b, void *host) {
    (void)b;
    free(host);
}

static int cpu_pin(struct backend *b, const void *host, size_t size, bool is_written,
                   struct err *err) {
    (void)b, (void)host, (void)size, (void)is_written, (void)err;
    return 0;
}

static void cpu_unpin(struct backend *b, const void *host) {
    (void)b, (void)host;
}

static int cpu_copy(struct backend *b, void *device, const void *host, size_t size,
                    struct err *err) {
    (void)err;
    self(b)->last_copy = copier_push(self(b)->copier, device, host, size);
    return 0;
}

static int cpu_transfer(struct backend *b, void *to, const void *from, size_t size,
                        struct err *err) {
    (void)b, (void)err;
    memcpy(to, from, size);
    return 0;
}

static struct backend_event *cpu_event_new(struct backend *b, struct err *err) {
    (void)b, (void)err;
    return xcalloc(1, sizeof(struct backend_event));
}

static struct backend_event *cpu_timer_new(struct backend *b, struct err *err) {
    struct backend_event *timer = cpu_event_new(b, err);
    timer->is_timer = true;
    return timer;
}

static int cpu_read_timer(struct backend *b, struct backend_event *timer, uint64_t *time_ns,
                          struct err *err) {
    (void)b, (void)err;
    *time_ns = timer->time_ns;
    return 0;
}

static void cpu_event_free(struct backend *b, struct backend_event *event) {
    (void)b;
    free(event);
}

static int cpu_record(struct backend *b, enum backend_stream stream, struct backend_event *event,
                      struct err *err) {
    (void)err;
    if (event->is_timer && stream == BACKEND_COPY)
        self(b)->last_copy = copier_push_stamp(self(b)->copier, &event->time_ns);
    else if (event->is_timer)
        event->time_ns = now_ns();
    event->copy = stream == BACKEND_COPY ? self(b)->last_copy : 0;
    return 0;
}

static int cpu_query(struct backend *b, struct backend_event *event, struct err *err) {
    (void)err;
    return copier_reached(self(b)->copier, event->copy);
}

static int cpu_sync(struct backend *b, struct backend_event *event, struct err *err) {
    (void)err;
    copier_await(self(b)->copier, event->copy);
    return 0;
}

/* The copy stream has nothing to wait for: an event is either done or one of its own. */
static int cpu_wait(struct backend *b, enum backend_stream stream, struct backend_event *event,
                    struct err *err) {
    return stream == BACKEND_COMPUTE ? cpu_sync(b, event, err) : 0;
}

/* Its work is done when the call returns. */
static void cpu_hold(struct backend *b) {
    (void)b;
}

static int cpu_submit(struct backend *b, struct err *err) {
    (void)b, (void)err;
    return 0;
}

static int cpu_await_host(struct backend *b, const _Atomic uint32_t *flag, uint32_t value,
                          struct err *err) {
    (void)b, (void)err;
    while (*flag != value) sched_yield();
    return 0;
}

static int run_matmul(struct backend *b, const struct kern_matmul *op, struct err *err) {
    (void)err;
    cpu_matmul(&self(b)->cpu, op);
    return 0;
}

static int run_norm(struct backend *b, const struct kern_norm *op, struct err *err) {
    (void)err;
    cpu_norm(&self(b)->cpu, op);
    return 0;
}

static int run_attention(struct backend *b, const struct kern_attention *op, struct err *err) {
    (void)err;
    cpu_attention(&self(b)->cpu, op);
    return 0;
}

static int run_delta_net(struct backend *b, const struct kern_delta_net *op, struct err *err) {
    (void)err;
    cpu_delta_net(&self(b)->cpu, op);
    return 0;
}

static int run_delta_commit(struct backend *b, const struct kern_delta_commit *op,
                            struct err *err) {
    (void)err;
    cpu_delta_commit(&self(b)->cpu, op);
    return 0;
}

static int run_softcap(struct backend *b, const struct kern_softcap *op, struct err *err) {
    (void)err;
    cpu_softcap(&self(b)->cpu, op);
    return 0;
}

static int run_hyper_read(struct backend *b, const struct kern_hyper_read *op, struct err *err) {
    (void)err;
    cpu_hyper_read(&self(b)->cpu, op);
    return 0;
}

static int run_hyper_write(struct backend *b, const struct kern_hyper_write *op, struct err *err) {
    (void)err;
    cpu_hyper_write(&self(b)->cpu, op);
    return 0;
}

static int run_ngram(struct backend *b, const struct kern_ngram *op, struct err *err) {
    (void)err;
    cpu_ngram(&self(b)->cpu, op);
    return 0;
}

static int run_history_commit(struct backend *b, const struct kern_history_commit *op,
                              struct err *err) {
    (void)b, (void)err;
    cpu_history_commit(op);
    return 0;
}

static int run_clip(struct backend *b, const struct kern_clip *op, struct err *err) {
    (void)err;
    cpu_clip(&self(b)->cpu, op);
    return 0;
}

static int run_convolution(struct backend *b, const struct kern_convolution *op, struct err *err) {
    (void)err;
    cpu_convolution(&self(b)->cpu, op);
    return 0;
}

static int run_depth_mix(struct backend *b, const struct kern_depth_mix *op, struct err *err) {
    (void)err;
    cpu_depth_mix(&self(b)->cpu, op);
    return 0;
}

static int run_depth_update(struct backend *b, const struct kern_depth_update *op,
                            struct err *err) {
    (void)err;
    cpu_depth_update(&self(b)->cpu, op);
    return 0;
}

static int run_indexer(struct backend *b, const struct kern_indexer *op, struct err *err) {
    (void)err;
    cpu_indexer(&self(b)->cpu, op);
    return 0;
}

static int run_gate(struct backend *b, const struct kern_gate *op, struct err *err) {
    (void)err;
    cpu_gate(&self(b)->cpu, op);
    return 0;
}

static int run_turn(struct backend *b, const struct kern_turn *op, struct err *err) {
    (void)err;
    cpu_turn(&self(b)->cpu, op);
    return 0;
}

static int run_compress(struct backend *b, const struct kern_compress *op, struct err *err) {
    (void)err;
    cpu_compress(&self(b)->cpu, op);
    return 0;
}

static int run_select(struct backend *b, const struct kern_select *op, struct err *err) {
    (void)err;
    cpu_select(&self(b)->cpu, op);
    return 0;
}

static int run_mhc(struct backend *b, const struct kern_mhc *op, struct err *err) {
    (void)err;
    cpu_mhc(&self(b)->cpu, op);
    return 0;
}

static int run_route(struct backend *b, const struct kern_route *op, struct err *err) {
    (void)err;
    cpu_route(&self(b)->cpu, op);
    return 0;
}

static int run_fetch(struct backend *b, const struct kern_fetch *op, struct err *err) {
    (void)b, (void)err;
    cpu_fetch(op);
    return 0;
}

static int run_experts(struct backend *b, const struct kern_experts *op, struct err *err) {
    (void)err;
    cpu_experts(&self(b)->cpu, op);
    return 0;
}

static int run_mix(struct backend *b, const struct kern_mix *op, struct err *err) {
    (void)err;
    cpu_mix(&self(b)->cpu, op);
    return 0;
}

static int run_kv_move(struct backend *b, const struct kern_kv_move *op, struct err *err) {
    (void)b, (void)err;
    cpu_kv_move(op);
    return 0;
}

static int run_top(struct backend *b, const struct kern_top *op, struct err *err) {
    (void)err;
    cpu_top(&self(b)->cpu, op);
    return 0;
}

static void cpu_close(struct backend *b) {
    if (!b) return;
    copier_free(self(b)->copier);
    stopwatch_free(b->stopwatch);
    pool_free(self(b)->cpu.pool);
    free(self(b));
}

const struct backend_ops backend_cpu_ops = {
    .batch_tokens = 512,
    .close = cpu_close,
    .reserve = cpu_reserve,
    .unreserve = cpu_unreserve,
    .map = cpu_map,
    .unmap = cpu_unmap,
    .host_alloc = cpu_host_alloc,
    .host_free = cpu_host_free,
    .pin = cpu_pin,
    .unpin = cpu_unpin,
    .copy = cpu_copy,
    .upload = cpu_transfer,
    .download = cpu_transfer,
    .move = cpu_transfer,
    .event_new = cpu_event_new,
    .event_free = cpu_event_free,
    .record = cpu_record,
    .wait = cpu_wait,
    .query = cpu_query,
    .sync = cpu_sync,
    .hold = cpu_hold,
    .submit = cpu_submit,
    .await_host = cpu_await_host,
    .timer_new = cpu_timer_new,
    .read_timer = cpu_read_timer,
    .scratch_bytes = cpu_scratch_bytes,
    .matmul = run_matmul,
    .norm = run_norm,
    .attention = run_attention,
    .delta_net = run_delta_net,
    .delta_commit = run_delta_commit,
    .softcap = run_softcap,
    .hyper_read = run_hyper_read,
    .hyper_write = run_hyper_write,
    .ngram = run_ngram,
    .history_commit = run_history_commit,
    .clip = run_clip,
    .convolution = run_convolution,
    .depth_mix = run_depth_mix,
    .depth_update = run_depth_update,
    .indexer = run_indexer,
    .gate = run_gate,
    .turn = run_turn,
    .compress = run_compress,
    .select = run_select,
    .mhc = run_mhc,
    .route = run_route,
    .fetch = run_fetch,
    .experts = run_experts,
    .mix = run_mix,
    .top = run_top,
    .kv_move = run_kv_move,
};

static cpu_set_t allowed_processors(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) < 0) /* more CPUs than a set holds */
        memset(&allowed, 0xff, sizeof allowed);
    return allowed;
}

unsigned backend_cpu_threads(void) {
    cpu_set_t allowed = allowed_processors();
    return cores_count("", &allowed, 0);
}

unsigned backend_cpu_spare_threads(void) {
    cpu_set_t allowed = allowed_processors();
    return cores_count("", &allowed, 1);
}

static struct backend *open_with(const struct isa *isa, unsigned n_threads, struct err *err) {
    if (n_threads == 0) n_threads = backend_cpu_threads();
    struct cpu_backend *c = xcalloc(1, sizeof *c);
    c->base = (struct backend){
        .ops = &backend_cpu_ops,
        .stopwatch = stopwatch_new(&c->base),
        .page_bytes = (size_t)sysconf(_SC_PAGESIZE),
        .pins_read_only = true,
        .reaches_pinned = true,
    };
    snprintf(c->base.device_name, sizeof c->base.device_name, "CPU (%u thread%s, %s)", n_threads,
             n_threads == 1 ? "" : "s", isa->name);
    c->cpu = (struct cpu){isa, pool_new(n_threads, err)};
    if (c->cpu.pool) c->copier = copier_new(err);
    if (c->copier) return &c->base;
    cpu_close(&c->base);
    return NULL;
}

struct backend *backend_cpu_open(unsigned n_threads, struct err *err) {
    return open_with(isa_fastest(), n_threads, err);
}

struct backend *backend_cpu_open_portable(unsigned n_threads, struct err *err) {
    return open_with(&isa_portable, n_threads, err);
}

struct pool *backend_cpu_pool(struct backend *cpu) {
    return self(cpu)->cpu.pool;
}
