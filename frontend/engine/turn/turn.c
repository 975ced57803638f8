#include "frontend/engine/turn/turn.h"

#include <stdlib.h>
#include <sys/random.h>

#include "frontend/text/reply/reply.h"
#include "shared/util.h"

struct turn {
    struct model *model;
    struct turn_request request;
    struct turn_form free_form;    /* if the request has none */
    struct generation *generation; /* NULL once it has ended */
    struct reply *reply;           /* only in a chat; the generation feeds it */
    struct turn_end end;
    bool is_reasoning;
    bool is_unwanted;
};

static void emit(struct turn *turn, struct turn_event event) {
    turn->is_unwanted |= !turn->request.on_event(turn->request.context, &event);
}

static void emit_text(struct turn *turn, enum turn_event_kind kind, struct span text,
                      const struct generation_token *token) {
    turn->is_reasoning = kind == TURN_REASONING;
    emit(turn, (struct turn_event){kind, text, .token = token});
}

static void emit_delta(struct turn *turn, const struct reply_delta *delta,
                       const struct generation_token *token) {
    switch (delta->kind) {
    case REPLY_REASONING: emit_text(turn, TURN_REASONING, delta->text, token); break;
    case REPLY_CONTENT: emit_text(turn, TURN_TEXT, delta->text, token); break;
    case REPLY_CALL: emit_text(turn, TURN_CALL, span_of(delta->name), token); break;
    case REPLY_ARGUMENTS: emit_text(turn, TURN_ARGUMENTS, delta->text, token); break;
    case REPLY_CALL_BROKEN: emit_text(turn, TURN_CALL_BROKEN, delta->text, token); break;
    case REPLY_CALL_END:
        turn->end.n_calls++;
        emit_text(turn, TURN_CALL_END, span_of(""), token);
        break;
    }
}

static void release_text(struct turn *turn, struct span text,
                         const struct generation_token *token) {
    if (!turn->reply && text.size) emit_text(turn, TURN_TEXT, text, token);
    for (struct reply_delta delta; turn->reply && reply_next(turn->reply, &delta);)
        emit_delta(turn, &delta, token);
}

static void cancel_if_unwanted(struct turn *turn) {
    if (turn->is_unwanted) generation_cancel(turn->generation);
}

static void on_prefill(void *context, uint64_t done, uint64_t total) {
    emit(context, (struct turn_event){TURN_PROGRESS, span_of(""), .done = done, .total = total});
    cancel_if_unwanted(context);
}

static void on_prompt_token(void *context, const struct generation_token *token) {
    emit(context, (struct turn_event){TURN_PROMPT_TOKEN, span_of(""), .token = token});
    cancel_if_unwanted(context);
}

static bool on_token(void *context, const struct generation_token *token) {
    struct turn *turn = context;
    turn->model->totals.generated_tokens++;
    release_text(turn, token->text, token);
    turn->end.n_reasoning += turn->is_reasoning;
    emit(turn, (struct turn_event){TURN_TOKEN, span_of(""), .token = token});
    return !turn->is_unwanted;
}

static void count(struct model_totals *totals, const struct generation_end *end) {
    totals->prompt_tokens += end->n_prompt;
    totals->cached_tokens += end->n_cached;
    totals->queue_ns += end->queue_ns;
    totals->prefill_ns += end->prefill_ns;
    totals->decode_ns += end->decode_ns;
    totals->decode_passes += end->n_passes;
}

static void on_end(void *context, const struct generation_end *outcome) {
    struct turn *turn = context;
    turn->generation = NULL;
    count(&turn->model->totals, outcome);
    release_text(turn, outcome->text, NULL);
    struct turn_end end = turn->end;
    end.generation = *outcome;
    end.generation.text = span_of("");
    /* The turn may be gone after this. */
    turn->request.on_event(turn->request.context,
                           &(struct turn_event){TURN_END, span_of(""), .end = &end});
}

struct turn *turn_start(struct model *model, const struct turn_request *request, struct err *err) {
    const struct turn_prompt *prompt = request->prompt;
    const struct turn_params *params = &request->params;
    struct turn *turn = xcalloc(1, sizeof *turn);
    *turn = (struct turn){.model = model, .request = *request};
    if (!request->form) turn_form_compile(&turn->free_form, model, prompt, err); /* cannot fail */
    const struct turn_form *form = request->form ? request->form : &turn->free_form;
    if (prompt->is_chat) turn->reply = reply_new(form->compiled);
    if (turn->reply && params->limits_reasoning)
        reply_limit_reasoning(turn->reply, params->max_reasoning);
    struct generation_request job = {
        .prompt = prompt->tokens.ids,
        .n_prompt = prompt->tokens.count,
        .max_tokens = params->max_tokens,
        .min_tokens = params->min_tokens,
        .sampling = params->sampling,
        .stops = params->stops,
        .n_stops = params->n_stops,
        .stop_tokens = params->stop_tokens,
        .want_logprobs = params->want_logprobs,
        .n_top_logprobs = params->n_top_logprobs,
        .grammar = reply_form_grammar(form->compiled),
        .reply = turn->reply,
        .salt = prompt->salt,
        .marks = prompt->marks,
        .n_marks = prompt->n_marks,
        .is_background = request->is_background,
        .on_prefill = on_prefill,
        .on_prompt_token = request->scores_prompt ? on_prompt_token : NULL,
        .on_token = on_token,
        .on_end = on_end,
        .context = turn,
    };
    job.sampling.seed = params->seed == TURN_RANDOM_SEED
                            ? turn_random()
                            : (uint64_t)params->seed + request->seed_offset;
    /* Only an end token can follow a whole value or a forced call. */
    if (params->ignores_eos && !form->is_json && !form->must_call)
        job.sampling.banned = tokenizer_end_tokens(model->tokenizer);
    turn->generation = generation_start(model->generator, &job, err);
    if (turn->generation) return turn;
    turn_free(turn);
    return NULL;
}

void turn_free(struct turn *turn) {
    if (!turn) return;
    if (turn->generation) generation_abandon(turn->generation);
    reply_free(turn->reply);
    turn_form_fini(&turn->free_form);
    free(turn);
}

void turn_set_paused(struct turn *turn, bool is_paused) {
    if (turn->generation) (is_paused ? generation_pause : generation_resume)(turn->generation);
}

int turn_wait(struct turn *turn, struct err *err) {
    return generation_wait(turn->generation, NULL, err);
}

uint64_t turn_random(void) {
    uint64_t number;
    return getrandom(&number, sizeof number, GRND_NONBLOCK) == sizeof number ? number : now_ns();
}
