/* It stands in for gpuworker/io/client.c and gpuworker/pass/cpu_{job,service}.c, and the linker
 * wraps now_ns. The ioserver's own code serves the ring. */
#include "tests/worker/simulator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <cmocka.h>

#include "gpuworker/pass/cpu_job.h"
#include "gpuworker/pass/cpu_service.h"
#include "gpuworker/weights/cache_resize.h"
#include "gpuworker/weights/device_table.h"
#include "ioserver/device_ring.h"
#include "tests/worker/random.h"

/* About an H100 and its host. Bytes a nanosecond are GB/s. */
enum { DEVICE_GB_S = 2500, LINK_GB_S = 50, CPU_GB_S = 50 };
enum { DRIVE_LATENCY_NS = 100000, LAYER_NS = 80000, TOKEN_NS = 3000, CALL_NS = 2000 };
enum { MAX_TOKENS = 2048, MAX_READS = 1 << 15, N_RECORDS = 1 << 18 };

/* What starts at an address: in RAM one read, and in VRAM a whole expert. */
struct record {
    const uint8_t *address;
    uint64_t offset, size_bytes; /* in the file */
    uint64_t ready_ns, used_until_ns;
};

struct backend_event {
    uint64_t time_ns;
};

struct cpu_job {
    uint64_t end_ns, start_ns;
    double work_gb;
    uint32_t count;
    const struct expert *experts[KERN_MAX_EXPERTS];
};

static struct machine {
    struct simulator seen;
    struct backend device;
    struct vram vram;
    struct transfers transfers;
    struct residency *table;
    struct dispatch *dispatch;
    struct rates rates;
    double cpu_share;

    uint64_t stream_free_ns[BACKEND_N_STREAMS], drive_free_ns;
    struct {
        struct io_read *read; /* one of these two */
        struct ring_read *in_ring;
        uint64_t size_bytes, end_ns;
    } reads[MAX_READS];
    uint64_t n_submitted, n_ended, latest_offset, needed_until_ns;
    struct record records[N_RECORDS];

    uint32_t n_passes, *read_in_pass; /* the latest, for each expert */
    uint32_t layer;
    const struct kern_choice *choices; /* NULL between passes */
    bool is_owed[KERN_MAX_EXPERTS];

    /* For passes that the device runs by itself. */
    uint8_t *table_memory, *regions[IO_MAX_REGIONS];
    uint32_t n_regions;
    uv_loop_t loop;
    struct io_ring ring;
    struct device_ring *served;
    uint64_t landings_ns[KERN_MAX_COPIES]; /* of the background copies that have started */
    uint32_t n_copies;
    uint64_t cpu_free_ns, seed;
} * m;

uint64_t __wrap_now_ns(void);  /* NOLINT: the linker's name */
uint64_t __wrap_now_ns(void) { /* NOLINT */
    return m->seen.now_ns + 1;
}

static void wait_until(uint64_t time_ns) {
    m->seen.now_ns = max_u64(m->seen.now_ns + CALL_NS, time_ns);
}

/* Gives when the work starts. */
static uint64_t occupy(uint64_t *free_ns, uint64_t duration_ns) {
    uint64_t start_ns = max_u64(*free_ns, m->seen.now_ns);
    *free_ns = start_ns + duration_ns;
    return start_ns;
}

/* Memory */

static struct record *record_at(const void *address) {
    size_t i = (uintptr_t)address / IO_ALIGN * 2654435761U % N_RECORDS;
    while (m->records[i].address && m->records[i].address != address) i = (i + 1) % N_RECORDS;
    m->records[i].address = address;
    return &m->records[i];
}

static void write_to(struct record contents, uint64_t start_ns) {
    struct record *record = record_at(contents.address);
    assert_true(max_u64(record->used_until_ns, record->ready_ns) <= start_ns);
    *record = contents;
}

static void use(const uint8_t *data, struct io_extent extent, uint64_t start_ns, uint64_t end_ns) {
    for (uint64_t at = 0; at < extent.size_bytes;) {
        struct record *record = record_at(data + at);
        assert_true(record->size_bytes && record->offset == extent.offset + at);
        assert_true(record->ready_ns <= start_ns);
        record->used_until_ns = max_u64(record->used_until_ns, end_ns);
        at += record->size_bytes;
    }
}

static void use_in_ram(const struct expert *expert, uint64_t start_ns, uint64_t end_ns) {
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
        use(residency_tensor(expert->where, WORK_TIER_RAM, i), expert->where->extents[i], start_ns,
            end_ns);
}

static void *reserve(struct backend *b, size_t size, struct err *err) {
    (void)b, (void)err;
    void *addresses = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(addresses != MAP_FAILED);
    return addresses;
}

static void unreserve(struct backend *b, void *device, size_t size) {
    (void)b;
    munmap(device, size);
}

/* The drive */

int io_regions_new(struct io_client *io, struct io_region *const *regions, size_t count,
                   bool writable, struct err *err) {
    (void)io, (void)writable;
    for (size_t i = 0; i < count; i++) {
        regions[i]->id = m->n_regions++;
        m->regions[regions[i]->id] = regions[i]->data = reserve(NULL, regions[i]->size_bytes, err);
    }
    return 0;
}

void io_region_free(struct io_client *io, struct io_region *region) {
    (void)io;
    if (region->data) unreserve(NULL, region->data, region->size_bytes);
}

const struct io_source *io_sources(const struct io_client *io, uint32_t *count) {
    (void)io;
    static const struct io_source source;
    *count = 1;
    return &source;
}

/* Whose first matrix lies there, or NULL. */
static const struct expert *expert_at(uint64_t offset) {
    const struct expert_row *rows = m->seen.model.experts;
    uint32_t layer = m->seen.model.n_layers - 1;
    while (offset < rows[layer].tensors[0].extent.offset) layer--;
    uint64_t index = (offset - rows[layer].tensors[0].extent.offset) / rows[layer].stride_bytes[0];
    return index < m->seen.model.n_experts ? experts_of_layer(m->seen.x, layer) + index : NULL;
}

/* Of an expert's three reads, the first stands for it. */
static void note_read(uint64_t offset) {
    const struct expert *expert = expert_at(offset);
    if (!expert || !m->choices) return;
    if (expert->where->is_guess)
        assert_true(m->needed_until_ns <= m->seen.now_ns);
    else
        m->needed_until_ns = m->drive_free_ns;
    m->seen.n_backward_reads += offset < m->latest_offset;
    m->seen.n_repeated_reads += m->read_in_pass[expert - m->seen.x->all] == m->n_passes;
    m->latest_offset = offset;
    m->read_in_pass[expert - m->seen.x->all] = m->n_passes;
}

static void start_read(struct record to, struct io_read *read, struct ring_read *in_ring) {
    assert_true(m->n_submitted - m->n_ended < MAX_READS);
    occupy(&m->drive_free_ns, (uint64_t)((double)to.size_bytes / SIMULATED_DRIVE_GB_S));
    to.ready_ns = m->drive_free_ns + m->seen.drive_latency_ns;
    write_to(to, m->seen.now_ns);
    m->reads[m->n_submitted++ % MAX_READS] =
        (__typeof__(*m->reads)){read, in_ring, to.size_bytes, to.ready_ns};
    m->seen.read_bytes += to.size_bytes;
}

static void end_reads(void) {
    for (; m->n_ended < m->n_submitted; m->n_ended++) {
        __typeof__(*m->reads) *first = &m->reads[m->n_ended % MAX_READS];
        if (first->end_ns > m->seen.now_ns) return;
        if (first->read)
            first->read->is_done = true;
        else
            device_ring_on_read(first->in_ring, first->size_bytes, NULL);
    }
}

int io_submit(struct io_client *io, struct io_read *read, struct err *err) {
    (void)io, (void)err;
    start_read((struct record){read->region->data + read->at, read->offset, read->size_bytes, 0, 0},
               read, NULL);
    read->is_done = false;
    note_read(read->offset);
    return 0;
}

int io_poll(struct io_client *io, int64_t timeout_us, struct err *err) {
    (void)io, (void)err;
    assert_true(timeout_us >= 0 || m->n_ended < m->n_submitted); /* or it would never wake */
    uint64_t until_ns = timeout_us < 0 ? UINT64_MAX : m->seen.now_ns + 1000 * timeout_us;
    if (m->n_ended < m->n_submitted)
        until_ns = min_u64(until_ns, m->reads[m->n_ended % MAX_READS].end_ns);
    wait_until(until_ns);
    end_reads();
    return 0;
}

int io_wait(struct io_client *io, const struct io_read *read, struct err *err) {
    while (!read->is_done) io_poll(io, -1, err);
    return 0;
}

/* The ring */

static int read_for_ring(struct ring_owner *owner, const struct io_request *request,
                         struct ring_read *read, struct err *err) {
    (void)owner, (void)err;
    start_read((struct record){m->regions[request->read.region] + request->read.at,
                               request->read.offset, request->read.size_bytes, 0, 0},
               NULL, read);
    return 0;
}

static void on_ring_stopped(struct ring_owner *owner, const struct err *failure) {
    (void)owner;
    assert_null(failure);
    m->served = NULL;
}

/* Lets the ioserver work until then. */
static void serve_until(uint64_t time_ns) {
    while (m->served) {
        uv_run(&m->loop, UV_RUN_NOWAIT);
        if (m->n_ended == m->n_submitted || m->reads[m->n_ended % MAX_READS].end_ns > time_ns)
            break;
        m->seen.now_ns = max_u64(m->seen.now_ns, m->reads[m->n_ended % MAX_READS].end_ns);
        end_reads();
    }
    m->seen.now_ns = max_u64(m->seen.now_ns, time_ns);
}

struct io_ring *io_ring_of(struct io_client *io, struct err *err) {
    (void)io, (void)err;
    return &m->ring;
}

int io_ring_start(struct io_client *io, struct err *err) {
    (void)io, (void)err;
    static struct ring_owner owner = {read_for_ring, NULL, on_ring_stopped};
    m->served = device_ring_start(&m->loop, &m->ring, m->ring.n_posted, &owner);
    return 0;
}

int io_ring_stop(struct io_client *io, struct err *err) {
    device_ring_stop(m->served, false);
    while (m->served) io_poll(io, -1, err);
    uv_run(&m->loop, UV_RUN_NOWAIT);
    return 0;
}

/* The CPU */

static void settle_debt(uint32_t index) {
    assert_true(m->is_owed[index]);
    m->is_owed[index] = false;
}

struct cpu_job *cpu_job_new(const struct model *model, struct backend *cpu, struct backend *device,
                            struct err *err) {
    (void)model, (void)cpu, (void)device, (void)err;
    return xcalloc(1, sizeof(struct cpu_job));
}

void cpu_job_free(struct cpu_job *job) {
    free(job);
}

void cpu_job_add(struct cpu_job *job, const struct expert *expert, uint32_t n_uses) {
    job->experts[job->count++] = expert;
    job->work_gb += 1e-9 * cost_cpu_work(n_uses) * (double)expert->where->slot_bytes;
    settle_debt(expert->index);
}

void cpu_job_start(struct cpu_job *job, const struct kern_experts *op, uint32_t layer) {
    (void)op, (void)layer;
    job->start_ns = occupy(&job->end_ns, (uint64_t)(1e9 * job->work_gb / CPU_GB_S));
    for (uint32_t i = 0; i < job->count; i++)
        use_in_ram(job->experts[i], job->start_ns, job->end_ns);
}

int cpu_job_await(struct cpu_job *job, struct err *err) {
    (void)err;
    m->stream_free_ns[BACKEND_COMPUTE] = max_u64(m->stream_free_ns[BACKEND_COMPUTE], job->end_ns);
    return 0;
}

void cpu_job_finish(struct cpu_job *job, struct split *split) {
    if (job->count == 0) return;
    wait_until(job->end_ns);
    split_note_job(split, job->work_gb, 0, 1e-9 * (double)(job->end_ns - job->start_ns));
    job->work_gb = job->count = 0;
}

struct cpu_service {
    struct split *split;
    struct kern_terms *terms;
};

struct cpu_service *cpu_service_new(struct backend *cpu, struct split *split,
                                    struct kern_terms *terms, struct kern_report *reports,
                                    uint32_t most_steps, struct err *err) {
    (void)cpu, (void)reports, (void)most_steps, (void)err;
    struct cpu_service *s = xcalloc(1, sizeof *s);
    *s = (struct cpu_service){split, terms};
    return s;
}

void cpu_service_free(struct cpu_service *s) {
    free(s);
}

void cpu_service_start(struct cpu_service *s) {
    split_offer(s->split, s->terms);
}

void cpu_service_expect(struct cpu_service *s, const struct kern_fetch *step, uint32_t layer,
                        const struct kern_experts *op) {
    (void)s, (void)step, (void)layer, (void)op;
}

void cpu_service_finish(struct cpu_service *s) {
    (void)s;
}

/* The GPU */

static int map(struct backend *b, void *device, size_t size, struct err *err) {
    (void)b, (void)device, (void)size, (void)err;
    return 0;
}

static void unmap(struct backend *b, void *device, size_t size) {
    (void)b, (void)device, (void)size;
}

static void *host_alloc(struct backend *b, size_t size, struct err *err) {
    (void)b, (void)err;
    return xcalloc(1, size);
}

static void host_free(struct backend *b, void *host) {
    (void)b;
    free(host);
}

static int pin(struct backend *b, const void *host, size_t size, bool is_written, struct err *err) {
    (void)b, (void)is_written, (void)host, (void)size, (void)err;
    return 0;
}

static void unpin(struct backend *b, const void *host) {
    (void)b, (void)host;
}

static int copy(struct backend *b, void *device, const void *host, size_t size, struct err *err) {
    (void)b, (void)err;
    if (size == sizeof(uint32_t)) { /* the count of background copies */
        m->landings_ns[m->n_copies++] = m->stream_free_ns[BACKEND_COPY];
        assert_int_equal(*(const uint32_t *)host, m->n_copies);
        return 0;
    }
    uint64_t *end_ns = &m->stream_free_ns[BACKEND_COPY],
             start_ns = occupy(end_ns, size / LINK_GB_S);
    uint64_t offset = record_at(host)->offset;
    assert_ptr_equal(expert_at(offset)->where->data[WORK_TIER_RAM], host);
    use_in_ram(expert_at(offset), m->seen.now_ns, *end_ns);
    write_to((struct record){device, offset, size, *end_ns, 0}, start_ns);
    m->seen.copied_bytes += size;
    return 0;
}

static int transfer(struct backend *b, void *to, const void *from, size_t size, struct err *err) {
    (void)b, (void)err;
    memcpy(to, from, size);
    m->n_copies = 0;
    return 0;
}

static struct backend_event *event_new(struct backend *b, struct err *err) {
    return host_alloc(b, sizeof(struct backend_event), err);
}

static void event_free(struct backend *b, struct backend_event *event) {
    host_free(b, event);
}

static int record(struct backend *b, enum backend_stream stream, struct backend_event *event,
                  struct err *err) {
    (void)b, (void)err;
    event->time_ns = occupy(&m->stream_free_ns[stream], 0);
    return 0;
}

static int wait_for(struct backend *b, enum backend_stream stream, struct backend_event *event,
                    struct err *err) {
    (void)b, (void)err;
    m->stream_free_ns[stream] = max_u64(m->stream_free_ns[stream], event->time_ns);
    return 0;
}

static int query(struct backend *b, struct backend_event *event, struct err *err) {
    (void)b, (void)err;
    return event->time_ns <= m->seen.now_ns;
}

static int sync_with(struct backend *b, struct backend_event *event, struct err *err) {
    (void)b, (void)err;
    wait_until(event->time_ns);
    return 0;
}

static int read_timer(struct backend *b, struct backend_event *timer, uint64_t *time_ns,
                      struct err *err) {
    (void)b, (void)err;
    *time_ns = timer->time_ns + 1;
    return 0;
}

/* With the rest of the layer. */
static int route(struct backend *b, const struct kern_route *op, struct err *err) {
    (void)b, (void)err;
    size_t count = (size_t)op->n_tokens * op->n_choices;
    occupy(&m->stream_free_ns[BACKEND_COMPUTE], LAYER_NS + (uint64_t)op->n_tokens * TOKEN_NS);
    if (op->host_choices) memcpy(op->host_choices, m->choices, count * sizeof *m->choices);
    for (size_t i = 0; i < count; i++) m->is_owed[m->choices[i].expert] = true;
    for (size_t i = 0; op->guess.choices && i < count; i++) {
        op->guess.choices[i] = m->choices[KERN_GUESS_DISTANCE * count + i];
        uint32_t rank = i % op->n_choices;
        if (random_below(&m->seed, 100 * op->n_choices) <
            m->seen.wrong_guess_percent * (2 * rank + 1))
            op->guess.choices[i].expert = random_below(&m->seed, op->n_experts);
    }
    return 0;
}

/* fetch.h's operation. The host's clock keeps up with the device's, as that of one which follows
 * the reports does. */

static const struct kern_fetch *fetching;

static uint32_t peek(const uint32_t *word) {
    uint32_t *n_landed = &fetching->cache->n_landed;
    while (*n_landed < m->n_copies && m->landings_ns[*n_landed] <= m->seen.now_ns) ++*n_landed;
    return *word;
}

static void post(uint32_t *word, uint32_t value) {
    *word = value;
}

static void idle(void) {
    serve_until(m->seen.now_ns + DRIVE_LATENCY_NS / 8);
}

#include "kernels/cpu/one_lane.h"
#include "kernels/fetch_plan.h"

static void use_slot(const uint8_t *slot, uint32_t index, uint64_t start_ns, uint64_t end_ns) {
    const struct residency *where = experts_of_layer(m->seen.x, m->layer)[index].where;
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++)
        use(slot + where->at[WORK_TIER_RAM][i], where->extents[i], start_ns, end_ns);
}

static void run_move(const struct kern_fetch *op, struct kern_move move) {
    uint64_t offset = record_at(move.from)->offset, start_ns = m->seen.now_ns;
    uint64_t duration_ns = op->layer.slot_bytes / LINK_GB_S;
    if (m->stream_free_ns[BACKEND_COPY] > start_ns) /* they share the link */
        duration_ns += min_u64(duration_ns, m->stream_free_ns[BACKEND_COPY] - start_ns);
    use_slot(move.from, expert_at(offset)->index, start_ns, start_ns + duration_ns);
    if (record_at(move.to)->offset == offset) /* a background copy writes the same bytes */
        record_at(move.to)->ready_ns = 0;
    write_to((struct record){move.to, offset, op->layer.slot_bytes, start_ns + duration_ns, 0},
             start_ns);
    m->seen.copied_bytes += op->layer.slot_bytes;
    serve_until(start_ns + duration_ns);
}

static int fetch(struct backend *b, const struct kern_fetch *op, struct err *err) {
    (void)b, (void)err;
    fetching = op;
    serve_until(m->stream_free_ns[BACKEND_COMPUTE]);
    peek(&op->cache->n_landed);
    struct fetch_room room;
    struct fetching f = {op, &room, *op->cache, 0};
    fetch_close_last_report(op);
    fetch_prepare(op, &room);
    fetch_look_ahead(&f, fetch_decide(&f));
    serve_until(m->seen.now_ns);

    for (const struct kern_need *need = op->needs; need < op->needs + op->report->n_needs; need++) {
        if (!need->for_cpu) continue;
        double work_bytes = cost_cpu_work(need->n_uses) * (double)op->layer.slot_bytes;
        uint64_t start_ns = occupy(&m->cpu_free_ns, (uint64_t)(work_bytes / CPU_GB_S));
        use_slot(need->for_cpu, need->expert, start_ns, m->cpu_free_ns);
        settle_debt(need->expert);
    }
    for (uint32_t i = 0; i < op->plan->n_moves; i++)
        if (fetch_await(op, op->plan->moves[i], &op->report->read_wait_ns))
            run_move(op, op->plan->moves[i]);
    return 0;
}

static int experts(struct backend *b, const struct kern_experts *op, struct err *err) {
    (void)b, (void)err;
    bool is_chosen[KERN_MAX_EXPERTS] = {0};
    for (size_t i = 0; i < (size_t)op->n_tokens * op->n_choices; i++)
        is_chosen[m->choices[i].expert] = true;
    for (uint32_t i = 0; i < op->n_experts; i++) {
        const void *first =
            (op->device_experts ? op->device_experts : op->host_experts)[i].matrices[0];
        if (!is_chosen[i] || !first) continue;
        const struct expert *expert = experts_of_layer(m->seen.x, m->layer) + i;
        uint64_t *end_ns = &m->stream_free_ns[BACKEND_COMPUTE];
        uint64_t start_ns = occupy(end_ns, expert->where->slot_bytes / DEVICE_GB_S);
        if (experts_near(m->seen.x) == WORK_TIER_RAM)
            use_slot(first, i, start_ns, *end_ns);
        else
            use(first, expert->where->extents[0], start_ns, *end_ns);
        settle_debt(i);
    }
    return 0;
}

static int mix(struct backend *b, const struct kern_mix *op, struct err *err) {
    (void)b, (void)op, (void)err;
    m->stream_free_ns[BACKEND_COMPUTE] =
        max_u64(m->stream_free_ns[BACKEND_COMPUTE], m->cpu_free_ns);
    assert_null(memchr(m->is_owed, true, sizeof m->is_owed));
    return 0;
}

static const struct backend_ops simulated_ops = {
    .reserve = reserve,
    .unreserve = unreserve,
    .map = map,
    .unmap = unmap,
    .host_alloc = host_alloc,
    .host_free = host_free,
    .pin = pin,
    .unpin = unpin,
    .copy = copy,
    .upload = transfer,
    .download = transfer,
    .event_new = event_new,
    .event_free = event_free,
    .record = record,
    .wait = wait_for,
    .query = query,
    .sync = sync_with,
    .timer_new = event_new,
    .read_timer = read_timer,
    .route = route,
    .fetch = fetch,
    .experts = experts,
    .mix = mix,
};

/* The worker */

static struct model lay_out(struct simulated_model shape) {
    struct model model = {.n_layers = shape.n_layers,
                          .n_blocks = shape.n_layers,
                          .n_expert_rows = shape.n_layers,
                          .n_experts = shape.n_experts,
                          .n_choices = shape.n_choices,
                          .experts = xcalloc(shape.n_layers, sizeof(struct expert_row))};
    uint64_t offset = 0;
    for (uint32_t layer = 0; layer < shape.n_layers; layer++)
        for (int i = 0; i < KERN_EXPERT_MATRICES; i++) {
            uint64_t size = i == KERN_DOWN && layer % 2 ? shape.wide_bytes : shape.matrix_bytes;
            model.experts[layer].tensors[i].extent = (struct io_extent){0, offset, size};
            model.experts[layer].stride_bytes[i] = size;
            offset += size * shape.n_experts;
        }
    return model;
}

struct simulator *simulator_new(struct simulated_model model, double cpu_share,
                                enum dispatch_reads reads) {
    struct err err;
    m = xcalloc(1, sizeof *m);
    m->seen.model = lay_out(model);
    m->device = (struct backend){.ops = &simulated_ops,
                                 .stopwatch = stopwatch_new(&m->device),
                                 .page_bytes = 2 * MIB,
                                 .memory_gb_s = DEVICE_GB_S,
                                 .reaches_pinned = true,
                                 .pins.limit_bytes = UINT64_MAX};
    m->vram = (struct vram){.backend = &m->device};
    m->rates = simulator_rates();
    m->rates.cpu[0].gb_s = CPU_GB_S;
    m->cpu_share = cpu_share;
    m->seed = 1;
    m->seen.wrong_guess_percent = 20;
    m->seen.drive_latency_ns = DRIVE_LATENCY_NS;
    if (reads != DISPATCH_READS_HOST)
        m->table_memory = xcalloc(1, device_table_bytes(&m->seen.model));
    uv_loop_init(&m->loop);
    m->table = xcalloc((size_t)model.n_layers * model.n_experts, sizeof *m->table);
    m->read_in_pass = xcalloc((size_t)model.n_layers * model.n_experts, sizeof *m->read_in_pass);
    assert_int_equal(transfers_init(&m->transfers, &m->device, NULL, &err), 0);
    m->seen.x = experts_new(&m->seen.model, m->table, &m->vram, &m->transfers);
    struct dispatch_options options = {.n_tokens = MAX_TOKENS,
                                       .cpu = &m->device,
                                       .split = {&m->rates, .fraction = cpu_share},
                                       .reads = reads,
                                       .stats = &m->seen.stats};
    m->dispatch = dispatch_new(m->seen.x, &options, &err);
    return &m->seen;
}

void simulator_load(uint64_t vram_bytes, uint64_t ram_bytes) {
    struct err err;
    m->vram.limit_bytes = vram_bytes;
    assert_int_equal(
        cache_resize_shrink(m->seen.x, (uint64_t[]){vram_bytes, ram_bytes}, NULL, &err), 0);
    assert_int_equal(cache_resize_fill(m->seen.x, NULL, &err), 0);
    m->seen.read_bytes = m->seen.copied_bytes = 0;
}

/* Launches stand for all that a layer takes beside its experts: cost_pass_s counts 11. */
struct rates simulator_rates(void) {
    return (struct rates){.device_gb_s = DEVICE_GB_S,
                          .experts_gb_s = DEVICE_GB_S,
                          .launch_s = 1e-9 * (LAYER_NS + TOKEN_NS) / 11,
                          .link_gb_s = LINK_GB_S,
                          .storage_gb_s = SIMULATED_DRIVE_GB_S,
                          .misses = {CPU_GB_S, LINK_GB_S, 0}};
}

void simulator_free(void) {
    dispatch_free(m->dispatch);
    experts_free(m->seen.x);
    transfers_fini(&m->transfers);
    stopwatch_free(m->device.stopwatch);
    free(m->seen.model.experts);
    free(m->read_in_pass);
    free(m->table);
    free(m->table_memory);
    assert_int_equal(uv_loop_close(&m->loop), 0);
    free(m);
}

void simulator_run_pass(uint32_t n_tokens, const struct kern_choice *choices) {
    const struct model *model = &m->seen.model;
    bool has_cpu = m->cpu_share != 0 && n_tokens <= 32 && experts_near(m->seen.x) == WORK_TIER_VRAM;
    struct mixture mixture = {.route = {.n_tokens = n_tokens,
                                        .n_experts = model->n_experts,
                                        .n_choices = model->n_choices},
                              .experts = {.n_tokens = n_tokens,
                                          .n_experts = model->n_experts,
                                          .n_choices = model->n_choices},
                              .on_cpu.outputs = &(float){0},
                              .cpu_x = has_cpu ? &(float){0} : NULL};
    struct err err;
    assert_int_equal(cache_resize_rebalance(m->seen.x, &err), 0);
    m->latest_offset = 0;
    m->n_passes++;
    assert_int_equal(dispatch_begin_pass(m->dispatch, n_tokens, 0, m->table_memory, &err), 0);
    for (uint32_t layer = 0; layer < model->n_layers; layer++) {
        m->layer = mixture.layer = layer;
        m->choices = choices + (size_t)layer * n_tokens * model->n_choices;
        mixture.route.choices = (struct kern_choice *)m->choices;
        mixture.later_layer = layer + KERN_GUESS_DISTANCE;
        bool has_guess = mixture.later_layer < model->n_layers;
        mixture.later_router.router = has_guess ? mixture.on_cpu.outputs : NULL;
        assert_int_equal(dispatch_route(m->dispatch, &mixture, &err), 0);
        assert_int_equal(dispatch_mix(m->dispatch, &mixture, &err), 0);
    }
    serve_until(m->stream_free_ns[BACKEND_COMPUTE]);
    assert_int_equal(dispatch_end_pass(m->dispatch, true, &err), 0);
    m->choices = NULL;
}
