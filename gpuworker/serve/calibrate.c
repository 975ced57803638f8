#include "gpuworker/serve/calibrate.h"

#include "gpuworker/weights/ceilings.h"
#include "shared/trace/trace_ring.h"
#include "shared/util.h"

/* What the CPU and the link keep of their own rates when both read RAM, until they are timed side
 * by side. On a 16-core Xeon with PCIe 5 they keep 65 to 80%. */
#define KEPT_SIDE_BY_SIDE 0.75

/* A GPU's kernels for experts, which gather small matrices for a few tokens each, reach about half
 * the rate of its dense ones (Qwen3-30B-A3B on an H100). */
#define EXPERTS_EFFICIENCY 0.5

/* An NVMe drive on PCIe 3 x4, for a model of which only the header has been downloaded. */
#define TYPICAL_STORAGE_GB_S 3.5

/* A few milliseconds of copying tell a PCIe 3 x8 link from a PCIe 5 x16. The memory's rate follows
 * from the card's clock and bus: a probe this short would see its cache, or its idle clock. */
static int time_gpu(struct runner *r, struct rates *rates, struct err *err) {
    struct vram_block block = {0};
    rates->device_gb_s = r->backend->memory_gb_s;
    r->vram.limit_bytes = 16 * MIB;
    bool failed = vram_alloc(&r->vram, &block, r->vram.limit_bytes, err) < 0 ||
                  ceiling_h2d(&r->transfers, NULL, &block, 0, &rates->link_gb_s, err) < 0 ||
                  ceiling_launches(&r->transfers, &block, rates, err) < 0;
    vram_release(&r->vram, &block);
    return failed ? -1 : 0;
}

/* A model that fits the processor's caches is read from them, so the probe need not be larger. */
static int time_cpu(struct runner *r, double *gb_s, struct err *err) {
    struct backend *cpu =
        r->backend->free_bytes ? backend_cpu_open(r->settings->n_threads, err) : r->backend;
    if (!cpu) return -1;
    uint64_t model_bytes;
    ceiling_largest_source(r->transfers.io, &model_bytes);
    int result =
        ceiling_cpu(cpu, min_u64(model_bytes, r->machine.ram_available_bytes / 8), gb_s, err);
    if (cpu != r->backend) cpu->ops->close(cpu);
    return result;
}

int calibrate_machine(struct runner *r, struct err *err) {
    struct machine *machine = &r->machine;
    struct rates *rates = &machine->rates;
    bool has_gpu = machine_has_gpu(machine);
    double cpu_gb_s = 0;
    machine->cpu_share = has_gpu ? r->settings->cpu_share : 0;
    if ((!has_gpu || machine->cpu_share != 0) && time_cpu(r, &cpu_gb_s, err) < 0) return -1;

    if (!has_gpu) /* its link is a copy within RAM, and its launches are calls */
        *rates = (struct rates){.device_gb_s = cpu_gb_s, .link_gb_s = cpu_gb_s};
    else if (machine->device == &machine_typical_gpu)
        *rates = machine_typical_rates;
    else if (time_gpu(r, rates, err) < 0)
        return err_wrap(err, "cannot time the GPU");

    rates->experts_gb_s = (has_gpu ? EXPERTS_EFFICIENCY : 1) * rates->device_gb_s;
    for (int i = 0; i < RATES_N_SIZES; i++)
        rates->cpu[i] =
            (struct cpu_rates){KEPT_SIDE_BY_SIDE * cpu_gb_s / cost_cpu_work(rates_cpu_tokens[i]),
                               KEPT_SIDE_BY_SIDE * rates->link_gb_s};
    rates->misses = (struct miss_rates){rates->cpu[0].gb_s, rates->link_gb_s, 0};
    log_debug("the device reads %.1f GB/s, the CPU %.1f and the link %.1f; a launch takes %.1f us "
              "and a round trip %.1f",
              rates->device_gb_s, cpu_gb_s, rates->link_gb_s, 1e6 * rates->launch_s,
              1e6 * rates->round_trip_s);
    return 0;
}

int calibrate_storage(struct runner *r, const struct plan *plan, struct err *err) {
    double *gb_s = &r->machine.rates.storage_gb_s;
    if (*gb_s > 0 || plan_tier_bytes(plan, WORK_TIER_STORAGE) == 0) return 0;
    if (ceiling_probe_storage(r->transfers.io, r->models->target, gb_s, err) < 0) return -1;
    r->is_storage_assumed = *gb_s == 0;
    if (r->is_storage_assumed) *gb_s = TYPICAL_STORAGE_GB_S;
    return 0;
}

/* The ioserver counts what it has read, and for how long it was busy. */
static void update_storage(struct runner *r) {
    struct err ignored; /* the probe's figure stays */
    struct trace_ring_reader *ring =
        trace_ring_reader_open(io_trace_ring_fd(r->transfers.io), &ignored);
    if (!ring) return;
    uint64_t size_bytes = trace_ring_read_counter(ring, TRACE_RING_READ_BYTES);
    uint64_t busy_ns = trace_ring_read_counter(ring, TRACE_RING_BUSY_NS);
    if (size_bytes > CEILING_PROBE_BYTES && busy_ns > 0) {
        r->machine.rates.storage_gb_s = (double)size_bytes / (double)busy_ns;
        r->is_storage_assumed = false;
    }
    trace_ring_reader_close(ring);
}

int calibrate_on_weights(struct runner *r, const struct plan *plan, struct err *err) {
    struct rates *rates = &r->machine.rates;
    update_storage(r);
    if (!r->share) { /* else the copies had to share RAM with the CPU */
        double link_gb_s = stopwatch_link_gb_s(r->backend->stopwatch);
        if (link_gb_s > 0) rates->link_gb_s = link_gb_s;
        return 0;
    }
    share_set_load(r->share, plan->load);
    if (r->is_share_calibrated || plan->load.shareable_gb == 0) return 0;
    r->is_share_calibrated = true;
    return share_calibrate(r->share, r->weights, err);
}
