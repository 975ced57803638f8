/* The input is a script (peer.h) for a peer of the ioserver's server, with its real channels and
 * regions. The source is made up, so that the script decides when reads end, and which fail. */
#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "ioserver/server.h"
#include "shared/ipc/socket.h"
#include "shared/log.h"
#include "shared/util.h"
#include "tests/fuzz/peer.h"
#include "tests/fuzz/target.h"

enum { SOURCE_BYTES = (5 << 20) + 1, MAX_REGION_BYTES = 128 << 10, MAX_SLOW = 6 };
enum { GATHER_BYTES = IO_GATHER_WINDOW_BYTES + 4 * IO_ALIGN }; /* the one larger region */
enum { MAX_READS = IO_MAX_IN_FLIGHT * (IO_GATHER_WINDOW_BYTES / IO_ALIGN) };

static uv_loop_t loop;
static struct io_server server = {.loop = &loop};
static char *address;
static int listener;
static int n_slow;

static struct source_read *reads[MAX_READS];
static uint32_t n_reads;

static void submit(struct source *source, struct source_read *read) {
    REQUIRE((read->offset | read->size_bytes | (uintptr_t)read->data) % IO_ALIGN == 0);
    REQUIRE(read->size_bytes > 0 && read->size_bytes <= IO_MAX_READ_BYTES);
    REQUIRE(read->offset < source->info.size_bytes &&
            read->offset + read->size_bytes < source->info.size_bytes + IO_ALIGN);
    REQUIRE(n_reads < MAX_READS);
    reads[n_reads++] = read;
}

/* A region that was let go too early, or is too small, faults here. */
static void end_read(uint32_t index, bool fails) {
    struct source_read *read = reads[index];
    reads[index] = reads[--n_reads];
    read->data[0] = read->data[read->size_bytes - 1] = 1;
    read->on_done(read, fails ? &(struct err){EIO, "as the script says"} : NULL);
}

static void end_reads(void) {
    while (n_reads) end_read(0, false);
}

/* Holds back what is right but slow: large regions, and much reading of /proc. */
static bool vet(void *message) {
    const struct io_request *request = message;
    uint64_t size_bytes = request->new_region.size_bytes;
    bool reserves = request->kind == IO_REGION_NEW && size_bytes > 0 &&
                    size_bytes <= IO_MAX_REGION_BYTES && size_bytes % IO_ALIGN == 0;
    if (reserves && size_bytes > MAX_REGION_BYTES && size_bytes != GATHER_BYTES) return false;
    return !(reserves || request->kind == IO_DESCRIBE) || ++n_slow <= MAX_SLOW;
}

/* Gives the server a turn, and then ends a read: which one, and whether it fails. */
static void act(struct channel *channel, struct script *script) {
    (void)channel;
    uv_run(&loop, UV_RUN_NOWAIT);
    uint32_t index = script_word(script), fails = script_word(script);
    if (n_reads) end_read(index % n_reads, fails);
}

static bool is_final(const void *message, uint32_t request_kind) {
    const struct io_reply *reply = message;
    REQUIRE(reply->kind == request_kind);
    REQUIRE(!reply->has_failed || (reply->err.code && reply->err.text[0]));
    return true;
}

static void await(const struct channel *channel) {
    (void)channel;
    if (n_reads)
        end_reads();
    else
        uv_run(&loop, UV_RUN_ONCE);
}

static void accept_peer(void *channel) {
    struct err err;
    REQUIRE(poll(&(struct pollfd){listener, POLLIN, 0}, 1, -1) == 1);
    *(struct channel **)channel =
        channel_offer(accept4(listener, NULL, NULL, SOCK_NONBLOCK), &io_protocol, &err);
}

static struct channel *connect_peer(void) {
    struct err err;
    struct channel *servers;
    uv_thread_t thread; /* since connecting waits for the handshake */
    REQUIRE(uv_thread_create(&thread, accept_peer, &servers) == 0);
    struct channel *ours = channel_connect(address, &io_protocol, &err);
    uv_thread_join(&thread);
    REQUIRE(ours && servers);
    server_add_peer(&server, servers);
    return ours;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    static const struct source_ops ops = {.submit = submit};
    static struct source source = {.ops = &ops, .info = {"source", .size_bytes = SOURCE_BYTES}};
    struct err err;
    log_init("ioserver", LOG_QUIET);
    REQUIRE(uv_loop_init(&loop) == 0);
    server.reservers = thread_pool_open(&loop, "reserve", 2, &err);
    server.sources[server.n_sources++] = &source;
    address = xasprintf("@ntx-fuzz-ioserver-%d", getpid());
    listener = socket_listen(address, &err);
    REQUIRE(server.reservers && listener >= 0);
    return 0;
}

static int lowest_free_descriptor(void) {
    int fd = dup(listener);
    close(fd);
    return fd;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const struct peer_ops ops = {sizeof(struct io_request), vet, act, is_final, await};
    int free_descriptor = lowest_free_descriptor();
    n_slow = 0;
    peer_play(connect_peer(), &ops, (struct script){data, data + size});

    /* The server must let go of a peer that has left, but only once its reads have ended. */
    while (server.peers) uv_run(&loop, UV_RUN_ONCE);
    end_reads();
    uv_run(&loop, UV_RUN_DEFAULT);
    REQUIRE(lowest_free_descriptor() == free_descriptor);
    return 0;
}
