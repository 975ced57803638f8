/* One decoding pass makes nearly the same launches as the last. As a graph they cost the host one
 * call, and the device less time between two kernels.
 *
 * A pass is cut into segments. The first is short and each is twice the last, so that the device is
 * at work while the host collects the next. A segment is known by its place in the pass, its
 * kernels and most of their arguments. Making its graph holds up the device, so that waits until it
 * has recurred. After that, the few launches that change, as attention's do with each new page, are
 * updated in place. */
#include "kernels/cuda/graphs.cuh"

#include <algorithm>
#include <string.h>
#include <vector>

namespace {

constexpr size_t FIRST_LAUNCHES = 16, MAX_DOUBLINGS = 5; /* in a segment, replaced ones too */
constexpr size_t MIN_LAUNCHES = 8;                       /* fewer gain nothing */
constexpr uint64_t MIN_REPEATS = 2;
constexpr size_t N_GRAPHS = 64; /* for a few sizes of pass, of the model and of its draft */
constexpr size_t MAX_CHANGED_PERCENT = 60; /* every other launch may be attention's */

struct segment {
    size_t place = 0;
    std::vector<kernel_launch> launches;
    std::vector<uint8_t> jobs; /* end to end */

    void add(const kernel_launch &launch, const void *job) {
        launches.push_back(launch);
        jobs.insert(jobs.end(), (const uint8_t *)job, (const uint8_t *)job + launch.job_bytes);
    }

    bool has_kernels_of(const segment &other) const {
        auto same = [](auto &a, auto &b) {
            return a.kernel == b.kernel && a.overlaps == b.overlaps;
        };
        return place == other.place &&
               std::equal(launches.begin(), launches.end(), other.launches.begin(),
                          other.launches.end(), same);
    }

    /* Visits the launches whose arguments differ in a segment with the same kernels, for as long as
     * that returns true. */
    template <class Visit>
    bool all_changes(const segment &other, Visit visit) const {
        for (size_t i = 0, at = 0; i < launches.size(); at += launches[i++].job_bytes) {
            const launch_shape &shape = launches[i].shape;
            bool is_same = memcmp(&shape, &other.launches[i].shape, sizeof shape) == 0 &&
                           memcmp(&jobs[at], &other.jobs[at], launches[i].job_bytes) == 0;
            if (!is_same && !visit(i, &jobs[at])) return false;
        }
        return true;
    }

    cudaError_t launch_each(const kern_cuda *gpu) const {
        const uint8_t *job = jobs.data();
        for (const kernel_launch &launch : launches) {
            if (cudaError_t status = launch_now(gpu, launch, job)) return status;
            job += launch.job_bytes;
        }
        return cudaSuccess;
    }
};

struct known_segment {
    segment last;
    cudaGraph_t captured = nullptr; /* owns the nodes */
    std::vector<cudaGraphNode_t> nodes;
    cudaGraphExec_t graph = nullptr; /* of `last`, from MIN_REPEATS on */
    uint64_t used_at = 0, n_repeats = 0;

    void drop_graph() {
        if (graph) cudaGraphExecDestroy(graph); /* once it has run, if it is under way */
        if (captured) cudaGraphDestroy(captured);
        graph = nullptr, captured = nullptr;
        nodes.clear();
    }
};

/* That of the latest launch. */
cudaError_t find_captured_node(cudaStream_t stream, cudaGraphNode_t *node) {
    cudaStreamCaptureStatus ignored;
    const cudaGraphNode_t *latest;
    size_t count;
#if CUDART_VERSION >= 13000
    cudaError_t status =
        cudaStreamGetCaptureInfo(stream, &ignored, nullptr, nullptr, &latest, nullptr, &count);
#else
    cudaError_t status =
        cudaStreamGetCaptureInfo(stream, &ignored, nullptr, nullptr, &latest, &count);
#endif
    if (!status) *node = *latest;
    return status;
}

cudaError_t make_graph(const kern_cuda *gpu, known_segment *known) {
    cudaStream_t stream = (cudaStream_t)gpu->stream;
    cudaError_t status = cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    if (status) return status;
    const uint8_t *job = known->last.jobs.data();
    for (const kernel_launch &launch : known->last.launches) {
        if (!status) status = launch_now(gpu, launch, job);
        if (!status) status = find_captured_node(stream, &known->nodes.emplace_back());
        job += launch.job_bytes;
    }
    cudaError_t ended = cudaStreamEndCapture(stream, &known->captured);
    if (status || ended) return status ? status : ended;
    return cudaGraphInstantiate(&known->graph, known->captured, 0);
}

bool update_node(const known_segment &known, size_t i, const kernel_launch &launch,
                 const void *job) {
    void *arguments[] = {const_cast<void *>(job)};
    cudaKernelNodeParams node = {
        const_cast<void *>(launch.kernel),   launch.shape.grid, launch.shape.n_threads,
        (unsigned)launch.shape.shared_bytes, arguments,         nullptr};
    return cudaGraphExecKernelNodeSetParams(known.graph, known.nodes[i], &node) == cudaSuccess;
}

/* Leaves no graph if that fails, as it may for lack of device memory. */
void recur(const kern_cuda *gpu, known_segment *known, const segment &held, size_t n_changed) {
    bool is_good = true;
    if (n_changed && known->graph)
        is_good = held.all_changes(known->last, [&](size_t i, const void *job) {
            return update_node(*known, i, held.launches[i], job);
        });
    if (!is_good) known->n_repeats = 0;
    if (n_changed) known->last = held;
    if (++known->n_repeats == MIN_REPEATS) is_good = make_graph(gpu, known) == cudaSuccess;
    if (is_good) return;
    known->drop_graph();
    cudaGetLastError();
}

} // namespace

struct kern_graphs {
    segment held;
    size_t n_replaced = 0; /* launches of that */
    known_segment known[N_GRAPHS];
    uint64_t n_uses = 0;
};

kern_graphs *graphs_new() {
    return new kern_graphs;
}

void graphs_free(kern_graphs *graphs) {
    if (!graphs) return;
    for (known_segment &known : graphs->known) known.drop_graph();
    delete graphs;
}

/* Or NULL. A new segment takes the place of the one that was used longest ago. */
static cudaGraphExec_t find_graph(const kern_cuda *gpu, const segment &held) {
    known_segment *oldest = gpu->graphs->known;
    for (known_segment &known : gpu->graphs->known) {
        if (known.used_at < oldest->used_at) oldest = &known;
        size_t n_changed = 0;
        auto is_few = [&](size_t, const void *) {
            return 100 * ++n_changed <= MAX_CHANGED_PERCENT * held.launches.size();
        };
        if (!held.has_kernels_of(known.last) || !held.all_changes(known.last, is_few)) continue;
        known.used_at = ++gpu->graphs->n_uses;
        recur(gpu, &known, held, n_changed);
        return known.graph;
    }
    oldest->drop_graph();
    *oldest = {held, nullptr, {}, nullptr, ++gpu->graphs->n_uses, 0};
    return nullptr;
}

static cudaError_t submit_segment(kern_cuda *gpu, size_t next_place) {
    segment &held = gpu->graphs->held;
    cudaError_t status = cudaSuccess;
    if (!held.launches.empty()) {
        held.launches.front().overlaps = false;
        cudaGraphExec_t graph =
            held.launches.size() < MIN_LAUNCHES ? nullptr : find_graph(gpu, held);
        status = graph ? cudaGraphLaunch(graph, (cudaStream_t)gpu->stream) : held.launch_each(gpu);
    }
    held.launches.clear();
    held.jobs.clear();
    held.place = next_place;
    gpu->graphs->n_replaced = 0;
    return status;
}

/* A full segment waits for the next launch, since its last may yet be replaced. */
cudaError_t graphs_hold(kern_cuda *gpu, const kernel_launch &launch, const void *job) {
    segment &held = gpu->graphs->held;
    size_t most = FIRST_LAUNCHES << std::min(held.place, MAX_DOUBLINGS);
    bool is_full = held.launches.size() + gpu->graphs->n_replaced >= most;
    cudaError_t status = is_full ? submit_segment(gpu, held.place + 1) : cudaSuccess;
    held.add(launch, job);
    return status;
}

const kernel_launch *held_launch(const kern_cuda *gpu, const void **job) {
    const segment &held = gpu->graphs->held;
    if (held.launches.empty()) return nullptr;
    *job = &*(held.jobs.end() - held.launches.back().job_bytes);
    return &held.launches.back();
}

void replace_launch(kern_cuda *gpu, const void *kernel, launch_shape shape, const void *job,
                    size_t job_bytes) {
    segment &held = gpu->graphs->held;
    kernel_launch last = held.launches.back();
    held.launches.pop_back();
    held.jobs.resize(held.jobs.size() - last.job_bytes);
    held.add({kernel, shape, last.overlaps, job_bytes}, job);
    gpu->graphs->n_replaced++;
    gpu->has_just_routed = false;
}

cudaError_t graphs_submit(kern_cuda *gpu) {
    if (!gpu->graphs->held.launches.empty()) gpu->follows_operation = false;
    return submit_segment(gpu, 0);
}
