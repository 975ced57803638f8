#include "frontend/server/http/queue.h"

#include <malloc.h>
#include <stdlib.h>

#include "shared/log.h"
#include "shared/util.h"

enum {
    /* Large bodies get half of the pool's four threads, which also bounds their memory. */
    LARGE_BODY_BYTES = 256 << 10,
    MAX_LARGE = 2,
    /* So many requests may hold a grammar before their first token. The others shed theirs. */
    MAX_GRAMMARS = 8,
};

enum stage {
    STAGE_ARRIVED, /* it waits for its turn on the pool */
    /* With several models it is read once for the name alone, waits for that model as text, which
     * takes far less memory than its values, and then arrives again. */
    STAGE_NAMING,
    STAGE_LEASING,
    STAGE_READING,
    STAGE_SHED, /* it waits to have its grammar again */
    STAGE_RESTORING,
    STAGE_ANSWERING,
    STAGE_WRITING,
    STAGE_FREEING, /* a million JSON values take tens of milliseconds */
};

struct queued_request {
    struct request_queue *queue;
    TAILQ_ENTRY(queued_request) link;
    enum stage stage;
    uint32_t n_choices;         /* its share of queue->n_choices */
    bool is_large, has_grammar; /* it counts in n_large, or in n_grammars */
    bool had_large_body;
    struct exchange *exchange; /* NULL once it is answered or its client has left */
    atomic_bool is_gone;
    struct model *model; /* or NULL, until the lease has it */
    struct lease lease;

    /* While it is on the thread pool, that owns these. */
    uv_work_t work;
    enum api_route route;
    uint64_t salt;
    char *model_name;   /* or NULL */
    struct buffer body; /* the request's, and later the response's */
    struct api_request *request;
    struct api_answer *answer;
    bool has_failed;
    struct api_error error;
};

static void advance(struct request_queue *queue);
static void queue_work(struct queued_request *q, enum stage stage);

static int take_room(struct queued_request *q, uint32_t n_choices) {
    uint32_t n_others = q->queue->n_choices - q->n_choices;
    if (n_others + n_choices > QUEUE_MAX_CHOICES)
        return api_fail(&q->error, HTTP_TOO_MANY_REQUESTS, "queue_full", NULL,
                        "%u choices are running or waiting, and the limit is %d; try again later",
                        n_others, QUEUE_MAX_CHOICES);
    q->queue->n_choices = n_others + n_choices;
    q->n_choices = n_choices;
    return 0;
}

static void set_stage(struct queued_request *q, enum stage stage) {
    if (q->stage == STAGE_SHED) q->queue->n_shed_choices -= q->n_choices;
    if (stage == STAGE_SHED) q->queue->n_shed_choices += q->n_choices;
    q->stage = stage;
}

static void count(uint32_t *total, bool *is_counted, bool counts) {
    *total = *total - *is_counted + counts;
    *is_counted = counts;
}

static void release(struct queued_request *q) {
    struct request_queue *queue = q->queue;
    if (q->answer && queue->unloader) unloader_release(queue->unloader);
    set_stage(q, STAGE_ARRIVED);
    count(&queue->n_grammars, &q->has_grammar, false);
    queue->n_choices -= q->n_choices;
    api_answer_free(q->answer);
    buffer_fini(&q->body);
    free(q->model_name);
    if (q->request && q->had_large_body) {
        *q = (struct queued_request){
            .queue = queue, .link = q->link, .request = q->request, .lease = q->lease};
        queue_work(q, STAGE_FREEING);
    } else {
        TAILQ_REMOVE(&queue->list, q, link);
        api_request_free(q->request);
        registry_release(queue->registry, &q->lease);
        free(q);
    }
    advance(queue);
}

static bool is_on_pool(const struct queued_request *q) {
    return q->stage == STAGE_NAMING || q->stage == STAGE_READING || q->stage == STAGE_RESTORING ||
           q->stage == STAGE_WRITING;
}

static bool is_streaming(const struct queued_request *q) {
    return q->answer && api_request_is_streamed(q->request);
}

/* On the thread pool */

static void work(uv_work_t *handle) {
    struct queued_request *q = handle->data;
    if (q->stage == STAGE_FREEING) {
        api_request_free(q->request);
        q->request = NULL;
    } else if (q->stage == STAGE_WRITING) {
        api_answer_write(q->answer, &q->body);
    } else if (q->stage == STAGE_RESTORING) {
        q->has_failed = api_request_restore(q->request, &q->error) < 0;
    } else if (q->stage == STAGE_NAMING) {
        json_t *body = api_parse(buffer_span(&q->body), &q->error);
        q->has_failed = !body || api_read_model(body, &q->model_name, &q->error) < 0;
        json_decref(body);
    } else {
        json_t *body = api_parse(buffer_span(&q->body), &q->error);
        buffer_fini(&q->body);
        struct api_caller caller = {q->salt, &q->is_gone};
        if (body && !q->is_gone)
            q->request = api_request_new(q->model, q->route, body, &caller, &q->error);
        q->has_failed = !q->request;
        json_decref(body);
        /* Its template may have taken hundreds of MiB, which this thread's heap would keep. */
        if (q->had_large_body) malloc_trim(0);
    }
}

static void after_work(uv_work_t *handle, int status);

static void queue_work(struct queued_request *q, enum stage stage) {
    set_stage(q, stage);
    q->work.data = q;
    uv_queue_work(q->queue->loop, &q->work, work, after_work);
}

/* Gives the room that there is to those that have waited longest. */
static void advance(struct request_queue *queue) {
    for (struct queued_request *q = TAILQ_FIRST(&queue->list); q; q = TAILQ_NEXT(q, link)) {
        if (q->stage == STAGE_ARRIVED && (!q->had_large_body || queue->n_large < MAX_LARGE)) {
            count(&queue->n_large, &q->is_large, q->had_large_body);
            queue_work(q, q->model ? STAGE_READING : STAGE_NAMING);
        } else if (q->stage == STAGE_SHED && queue->n_grammars < MAX_GRAMMARS) {
            count(&queue->n_grammars, &q->has_grammar, true);
            queue_work(q, STAGE_RESTORING);
        }
    }
}

/* The answer's callbacks */

static void on_event(void *context, const char *name, struct span data) {
    struct queued_request *q = context;
    if (!exchange_send_event(q->exchange, name, data)) api_answer_set_paused(q->answer, true);
}

static void on_first_token(void *context) {
    struct queued_request *q = context;
    if (!q->has_grammar) return;
    count(&q->queue->n_grammars, &q->has_grammar, false);
    advance(q->queue);
}

static void forget_client(struct queued_request *q) {
    q->exchange = NULL;
    q->is_gone = true;
    if (is_on_pool(q))
        uv_cancel((uv_req_t *)&q->work); /* after_work runs either way */
    else
        release(q);
}

static void respond(struct queued_request *q) {
    exchange_respond_json_text(q->exchange, &q->body);
    release(q);
}

static void on_end(void *context, const struct api_error *failure) {
    struct queued_request *q = context;
    if (failure) {
        log_debug("a request failed: %s", failure->err.text);
        exchange_fail(q->exchange, failure);
        forget_client(q);
        return;
    }
    exchange_set_note(q->exchange, api_answer_summary(q->answer));
    if (is_streaming(q)) {
        exchange_end_stream(q->exchange);
        release(q);
    } else if (api_answer_is_large(q->answer)) {
        queue_work(q, STAGE_WRITING);
    } else {
        api_answer_write(q->answer, &q->body);
        respond(q);
    }
}

/* The exchange's callbacks */

static void on_gone(void *context) {
    forget_client(context);
}

static void on_drained(void *context) {
    struct queued_request *q = context;
    api_answer_set_paused(q->answer, false);
}

static bool on_silence(void *context) {
    struct queued_request *q = context;
    return api_answer_ping(q->answer);
}

/* From stage to stage */

static void fail(struct queued_request *q, const struct api_error *failure) {
    if (is_streaming(q))
        api_answer_fail(q->answer, failure);
    else
        on_end(q, failure);
}

static void on_leased(struct lease *lease, const struct api_error *failure) {
    struct queued_request *q = CONTAINER_OF(lease, struct queued_request, lease);
    if (failure) {
        fail(q, failure);
        return;
    }
    q->model = lease->entry->instance->model;
    set_stage(q, STAGE_ARRIVED);
    advance(q->queue);
}

static void take_name(struct queued_request *q) {
    set_stage(q, STAGE_LEASING);
    q->lease = (struct lease){LEASE_MODEL, q->model_name, .on_ready = on_leased};
    if (q->has_failed)
        fail(q, &q->error);
    else
        registry_acquire(q->queue->registry, &q->lease);
}

static void start(struct queued_request *q) {
    set_stage(q, STAGE_ANSWERING);
    if (q->has_failed || api_answer_start(q->answer, &q->error) < 0) fail(q, &q->error);
}

static void take_request(struct queued_request *q) {
    struct request_queue *queue = q->queue;
    set_stage(q, STAGE_ANSWERING);
    if (q->has_failed || take_room(q, api_request_n_choices(q->request)) < 0) {
        fail(q, &q->error);
        return;
    }
    if (q->n_choices == 0) {
        api_request_take_result(q->request, &q->body);
        respond(q);
        return;
    }
    struct api_sink sink = {on_event, on_first_token, on_end, q, .has_timings = true};
    q->answer = api_answer_new(q->request, &sink);
    if (queue->unloader) unloader_hold(queue->unloader);
    if (is_streaming(q)) exchange_begin_stream(q->exchange);
    if (api_request_has_grammar(q->request) && queue->n_grammars >= MAX_GRAMMARS) {
        api_request_shed(q->request);
        set_stage(q, STAGE_SHED);
    } else {
        count(&queue->n_grammars, &q->has_grammar, api_request_has_grammar(q->request));
        start(q);
    }
}

static void after_work(uv_work_t *handle, int status) {
    (void)status;
    struct queued_request *q = handle->data;
    struct request_queue *queue = q->queue;
    count(&queue->n_large, &q->is_large, false);
    if (!q->exchange)
        release(q);
    else if (q->stage == STAGE_NAMING)
        take_name(q);
    else if (q->stage == STAGE_READING)
        take_request(q);
    else if (q->stage == STAGE_RESTORING)
        start(q);
    else
        respond(q);
    advance(queue);
}

void queue_init(struct request_queue *queue, uv_loop_t *loop) {
    *queue = (struct request_queue){.loop = loop};
    TAILQ_INIT(&queue->list);
}

void queue_add(struct request_queue *queue, struct exchange *exchange, enum api_route route,
               struct buffer body, uint64_t salt) {
    struct queued_request *q = xcalloc(1, sizeof *q);
    *q = (struct queued_request){.queue = queue,
                                 .exchange = exchange,
                                 .model = queue->model,
                                 .route = route,
                                 .salt = salt,
                                 .body = body};
    const char *name = exchange_query(exchange, "model"); /* for clients that cannot add a field */
    if (name) q->model_name = xstrdup(name);
    q->had_large_body = body.size >= LARGE_BODY_BYTES;
    TAILQ_INSERT_TAIL(&queue->list, q, link);
    if (take_room(q, 1) < 0) {
        fail(q, &q->error);
        return;
    }
    exchange_watch(exchange, &(struct exchange_watcher){on_gone, on_drained, on_silence, q});
    advance(queue);
}

void queue_fail(struct request_queue *queue, const struct api_error *error) {
    for (struct queued_request *q = TAILQ_FIRST(&queue->list), *next; q; q = next) {
        next = TAILQ_NEXT(q, link);
        if (q->exchange) fail(q, error);
    }
}
