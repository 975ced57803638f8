/* One generation: open a sequence, draft, step and choose until the end, close. */
#include <errno.h>
#include <stdlib.h>

#include "frontend/engine/generation/internal.h"
#include "frontend/text/reply/reply.h"
#include "shared/trace/trace.h"
#include "shared/util.h"

/* The slice is a tenth of the 100 ms in which a server answers /health. The rest after it is in
 * proportion, so that quick generations get their tokens. */
enum { SLOW_CHOICE_NS = 1000000, SLICE_NS = 10000000, WORK_TO_REST = 8 };

static void conclude(struct generation *g, enum generation_reason reason) {
    if (g->is_over) return;
    g->is_over = true;
    g->end.reason = reason;
}

static void fail(struct generation *g, const struct err *why) {
    if (!g->is_over) g->end.err = *why;
    conclude(g, GENERATION_FAILED);
}

static void fall_silent(struct generation *g) {
    g->is_reported = true;
    chooser_retire(g->chooser);
}

static void report_end(struct generation *g) {
    if (g->is_reported) return;
    fall_silent(g);
    if (g->generator->awaited == g) {
        g->generator->awaited = NULL;
        g->generator->awaited_end = g->end;
    }
    g->end.text = g->request.reply ? span_of("") : stream_finish(g->stream);
    if (g->request.reply)
        reply_finish(g->request.reply, g->end.reason != GENERATION_STOP, g->stream);
    g->end.stop = stream_found_stop(g->stream);
    if (g->request.on_end) g->request.on_end(g->request.context, &g->end);
}

/* Submitting */

/* Moves on to `phase` if the call went out. If the client was only full, it is tried again. */
static bool has_submitted(struct generation *g, int status, enum phase phase,
                          const struct err *err) {
    if (status == 0) {
        g->phase = phase;
    } else if (err->code == EAGAIN) {
        g->generator->is_congested = true;
    } else {
        fail(g, err);
    }
    return status == 0;
}

void generation_open(struct generation *g) {
    struct err err;
    /* A cached token has no logits, so those that are yet to be scored are not looked up. */
    uint32_t n_tokens = g->scorer ? scorer_next(g->scorer) : (uint32_t)g->tokens.count;
    int status = client_submit_open(g->generator->client, &g->call, g->tokens.ids, n_tokens,
                                    &g->opening, &err);
    has_submitted(g, status, PHASE_OPENING, &err);
}

static void on_progress(void *context, uint64_t done, uint64_t total) {
    struct generation *g = context;
    if (g->request.on_prefill && !g->is_over && !g->decode_start_ns)
        g->request.on_prefill(g->request.context, done, total);
}

/* Feeds the tokens that the sequence lacks, or the last one with a tree of guesses below it. If it
 * lacks none, this only asks for logits. */
static void submit_step(struct generation *g) {
    uint32_t n_lacking = (uint32_t)g->tokens.count - g->n_held;
    uint32_t n_tree = n_lacking ? speculation_n_nodes(g->speculation) : 0;
    uint32_t n_nodes = n_tree ? n_tree : n_lacking;
    int32_t row = n_lacking ? (int32_t)n_lacking - 1 : g->last_node, rows[CHOOSER_MAX_ROWS];
    struct work_node *nodes = xcalloc(n_nodes, sizeof *nodes);
    if (n_tree)
        speculation_get_nodes(g->speculation, nodes);
    else
        client_chain(nodes, g->tokens.ids + g->n_held, n_nodes);
    struct client_step step = {
        .sequence = g->sequence,
        .commit = n_nodes ? g->last_node : WORK_NO_COMMIT,
        .nodes = nodes,
        .n_nodes = n_nodes,
        .n_guesses = (uint32_t)sub_or_zero(n_tree, 1),
        .n_keep = n_tree ? n_tree : n_nodes > 0,
        .rows = rows,
        .n_rows = speculation_get_rows(g->speculation, row, rows, CHOOSER_MAX_ROWS),
    };
    chooser_aim(g->chooser, &step);
    struct err err;
    int status = client_submit_step(g->generator->client, &g->call, &step, &err);
    free(nodes);
    if (!has_submitted(g, status, PHASE_STEPPING, &err)) return;
    g->last_node = row;
    if (n_nodes) g->has_guesses = n_tree > 1;
    on_progress(g, 0, n_nodes);
}

static void submit_scoring(struct generation *g) {
    struct client_step step = {.sequence = g->sequence, .commit = g->last_node};
    scorer_aim(g->scorer, g->n_held, &step);
    struct err err;
    int status = client_submit_step(g->generator->client, &g->call, &step, &err);
    if (!has_submitted(g, status, PHASE_STEPPING, &err)) scorer_withdraw(g->scorer);
}

/* Whether the generation has to wait for the speculation, in `phase` if that made a call. */
static bool must_wait(struct generation *g, enum draft_status status, enum phase phase) {
    if (status == DRAFT_CALLING) g->phase = phase;
    if (status == DRAFT_CONGESTED) g->generator->is_congested = true;
    return status != DRAFT_DONE;
}

static void draft_and_step(struct generation *g) {
    if (g->decode_start_ns && g->n_held + 1 == g->tokens.count) {
        /* If a replan has cut the context, the step fails and ends the answer. */
        uint32_t room = (uint32_t)max_u64(
            sub_or_zero(client_model(g->generator->client)->ctx_size, g->n_held), 1);
        uint32_t n_wanted = g->request.max_tokens - g->end.n_generated;
        if (must_wait(g, speculation_release(g->speculation, false), PHASE_RELEASING) ||
            must_wait(g, speculation_draft(g->speculation, room, n_wanted), PHASE_DRAFTING))
            return;
    }
    (g->scorer ? submit_scoring : submit_step)(g);
}

static void submit_close(struct generation *g) {
    struct err err;
    struct work_request request = {WORK_CLOSE, .close.sequence = g->sequence};
    int status = client_submit(g->generator->client, &g->call, request, &err);
    if (!has_submitted(g, status, PHASE_CLOSING, &err) && err.code != EAGAIN)
        g->phase = PHASE_WAITING; /* the sequence is gone with the worker */
}

/* A close would keep only the leading chain of a tree, so the path that the text took is committed
 * first. A prompt that continues the text then finds it all cached. */
static void leave(struct generation *g) {
    if (must_wait(g, speculation_release(g->speculation, true), PHASE_RELEASING)) return;
    if (g->has_guesses && g->last_node > 0 && !client_failure(g->generator->client)) {
        struct client_step step = {.sequence = g->sequence, .commit = g->last_node};
        struct err err;
        int status = client_submit_step(g->generator->client, &g->call, &step, &err);
        if (has_submitted(g, status, PHASE_SETTLING, &err) || err.code == EAGAIN) return;
    }
    submit_close(g);
}

/* Choosing */

static void check_length(struct generation *g) {
    if (g->end.n_generated == g->request.max_tokens)
        conclude(g, GENERATION_LENGTH);
    else if (g->tokens.count >=
             client_model(g->generator->client)->ctx_size + g->request.may_overhang)
        conclude(g, GENERATION_CONTEXT_FULL);
}

static struct span add_text(struct generation *g, int32_t token) {
    const struct tokenizer *tokenizer = g->generator->tokenizer;
    if (!g->request.reply) return stream_push(g->stream, tokenizer_piece(tokenizer, token));
    if (!reply_push(g->request.reply, token, g->stream)) conclude(g, GENERATION_STOP);
    return span_of("");
}

static void force_due_token(struct generation *g) {
    int32_t token = g->request.reply ? reply_due_token(g->request.reply) : TOKEN_NONE;
    if (token != TOKEN_NONE) chooser_force(g->chooser, token);
}

/* Adds a token to the answer, decides whether it is the last, and returns the text to show. */
static struct span take_token(struct generation *g, int32_t token) {
    const struct tokenizer *tokenizer = g->generator->tokenizer;
    tokens_push(&g->tokens, token);
    if (g->end.n_generated++ > 0) g->end.decode_ns = now_ns() - g->decode_start_ns;

    stream_ignore_stops(g->stream, g->end.n_generated <= g->request.min_tokens);
    bool is_end = tokens_contain(&g->ends, token);
    struct span text = tokenizer && !is_end ? add_text(g, token) : span_of("");
    if (is_end || stream_stopped(g->stream)) conclude(g, GENERATION_STOP);
    check_length(g);
    return text;
}

static void choose(struct generation *g) {
    struct generation_token token;
    struct err err;
    g->phase = PHASE_TO_STEP;
    uint64_t start_ns = trace_begin(TRACE_SAMPLE);
    int status = chooser_choose(g->chooser, g->last_node, &token, &err);
    trace_end(TRACE_SAMPLE, start_ns, status > 0);
    if (status < 0) fail(g, &err);
    if (status <= 0) return;
    token.text = take_token(g, token.id);
    force_due_token(g);
    int32_t node = speculation_follow(g->speculation, token.id);
    if (node != TREE_NONE) { /* a right guess: the sequence has this token already */
        g->last_node = node;
        g->n_held++;
        if (chooser_has_row(g->chooser, node)) g->phase = PHASE_TO_CHOOSE;
    }
    /* The worker starts on the next token while the caller deals with this one. */
    if (g->phase == PHASE_TO_STEP && !g->is_over) draft_and_step(g);
    if (g->request.on_token && !g->request.on_token(g->request.context, &token))
        generation_cancel(g);
}

static void score(struct generation *g) {
    struct generation_token token;
    struct err err;
    int status;
    g->phase = PHASE_TO_STEP;
    while (!g->is_over && (status = scorer_take(g->scorer, &token, &err)) != 0) {
        if (status < 0)
            fail(g, &err);
        else
            g->request.on_prompt_token(g->request.context, &token);
    }
    if (scorer_next(g->scorer) < g->tokens.count) return;
    scorer_free(g->scorer);
    g->scorer = NULL;
}

/* A choice takes microseconds, or milliseconds if it needs the whole row. The slow ones of all
 * generations share a slice of time, then the loop gets a rest, and whoever has waited longest goes
 * first. */
static bool has_to_defer(struct generation *g) {
    struct generator *generator = g->generator;
    if (g->choice_ns < SLOW_CHOICE_NS) return false;
    uint64_t now = now_ns();
    if (!g->deferred_ns) g->deferred_ns = now;
    bool is_first = true;
    for (const struct generation *other = TAILQ_FIRST(&generator->generations); other;
         other = TAILQ_NEXT(other, link))
        if (other->deferred_ns && other->deferred_ns < g->deferred_ns) is_first = false;
    if (is_first && generator->slow_ns < SLICE_NS) return false;
    generator_wake_at(generator, max_u64(now, generator->rested_ns));
    return true;
}

static void take_rows(struct generation *g) {
    struct generator *generator = g->generator;
    uint64_t start_ns = now_ns();
    g->deferred_ns = 0;
    (g->scorer ? score : choose)(g);
    if (g->may_be_slow)
        g->choice_ns = now_ns() - start_ns; /* else only a busy machine makes it so */
    if (g->choice_ns < SLOW_CHOICE_NS) return;
    generator->n_quiet_turns = 0;
    generator->slow_ns += g->choice_ns;
    generator->rested_ns = now_ns() + generator->slow_ns / WORK_TO_REST;
}

static bool is_leaving(const struct generation *g) {
    return g->is_over || g->is_evicted;
}

static bool has_idle_sequence(const struct generation *g) {
    return g->phase == PHASE_TO_STEP || g->phase == PHASE_TO_CHOOSE;
}

static bool may_go_on(const struct generation *g) {
    return !is_leaving(g) && !g->is_paused;
}

void generation_advance(struct generation *g) {
    const struct err *lost = client_failure(g->generator->client);
    if (lost) fail(g, lost);
    while (g->phase == PHASE_TO_CHOOSE && may_go_on(g) && !has_to_defer(g)) take_rows(g);
    if (!may_go_on(g)) g->deferred_ns = 0;
    if (g->phase == PHASE_TO_STEP && may_go_on(g)) draft_and_step(g);
    if (has_idle_sequence(g) && is_leaving(g)) leave(g);
    /* Only behind the close, so that a prompt which continues this one finds it cached. */
    if (g->is_over && (g->phase == PHASE_WAITING || g->phase == PHASE_CLOSING)) report_end(g);
}

/* Taking replies */

static void take_opened(struct generation *g) {
    g->phase = PHASE_TO_STEP;
    g->sequence = g->call.reply.opened.sequence;
    g->opening.ticket = g->call.reply.opened.ticket;
    g->n_held = g->call.reply.opened.n_cached;
    g->last_node = WORK_ROOT;
    if (g->decode_start_ns) return;
    g->prefill_start_ns = now_ns();
    g->end.queue_ns = g->prefill_start_ns - g->start_ns;
    g->end.n_cached = g->n_held;
}

static void take_scores(struct generation *g) {
    g->phase = PHASE_TO_CHOOSE;
    uint32_t n_fed = scorer_n_fed(g->scorer);
    g->n_held += n_fed;
    if (n_fed) g->last_node = (int32_t)n_fed - 1;
}

static void take_logits(struct generation *g) {
    g->phase = PHASE_TO_CHOOSE;
    if (g->n_held < g->tokens.count) {
        speculation_take_pass(g->speculation, &g->call.reply);
        g->end.had_drafter |= speculation_has_drafter(g->speculation);
        g->end.n_passes += g->decode_start_ns != 0;
    }
    g->n_held = (uint32_t)g->tokens.count;
    if (g->decode_start_ns) return;
    g->decode_start_ns = now_ns();
    uint64_t wait_ns = g->call.reply.stepped.wait_ns;
    g->end.queue_ns += wait_ns;
    g->end.prefill_ns = sub_or_zero(g->decode_start_ns - g->prefill_start_ns, wait_ns);
    check_length(g);
    if (g->is_over) return;
    const struct grammar *grammar = g->request.grammar;
    chooser_begin(g->chooser, &g->tokens, grammar, grammar ? g->generator->grammar_vocab : NULL);
}

static void take_eviction(struct generation *g) {
    g->is_evicted = true;
    g->end.n_preemptions++;
    g->generator->n_preemptions++;
}

static void take_failure(struct generation *g, const struct err *why) {
    g->phase = g->phase == PHASE_OPENING ? PHASE_WAITING : PHASE_TO_STEP;
    g->last_node = WORK_ROOT; /* a step that finds no room has committed */
    if (is_leaving(g)) return;
    if (why->code == ESTALE)
        take_eviction(g);
    else if (why->code == ERANGE && g->decode_start_ns &&
             g->tokens.count + speculation_n_nodes(g->speculation) >
                 client_model(g->generator->client)->ctx_size)
        conclude(g, GENERATION_CONTEXT_FULL);
    else if ((why->code == ENOSPC || why->code == ENOMEM) && g->n_held < g->tokens.count &&
             speculation_n_nodes(g->speculation) > 1)
        speculation_hold_off(g->speculation);
    else
        fail(g, why);
}

static void take_draft(struct generation *g) {
    g->phase = PHASE_TO_STEP;
    speculation_take_reply(g->speculation);
}

static void take_settled(struct generation *g) {
    g->phase = PHASE_TO_STEP;
    g->last_node = WORK_ROOT;
}

static void on_reply(struct client_call *call) {
    struct generation *g = CONTAINER_OF(call, struct generation, call);
    if (g->phase == PHASE_CLOSING)
        g->phase = PHASE_WAITING;
    else if (g->phase == PHASE_DRAFTING || g->phase == PHASE_RELEASING)
        take_draft(g);
    else if (g->phase == PHASE_SETTLING)
        take_settled(g);
    else if (call->reply.kind == WORK_FAILED)
        take_failure(g, &call->reply.err);
    else if (g->phase == PHASE_OPENING)
        take_opened(g);
    else
        (g->scorer ? take_scores : take_logits)(g);
    if (g->phase == PHASE_WAITING) g->is_evicted = false;

    /* When calls are scarce, the schedule hands them out, oldest first. */
    if (!g->generator->is_congested) generation_advance(g);
    if (g->phase != PHASE_STEPPING && g->phase != PHASE_DRAFTING) generator_wake(g->generator);
}

/* From outside */

static int check_prompt(const struct work_model *model, const struct generation_request *request,
                        struct err *err) {
    if (request->n_prompt == 0) return err_set(err, EINVAL, "the prompt has no tokens");
    if (request->n_prompt >= model->ctx_size + request->may_overhang)
        return err_set(err, E2BIG,
                       "the prompt has %zu tokens and needs room for one more, but the context "
                       "holds %u",
                       request->n_prompt, model->ctx_size);
    for (size_t i = 0; i < request->n_prompt; i++)
        if ((uint32_t)request->prompt[i] >= model->n_vocab)
            return err_set(err, EINVAL, "the prompt has token %d, but there are only %u",
                           request->prompt[i], model->n_vocab);
    return 0;
}

static struct chooser *new_chooser(const struct generation *g, struct generation_request request,
                                   struct err *err) {
    if (request.min_tokens && !request.sampling.banned) {
        request.sampling.banned = &g->ends;
        request.sampling.n_banned_choices = request.min_tokens;
    }
    if (g->generator->tokenizer)
        request.sampling.suppressed = tokenizer_suppressed_tokens(g->generator->tokenizer);
    return chooser_new(&request, client_model(g->generator->client)->n_vocab, err);
}

struct generation *generation_start(struct generator *generator,
                                    const struct generation_request *request, struct err *err) {
    const struct work_model *model = client_model(generator->client);
    if (check_prompt(model, request, err) < 0) return NULL;
    if (request->grammar) generator_prepare_for_grammars(generator);

    struct generation *g = xcalloc(1, sizeof *g);
    g->generator = generator;
    g->stream = stream_new(request->stops, request->n_stops, err);
    if (generator->tokenizer) tokens_append(&g->ends, tokenizer_end_tokens(generator->tokenizer));
    if (request->stop_tokens) tokens_append(&g->ends, request->stop_tokens);
    if (g->stream) g->chooser = new_chooser(g, *request, err);
    if (!g->chooser) {
        generation_free(g);
        return NULL;
    }
    g->request = *request;
    force_due_token(g);
    g->opening =
        (struct client_opening){.is_background = request->is_background, .salt = request->salt};
    for (uint32_t i = 0; i < request->n_marks; i++)
        g->opening.marks[g->opening.n_marks++] = request->marks[i];
    for (size_t i = 0; i < request->n_prompt; i++) tokens_push(&g->tokens, request->prompt[i]);
    if (request->on_prompt_token && request->n_prompt > 1)
        g->scorer = scorer_new(&g->tokens, model->n_vocab, request->n_top_logprobs);
    /* Until one has been timed, a choice that may need the whole row counts as slow. */
    g->may_be_slow =
        g->scorer || request->grammar || !sampler_n_candidates(chooser_sampler(g->chooser));
    g->choice_ns = g->may_be_slow ? SLOW_CHOICE_NS : 0;
    g->call = (struct client_call){.on_done = on_reply, .progress = {on_progress, g}};
    struct draft_context context = {
        generator->client, &g->call,     &g->tokens,   chooser_sampler(g->chooser),
        &g->opening,       &g->sequence, &g->last_node};
    g->speculation = speculation_new(&generator->speculator, &context);
    g->end.text = span_of("");
    g->end.n_prompt = (uint32_t)request->n_prompt;
    g->start_ns = now_ns();
    generator_add(generator, g);
    return g;
}

void generation_free(struct generation *g) {
    client_abandon(g->generator->client, &g->call);
    tokens_fini(&g->tokens);
    tokens_fini(&g->ends);
    scorer_free(g->scorer);
    speculation_free(g->speculation);
    chooser_free(g->chooser);
    stream_free(g->stream);
    free(g);
}

void generation_cancel(struct generation *g) {
    conclude(g, GENERATION_CANCELLED);
    if (g->phase == PHASE_OPENING || g->phase == PHASE_DRAFTING || g->phase == PHASE_STEPPING)
        client_cancel(g->generator->client, &g->call);
    generator_wake(g->generator);
}

void generation_abandon(struct generation *g) {
    generation_cancel(g);
    fall_silent(g);
}

void generation_pause(struct generation *g) {
    if (g->is_paused) return;
    g->is_paused = true;
    generator_wake(g->generator);
}

void generation_resume(struct generation *g) {
    if (!g->is_paused) return;
    g->is_paused = false;
    generator_wake(g->generator);
}

int generation_wait(struct generation *g, struct generation_end *end, struct err *err) {
    struct generator *generator = g->generator;
    int status = 0;
    generator->awaited = g;
    while (generator->awaited) {
        if (client_wait_once(generator->client, err) == 0 || !generator->awaited) continue;
        status = -1;
        generation_cancel(g);
        report_end(g);
    }
    if (end) *end = generator->awaited_end;
    if (generator->awaited_end.reason != GENERATION_FAILED) return status;
    *err = generator->awaited_end.err;
    return -1;
}
