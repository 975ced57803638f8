#include "shared/trace/trace_ring.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shared/ipc/shm.h"
#include "shared/util.h"

enum { TRACE_RING_VERSION = 2, SPAN_WORDS = sizeof(struct trace_span) / sizeof(uint64_t) };

struct trace_ring_memory {
    uint64_t version;
    /* Twice the value. While one runs: twice (its value less the clock's), plus one. */
    _Atomic uint64_t counters[TRACE_RING_N_COUNTERS];
    _Atomic uint64_t n_spans;
    _Atomic int32_t peers[TRACE_RING_PEERS]; /* 0 in a free place */
    _Atomic uint64_t spans[TRACE_RING_SPANS][SPAN_WORDS];
};

_Static_assert(sizeof(struct trace_ring_memory) == 1049688,
               "a change of layout needs a new TRACE_RING_VERSION");

/* Not every kernel can keep a reader from writing, so the memory is never read back. */
static struct {
    struct trace_ring_memory *memory;
    int fd;
    uint64_t n_begun, n_spans;
    uint64_t counters[TRACE_RING_N_COUNTERS];
    int32_t peers[TRACE_RING_PEERS];
    atomic_int n_wishes;
} own;

int trace_ring_open(struct err *err) {
    struct trace_ring_memory *memory = NULL;
    int fd = shm_create("ntx-trace-ring", sizeof *memory, err);
    if (fd < 0) return -1;
    memory = shm_map(fd, sizeof *memory, PROT_READ | PROT_WRITE, err);
    if (!memory || shm_seal_read_only(fd, err) < 0) {
        if (memory) munmap(memory, sizeof *memory);
        close(fd);
        return -1;
    }
    memset(memory, 0, sizeof *memory); /* takes its page faults now */
    memory->version = TRACE_RING_VERSION;
    own.memory = memory;
    own.fd = fd;
    return 0;
}

int trace_ring_fd(void) {
    return own.memory ? own.fd : -1;
}

static void increase(enum trace_ring_counter counter, uint64_t amount, bool is_running) {
    if (!own.memory) return;
    own.counters[counter] += amount;
    atomic_store_explicit(&own.memory->counters[counter], 2 * own.counters[counter] + is_running,
                          memory_order_relaxed);
}

void trace_ring_count(enum trace_ring_counter counter, uint64_t amount) {
    increase(counter, amount, false);
}

void trace_ring_run(enum trace_ring_counter counter, bool is_running, uint64_t time_ns) {
    increase(counter, is_running ? -time_ns : time_ns, is_running);
}

uint64_t trace_ring_begin(void) {
    if (!own.memory) return 0;
    uint64_t start_ns = now_ns();
    if (own.n_begun++ == 0) trace_ring_run(TRACE_RING_BUSY_NS, true, start_ns);
    return start_ns;
}

void trace_ring_end(enum trace_kind kind, uint64_t start_ns, uint64_t amount) {
    if (!start_ns) return;
    uint64_t end_ns = now_ns();
    trace_ring_add(
        (struct trace_span){start_ns, end_ns, amount, trace_kinds[kind].usual_track, kind, 0});
    if (kind == TRACE_READ) trace_ring_count(TRACE_RING_READ_BYTES, amount);
    if (--own.n_begun == 0) trace_ring_run(TRACE_RING_BUSY_NS, false, end_ns);
}

void trace_ring_add(struct trace_span span) {
    if (!own.memory) return;
    uint64_t words[SPAN_WORDS];
    memcpy(words, &span, sizeof span);
    /* Release, for the acquires in trace_ring_read_span. A reader that sees one of these words also
     * sees the count that made its place free, and one that sees the new count sees every word. */
    for (size_t i = 0; i < SPAN_WORDS; i++)
        atomic_store_explicit(&own.memory->spans[own.n_spans % TRACE_RING_SPANS][i], words[i],
                              memory_order_release);
    atomic_store_explicit(&own.memory->n_spans, ++own.n_spans, memory_order_release);
}

static void replace_peer(int32_t old_pid, int32_t new_pid) {
    for (size_t i = 0; own.memory && i < TRACE_RING_PEERS; i++) {
        if (own.peers[i] != old_pid) continue;
        own.peers[i] = new_pid;
        atomic_store_explicit(&own.memory->peers[i], new_pid, memory_order_relaxed);
        return;
    }
}

void trace_ring_peer_joined(int32_t pid) {
    replace_peer(0, pid);
}

void trace_ring_peer_left(int32_t pid) {
    replace_peer(pid, 0);
}

void trace_ring_want_detail(bool is_wanted) {
    atomic_fetch_add_explicit(&own.n_wishes, is_wanted ? 1 : -1, memory_order_relaxed);
}

bool trace_ring_is_detail_wanted(void) {
    return atomic_load_explicit(&own.n_wishes, memory_order_relaxed) > 0;
}

/* Reading */

struct trace_ring_reader {
    struct trace_ring_memory *memory;
    uint64_t next;
};

static uint64_t count_spans(const struct trace_ring_reader *reader) {
    return atomic_load_explicit(&reader->memory->n_spans, memory_order_acquire);
}

struct trace_ring_reader *trace_ring_reader_open(int fd, struct err *err) {
    /* Without the seal its owner could cut it while we read. */
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK)) {
        err_format(err, EPROTO, "its trace ring is missing or not sealed");
        return NULL;
    }
    struct trace_ring_memory *memory = shm_map(fd, sizeof *memory, PROT_READ, err);
    if (!memory) return NULL;
    struct trace_ring_reader *reader = xcalloc(1, sizeof *reader);
    reader->memory = memory;
    reader->next = count_spans(reader);
    if (memory->version == TRACE_RING_VERSION) return reader;
    err_format(err, EPROTO, "its trace ring is that of another version of ntx");
    trace_ring_reader_close(reader);
    return NULL;
}

void trace_ring_reader_close(struct trace_ring_reader *reader) {
    if (!reader) return;
    munmap(reader->memory, sizeof *reader->memory);
    free(reader);
}

uint64_t trace_ring_read_counter(const struct trace_ring_reader *reader,
                                 enum trace_ring_counter counter) {
    uint64_t word = atomic_load_explicit(&reader->memory->counters[counter], memory_order_relaxed);
    return (word % 2 ? word + 2 * now_ns() : word) / 2;
}

size_t trace_ring_read_peers(const struct trace_ring_reader *reader,
                             int32_t pids[TRACE_RING_PEERS]) {
    size_t count = 0;
    for (size_t i = 0; i < TRACE_RING_PEERS; i++) {
        int32_t pid = atomic_load_explicit(&reader->memory->peers[i], memory_order_relaxed);
        size_t seen_at = 0;
        while (seen_at < count && pids[seen_at] != pid) seen_at++;
        if (pid > 0 && seen_at == count) pids[count++] = pid;
    }
    return count;
}

static bool makes_sense(const struct trace_span *span) {
    return span->track < TRACE_N_TRACKS && span->kind < TRACE_N_KINDS &&
           span->start_ns <= span->end_ns;
}

bool trace_ring_read_span(struct trace_ring_reader *reader, struct trace_span *span,
                          uint64_t *n_lost) {
    for (int n_tries = 0; n_tries < TRACE_RING_SPANS && reader->next < count_spans(reader);
         n_tries++) {
        uint64_t words[SPAN_WORDS];
        for (size_t i = 0; i < SPAN_WORDS; i++)
            words[i] = atomic_load_explicit(
                &reader->memory->spans[reader->next % TRACE_RING_SPANS][i], memory_order_acquire);
        memcpy(span, words, sizeof *span);

        /* The writer may be at the place after its count, which is that of the oldest span. */
        uint64_t n_overwritten =
            sub_or_zero(count_spans(reader) - reader->next, TRACE_RING_SPANS - 1);
        uint64_t n_passed = max_u64(n_overwritten, 1);
        reader->next += n_passed;
        if (n_overwritten == 0 && makes_sense(span)) return true;
        *n_lost += n_passed;
    }
    return false;
}
