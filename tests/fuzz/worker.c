/* The input is a script (peer.h) for a frontend. The whole worker runs on a thread, with the words
 * of $NTX_FUZZ_WORKER as its command line, $NTX_FUZZ_VRAM as its budget, and a real ioserver behind
 * it. After each script another frontend must get the logits that it always got. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "shared/ipc/work_proto.h"
#include "shared/util.h"
#include "tests/fuzz/peer.h"
#include "tests/fuzz/target.h"

int worker_main(int argc, char **argv);
#define main worker_main
#include "gpuworker/main.c" /* NOLINT(bugprone-suspicious-include) */
#undef main

enum { MAX_WORDS = 32, MAX_OPENED = 8, N_TOP = 8, RAM_BYTES = 64 << 20 };

static char *address;
static uv_thread_t thread;
static int launcher_fds[2];
static struct channel *bystander;
static uint32_t opened[MAX_OPENED], n_opened;
static uint64_t vram_bytes;
static bool has_replanned;

static bool vet(void *message) {
    static bool has_measured;
    struct work_request *request = message;
    /* Sequence numbers depend on earlier scripts, so each counts its own from 0. */
    if (request->kind == WORK_STEP && request->step.sequence < n_opened)
        request->step.sequence = opened[request->step.sequence];
    if (request->kind == WORK_CLOSE && request->close.sequence < n_opened)
        request->close.sequence = opened[request->close.sequence];
    has_replanned |= request->kind == WORK_REPLAN;
    if (request->kind != WORK_MEASURE) return true;
    if (has_measured) return false; /* it has no fields, and takes seconds */
    return has_measured = true;
}

/* Fills words of the arena: where, how many pairs, the first pair, and what each next one adds. */
static void act(struct channel *channel, struct script *script) {
    uint32_t *arena = channel_arena(channel), words[6];
    for (size_t i = 0; i < ARRAY_SIZE(words); i++) words[i] = script_word(script);
    for (uint32_t i = 0; i < 2 * (words[1] % (2 * WORK_MAX_TREE_NODES)); i++)
        arena[(words[0] / 4 + i) % (WORK_ARENA_BYTES / 4)] =
            words[2 + i % 2] + i / 2 * words[4 + i % 2];
}

static bool is_final(const void *message, uint32_t request_kind) {
    const struct work_reply *reply = message;
    REQUIRE(reply->kind != WORK_FAILED || (reply->err.code && reply->err.text[0]));
    if (reply->kind == WORK_DONE && request_kind == WORK_OPEN && n_opened < MAX_OPENED)
        opened[n_opened++] = reply->opened.sequence;
    return reply->kind != WORK_PROGRESS && reply->kind != WORK_REPLANNED;
}

static void await(const struct channel *channel) {
    poll(&(struct pollfd){channel_poll_fd(channel), POLLIN, 0}, 1, -1);
}

static struct work_reply ask(struct work_request request) {
    struct work_reply reply = {.kind = WORK_PROGRESS};
    struct err err;
    REQUIRE(channel_send(bystander, &request, sizeof request, -1, &err) == 0);
    while (reply.kind == WORK_PROGRESS || reply.kind == WORK_REPLANNED) {
        int count = channel_receive(bystander, &reply, sizeof reply, NULL, &err);
        REQUIRE(count >= 0);
        if (count == 0) await(bystander);
    }
    if (reply.kind == WORK_FAILED) log_error("%s", reply.err.text);
    REQUIRE(reply.kind == WORK_DONE);
    return reply;
}

static void check_bystander(void) {
    struct layout {
        struct work_node nodes[2];
        int32_t rows[2];
        uint8_t logits[sizeof(struct work_top) + N_TOP * sizeof(struct work_candidate)];
    } *arena = channel_arena(bystander);
    static struct layout first;
    *arena = (struct layout){.nodes = {{1, WORK_ROOT}, {7, 0}}, .rows = {1}};
    struct work_step step = {
        .sequence = ask((struct work_request){.kind = WORK_OPEN}).opened.sequence,
        .commit = WORK_ROOT,
        .n_nodes = 2,
        .n_keep = 1,
        .n_rows = 1,
        .rows_at = offsetof(struct layout, rows),
        .n_top = N_TOP,
        .want_log_sum = true,
        .logits_at = offsetof(struct layout, logits),
    };
    ask((struct work_request){WORK_STEP, .step = step});
    ask((struct work_request){WORK_CLOSE, .close = {step.sequence}});
    if (!first.rows[0]) first = *arena;
    REQUIRE(memcmp(arena->logits, first.logits, sizeof first.logits) == 0);
}

static struct channel *connect_frontend(void) {
    struct err err;
    struct channel *channel = channel_connect(address, &work_protocol, &err);
    REQUIRE(channel);
    return channel;
}

static void run_worker(void *unused) {
    (void)unused;
    char *line =
        xasprintf("ntx-gpuworker -q --listen %s --launcher-fd %d --vram %" PRIu64 " --ram %d %s",
                  address, launcher_fds[1], vram_bytes, RAM_BYTES, getenv("NTX_FUZZ_WORKER"));
    char *argv[MAX_WORDS + 1] = {0};
    int argc = 0;
    for (char *rest = line; rest && argc < MAX_WORDS;) argv[argc++] = strsep(&rest, " ");
    REQUIRE(worker_main(argc, argv) == EXIT_SUCCESS);
    free(line);
}

/* So that the search for leaks sees a worker that has ended. */
static void stop_worker(void) {
    channel_close(bystander);
    close(launcher_fds[0]);
    uv_thread_join(&thread);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    const char *vram = getenv("NTX_FUZZ_VRAM");
    struct err report;
    REQUIRE(getenv("NTX_FUZZ_WORKER") && vram && parse_size(vram, &vram_bytes, &report) == 0);
    address = xasprintf("@ntx-fuzz-worker-%d", getpid());
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, launcher_fds) == 0);
    REQUIRE(uv_thread_create(&thread, run_worker, NULL) == 0);
    REQUIRE(recv(launcher_fds[0], &report, sizeof report, MSG_WAITALL) == sizeof report);
    if (report.code) log_error("%s", report.text);
    REQUIRE(report.code == 0);
    bystander = connect_frontend();
    check_bystander();
    return atexit(stop_worker);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const struct peer_ops ops = {sizeof(struct work_request), vet, act, is_final, await};
    n_opened = 0;
    has_replanned = false;
    peer_play(connect_frontend(), &ops, (struct script){data, data + size});
    if (has_replanned) ask((struct work_request){WORK_REPLAN, .replan = {vram_bytes, RAM_BYTES}});
    check_bystander();
    return 0;
}
