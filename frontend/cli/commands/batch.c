/* `ntx batch`: a file of requests to a file of records. */
#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "frontend/cli/batch/line.h"
#include "frontend/cli/batch/results.h"
#include "frontend/cli/commands/commands.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/setup.h"
#include "shared/util.h"

/* Generations kept waiting, so that room is taken the moment it is free. */
enum { LOOKAHEAD = 16 };

/* A line that is being answered. */
struct batch_task {
    LIST_ENTRY(batch_task) link;
    struct batch *batch;
    struct api_request *request;
    struct api_answer *answer;
    struct job_line line;
    json_t *custom_id; /* or NULL */
};

struct batch {
    const struct options *options;
    struct session *session;
    struct client *client;
    struct model *model;
    struct input *input;
    struct job job;
    struct results *results;

    LIST_HEAD(, batch_task) tasks;
    bool is_input_spent;
    struct err failure; /* code 0 while the job can go on */
    const struct client_progress *bar;
    uint32_t n_resumed;
    uint64_t start_ns;
};

/* Preparing */

static int check_output(const struct batch *batch, struct err *err) {
    const char *path = batch->options->output.text;
    const struct work_model *model = client_model(batch->client);
    struct stat file;
    bool exists = stat(path, &file) == 0;
    if (strcmp(path, "-") == 0 || (exists && !S_ISREG(file.st_mode)))
        return err_set(err, OUTCOME_USAGE,
                       "-o %s: the output must be a regular file, which is read to resume", path);
    if (exists && input_is_file(batch->input, &file))
        return err_set(err, OUTCOME_USAGE, "-o %s: that is the input", path);
    if (exists && file.st_dev == model->source_device && file.st_ino == model->source_inode)
        return err_set(err, OUTCOME_USAGE, "-o %s: that is the model", path);
    return 0;
}

/* None of this needs the weights, so it overlaps their loading and a refusal comes early. */
static int prepare(struct batch *batch, struct err *err) {
    const struct options *options = batch->options;
    if (!is_given(options->input) || !is_given(options->output))
        return err_set(err, OUTCOME_USAGE, "`batch` needs -i IN.jsonl and -o OUT.jsonl");
    if (job_init(&batch->job, options->shard.text, err) < 0) return -1;
    batch->input = input_open(options->input.text, err);
    if (!batch->input || job_add_input(&batch->job, batch->input, err) < 0) return -1;

    batch->client = session_connect(batch->session, options, err);
    if (!batch->client || check_output(batch, err) < 0) return -1;
    batch->model = setup_model(batch->client, options, err);
    if (!batch->model) return -1;
    /* But which layers are skipped is known only after loading. */
    bool may_skip = is_given(options->skip_threshold) || !is_given(options->worker);
    if (may_skip && session_await(batch->session, err) < 0) return -1;
    if (job_add_model(&batch->job, batch->model, options, err) < 0) return -1;
    enum results_keeping keeping = is_given(options->overwrite)      ? RESULTS_KEEP_NONE
                                   : is_given(options->retry_failed) ? RESULTS_KEEP_ANSWERS
                                                                     : RESULTS_KEEP_ALL;
    batch->results = results_open(options->output.text, &batch->job, batch->input, keeping, err);
    if (!batch->results) return -1;
    batch->n_resumed = results_count(batch->results).n_done;
    return 0;
}

/* Answering */

static void free_task(struct batch_task *task) {
    LIST_REMOVE(task, link);
    api_answer_free(task->answer);
    api_request_free(task->request);
    json_decref(task->custom_id);
    free(task);
}

/* EDOM is a request's own: its biases, its schema or its logits left no token to choose. */
static bool is_engine_at_fault(const struct api_error *failure) {
    return failure->status >= API_SERVER_ERROR && failure->err.code != EDOM;
}

static int record(const struct batch_task *task, json_t *response, const struct api_error *failure,
                  struct err *err) {
    struct results *results = task->batch->results;
    if (!failure) return results_add_response(results, task->line, task->custom_id, response, err);
    if (!is_engine_at_fault(failure))
        return results_add_error(results, task->line, task->custom_id, failure, err);
    return err_set(err, failure->err.code ? failure->err.code : EIO, "%s", failure->err.text);
}

static void show_progress(const struct batch *batch) {
    batch->bar->report(batch->bar->context, results_count(batch->results).n_done,
                       batch->job.n_requests);
}

static void on_end(void *context, const struct api_error *failure) {
    struct batch_task *task = context;
    struct batch *batch = task->batch;
    struct err err;
    json_t *response = failure ? NULL : api_answer_json(task->answer);
    if (record(task, response, failure, &err) < 0 && !batch->failure.code) batch->failure = err;
    json_decref(response);
    show_progress(batch);
    free_task(task);
}

static void start_task(struct batch *batch, const struct input_line *line) {
    struct batch_task *task = xcalloc(1, sizeof *task);
    *task = (struct batch_task){.batch = batch, .line = job_line_of(line)};
    LIST_INSERT_HEAD(&batch->tasks, task, link);
    struct api_error error;
    struct api_sink sink = {.on_end = on_end, .context = task, .is_background = true};
    task->request = line_to_request(batch->model, line, &task->custom_id, &error);
    if (task->request) task->answer = api_answer_new(task->request, &sink);
    if (!task->answer || api_answer_start(task->answer, &error) < 0) on_end(task, &error);
}

static int start_next(struct batch *batch, struct err *err) {
    struct input_line line;
    int status;
    do status = input_next(batch->input, &line, err);
    while (status > 0 &&
           (!job_includes(&batch->job, &line) || results_has(batch->results, line.number)));
    batch->is_input_spent = status == 0;
    if (status > 0) start_task(batch, &line);
    return status < 0 ? -1 : 0;
}

/* One line at a time, so that no run of slow or bad lines keeps the loop from the worker. */
static int take_turn(struct batch *batch, struct err *err) {
    if (batch->is_input_spent || generator_load(batch->model->generator).n_waiting >= LOOKAHEAD)
        return client_wait_once(batch->client, err);
    if (session_signal(batch->session)) return outcome_interrupted(err);
    if (start_next(batch, err) < 0) return -1;
    uv_run(session_loop(batch->session), UV_RUN_NOWAIT);
    return 0;
}

static int answer_all(struct batch *batch, struct err *err) {
    batch->start_ns = now_ns();
    batch->bar = session_begin_progress(batch->session, "answering", PROGRESS_LINES, 0);
    show_progress(batch);
    int status = 0;
    while (status == 0 && !(batch->is_input_spent && LIST_EMPTY(&batch->tasks))) {
        status = take_turn(batch, err);
        if (batch->failure.code) status = err_adopt(err, &batch->failure);
    }
    session_end_progress(batch->session);
    for (struct batch_task *task = LIST_FIRST(&batch->tasks), *next; task; task = next) {
        next = LIST_NEXT(task, link);
        free_task(task);
    }
    return status;
}

static int work(struct batch *batch, struct err *err) {
    uint32_t n_requests = batch->job.n_requests;
    if (batch->n_resumed >= n_requests) return results_begin(batch->results, err);
    if (batch->n_resumed)
        log_note("resuming: %u of %u lines are done", batch->n_resumed, n_requests);
    /* An old output is overwritten only once the model is known to load. */
    if (session_await(batch->session, err) < 0 || results_begin(batch->results, err) < 0) return -1;
    int status = answer_all(batch, err);
    if (status < 0 && err->code == OUTCOME_INTERRUPTED)
        log_note("stopped with %u of %u lines done; the same command%s resumes",
                 results_count(batch->results).n_done, n_requests,
                 is_given(batch->options->overwrite) ? " without --overwrite" : "");
    return status < 0 ? -1 : results_sync(batch->results, err);
}

static int report(const struct batch *batch, struct err *err) {
    struct results_count count = results_count(batch->results);
    uint64_t n_tokens = batch->model->totals.generated_tokens;
    double seconds = (double)(now_ns() - batch->start_ns) / 1e9;
    if (batch->start_ns)
        log_note("did %u lines in %.1f s; generated %ju tokens at %.1f tok/s",
                 count.n_done - batch->n_resumed, seconds, (uintmax_t)n_tokens,
                 (double)n_tokens / seconds);
    else if (count.n_done)
        log_note("nothing to do: all %u lines are done", count.n_done);
    else
        log_note("nothing to do: there are no requests");
    if (count.n_failed)
        return err_set(err, OUTCOME_FAILED_LINES,
                       "%u of %u lines failed; their records in %s say why, and --retry-failed "
                       "does them again",
                       count.n_failed, count.n_done, batch->options->output.text);
    if (!is_given(batch->options->json)) return 0;
    return output_json(json_pack("{s:I,s:I,s:I}", "lines", (json_int_t)count.n_done,
                                 "resumed_lines", (json_int_t)batch->n_resumed, "generated_tokens",
                                 (json_int_t)n_tokens),
                       err);
}

int command_batch(struct session *session, const struct options *options, struct err *err) {
    struct batch batch = {.options = options, .session = session};
    int status = prepare(&batch, err);
    if (status == 0) status = work(&batch, err);
    if (status == 0) status = report(&batch, err);
    results_close(batch.results);
    model_free(batch.model);
    input_close(batch.input);
    return status;
}
