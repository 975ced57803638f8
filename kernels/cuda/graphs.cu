/* One decoding pass makes nearly the same launches as the last. As a graph they cost the host one
 * call, and the device less time between two kernels.
 *
 * A pass is cut into segments. The first is short, so that the device is at work while the host
 * collects the next. A segment is known by its place in the pass and its kernels. Making its graph
 * holds up the device, so that waits until its jobs and shapes have stayed the same for some
 * passes. When they change, as attention's do with each new page, it is launched as it comes, and
 * later the graph is updated in place. */
#include "kernels/cuda/graphs.cuh"

#include <string.h>
#include <vector>

namespace {

constexpr size_t FIRST_LAUNCHES = 16, MAX_LAUNCHES = 256; /* in a segment */
constexpr size_t MIN_LAUNCHES = 8;                        /* fewer gain nothing */
constexpr uint64_t MIN_REPEATS = 2;
constexpr size_t N_GRAPHS = 24; /* for a few sizes of pass, of the model and of its draft */

struct segment {
    size_t place = 0;
    std::vector<kernel_launch> launches;
    std::vector<uint8_t> jobs; /* end to end */

    template <class Same>
    bool all_launches(const segment &other, Same same) const {
        if (launches.size() != other.launches.size()) return false;
        for (size_t i = 0; i < launches.size(); i++)
            if (!same(launches[i], other.launches[i])) return false;
        return true;
    }

    bool has_kernels_of(const segment &other) const {
        return place == other.place && all_launches(other, [](auto &a, auto &b) {
                   return a.kernel == b.kernel && a.overlaps == b.overlaps;
               });
    }

    bool has_arguments_of(const segment &other) const {
        return jobs == other.jobs && all_launches(other, [](auto &a, auto &b) {
                   return memcmp(&a.shape, &b.shape, sizeof a.shape) == 0;
               });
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
    cudaGraphExec_t graph = nullptr; /* of `last`, from MIN_REPEATS on */
    uint64_t used_at = 0, n_repeats = 0;

    void drop_graph() {
        if (graph) cudaGraphExecDestroy(graph); /* once it has run, if it is under way */
        graph = nullptr;
    }
};

/* Leaves no graph if it fails, as it may for lack of device memory. */
void make_graph(const kern_cuda *gpu, known_segment *known) {
    cudaStream_t stream = (cudaStream_t)gpu->stream;
    cudaGraph_t captured = nullptr;
    cudaGraphExecUpdateResultInfo ignored;
    cudaError_t status = cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    if (!status) {
        known->last.launch_each(gpu); /* a failure ends the capture with it */
        status = cudaStreamEndCapture(stream, &captured);
    }
    if (!status)
        status = known->graph ? cudaGraphExecUpdate(known->graph, captured, &ignored)
                              : cudaGraphInstantiate(&known->graph, captured, 0);
    if (captured) cudaGraphDestroy(captured);
    if (!status) return;
    known->drop_graph();
    cudaGetLastError();
}

} // namespace

struct kern_graphs {
    segment held;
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
        if (!known.last.has_kernels_of(held)) continue;
        known.used_at = ++gpu->graphs->n_uses;
        known.n_repeats = known.last.has_arguments_of(held) ? known.n_repeats + 1 : 0;
        if (known.n_repeats == 0) known.last = held;
        if (known.n_repeats == MIN_REPEATS) make_graph(gpu, &known);
        return known.n_repeats < MIN_REPEATS ? nullptr : known.graph;
    }
    oldest->drop_graph();
    *oldest = {held, nullptr, ++gpu->graphs->n_uses, 0};
    return nullptr;
}

static cudaError_t submit_segment(kern_cuda *gpu, size_t next_place) {
    segment &held = gpu->graphs->held;
    cudaError_t status = cudaSuccess;
    if (!held.launches.empty()) {
        held.launches.front().overlaps = gpu->follows_operation = false;
        cudaGraphExec_t graph =
            held.launches.size() < MIN_LAUNCHES ? nullptr : find_graph(gpu, held);
        status = graph ? cudaGraphLaunch(graph, (cudaStream_t)gpu->stream) : held.launch_each(gpu);
    }
    held.launches.clear();
    held.jobs.clear();
    held.place = next_place;
    return status;
}

cudaError_t graphs_hold(kern_cuda *gpu, const kernel_launch &launch, const void *job) {
    segment &held = gpu->graphs->held;
    held.launches.push_back(launch);
    held.jobs.insert(held.jobs.end(), (const uint8_t *)job,
                     (const uint8_t *)job + launch.job_bytes);
    bool is_full = held.launches.size() == (held.place ? MAX_LAUNCHES : FIRST_LAUNCHES);
    return is_full ? submit_segment(gpu, held.place + 1) : cudaSuccess;
}

cudaError_t graphs_submit(kern_cuda *gpu) {
    return submit_segment(gpu, 0);
}
