/* ntx_generate and its two siblings, with their parameters and result. */
#include <errno.h>

#include "frontend/engine/turn/turn.h"
#include "frontend/libntx/handle.h"
#include "frontend/text/input.h"
#include "shared/util.h"

/* Members that come later are read only if the caller's struct is large enough to hold them. */
#define FIRST_PARAMS_BYTES (offsetof(struct ntx_params, ignore_eos) + sizeof(int32_t))

struct generate_job {
    struct ntx *ntx;
    const struct ntx_params *params;
    ntx_callback callback;
    void *context;

    struct turn_prompt prompt;
    struct generation_end end;
    struct buffer chunk;
    bool is_token_delivered, is_ended_by_callback;
};

/* Parameters */

static struct ntx_params defaults_of(const struct ntx *ntx) {
    uint32_t max_tokens = ntx->model->defaults.max_tokens;
    return (struct ntx_params){
        .size = sizeof(struct ntx_params),
        .max_tokens = max_tokens == GENERATION_NO_LIMIT ? -1 : (int32_t)max_tokens,
        .seed = ntx->model->defaults.seed,
        .temperature = ntx->model->defaults.sampling.temperature,
        .top_p = ntx->model->defaults.sampling.top_p,
        .min_p = ntx->model->defaults.sampling.min_p,
        .repeat_penalty = ntx->model->defaults.sampling.repeat_penalty,
        .top_k = (int32_t)min_u64(ntx->model->defaults.sampling.top_k, INT32_MAX),
    };
}

static int check_params_size(size_t size, struct err *err) {
    if (size < FIRST_PARAMS_BYTES)
        return handle_refuse(err, "fill the parameters with ntx_default_params and their sizeof");
    if (size > sizeof(struct ntx_params))
        return handle_refuse(err,
                             "the parameters are those of a later libntx than " PACKAGE_VERSION);
    return 0;
}

int ntx_default_params(struct ntx *ntx, struct ntx_params *params, size_t size) {
    struct err *err = &ntx->failure;
    if (handle_check_connected(ntx, err) < 0 || check_params_size(params ? size : 0, err) < 0)
        return handle_finish(ntx, -1);
    struct ntx_params all = defaults_of(ntx);
    all.size = size;
    memcpy(params, &all, size);
    return handle_finish(ntx, 0);
}

/* Only a change is passed on, since the generator then forgets what it has learnt of the drafts. */
static int apply_speculation(struct ntx *ntx, const struct ntx_params *params, struct err *err) {
    int32_t how = params->speculation, n_nodes = params->draft_nodes;
    if (how < NTX_SPECULATE_AUTO || how > NTX_SPECULATE_LOOKUP)
        return handle_refuse(err, "speculation is %d, which is no enum ntx_speculation", how);
    if (n_nodes < 0 || n_nodes == 1 || n_nodes > WORK_MAX_TREE_NODES)
        return handle_refuse(err, "draft_nodes is %d, not 0 or from 2 to %d", n_nodes,
                             WORK_MAX_TREE_NODES);
    if (how == ntx->speculation && n_nodes == ntx->draft_nodes) return 0;
    ntx->speculation = how;
    ntx->draft_nodes = n_nodes;
    struct spec_settings settings = {
        .is_off = how == NTX_SPECULATE_NEVER,
        .lookup = how == NTX_SPECULATE_LOOKUP ? SPEC_LOOKUP_ON : SPEC_LOOKUP_IF_STREAMED,
        .n_nodes = (uint32_t)n_nodes,
    };
    generator_set_speculation(ntx->model->generator, settings);
    return 0;
}

/* The generator checks the rest. */
static int apply_params(const struct generate_job *job, struct turn_params *request,
                        struct err *err) {
    struct ntx_params params = defaults_of(job->ntx);
    if (job->params && check_params_size(job->params->size, err) < 0) return -1;
    if (job->params) memcpy(&params, job->params, job->params->size);
    if (params.top_k < 0) return handle_refuse(err, "top_k is %d; 0 keeps all", params.top_k);
    if (apply_speculation(job->ntx, &params, err) < 0) return -1;

    request->max_tokens = (uint32_t)min_u64((uint64_t)params.max_tokens, GENERATION_NO_LIMIT);
    if (params.stops) {
        request->stops = params.stops;
        for (request->n_stops = 0; params.stops[request->n_stops];) request->n_stops++;
    }
    struct sampler_params *sampling = &request->sampling;
    sampling->temperature = (float)params.temperature;
    sampling->top_k = (uint32_t)params.top_k;
    sampling->top_p = (float)params.top_p;
    sampling->min_p = (float)params.min_p;
    sampling->repeat_penalty = (float)params.repeat_penalty;
    request->seed = params.seed < 0 ? TURN_RANDOM_SEED : params.seed;
    request->ignores_eos = params.ignore_eos;
    return 0;
}

/* Chunks */

static void deliver(struct generate_job *job, int32_t token, struct span text, bool is_reasoning) {
    if (job->is_ended_by_callback || (token == TOKEN_NONE && text.size == 0)) return;
    if (!is_reasoning) buffer_append(&job->ntx->answer, text);
    if (!job->callback) return;
    job->chunk.size = 0;
    buffer_append(&job->chunk, text);
    struct ntx_chunk chunk = {handle_lend(&job->chunk), text.size, token, is_reasoning};
    job->is_ended_by_callback = job->callback(job->context, &chunk) != 0;
}

/* A token goes with the first piece of text that it makes certain, or alone if there is none. */
static bool on_event(void *context, const struct turn_event *event) {
    struct generate_job *job = context;
    if (event->kind == TURN_END) job->end = event->end->generation;
    if (event->kind != TURN_TEXT && event->kind != TURN_REASONING && event->kind != TURN_TOKEN)
        return true;
    int32_t token = event->token && !job->is_token_delivered ? event->token->id : TOKEN_NONE;
    deliver(job, token, event->text, event->kind == TURN_REASONING);
    job->is_token_delivered = event->kind != TURN_TOKEN;
    return !job->is_ended_by_callback && !job->ntx->is_cancelled;
}

/* One generation */

static enum ntx_finish finish_of(const struct generate_job *job, enum generation_reason reason) {
    if (job->is_ended_by_callback) return NTX_FINISH_CALLBACK;
    switch (reason) {
    case GENERATION_STOP: return NTX_FINISH_STOP;
    case GENERATION_LENGTH: return NTX_FINISH_MAX_TOKENS;
    case GENERATION_CONTEXT_FULL: return NTX_FINISH_CONTEXT_FULL;
    default: return NTX_FINISH_NONE;
    }
}

static int run(struct generate_job *job, struct err *err) {
    struct ntx *ntx = job->ntx;
    struct turn_request request = {&job->prompt, .params = ntx->model->defaults,
                                   .on_event = on_event, .context = job};
    if (apply_params(job, &request.params, err) < 0) return -1;
    struct turn *turn = turn_start(ntx->model, &request, err);
    if (!turn) return handle_blame_input(err);

    ntx->is_generating = true;
    int status = turn_wait(turn, err);
    turn_free(turn);
    ntx->is_generating = false;
    struct generation_end end = job->end;
    enum ntx_finish finish = status < 0 ? NTX_FINISH_NONE : finish_of(job, end.reason);
    ntx->result = (struct ntx_result){
        .text = handle_lend(&ntx->answer),
        .size = ntx->answer.size,
        .n_prompt = end.n_prompt,
        .n_cached = end.n_cached,
        .n_generated = end.n_generated,
        .prefill_seconds = (double)end.prefill_ns / 1e9,
        .decode_seconds = (double)end.decode_ns / 1e9,
        .finish = finish,
        .n_decode_passes = end.n_passes,
    };
    return status == 0 && finish == NTX_FINISH_NONE ? handle_cancelled(err) : status;
}

/* The last answer's bytes stay until the first chunk, since the prompt may point to them. */
static int begin(struct ntx *ntx, struct err *err) {
    if (handle_check_connected(ntx, err) < 0) return -1;
    if (ntx->is_generating) return handle_refuse(err, "a callback cannot generate on its handle");
    handle_arm(ntx);
    ntx->answer.size = 0;
    ntx->result = (struct ntx_result){.text = ""};
    struct err lost;                     /* the generation then fails with it */
    client_dispatch(ntx->client, &lost); /* a replan may have changed the context */
    return 0;
}

/* A callback's own calls write ntx->failure, so these three keep theirs apart until the end. */
static int finish_with(struct generate_job *job, int status, struct err *err) {
    if (status == 0) status = run(job, err);
    turn_prompt_fini(&job->prompt);
    buffer_fini(&job->chunk);
    if (status < 0) job->ntx->failure = *err;
    return handle_finish(job->ntx, status);
}

const struct ntx_result *ntx_last_result(const struct ntx *ntx) {
    return &ntx->result;
}

/* From tokens */

int ntx_generate_tokens(struct ntx *ntx, const int32_t *prompt, size_t n_prompt,
                        const struct ntx_params *params, ntx_callback callback, void *context) {
    struct generate_job job = {
        .ntx = ntx, .params = params, .callback = callback, .context = context};
    struct err err;
    int status = begin(ntx, &err);
    if (status == 0) status = handle_check_tokens(ntx, prompt, n_prompt, &err);
    for (size_t i = 0; status == 0 && i < n_prompt; i++) tokens_push(&job.prompt.tokens, prompt[i]);
    return finish_with(&job, status, &err);
}

/* From text */

static int check_text(const char *text, const char *name, struct err *err) {
    if (!text) return handle_refuse(err, "%s is NULL", name);
    if (prompt_check_utf8(text, strlen(text), err) == 0) return 0;
    err_prefix(err, "%s", name);
    return handle_blame_input(err);
}

int ntx_generate(struct ntx *ntx, const char *prompt, const struct ntx_params *params,
                 ntx_callback callback, void *context) {
    struct generate_job job = {
        .ntx = ntx, .params = params, .callback = callback, .context = context};
    struct err err;
    int status = begin(ntx, &err);
    if (status == 0) status = check_text(prompt, "the prompt", &err);
    if (status == 0 && turn_prompt_text(&job.prompt, ntx->model, span_of(prompt), &err) < 0)
        status = handle_blame_input(&err);
    return finish_with(&job, status, &err);
}

/* From messages */

static int add_messages(json_t *list, const struct ntx_message *messages, size_t n_messages,
                        struct err *err) {
    if (!messages && n_messages) return handle_refuse(err, "the messages are NULL");
    for (size_t i = 0; i < n_messages; i++) {
        const char *role = messages[i].role, *content = messages[i].content;
        if (check_text(role, "its role", err) < 0 || check_text(content, "its content", err) < 0)
            return err_wrap(err, "messages[%zu]", i);
        if (json_array_append_new(list, json_pack("{s:s,s:s}", "role", role, "content", content)))
            return err_set(err, ENOMEM, "out of memory for the messages");
    }
    return 0;
}

static int render(struct generate_job *job, const struct ntx_message *messages, size_t n_messages,
                  struct err *err) {
    const struct model *model = job->ntx->model;
    if (!model->template && model->template_fault.code == ENOENT)
        return err_set(err, ENOENT,
                       "the model has no chat template; ntx_generate takes a prompt as it is");
    struct turn_chat chat = {.messages = json_array()};
    int status = add_messages(chat.messages, messages, n_messages, err);
    if (status == 0 && turn_prompt_chat(&job->prompt, model, &chat, NULL, err) < 0)
        status = handle_blame_input(err);
    json_decref(chat.messages);
    return status;
}

int ntx_chat(struct ntx *ntx, const struct ntx_message *messages, size_t n_messages,
             const struct ntx_params *params, ntx_callback callback, void *context) {
    struct generate_job job = {
        .ntx = ntx, .params = params, .callback = callback, .context = context};
    struct err err;
    int status = begin(ntx, &err);
    if (status == 0) status = render(&job, messages, n_messages, &err);
    return finish_with(&job, status, &err);
}
