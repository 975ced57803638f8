#include "frontend/openai/logprobs.h"

#include <math.h>
#include <stdio.h>

#include "frontend/text/utf8.h"

/* JSON has no infinity, so OpenAI writes this for a token that is very unlikely. */
#define LEAST_LOGPROB (-9999.0)

static json_t *number(double logprob) {
    return json_real(fmax(logprob, LEAST_LOGPROB));
}

/* A token that holds part of a character is written as "bytes:\xe2\x80". */
static json_t *spell(struct span bytes) {
    if (utf8_valid_size(bytes) == bytes.size) return json_stringn(bytes.data, bytes.size);
    struct buffer text = {0};
    buffer_append(&text, span_of("bytes:"));
    for (size_t i = 0; i < bytes.size; i++) {
        char escape[sizeof "\\xff"];
        snprintf(escape, sizeof escape, "\\x%02x", (unsigned char)bytes.data[i]);
        buffer_append(&text, span_of(escape));
    }
    json_t *string = json_stringn(text.data, text.size);
    buffer_fini(&text);
    return string;
}

json_t *logprobs_new(enum openai_route route) {
    if (route == OPENAI_CHAT) return json_pack("{s:[],s:n}", "content", "refusal");
    return json_pack("{s:[],s:[],s:[],s:[]}", "tokens", "token_logprobs", "top_logprobs",
                     "text_offset");
}

static void append(json_t *logprobs, const char *list, json_t *value) {
    json_array_append_new(json_object_get(logprobs, list), value);
}

static json_t *chat_entry(const struct tokenizer *tokenizer, struct logprob logprob) {
    struct span spelling = tokenizer_spelling(tokenizer, logprob.token);
    json_t *bytes = json_array();
    for (size_t i = 0; i < spelling.size; i++)
        json_array_append_new(bytes, json_integer((unsigned char)spelling.data[i]));
    return json_pack("{s:o,s:o,s:o}", "token", spell(spelling), "logprob", number(logprob.logprob),
                     "bytes", bytes);
}

void logprobs_add_chat(json_t *logprobs, const struct tokenizer *tokenizer,
                       const struct generation_token *token) {
    json_t *entry = chat_entry(tokenizer, (struct logprob){token->id, token->logprob});
    json_t *top = json_array();
    for (uint32_t i = 0; i < token->n_top; i++)
        json_array_append_new(top, chat_entry(tokenizer, token->top[i]));
    json_object_set_new(entry, "top_logprobs", top);
    append(logprobs, "content", entry);
}

/* Of two tokens with one spelling, the likelier comes first and stays. */
static void add_alternative(json_t *top, const struct tokenizer *tokenizer,
                            struct logprob logprob) {
    json_t *name = spell(tokenizer_spelling(tokenizer, logprob.token));
    const char *key = json_string_value(name);
    size_t size = json_string_length(name);
    if (!json_object_getn(top, key, size))
        json_object_setn_new(top, key, size, number(logprob.logprob));
    json_decref(name);
}

void logprobs_add_text(json_t *logprobs, const struct tokenizer *tokenizer,
                       const struct generation_token *token, size_t *offset) {
    json_t *top = json_object();
    for (uint32_t i = 0; i < token->n_top; i++) add_alternative(top, tokenizer, token->top[i]);
    add_alternative(top, tokenizer, (struct logprob){token->id, token->logprob});
    append(logprobs, "tokens", spell(tokenizer_spelling(tokenizer, token->id)));
    append(logprobs, "token_logprobs", number(token->logprob));
    append(logprobs, "top_logprobs", top);
    append(logprobs, "text_offset", json_integer((json_int_t)*offset));
    *offset += logprobs_count_characters(tokenizer_piece(tokenizer, token->id));
}

size_t logprobs_count_characters(struct span bytes) {
    size_t count = 0;
    for (size_t i = 0; i < bytes.size; i++) count += (bytes.data[i] & 0xC0) != 0x80;
    return count;
}
