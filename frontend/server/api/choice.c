#include "frontend/server/api/choice.h"

#include <math.h>
#include <stdlib.h>

#include "shared/util.h"

static void part_fini(struct choice_part *part) {
    buffer_fini(&part->text);
    free(part->name);
}

void choice_fini(struct choice *choice) {
    for (uint32_t i = 0; i < choice->n_parts; i++) part_fini(&choice->parts[i]);
    free(choice->parts);
    logprobs_fini(&choice->logprobs);
}

static struct choice_part *last_part(const struct choice *choice) {
    return &choice->parts[choice->n_parts - 1];
}

static struct choice_part *add_part(struct choice *choice, enum part_kind kind) {
    if (choice->n_parts) last_part(choice)->is_closed = true;
    if (choice->n_parts == choice->capacity) {
        choice->capacity = 2 * choice->capacity + 2;
        choice->parts = xrealloc(choice->parts, choice->capacity, sizeof *choice->parts);
    }
    choice->parts[choice->n_parts++] = (struct choice_part){.kind = kind};
    return last_part(choice);
}

static void add_text(struct choice *choice, enum part_kind kind, struct span text) {
    if (text.size == 0) return;
    bool goes_on = choice->n_parts > choice->n_sent_parts && last_part(choice)->kind == kind;
    struct choice_part *part = goes_on ? last_part(choice) : add_part(choice, kind);
    part->is_closed = false;
    buffer_append(&part->text, text);
}

static void begin_call(struct choice *choice, struct span name) {
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    const uint64_t base = sizeof digits - 1;
    struct choice_part *call = add_part(choice, PART_CALL);
    call->name = xasprintf("%.*s", (int)name.size, name.data);
    call->call_index = choice->n_calls++;
    uint64_t number = turn_random();
    for (size_t i = 0; i < CHOICE_CALL_ID_LENGTH; i++, number /= base)
        call->id[i] = digits[number % base];
}

static void break_call(struct choice *choice, struct span written) {
    last_part(choice)->is_closed = true;
    if (choice->is_part_sent && choice->n_sent_parts + 1 == choice->n_parts) return;
    part_fini(last_part(choice));
    choice->n_parts--;
    choice->n_calls--;
    add_text(choice, PART_TEXT, written);
}

/* Tokens */

static const struct request_prompt *prompt_of(const struct choice *choice) {
    return &choice->request->prompts[choice->index / choice->request->params.n];
}

/* A prompt's text lacks a BOS that was added, and the space that SentencePiece puts before a word.
 */
static void add_prompt_token(struct choice *choice, const struct generation_token *token) {
    struct span text = buffer_span(&prompt_of(choice)->text);
    struct span rest = span_slice(text, choice->n_echoed_bytes, text.size);
    struct span own = tokenizer_spelling(choice->request->model->tokenizer, token->id);
    if (!span_starts_with(rest, own) && own.data[0] == ' ') own = span_slice(own, 1, own.size);
    logprobs_add(&choice->logprobs, token, choice->n_characters);
    if (!span_starts_with(rest, own)) return;
    choice->n_echoed_bytes += own.size;
    choice->n_characters += logprobs_count_characters(own);
}

static void begin(struct choice *choice, const struct turn_event *event) {
    const struct request_prompt *prompt = prompt_of(choice);
    const struct params *params = &choice->request->params;
    choice->has_begun = true;
    if (event->kind == TURN_PROGRESS)
        choice->n_cached = (uint32_t)(prompt->turn.tokens.count - event->total);
    if (!params->echoes) return;
    json_t *text = field_of_bytes(buffer_span(&prompt->text));
    add_text(choice, PART_TEXT, field_span(text));
    json_decref(text);
    struct generation_token first = {
        .id = prompt->turn.tokens.ids[0],
        .logprob = NAN,
        .n_top = (uint32_t)min_u64(params->turn.n_top_logprobs, choice->request->model->n_vocab),
    };
    if (params->turn.want_logprobs) add_prompt_token(choice, &first);
}

/* An end token is listed only after an echo, whose readers count back from the list's end. */
static void add_token(struct choice *choice, const struct generation_token *token) {
    const struct api_request *request = choice->request;
    const struct tokenizer *tokenizer = request->model->tokenizer;
    if (!choice->first_token_ns) {
        choice->first_token_ns = now_ns();
        choice->n_characters = prompt_of(choice)->n_characters;
    }
    if (!request->params.turn.want_logprobs) return;
    if (request->params.echoes || !tokenizer_is_end(tokenizer, token->id))
        logprobs_add(&choice->logprobs, token, choice->n_characters);
    choice->n_characters += logprobs_count_characters(tokenizer_piece(tokenizer, token->id));
}

void choice_add(struct choice *choice, const struct turn_event *event) {
    if (!choice->has_begun) begin(choice, event);
    switch (event->kind) {
    case TURN_PROGRESS: break;
    case TURN_PROMPT_TOKEN: add_prompt_token(choice, event->token); break;
    case TURN_REASONING: add_text(choice, PART_REASONING, event->text); break;
    case TURN_TEXT: add_text(choice, PART_TEXT, event->text); break;
    case TURN_CALL: begin_call(choice, event->text); break;
    case TURN_ARGUMENTS: buffer_append(&last_part(choice)->text, event->text); break;
    case TURN_CALL_END: last_part(choice)->is_closed = last_part(choice)->is_whole = true; break;
    case TURN_CALL_BROKEN: break_call(choice, event->text); break;
    case TURN_TOKEN: add_token(choice, event->token); break;
    case TURN_END:
        choice->is_over = true;
        choice->end = *event->end;
        if (choice->n_parts) last_part(choice)->is_closed = true;
        break;
    }
}

bool choice_is_cut(const struct choice *choice) {
    enum generation_reason reason = choice->end.generation.reason;
    return reason == GENERATION_LENGTH || reason == GENERATION_CONTEXT_FULL;
}

const char *choice_stop_string(const struct choice *choice) {
    int stop = choice->end.generation.stop;
    return choice->is_over && stop >= 0 ? choice->request->params.turn.stops[stop] : NULL;
}

json_t *choice_join(const struct choice *choice, enum part_kind kind) {
    struct buffer text = {0};
    for (uint32_t i = 0; i < choice->n_parts; i++)
        if (choice->parts[i].kind == kind)
            buffer_append(&text, buffer_span(&choice->parts[i].text));
    json_t *string = field_of_bytes(buffer_span(&text));
    buffer_fini(&text);
    return string;
}

bool choice_next_delta(struct choice *choice, struct part_delta *delta) {
    if (choice->n_sent_parts == choice->n_parts) return false;
    const struct choice_part *part = &choice->parts[choice->n_sent_parts];
    *delta = (struct part_delta){
        .part = part,
        .index = choice->n_sent_parts,
        .opens = !choice->is_part_sent,
        .closes = part->is_closed,
        .text = span_slice(buffer_span(&part->text), choice->n_sent_bytes, part->text.size),
    };
    choice->is_part_sent = !delta->closes;
    choice->n_sent_bytes = delta->closes ? 0 : part->text.size;
    choice->n_sent_parts += delta->closes;
    return delta->opens || delta->closes || delta->text.size;
}
