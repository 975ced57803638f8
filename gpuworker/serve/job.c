#include "gpuworker/serve/job.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

static int check_range(const char *what, uint32_t at, uint32_t count, size_t each_bytes,
                       struct err *err) {
    if (at % 8 == 0 && at <= WORK_ARENA_BYTES && count <= (WORK_ARENA_BYTES - at) / each_bytes)
        return 0;
    return err_set(err, EINVAL, "the request's %s are misaligned or outside the arena", what);
}

static void *copy_out(const uint8_t *arena, const char *what, uint32_t at, uint32_t count,
                      size_t each_bytes, struct err *err) {
    if (check_range(what, at, count, each_bytes, err) < 0) return NULL;
    return memcpy(xcalloc(count, each_bytes), arena + at, count * each_bytes);
}

size_t job_row_bytes(const struct work_step *step, uint32_t n_vocab) {
    return step->n_top ? sizeof(struct work_top) + step->n_top * sizeof(struct work_candidate)
                       : n_vocab * sizeof(float);
}

static int copy_step(struct job *job, uint8_t *arena, uint32_t n_vocab, struct err *err) {
    const struct work_step *step = &job->request.step;
    if (check_range("logits", step->logits_at, step->n_rows, job_row_bytes(step, n_vocab), err) < 0)
        return -1;
    job->logits = arena + step->logits_at;
    job->nodes = copy_out(arena, "nodes", step->nodes_at, step->n_nodes, sizeof *job->nodes, err);
    if (!job->nodes) return -1;
    job->rows = copy_out(arena, "rows", step->rows_at, step->n_rows, sizeof *job->rows, err);
    return job->rows ? 0 : -1;
}

static int copy_tokens(struct job *job, const uint8_t *arena, struct err *err) {
    job->tokens = copy_out(arena, "tokens", job->request.open.tokens_at, job->request.open.n_tokens,
                           sizeof *job->tokens, err);
    if (!job->tokens) return -1;
    if (job->request.open.n_marks > WORK_MAX_MARKS)
        return err_set(err, ERANGE, "%u marks are above the limit of %d", job->request.open.n_marks,
                       WORK_MAX_MARKS);
    job->marks = copy_out(arena, "marks", job->request.open.marks_at, job->request.open.n_marks,
                          sizeof *job->marks, err);
    return job->marks ? 0 : -1;
}

struct job *job_new(const struct work_request *request, struct cache_owner owner, uint8_t *arena,
                    uint32_t n_vocab, struct err *err) {
    struct job *job = xcalloc(1, sizeof *job);
    job->owner = owner;
    job->request = *request;
    job->arrived_ns = now_ns();
    job->reply.kind = WORK_DONE;
    job->reply.id = request->id;
    if ((request->kind == WORK_STEP && copy_step(job, arena, n_vocab, err) < 0) ||
        (request->kind == WORK_OPEN && copy_tokens(job, arena, err) < 0)) {
        job_free(job);
        return NULL;
    }
    return job;
}

void job_free(struct job *job) {
    free(job->tokens);
    free(job->marks);
    free(job->rows);
    free(job->nodes);
    free(job);
}

void job_fail(struct job *job, const struct err *err) {
    job->reply.kind = WORK_FAILED;
    /* Only the text: the rest of `err` may hold whatever was on the stack. */
    err_adopt(&job->reply.err, err);
}

void job_push(struct job_list *list, struct job *job) {
    job->next = NULL;
    *(list->first ? &list->last->next : &list->first) = job;
    list->last = job;
}

struct job *job_pop(struct job_list *list) {
    struct job *job = list->first;
    if (job) list->first = job->next;
    return job;
}

void job_remove(struct job_list *list, const struct job *job) {
    struct job_list all = job_take_all(list);
    for (struct job *each; (each = job_pop(&all));)
        if (each != job) job_push(list, each);
}

struct job_list job_take_all(struct job_list *list) {
    struct job_list all = *list;
    list->first = NULL;
    return all;
}
