#include "frontend/server/http/completions.h"

#include <stdlib.h>

#include "shared/log.h"
#include "shared/util.h"

struct completion {
    struct completions *all;
    LIST_ENTRY(completion) link;
    uint32_t n_choices;           /* its share of all->n_choices */
    struct exchange *exchange;    /* NULL once it is answered or its client has left */
    struct openai_answer *answer; /* NULL while it is on the thread pool, which then owns these: */

    uv_work_t work;
    enum openai_route route;
    struct buffer body;
    struct openai_request *request; /* or NULL, for this reason: */
    struct openai_error error;
};

static int take_room(struct completion *completion, uint32_t n_choices) {
    struct completions *all = completion->all;
    uint32_t n_others = all->n_choices - completion->n_choices;
    if (n_others + n_choices > COMPLETIONS_MAX_CHOICES)
        return openai_fail(
            &completion->error, HTTP_TOO_MANY_REQUESTS, "queue_full", NULL,
            "%u choices are running or waiting, and the limit is %d; try again later", n_others,
            COMPLETIONS_MAX_CHOICES);
    all->n_choices = n_others + n_choices;
    completion->n_choices = n_choices;
    return 0;
}

static void release(struct completion *completion) {
    struct completions *all = completion->all;
    if (completion->answer) unloader_release(all->unloader);
    all->n_choices -= completion->n_choices;
    LIST_REMOVE(completion, link);
    openai_request_free(completion->request);
    buffer_fini(&completion->body);
    free(completion);
}

static void on_chunk(void *context, json_t *chunk) {
    struct completion *completion = context;
    if (!exchange_send_event(completion->exchange, chunk))
        openai_answer_set_paused(completion->answer, true);
}

static void on_drained(void *context) {
    struct completion *completion = context;
    openai_answer_set_paused(completion->answer, false);
}

static void on_end(void *context, json_t *response, const struct openai_error *failure) {
    struct completion *completion = context;
    if (failure) {
        log_debug("a request failed: %s", failure->err.text);
        exchange_fail(completion->exchange, failure);
    } else if (response) {
        exchange_respond_json(completion->exchange, response);
    } else {
        exchange_end_stream(completion->exchange);
    }
    release(completion);
}

static void on_gone(void *context) {
    struct completion *completion = context;
    completion->exchange = NULL;
    if (completion->answer) {
        openai_answer_abandon(completion->answer);
        release(completion);
    } else {
        uv_cancel((uv_req_t *)&completion->work); /* on_prepared runs either way */
    }
}

static int start_answer(struct completion *completion) {
    struct openai_request *request = completion->request;
    if (!request || take_room(completion, openai_request_n_choices(request)) < 0) return -1;
    bool is_streamed = openai_request_is_streamed(request);
    struct openai_sink sink = {.on_chunk = on_chunk, .on_end = on_end, .context = completion};
    completion->request = NULL;
    completion->answer = openai_answer_start(request, &sink, &completion->error);
    if (!completion->answer) return -1;
    unloader_hold(completion->all->unloader);
    if (is_streamed) exchange_begin_stream(completion->exchange);
    return 0;
}

static void on_prepared(uv_work_t *work, int status) {
    (void)status;
    struct completion *completion = work->data;
    if (!completion->exchange)
        release(completion);
    else if (start_answer(completion) < 0)
        on_end(completion, NULL, &completion->error);
}

/* On the thread pool. */
static void prepare(uv_work_t *work) {
    struct completion *completion = work->data;
    json_t *body = openai_parse(buffer_span(&completion->body), &completion->error);
    buffer_fini(&completion->body);
    if (body)
        completion->request = openai_request_new(completion->all->openai, completion->route, body,
                                                 &completion->error);
    json_decref(body);
}

void completions_add(struct completions *all, struct exchange *exchange, enum openai_route route,
                     struct buffer body) {
    struct completion *completion = xcalloc(1, sizeof *completion);
    *completion =
        (struct completion){.all = all, .exchange = exchange, .route = route, .body = body};
    LIST_INSERT_HEAD(&all->list, completion, link);
    if (take_room(completion, 1) < 0) {
        on_end(completion, NULL, &completion->error);
        return;
    }
    exchange_watch(exchange, &(struct exchange_watcher){on_gone, on_drained, completion});
    completion->work.data = completion;
    uv_queue_work(all->loop, &completion->work, prepare, on_prepared);
}

void completions_fail(struct completions *all, const struct openai_error *error) {
    for (struct completion *each = LIST_FIRST(&all->list), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (!each->exchange) continue;
        exchange_fail(each->exchange, error);
        on_gone(each);
    }
}
