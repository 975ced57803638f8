#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shared/ipc/channel.h"
#include "shared/ipc/ring.h"
#include "shared/ipc/shm.h"
#include "shared/ipc/socket.h"
#include "shared/util.h"
#include "tests/io/check.h"

static const struct channel_protocol echo_protocol = {"ntx-echo", 7, 4096};

static int await_message(struct channel *channel, uint32_t *value, int *fd) {
    int count;
    while ((count = channel_receive(channel, value, sizeof *value, fd, &error)) == 0)
        assert_true(is_readable(channel_poll_fd(channel), PATIENCE_MS));
    return count;
}

static void send_value(struct channel *channel, uint32_t value, int fd) {
    assert_ok(channel_send(channel, &value, sizeof value, fd, &error) == 0);
}

enum { DIE_AFTER_ECHO = 1 << 30 };

/* Serves one client in a child: copies each value to the arena and sends it back, with its fd. */
static pid_t start_echo(void) {
    int listener = socket_listen("socket", &error);
    assert_ok(listener >= 0);
    pid_t child = fork_child();
    if (child > 0) {
        close(listener);
        return child;
    }
    assert_true(is_readable(listener, PATIENCE_MS));
    struct channel *channel = channel_offer(accept(listener, NULL, NULL), &echo_protocol, &error);
    uint32_t value;
    for (int fd; channel && await_message(channel, &value, &fd) > 0;) {
        *(uint32_t *)channel_arena(channel) = value;
        send_value(channel, value, fd);
        if (value == DIE_AFTER_ECHO) raise(SIGKILL);
    }
    _exit(error.code == EPIPE ? 0 : 1);
}

static struct channel *connect_to_echo(void) {
    struct channel *channel = channel_connect("socket", &echo_protocol, &error);
    assert_ok(channel);
    return channel;
}

TEST(loses_no_wake_up_and_then_falls_quiet) {
    enum { N_TRIPS = 5000 };
    int n_descriptors = count_descriptors(getpid());
    pid_t server = start_echo();
    struct channel *channel = connect_to_echo();
    uint32_t value;
    uint64_t start_ns = now_ns();
    for (uint32_t i = 0; i < N_TRIPS; i++) {
        send_value(channel, i, -1);
        assert_ok(await_message(channel, &value, NULL) == 1);
        assert_int_equal(value, i);
        assert_int_equal(*(uint32_t *)channel_arena(channel), i);
    }
    print_message("a round trip took %.1f us\n", (double)(now_ns() - start_ns) / N_TRIPS / 1000);

    /* The last bell may ring after its message was taken, but only once. */
    is_readable(channel_poll_fd(channel), 200);
    assert_int_equal(channel_receive(channel, &value, sizeof value, NULL, &error), 0);
    assert_false(is_readable(channel_poll_fd(channel), 0));
    channel_close(channel);
    assert_int_equal(await_exit(server), 0);
    assert_int_equal(count_descriptors(getpid()), n_descriptors);
}

TEST(a_descriptor_arrives_with_its_own_message_even_from_the_dead) {
    pid_t server = start_echo();
    struct channel *channel = connect_to_echo();
    int blob = shm_seal_copy("blob", 5, &error), fd;
    send_value(channel, 1, -1);
    send_value(channel, DIE_AFTER_ECHO, blob);
    assert_int_equal(await_exit(server), 128 + SIGKILL);

    uint32_t value;
    assert_ok(await_message(channel, &value, &fd) == 1);
    assert_int_equal(fd, -1);
    assert_ok(await_message(channel, &value, &fd) == 1);
    const char *text = shm_map(fd, 5, PROT_READ, &error);
    assert_ok(text);
    assert_string_equal(text, "blob");
    assert_error(await_message(channel, &value, NULL) < 0, EPIPE, "ntx-echo (process");
    assert_error(channel_send(channel, "", 1, blob, &error) < 0, EPIPE, "has gone");
    close(fd);
    close(blob);
    channel_close(channel);
}

TEST(a_sealed_copy_cannot_be_changed) {
    int fd = shm_seal_copy("blob", 4, &error);
    assert_ok(fd >= 0);
    assert_int_equal(pwrite(fd, "x", 1, 0), -1);
    assert_int_equal(ftruncate(fd, 0), -1);
    assert_int_equal(ftruncate(fd, 8), -1);
    assert_error(!shm_map(fd, 4, PROT_READ | PROT_WRITE, &error), EPERM, "cannot map");
    assert_error(!shm_map(fd, 5, PROT_READ, &error), EPROTO, "smaller");
    close(fd);
}

TEST(another_program_or_version_is_refused_by_name) {
    static const struct {
        struct channel_protocol protocol;
        const char *words;
    } cases[] = {
        {{"ntx-echo", 8, 4096}, "version 7 and this program 8"},
        {{"ntx-other", 7, 4096}, "ntx-echo listens there, not ntx-other"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        pid_t server = start_echo();
        assert_error(!channel_connect("socket", &cases[i].protocol, &error), EPROTO,
                     cases[i].words);
        assert_int_equal(await_exit(server), 0);
    }
}

TEST(a_server_that_is_missing_silent_or_dead_gives_an_error) {
    assert_error(!channel_connect("socket", &echo_protocol, &error), ENOENT, "socket");
    int listener = socket_listen("socket", &error);
    assert_error(!channel_connect("socket", &echo_protocol, &error), ETIMEDOUT, "has not answered");
    close(listener);
    assert_error(!channel_connect("socket", &echo_protocol, &error), ECONNREFUSED, "socket");
}

/* A server in this process, and a client that holds what the handshake gave and keeps no rule. */
static struct {
    struct channel *server;
    int socket, fds[3];
    struct ring_memory *rings;
} rogue;
enum { MEMORY, SERVER_BELL, TO_SERVER = 0, TO_CLIENT = 1 };

static void open_rogue(void) {
    int pair[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair), 0);
    rogue.socket = pair[1];
    rogue.server = channel_offer(pair[0], &echo_protocol, &error);
    assert_ok(rogue.server);
    char hello[64];
    assert_true(socket_receive(rogue.socket, hello, sizeof hello, rogue.fds, 3) > 0);
    rogue.rings =
        shm_map(rogue.fds[MEMORY], 2 * sizeof *rogue.rings, PROT_READ | PROT_WRITE, &error);
    assert_ok(rogue.rings);
}

static void close_rogue(void) {
    munmap(rogue.rings, 2 * sizeof *rogue.rings);
    for (size_t i = 0; i < ARRAY_SIZE(rogue.fds); i++) close(rogue.fds[i]);
    close(rogue.socket);
    channel_close(rogue.server);
}

static int receive_from_rogue(int *fd) {
    char byte;
    return channel_receive(rogue.server, &byte, 1, fd, &error);
}

TEST(a_client_cannot_block_the_server_through_its_descriptors) {
    open_rogue();
    for (size_t i = 0; i < ARRAY_SIZE(rogue.fds); i++) fcntl(rogue.fds[i], F_SETFL, 0);
    assert_int_equal(receive_from_rogue(NULL), 0); /* reading the empty eventfd would block */
    assert_int_equal(eventfd_write(rogue.fds[SERVER_BELL], UINT64_MAX - 1), 0);
    send_value(rogue.server, 1, -1); /* and so would writing the full one */
    assert_int_equal(receive_from_rogue(NULL), 0);
    assert_false(is_readable(channel_poll_fd(rogue.server), 0));
    close_rogue();
}

TEST(a_client_cannot_resize_the_memory) {
    open_rogue();
    assert_int_equal(ftruncate(rogue.fds[MEMORY], 0), -1);
    assert_int_equal(ftruncate(rogue.fds[MEMORY], GIB), -1);
    assert_int_equal(fcntl(rogue.fds[MEMORY], F_ADD_SEALS, F_SEAL_FUTURE_WRITE), -1);
    close_rogue();
}

TEST(a_flood_of_descriptors_stays_outside) {
    open_rogue();
    int n_descriptors = count_descriptors(getpid());
    for (int i = 0; i < 50; i++)
        assert_int_equal(socket_send(rogue.socket, "", 1, rogue.fds, 3), 0);
    assert_false(is_readable(channel_poll_fd(rogue.server), 0));

    struct ring ring = {&rogue.rings[TO_SERVER], 0};
    ring_push(&ring, "", 1, 1);
    ring_push(&ring, "", 1, 1);
    int fd;
    assert_ok(receive_from_rogue(&fd) == 1);
    close(fd);
    assert_error(receive_from_rogue(NULL) < 0, EPROTO, "unwanted descriptor");
    assert_int_equal(count_descriptors(getpid()), n_descriptors);
    close_rogue();
}

TEST(lies_in_the_ring_are_errors) {
    open_rogue();
    int fd;
    ring_push(&(struct ring){&rogue.rings[TO_SERVER], 0}, "", 1, 1);
    assert_error(receive_from_rogue(&fd) < 0, EPROTO, "did not arrive");
    rogue.rings[TO_SERVER].tail = 100000;
    assert_error(receive_from_rogue(NULL) < 0, EPROTO, "broke its channel");
    close_rogue();
}

TEST(a_client_that_stops_reading_fails_a_send_instead_of_blocking_it) {
    open_rogue();
    for (int i = 0; i < CHANNEL_SLOTS; i++) send_value(rogue.server, 1, -1);
    assert_error(channel_send(rogue.server, "", 1, -1, &error) < 0, EAGAIN, "stopped reading");

    /* Now it empties the ring but leaves the descriptors on the socket. */
    do {
        rogue.rings[TO_CLIENT].head = rogue.rings[TO_CLIENT].tail;
    } while (channel_send(rogue.server, "", 1, rogue.fds[MEMORY], &error) == 0);
    assert_contains(error.text, "cannot send a descriptor");
    close_rogue();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(loses_no_wake_up_and_then_falls_quiet),
        SCRATCH_TEST(a_descriptor_arrives_with_its_own_message_even_from_the_dead),
        SCRATCH_TEST(a_sealed_copy_cannot_be_changed),
        SCRATCH_TEST(another_program_or_version_is_refused_by_name),
        SCRATCH_TEST(a_server_that_is_missing_silent_or_dead_gives_an_error),
        SCRATCH_TEST(a_client_cannot_block_the_server_through_its_descriptors),
        SCRATCH_TEST(a_client_cannot_resize_the_memory),
        SCRATCH_TEST(a_flood_of_descriptors_stays_outside),
        SCRATCH_TEST(lies_in_the_ring_are_errors),
        SCRATCH_TEST(a_client_that_stops_reading_fails_a_send_instead_of_blocking_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
