#include "frontend/server/api/logprobs.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/utf8.h"
#include "shared/util.h"

/* JSON has no infinity, so OpenAI writes this for a token that is very unlikely. */
#define LEAST_LOGPROB (-9999.0)

static struct logprob *row_at(const struct logprobs *logprobs, size_t index) {
    return logprobs->rows + index * (1 + logprobs->n_top);
}

void logprobs_add(struct logprobs *logprobs, const struct generation_token *token, size_t offset) {
    logprobs->n_top = token->n_top;
    if (logprobs->n_rows == logprobs->capacity) {
        logprobs->capacity = 2 * logprobs->capacity + 1;
        logprobs->rows = xrealloc(logprobs->rows, logprobs->capacity * (1 + token->n_top),
                                  sizeof *logprobs->rows);
        logprobs->offsets = xrealloc(logprobs->offsets, logprobs->capacity, sizeof offset);
    }
    logprobs->offsets[logprobs->n_rows] = offset;
    struct logprob *row = row_at(logprobs, logprobs->n_rows++);
    row[0] = (struct logprob){token->id, token->logprob};
    for (uint32_t i = 0; !isnan(token->logprob) && i < token->n_top; i++)
        row[1 + i] = token->top[i];
}

static json_t *number(double logprob) {
    return json_real(fmax(logprob, LEAST_LOGPROB));
}

static json_t *spell_bytes(struct span bytes) {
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

/* A token that holds part of a character is written as "bytes:\xe2\x80". */
static json_t *spell(struct span bytes) {
    if (utf8_valid_size(bytes) == bytes.size) return json_stringn(bytes.data, bytes.size);
    return spell_bytes(bytes);
}

static json_t *chat_entry(const struct tokenizer *tokenizer, struct logprob logprob) {
    struct span spelling = tokenizer_spelling(tokenizer, logprob.token);
    json_t *bytes = json_array();
    for (size_t i = 0; i < spelling.size; i++)
        json_array_append_new(bytes, json_integer((unsigned char)spelling.data[i]));
    return json_pack("{s:o,s:o,s:o}", "token", spell(spelling), "logprob", number(logprob.logprob),
                     "bytes", bytes);
}

static json_t *chat_shape(const struct logprobs *logprobs, const struct tokenizer *tokenizer) {
    json_t *content = json_array();
    for (size_t i = 0; i < logprobs->n_rows; i++) {
        const struct logprob *row = row_at(logprobs, i);
        json_t *entry = chat_entry(tokenizer, row[0]), *top = json_array();
        for (uint32_t j = 1; !isnan(row[0].logprob) && j <= logprobs->n_top; j++)
            json_array_append_new(top, chat_entry(tokenizer, row[j]));
        json_object_set_new(entry, "top_logprobs", top);
        json_array_append_new(content, entry);
    }
    return json_pack("{s:o,s:n}", "content", content, "refusal");
}

/* Of two tokens with one spelling, the likelier comes first and stays. */
static void add_alternative(json_t *top, const struct tokenizer *tokenizer,
                            struct logprob logprob) {
    struct span bytes = tokenizer_spelling(tokenizer, logprob.token);
    /* Jansson, among others, cannot read a key with a NUL back. */
    json_t *name = memchr(bytes.data, '\0', bytes.size) ? spell_bytes(bytes) : spell(bytes);
    const char *key = json_string_value(name);
    if (!json_object_get(top, key)) json_object_set_new(top, key, number(logprob.logprob));
    json_decref(name);
}

static json_t *alternatives(const struct logprobs *logprobs, const struct logprob *row,
                            const struct tokenizer *tokenizer) {
    json_t *top = json_object();
    for (uint32_t j = 1; j <= logprobs->n_top; j++) add_alternative(top, tokenizer, row[j]);
    add_alternative(top, tokenizer, row[0]);
    return top;
}

static json_t *text_shape(const struct logprobs *logprobs, const struct tokenizer *tokenizer) {
    json_t *tokens = json_array(), *chosen = json_array();
    json_t *tops = json_array(), *offsets = json_array();
    for (size_t i = 0; i < logprobs->n_rows; i++) {
        const struct logprob *row = row_at(logprobs, i);
        bool is_first = isnan(row[0].logprob);
        json_array_append_new(tops,
                              is_first ? json_null() : alternatives(logprobs, row, tokenizer));
        json_array_append_new(tokens, spell(tokenizer_spelling(tokenizer, row[0].token)));
        json_array_append_new(chosen, is_first ? json_null() : number(row[0].logprob));
        json_array_append_new(offsets, json_integer((json_int_t)logprobs->offsets[i]));
    }
    return json_pack("{s:o,s:o,s:o,s:o}", "tokens", tokens, "token_logprobs", chosen,
                     "top_logprobs", tops, "text_offset", offsets);
}

json_t *logprobs_take(struct logprobs *logprobs, enum api_route route,
                      const struct tokenizer *tokenizer) {
    json_t *shape =
        route == API_CHAT ? chat_shape(logprobs, tokenizer) : text_shape(logprobs, tokenizer);
    logprobs->n_rows = 0;
    return shape;
}

void logprobs_fini(struct logprobs *logprobs) {
    free(logprobs->offsets);
    free(logprobs->rows);
}

size_t logprobs_count_characters(struct span bytes) {
    size_t count = 0;
    for (size_t i = 0; i < bytes.size; i++) count += !utf8_is_continuation(bytes.data[i]);
    return count;
}
