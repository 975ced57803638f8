#include "frontend/cli/result.h"

#include <math.h>
#include <stdio.h>

#include "frontend/cli/output.h"
#include "shared/log.h"
#include "shared/util.h"

static void add_token(struct result *result, const struct generation_token *token) {
    tokens_push(&result->output, token->id);
    if (!result->logprobs) return;
    json_t *step = json_array();
    for (uint32_t i = 0; i < token->n_top; i++)
        json_array_append_new(step, json_pack("{s:i,s:o}", "id", token->top[i].token, "logprob",
                                              output_json_number(token->top[i].logprob)));
    json_array_append_new(result->logprobs, step);
}

void result_add(struct result *result, const struct turn_event *event) {
    if (event->kind == TURN_TEXT) buffer_append(&result->text, event->text);
    if (event->kind == TURN_REASONING) buffer_append(&result->reasoning, event->text);
    if (event->kind == TURN_TOKEN) add_token(result, event->token);
    if (event->kind == TURN_END) result->end = event->end->generation;
}

void result_fini(struct result *result) {
    tokens_fini(&result->output);
    json_decref(result->logprobs);
    buffer_fini(&result->text);
    buffer_fini(&result->reasoning);
}

static double per_second(uint64_t count, uint64_t time_ns) {
    return time_ns ? (double)count * 1e9 / (double)time_ns : NAN;
}

/* The first token comes out of the prefill. */
static uint64_t n_decoded(const struct result *result) {
    return sub_or_zero(result->output.count, 1);
}

static double prefill_tok_s(const struct result *result) {
    return per_second(result->end.n_prompt - result->end.n_cached, result->end.prefill_ns);
}

static double decode_tok_s(const struct result *result) {
    return per_second(n_decoded(result), result->end.decode_ns);
}

static const char *reason_name(enum generation_reason reason) {
    switch (reason) {
    case GENERATION_STOP: return "stop";
    case GENERATION_CANCELLED: return "interrupted";
    default: return "length";
    }
}

json_t *result_json(const struct result *result, const struct tokens *prompt) {
    struct span text = buffer_span(&result->text);
    /* clang-format off */
    return json_pack("{s:o,s:o,s:s%,s:s,s:O*,s:{s:o,s:o,s:I,s:I}}",
        "prompt_ids", output_json_tokens(prompt),
        "output_ids", output_json_tokens(&result->output),
        "text", text.data, text.size,
        "finish_reason", reason_name(result->end.reason),
        "logprobs", result->logprobs,
        "stats",
            "prefill_tok_s", output_json_number(prefill_tok_s(result)),
            "decode_tok_s", output_json_number(decode_tok_s(result)),
            "decode_passes", (json_int_t)result->end.n_passes,
            "cached_tokens", (json_int_t)result->end.n_cached);
    /* clang-format on */
}

void result_note_speed(const struct result *result) {
    const struct generation_end *end = &result->end;
    if (!end->prefill_ns) return;
    char reused[32] = "", decode[32] = "", gain[40] = "";
    if (end->n_cached) snprintf(reused, sizeof reused, " (%u cached)", end->n_cached);
    if (end->decode_ns) snprintf(decode, sizeof decode, " at %.2f tok/s", decode_tok_s(result));
    if (end->had_drafter && end->n_passes)
        snprintf(gain, sizeof gain, ", %.2f tokens a pass",
                 (double)n_decoded(result) / end->n_passes);
    log_note("prompt %u tokens%s at %.1f tok/s; generated %zu%s%s", end->n_prompt, reused,
             prefill_tok_s(result), result->output.count, decode, gain);
}
