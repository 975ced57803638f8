#include "frontend/engine/client.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "shared/ipc/channel.h"
#include "shared/util.h"

enum {
    CANCEL_ID = 0,    /* nobody waits for the answer to a cancel, so they all share one id */
    ARENA_ALIGN = 64, /* no two arrays share a cache line */
    DESCRIBE_TIMEOUT_MS = 30000,
    DISPATCH_SLICE_NS = 5000000,
};

/* A request in flight. It outlives an abandoned call: the worker still owns its arena range. */
struct flight {
    struct work_request request; /* kind 0 marks a free entry */
    struct client_call *call;    /* NULL once abandoned */
    struct client_step step;     /* where the outputs go */
    uint32_t arena_at, arena_end;
    bool is_cancelled;
};

struct client {
    struct channel *channel;
    int poller, timer; /* an epoll of the channel and this timerfd */
    char *arena;
    struct work_model model;
    void (*on_model)(void *context, const struct work_model *model);
    void *model_context;
    int header_fd;
    int received_fd;    /* the latest that came with a reply, until it is taken */
    struct err failure; /* code 0 while the link is good */
    int (*wait)(void *context, struct err *err);
    void *wait_context;
    uint64_t alarm_ns, timer_ns; /* when each is due, or 0; the timer is never the later */
    void (*ring)(void *context);
    void *ring_context;
    uint32_t last_id;
    struct flight flights[WORK_MAX_IN_FLIGHT];
};

/* Submitting */

/* First fit. Calls are few and short-lived, so the flights serve as the list of used ranges. */
static bool place_in_arena(struct client *client, uint64_t size, uint32_t *at) {
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (int i = 0; i < WORK_MAX_IN_FLIGHT; i++) {
            struct flight *other = &client->flights[i];
            if (!other->request.kind || other->arena_end <= *at || other->arena_at >= *at + size)
                continue;
            *at = other->arena_end;
            has_moved = true;
        }
    }
    return *at + size <= WORK_ARENA_BYTES;
}

/* A free flight with `size` bytes of the arena, which stays free until it is launched. */
static struct flight *reserve(struct client *client, uint64_t size, struct err *err) {
    if (client->failure.code) {
        *err = client->failure;
        return NULL;
    }
    if (size > WORK_ARENA_BYTES) {
        err_format(err, E2BIG, "a request of %s exceeds the limit of %s", format_size(size).text,
                   format_size(WORK_ARENA_BYTES).text);
        return NULL;
    }
    uint32_t at = 0;
    size = round_up(size, ARENA_ALIGN);
    if (size == 0 || place_in_arena(client, size, &at)) {
        for (int i = 0; i < WORK_MAX_IN_FLIGHT; i++) {
            struct flight *flight = &client->flights[i];
            if (flight->request.kind) continue;
            *flight = (struct flight){.arena_at = at, .arena_end = at + (uint32_t)size};
            return flight;
        }
    }
    err_format(err, EAGAIN, "too much is being asked of ntx-gpuworker at once");
    return NULL;
}

static int launch(struct client *client, struct flight *flight, struct client_call *call,
                  struct work_request request, struct err *err) {
    if (++client->last_id == CANCEL_ID) client->last_id++;
    request.id = client->last_id;
    if (channel_send(client->channel, &request, sizeof request, -1, err) < 0) return -1;
    flight->request = request;
    flight->call = call;
    call->is_done = false;
    return 0;
}

int client_submit(struct client *client, struct client_call *call, struct work_request request,
                  struct err *err) {
    struct flight *flight = reserve(client, 0, err);
    return flight ? launch(client, flight, call, request, err) : -1;
}

/* Copies an input into the arena at `*at`, moves that past it, and returns where it lies. */
static uint32_t put_input(struct client *client, uint32_t *at, const void *input, size_t size) {
    uint32_t start = *at;
    if (size) memcpy(client->arena + start, input, size);
    *at += (uint32_t)round_up(size, ARENA_ALIGN);
    return start;
}

int client_submit_open(struct client *client, struct client_call *call, const int32_t *tokens,
                       uint32_t n_tokens, const struct client_opening *opening, struct err *err) {
    size_t tokens_bytes = n_tokens * sizeof *tokens;
    size_t marks_bytes = opening->n_marks * sizeof *opening->marks;
    struct flight *flight = reserve(client, round_up(tokens_bytes, ARENA_ALIGN) + marks_bytes, err);
    if (!flight) return -1;
    uint32_t at = flight->arena_at;
    struct work_request request = {WORK_OPEN, .open = {.n_tokens = n_tokens,
                                                       .is_background = opening->is_background,
                                                       .model = opening->model,
                                                       .n_marks = opening->n_marks,
                                                       .salt = opening->salt,
                                                       .ticket = opening->ticket}};
    request.open.tokens_at = put_input(client, &at, tokens, tokens_bytes);
    request.open.marks_at = put_input(client, &at, opening->marks, marks_bytes);
    return launch(client, flight, call, request, err);
}

static size_t row_bytes(const struct client *client, uint32_t n_top) {
    if (n_top == 0) return client->model.n_vocab * sizeof(float);
    return sizeof(struct work_top) + n_top * sizeof(struct work_candidate);
}

uint32_t client_max_rows(const struct client *client, uint32_t n_nodes, uint32_t n_top) {
    uint64_t padding = 2 * (uint64_t)ARENA_ALIGN;
    uint64_t room = sub_or_zero(WORK_ARENA_BYTES - padding, n_nodes * sizeof(struct work_node));
    return (uint32_t)(room / (sizeof(int32_t) + row_bytes(client, n_top)));
}

int client_submit_step(struct client *client, struct client_call *call,
                       const struct client_step *step, struct err *err) {
    size_t nodes_bytes = step->n_nodes * sizeof *step->nodes;
    size_t rows_bytes = step->n_rows * sizeof *step->rows;
    uint64_t size = round_up(nodes_bytes, ARENA_ALIGN) + round_up(rows_bytes, ARENA_ALIGN) +
                    step->n_rows * row_bytes(client, step->n_top);
    struct flight *flight = reserve(client, size, err);
    if (!flight) return -1;
    flight->step = *step;

    struct work_step wire = {
        .sequence = step->sequence,
        .commit = step->commit,
        .n_nodes = step->n_nodes,
        .n_guesses = step->n_guesses,
        .n_keep = step->n_keep,
        .is_for_mtp = step->is_for_mtp,
        .n_rows = step->n_rows,
        .n_top = step->n_top,
        .want_log_sum = step->n_top && step->log_sums,
    };
    uint32_t at = flight->arena_at;
    wire.nodes_at = put_input(client, &at, step->nodes, nodes_bytes);
    wire.rows_at = put_input(client, &at, step->rows, rows_bytes);
    wire.logits_at = at;
    struct work_request request = {.kind = WORK_STEP, .step = wire};
    return launch(client, flight, call, request, err);
}

void client_chain(struct work_node *nodes, const int32_t *tokens, uint32_t n_tokens) {
    for (uint32_t i = 0; i < n_tokens; i++)
        nodes[i] = (struct work_node){tokens[i], i == 0 ? WORK_ROOT : (int32_t)i - 1};
}

void client_cancel(struct client *client, struct client_call *call) {
    for (int i = 0; i < WORK_MAX_IN_FLIGHT; i++) {
        struct flight *flight = &client->flights[i];
        if (!flight->request.kind || flight->call != call || flight->is_cancelled) continue;
        struct work_request request = {WORK_CANCEL, CANCEL_ID, .cancel.id = flight->request.id};
        struct err ignored; /* the call then ends by itself, or with the link */
        flight->is_cancelled =
            channel_send(client->channel, &request, sizeof request, -1, &ignored) == 0;
    }
}

void client_abandon(struct client *client, struct client_call *call) {
    client_cancel(client, call);
    for (int i = 0; i < WORK_MAX_IN_FLIGHT; i++) {
        struct flight *flight = &client->flights[i];
        if (flight->call == call) flight->call = NULL;
    }
}

/* The alarm */

/* Makes client_poll_fd readable from `time_ns` on, or with 0, no longer. */
static void set_timer(struct client *client, uint64_t time_ns) {
    struct itimerspec when = {
        .it_value = {(time_t)(time_ns / 1000000000), (long)(time_ns % 1000000000)}};
    timerfd_settime(client->timer, TFD_TIMER_ABSTIME, &when, NULL);
    client->timer_ns = time_ns;
}

void client_set_alarm(struct client *client, uint64_t time_ns, void (*ring)(void *context),
                      void *context) {
    client->ring = ring;
    client->ring_context = context;
    if (!client->alarm_ns || time_ns < client->alarm_ns) client->alarm_ns = time_ns;
    if (!client->timer_ns || time_ns < client->timer_ns) set_timer(client, time_ns);
}

void client_clear_alarm(struct client *client) {
    client->alarm_ns = 0;
    client->ring = NULL;
}

static void check_alarm(struct client *client) {
    if (client->alarm_ns && now_ns() >= client->alarm_ns) {
        client->alarm_ns = 0;
        client->ring(client->ring_context);
    }
    if (client->timer_ns != client->alarm_ns) set_timer(client, client->alarm_ns);
}

/* Taking replies */

static int broken(struct err *err, const char *what) {
    return err_set(err, EPROTO, "ntx-gpuworker broke the protocol: it sent %s", what);
}

static int not_finite(struct err *err) {
    return err_set(err, EDOM, "the model gave logits that are not finite: its file may be damaged");
}

static void make_printable(char *text, size_t size) {
    text[size - 1] = '\0';
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || *text == 0x7f) *text = '?';
}

static int take_model(struct client *client, struct work_model *model, struct err *err) {
    /* Callers size their buffers by the vocabulary, so it may never change. */
    bool has_changed = client->model.n_vocab && model->n_vocab != client->model.n_vocab;
    if (has_changed || model->n_vocab < 1 || model->n_vocab > WORK_MAX_VOCAB ||
        model->ctx_size < 1 || model->ctx_size > WORK_MAX_CTX ||
        model->header_bytes > GGUF_MAX_HEADER_BYTES || model->routing >= WORK_N_ROUTINGS ||
        model->n_choices > model->n_experts || (model->n_experts && !model->n_choices))
        return broken(err, "an impossible model");
    make_printable(model->backend, sizeof model->backend);
    make_printable(model->device, sizeof model->device);
    make_printable(model->io_method, sizeof model->io_method);
    make_printable(model->source_name, sizeof model->source_name);
    make_printable(model->draft_name, sizeof model->draft_name);
    client->model = *model;
    if (client->on_model) client->on_model(client->model_context, model);
    return 0;
}

static int take_rows(const struct client *client, const struct client_step *step, const char *from,
                     struct err *err) {
    size_t count = (size_t)step->n_rows * client->model.n_vocab;
    memcpy(step->logits, from, count * sizeof(float));
    bool is_finite = true;
    for (size_t i = 0; i < count; i++) is_finite &= isfinite(step->logits[i]);
    return is_finite ? 0 : not_finite(err);
}

static int take_tops(const struct client *client, const struct client_step *step, const char *from,
                     struct err *err) {
    for (size_t row = 0; row < step->n_rows; row++, from += row_bytes(client, step->n_top)) {
        struct work_candidate *best = step->top + row * step->n_top;
        memcpy(best, from + offsetof(struct work_top, best), step->n_top * sizeof *best);
        for (size_t i = 0; i < step->n_top; i++) {
            if (!isfinite(best[i].logit)) return not_finite(err);
            if ((uint32_t)best[i].token >= client->model.n_vocab)
                return broken(err, "a token outside the vocabulary");
            if (i > 0 && best[i].logit > best[i - 1].logit)
                return broken(err, "candidates out of order");
        }
        if (!step->log_sums) continue;
        memcpy(&step->log_sums[row], from + offsetof(struct work_top, log_sum_exp), sizeof(double));
        if (!isfinite(step->log_sums[row])) return not_finite(err);
    }
    return 0;
}

/* Checks a successful reply and copies its bulk data out. */
static int take_result(struct client *client, const struct flight *flight, struct work_reply *reply,
                       struct err *err) {
    const struct work_request *request = &flight->request;
    switch (request->kind) {
    case WORK_DESCRIBE:
    case WORK_AWAIT:
    case WORK_REPLAN: return take_model(client, &reply->model, err);
    case WORK_OPEN:
        if (reply->opened.n_cached <= sub_or_zero(request->open.n_tokens, 1)) return 0;
        return broken(err, "a cached prefix that is too long");
    case WORK_STEP:
        if (!flight->call || request->step.n_rows == 0) return 0;
        const char *from = client->arena + request->step.logits_at;
        return (request->step.n_top ? take_tops : take_rows)(client, &flight->step, from, err);
    default: return 0;
    }
}

static void finish(struct flight *flight, const struct work_reply *reply) {
    struct client_call *call = flight->call;
    *flight = (struct flight){0};
    if (!call) return;
    call->reply = *reply;
    call->is_waiting = false;
    call->is_done = true;
    if (call->on_done) call->on_done(call);
}

static void fail(struct flight *flight, const struct err *why) {
    finish(flight, &(struct work_reply){WORK_FAILED, flight->request.id, .err = *why});
}

static struct flight *find_flight(struct client *client, uint32_t id) {
    for (int i = 0; i < WORK_MAX_IN_FLIGHT; i++) {
        struct flight *flight = &client->flights[i];
        if (flight->request.kind && flight->request.id == id) return flight;
    }
    return NULL;
}

/* Fails only for a fault that costs the whole link. */
static int take_reply(struct client *client, struct work_reply *reply, struct err *err) {
    if (reply->kind == WORK_REPLANNED) return take_model(client, &reply->model, err);
    if (reply->id == CANCEL_ID) return 0;
    struct flight *flight = find_flight(client, reply->id);
    if (!flight) return broken(err, "a reply to no request");
    switch (reply->kind) {
    case WORK_PROGRESS:
        if (flight->call) flight->call->is_waiting = reply->progress.is_waiting;
        if (flight->call && flight->call->progress.report && reply->progress.total) {
            uint64_t total = reply->progress.total, done = min_u64(reply->progress.done, total);
            flight->call->progress.report(flight->call->progress.context, done, total);
        }
        return 0;
    case WORK_FAILED:
        err_adopt(err, &reply->err);
        fail(flight, err);
        return 0;
    case WORK_DONE:
        if (take_result(client, flight, reply, err) == 0)
            finish(flight, reply);
        else if (err->code == EPROTO)
            return -1;
        else
            fail(flight, err);
        return 0;
    default: return broken(err, "a reply of an unknown kind");
    }
}

/* Returns 1 if it left some. Callbacks that submit calls could otherwise keep it going for ever,
 * and the event loop from its signals and sockets. */
static int take_replies(struct client *client, struct err *err) {
    for (uint64_t until_ns = now_ns() + DISPATCH_SLICE_NS; now_ns() < until_ns;) {
        struct work_reply reply;
        int fd;
        int got = channel_receive(client->channel, &reply, sizeof reply, &fd, err);
        if (got <= 0) return got;
        if (fd >= 0 && client->received_fd >= 0) close(client->received_fd);
        if (fd >= 0) client->received_fd = fd;
        if (take_reply(client, &reply, err) < 0) return -1;
    }
    return 1;
}

static void lose_worker(struct client *client, const struct err *why) {
    client->failure = *why;
    if (client->ring) client->alarm_ns = now_ns();
    epoll_ctl(client->poller, EPOLL_CTL_DEL, channel_poll_fd(client->channel), NULL);
    for (int i = 0; i < WORK_MAX_IN_FLIGHT; i++) {
        struct flight *flight = &client->flights[i];
        if (flight->request.kind) fail(flight, &client->failure);
    }
}

int client_dispatch(struct client *client, struct err *err) {
    int status = client->failure.code ? 0 : take_replies(client, err);
    if (status < 0) lose_worker(client, err);
    check_alarm(client);
    if (status > 0) set_timer(client, now_ns());
    if (!client->failure.code) return 0;
    *err = client->failure;
    return -1;
}

const struct err *client_failure(const struct client *client) {
    return client->failure.code ? &client->failure : NULL;
}

int client_poll_fd(const struct client *client) {
    return client->poller;
}

/* Waiting */

static int wait_on_channel(void *context, struct err *err) {
    struct client *client = context;
    if (client->failure.code) return client_dispatch(client, err);
    /* Only the first answer is sure to be prompt; a pass may take any time. */
    int timeout_ms = client->model.n_vocab ? -1 : DESCRIBE_TIMEOUT_MS;
    int n_ready = poll(&(struct pollfd){client_poll_fd(client), POLLIN, 0}, 1, timeout_ms);
    if (n_ready < 0 && errno != EINTR) return err_sys(err, "cannot wait for ntx-gpuworker");
    if (n_ready == 0) return err_set(err, ETIMEDOUT, "ntx-gpuworker does not answer");
    return client_dispatch(client, err);
}

void client_set_waiter(struct client *client, int (*wait)(void *context, struct err *err),
                       void *context) {
    client->wait = wait;
    client->wait_context = context;
}

int client_wait_once(struct client *client, struct err *err) {
    return client->wait(client->wait_context, err);
}

int client_wait(struct client *client, struct client_call *call, struct err *err) {
    while (!call->is_done) {
        if (client_wait_once(client, err) < 0 && !call->is_done) {
            client_abandon(client, call);
            return -1;
        }
    }
    if (call->reply.kind == WORK_DONE) return 0;
    *err = call->reply.err;
    return -1;
}

static struct client_call call_with(const struct client_progress *progress) {
    return (struct client_call){.progress = progress ? *progress : (struct client_progress){0}};
}

static int ask(struct client *client, struct client_call *call, struct work_request request,
               struct err *err) {
    return client_submit(client, call, request, err) < 0 ? -1 : client_wait(client, call, err);
}

int client_take_fd(struct client *client) {
    int fd = client->received_fd;
    client->received_fd = -1;
    return fd;
}

int client_fetch_fd(struct client *client, struct work_request request, int *fd, struct err *err) {
    struct client_call call = {0};
    if (ask(client, &call, request, err) < 0) return -1;
    *fd = client_take_fd(client);
    return 0;
}

int client_await(struct client *client, const struct client_progress *progress, struct err *err) {
    struct client_call call = call_with(progress);
    return ask(client, &call, (struct work_request){.kind = WORK_AWAIT}, err);
}

int client_open(struct client *client, const int32_t *tokens, uint32_t n_tokens, uint32_t *sequence,
                uint32_t *n_cached, struct err *err) {
    struct client_call call = {0};
    if (client_submit_open(client, &call, tokens, n_tokens, &(struct client_opening){0}, err) < 0 ||
        client_wait(client, &call, err) < 0)
        return -1;
    *sequence = call.reply.opened.sequence;
    *n_cached = call.reply.opened.n_cached;
    return 0;
}

int client_close(struct client *client, uint32_t sequence, struct err *err) {
    struct client_call call = {0};
    return ask(client, &call, (struct work_request){WORK_CLOSE, .close.sequence = sequence}, err);
}

int client_step(struct client *client, const struct client_step *step,
                const struct client_progress *progress, struct err *err) {
    struct client_call call = call_with(progress);
    return client_submit_step(client, &call, step, err) < 0 ? -1 : client_wait(client, &call, err);
}

int client_stats(struct client *client, struct work_stats *stats, struct err *err) {
    struct client_call call = {0};
    if (ask(client, &call, (struct work_request){.kind = WORK_STATS}, err) < 0) return -1;
    *stats = call.reply.stats;
    return 0;
}

int client_replan(struct client *client, uint64_t vram_bytes, uint64_t ram_bytes,
                  const struct client_progress *progress, struct err *err) {
    struct client_call call = call_with(progress);
    struct work_request request = {WORK_REPLAN, .replan = {vram_bytes, ram_bytes}};
    return ask(client, &call, request, err);
}

int client_measure(struct client *client, struct work_ceilings *ceilings, struct err *err) {
    struct client_call call = {0};
    if (ask(client, &call, (struct work_request){.kind = WORK_MEASURE}, err) < 0) return -1;
    *ceilings = call.reply.ceilings;
    return 0;
}

/* The connection */

static int watch(const struct client *client, int fd) {
    return epoll_ctl(client->poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
}

static int open_poller(struct client *client, struct err *err) {
    client->poller = epoll_create1(EPOLL_CLOEXEC);
    if (client->poller >= 0) client->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    if (client->timer < 0 || watch(client, client->timer) < 0 ||
        watch(client, channel_poll_fd(client->channel)) < 0)
        return err_sys(err, "cannot watch the link to ntx-gpuworker");
    return 0;
}

struct client *client_connect(const char *address, struct err *err) {
    struct client *client = xcalloc(1, sizeof *client);
    client->header_fd = client->received_fd = client->poller = client->timer = -1;
    client_set_waiter(client, wait_on_channel, client);
    client->channel = channel_connect(address, &work_protocol, err);
    if (!client->channel || open_poller(client, err) < 0) goto fail;
    client->arena = channel_arena(client->channel);
    struct work_request describe = {.kind = WORK_DESCRIBE};
    if (client_fetch_fd(client, describe, &client->header_fd, err) < 0) goto fail;
    return client;
fail:
    client_free(client);
    return NULL;
}

void client_free(struct client *client) {
    if (!client) return;
    if (client->header_fd >= 0) close(client->header_fd);
    if (client->received_fd >= 0) close(client->received_fd);
    if (client->timer >= 0) close(client->timer);
    if (client->poller >= 0) close(client->poller);
    if (client->channel) channel_close(client->channel);
    free(client);
}

const struct work_model *client_model(const struct client *client) {
    return &client->model;
}

void client_watch_model(struct client *client,
                        void (*on_model)(void *context, const struct work_model *model),
                        void *context) {
    client->on_model = on_model;
    client->model_context = context;
}

int client_check_routing(const struct client *client, struct err *err) {
    if (client->model.routing == WORK_ROUTING_MODEL) return 0;
    return err_set(err, ENOTSUP,
                   "the worker was started with --routing %s, which spoils the model's output: "
                   "only `ntx bench` can use it",
                   work_routing_name(client->model.routing));
}

struct gguf *client_read_header(const struct client *client, struct err *err) {
    /* Without the seal the worker could cut the file while we read the mapping. */
    int seals = fcntl(client->header_fd, F_GET_SEALS);
    size_t size = client->model.header_bytes;
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(client->header_fd, &file) < 0 ||
        (uint64_t)file.st_size < size) {
        broken(err, "no usable copy of the model's header");
        return NULL;
    }
    void *header = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, client->header_fd, 0);
    if (header == MAP_FAILED) {
        err_format_errno(err, "cannot map the model's header");
        return NULL;
    }
    struct gguf *gguf = gguf_read_header(header, size, err);
    munmap(header, size);
    if (!gguf) err_prefix(err, "%s", client->model.source_name);
    return gguf;
}
