/* The client against a worker that the test plays, one message at a time. */
#include <errno.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "frontend/engine/client.h"
#include "shared/ipc/socket.h"
#include "shared/util.h"

enum { N_VOCAB = 100000, N_TOP = 2, TIMEOUT_MS = 30000 };

struct rig {
    int listener;
    struct channel *worker;
    struct client *client;
    struct err err;
};

/* A step for one row's best candidates. */
struct probe {
    struct client_call call;
    struct work_candidate top[N_TOP];
    struct work_request request; /* as the worker got it */
};

static void await_readable(int fd) {
    assert_int_equal(poll(&(struct pollfd){fd, POLLIN, 0}, 1, TIMEOUT_MS), 1);
}

static struct work_request take_request(struct rig *rig) {
    struct work_request request;
    struct err err;
    int count;
    while ((count = channel_receive(rig->worker, &request, sizeof request, NULL, &err)) == 0)
        await_readable(channel_poll_fd(rig->worker));
    assert_int_equal(count, 1);
    return request;
}

static void send_reply(struct rig *rig, struct work_reply reply) {
    struct err err;
    assert_int_equal(channel_send(rig->worker, &reply, sizeof reply, -1, &err), 0);
}

static void *greet(void *context) {
    struct rig *rig = context;
    struct err err;
    await_readable(rig->listener);
    int socket = accept4(rig->listener, NULL, NULL, SOCK_NONBLOCK);
    rig->worker = channel_offer(socket, &work_protocol, &err);
    struct work_model model = {.n_vocab = N_VOCAB, .ctx_size = 64};
    memset(model.device, '\033', sizeof model.device);
    send_reply(rig, (struct work_reply){WORK_DONE, take_request(rig).id, .model = model});
    return NULL;
}

static int set_up(void **state) {
    struct rig *rig = *state = xcalloc(1, sizeof *rig);
    char *address = xasprintf("@ntx-test-client-%d", getpid());
    rig->listener = socket_listen(address, &rig->err);
    pthread_t greeter;
    assert_int_equal(pthread_create(&greeter, NULL, greet, rig), 0);
    rig->client = client_connect(address, &rig->err);
    pthread_join(greeter, NULL);
    close(rig->listener);
    free(address);
    return rig->client ? 0 : -1;
}

static int tear_down(void **state) {
    struct rig *rig = *state;
    client_free(rig->client);
    if (rig->worker) channel_close(rig->worker);
    free(rig);
    return 0;
}

static void submit(struct rig *rig, struct probe *probe) {
    struct client_step step = {
        .rows = &(int32_t){0}, .n_rows = 1, .n_top = N_TOP, .top = probe->top};
    assert_int_equal(client_submit_step(rig->client, &probe->call, &step, &rig->err), 0);
    probe->request = take_request(rig);
}

static void answer(struct rig *rig, const struct probe *probe, struct work_candidate first,
                   struct work_candidate second) {
    struct work_top *top =
        (struct work_top *)((char *)channel_arena(rig->worker) + probe->request.step.logits_at);
    top->best[0] = first;
    top->best[1] = second;
    send_reply(rig, (struct work_reply){.kind = WORK_DONE, .id = probe->request.id});
}

static void answer_well(struct rig *rig, const struct probe *probe, int32_t token) {
    answer(rig, probe, (struct work_candidate){token, 1}, (struct work_candidate){0, 0});
}

static void expect_failure(struct rig *rig, struct client_call *call, int code) {
    assert_int_equal(client_wait(rig->client, call, &rig->err), -1);
    assert_int_equal(rig->err.code, code);
}

static void calls_finish_in_any_order_with_their_own_results(void **state) {
    struct rig *rig = *state;
    struct probe probes[WORK_MAX_IN_FLIGHT] = {0};
    for (int i = 0; i < WORK_MAX_IN_FLIGHT; i++) submit(rig, &probes[i]);
    assert_int_equal(client_await(rig->client, NULL, &rig->err), -1);
    assert_int_equal(rig->err.code, EAGAIN);

    for (int i = WORK_MAX_IN_FLIGHT - 1; i >= 0; i--) answer_well(rig, &probes[i], i);
    assert_int_equal(client_dispatch(rig->client, &rig->err), 0);
    for (int i = 0; i < WORK_MAX_IN_FLIGHT; i++) {
        assert_true(probes[i].call.is_done);
        assert_int_equal(probes[i].top[0].token, i);
    }
}

static void the_most_rows_fit_the_arena_and_no_more(void **state) {
    struct rig *rig = *state;
    int32_t rows[WORK_ARENA_BYTES / sizeof(float) / N_VOCAB + 1] = {0};
    struct client_call call = {0}, other = {0};
    struct client_step step = {.rows = rows, .n_rows = client_max_rows(rig->client, 0, 0)};
    assert_int_equal(client_submit_step(rig->client, &call, &step, &rig->err), 0);
    assert_int_equal(client_submit_step(rig->client, &other, &step, &rig->err), -1);
    assert_int_equal(rig->err.code, EAGAIN);
    step.n_rows++;
    assert_int_equal(client_submit_step(rig->client, &other, &step, &rig->err), -1);
    assert_int_equal(rig->err.code, E2BIG);
}

static void an_abandoned_call_keeps_its_range_but_gets_no_result(void **state) {
    struct rig *rig = *state;
    struct probe abandoned = {0}, next = {0};
    submit(rig, &abandoned);
    client_abandon(rig->client, &abandoned.call);
    struct work_request cancel = take_request(rig);
    assert_int_equal(cancel.kind, WORK_CANCEL);
    assert_int_equal(cancel.cancel.id, abandoned.request.id);
    send_reply(rig, (struct work_reply){.kind = WORK_DONE, .id = cancel.id});

    submit(rig, &next);
    answer_well(rig, &next, 7);
    answer_well(rig, &abandoned, 8);
    assert_int_equal(client_wait(rig->client, &next.call, &rig->err), 0);
    assert_int_equal(next.top[0].token, 7);
    assert_int_equal(abandoned.top[0].token, 0);
}

static void a_dead_worker_fails_every_call_now_and_later(void **state) {
    struct rig *rig = *state;
    struct probe probes[2] = {0};
    submit(rig, &probes[0]);
    submit(rig, &probes[1]);
    channel_close(rig->worker);
    rig->worker = NULL;
    expect_failure(rig, &probes[0].call, EPIPE);
    expect_failure(rig, &probes[1].call, EPIPE);
    assert_int_equal(client_await(rig->client, NULL, &rig->err), -1);
    assert_non_null(strstr(rig->err.text, "ntx-gpuworker"));
}

static void a_nan_costs_the_call_and_a_false_token_the_link(void **state) {
    struct rig *rig = *state;
    struct probe probe = {0};
    submit(rig, &probe);
    answer(rig, &probe, (struct work_candidate){1, NAN}, (struct work_candidate){2, 0});
    expect_failure(rig, &probe.call, EDOM);
    submit(rig, &probe);
    answer_well(rig, &probe, N_VOCAB);
    expect_failure(rig, &probe.call, EPROTO);
    assert_int_equal(client_dispatch(rig->client, &rig->err), -1);
}

static void a_cached_prefix_must_leave_a_token(void **state) {
    struct rig *rig = *state;
    struct client_call call = {0};
    assert_int_equal(client_submit_open(rig->client, &call, (int32_t[]){1, 2}, 2,
                                        &(struct client_opening){0}, &rig->err),
                     0);
    send_reply(rig, (struct work_reply){WORK_DONE, take_request(rig).id, .opened.n_cached = 2});
    expect_failure(rig, &call, EPROTO);
}

static void a_reply_to_nothing_breaks_the_link(void **state) {
    struct rig *rig = *state;
    struct probe probe = {0};
    submit(rig, &probe);
    send_reply(rig, (struct work_reply){.kind = WORK_DONE, .id = probe.request.id + 1});
    expect_failure(rig, &probe.call, EPROTO);
}

static void a_description_is_not_trusted(void **state) {
    struct rig *rig = *state;
    const struct work_model *model = client_model(rig->client);
    assert_int_equal(strspn(model->device, "?"), sizeof model->device - 1);
    assert_null(client_read_header(rig->client, &rig->err));
    assert_int_equal(rig->err.code, EPROTO);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(calls_finish_in_any_order_with_their_own_results),
        TEST(the_most_rows_fit_the_arena_and_no_more),
        TEST(an_abandoned_call_keeps_its_range_but_gets_no_result),
        TEST(a_dead_worker_fails_every_call_now_and_later),
        TEST(a_nan_costs_the_call_and_a_false_token_the_link),
        TEST(a_cached_prefix_must_leave_a_token),
        TEST(a_reply_to_nothing_breaks_the_link),
        TEST(a_description_is_not_trusted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
