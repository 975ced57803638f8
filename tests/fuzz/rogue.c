/* rogue ioserver|gpuworker ADDRESS DEED: wrongs a daemon, and succeeds once it has been dropped.
 * The daemon is held still meanwhile, so that it finds the whole deed done. */
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "shared/ipc/io_proto.h"
#include "shared/ipc/work_proto.h"
#include "shared/util.h"
#include "tests/fuzz/peer.h"
#include "tests/fuzz/target.h"

static struct err err;

/* Both daemons answer a request of an unknown kind at once. */
static bool ask(struct channel *channel, int fd) {
    return channel_send(channel, &(uint32_t){UINT16_MAX}, sizeof(uint32_t), fd, &err) == 0;
}

static bool is_dropped(const struct channel *channel, int timeout_ms) {
    return poll(&(struct pollfd){channel_socket(channel), POLLRDHUP, 0}, 1, timeout_ms) == 1;
}

static bool is_stopped(pid_t process) {
    char *path = xasprintf("/proc/%d/stat", process), state;
    FILE *file = fopen(path, "re");
    REQUIRE(file && fscanf(file, "%*d %*s %c", &state) == 1);
    fclose(file);
    free(path);
    return state == 'T';
}

static void fill_with_noise(struct ring_memory *rings) {
    REQUIRE(rings->tail == 1); /* so these are the rings */
    uint32_t state = 1;
    for (uint8_t *byte = (uint8_t *)rings; byte < (uint8_t *)(rings + 2); byte++)
        *byte = (uint8_t)((state = state * 1664525 + 1013904223) >> 24);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4);
    const struct channel_protocol *protocol = argv[1][0] == 'i' ? &io_protocol : &work_protocol;
    struct channel *channel = channel_connect(argv[2], protocol, &err);
    struct channel *other = channel_connect(argv[2], protocol, &err);
    REQUIRE(channel && other);
    const char *deed = argv[3];
    struct ring_memory *rings = peer_rings(channel);
    pid_t daemon = channel_peer(channel).pid;

    REQUIRE(kill(daemon, SIGSTOP) == 0);
    while (!is_stopped(daemon)) usleep(1000);
    REQUIRE(ask(channel, -1));
    if (strcmp(deed, "noise") == 0) fill_with_noise(rings);
    if (strcmp(deed, "tail") == 0) rings[0].tail = RING_SLOTS + 1;
    if (strcmp(deed, "size") == 0) rings[0].slots[0].size = RING_MESSAGE_BYTES + 1;
    if (strcmp(deed, "head") == 0) rings[1].head = 1;
    if (strcmp(deed, "hog") == 0) { /* the log then shows whose fault was found first */
        while (ask(channel, -1)) continue;
        rings[0].slots[RING_SLOTS - 1].size = RING_MESSAGE_BYTES + 1;
        REQUIRE(ask(other, STDERR_FILENO));
    }
    REQUIRE(kill(daemon, SIGCONT) == 0);

    if (strcmp(deed, "deaf") == 0)
        while (!is_dropped(channel, ask(channel, -1) ? 0 : 1)) continue;
    REQUIRE(is_dropped(channel, -1));
    channel_close(other);
    channel_close(channel);
    return 0;
}
