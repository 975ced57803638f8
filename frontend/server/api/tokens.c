/* llama-server's /tokenize and /detokenize. */
#include <stdio.h>

#include "frontend/server/api/request.h"
#include "frontend/text/utf8.h"

enum { MAX_TEXT_BYTES = TOKENIZER_MAX_TEXT_BYTES };

/* A piece that holds part of a character is a list of bytes. */
static json_t *piece_json(const struct tokenizer *tokenizer, int32_t token) {
    struct span piece = tokenizer_spelling(tokenizer, token);
    if (utf8_valid_size(piece) == piece.size) return field_of_bytes(piece);
    json_t *bytes = json_array();
    for (size_t i = 0; i < piece.size; i++)
        json_array_append_new(bytes, json_integer((unsigned char)piece.data[i]));
    return bytes;
}

/* A token at a time, since a list of millions would take a gigabyte as JSON values. */
static void write_tokens(struct buffer *out, const struct tokenizer *tokenizer,
                         const struct tokens *tokens, bool has_pieces) {
    buffer_append(out, span_of("{\"tokens\":["));
    for (size_t i = 0; i < tokens->count; i++) {
        char text[sizeof ",{\"id\":-2147483648,\"piece\":"];
        snprintf(text, sizeof text, has_pieces ? "%s{\"id\":%d,\"piece\":" : "%s%d", i ? "," : "",
                 tokens->ids[i]);
        buffer_append(out, span_of(text));
        if (!has_pieces) continue;
        field_write(out, piece_json(tokenizer, tokens->ids[i]));
        buffer_push(out, '}');
    }
    buffer_append(out, span_of("]}"));
}

int tokenize_read(struct api_request *request, const json_t *body, struct api_error *error) {
    json_t *content = NULL;
    bool adds_special = false, parses_special = true, has_pieces = false;
    if (field_typed(body, "content", JSON_STRING, &content, error) < 0 ||
        field_bool(body, "add_special", &adds_special, error) < 0 ||
        field_bool(body, "parse_special", &parses_special, error) < 0 ||
        field_bool(body, "with_pieces", &has_pieces, error) < 0)
        return -1;
    if (!content) return api_refuse(error, "content", "content is missing");
    const struct tokenizer *tokenizer = request->model->tokenizer;
    unsigned flags =
        (adds_special ? TOKENIZE_ADD_BOS : 0) | (parses_special ? TOKENIZE_PARSE_SPECIAL : 0);
    struct span text = field_span(content);
    struct tokens tokens = {0};
    int status = tokenizer_encode(tokenizer, text.data, text.size, flags, &tokens, &error->err);
    if (status == 0) write_tokens(&request->result, tokenizer, &tokens, has_pieces);
    tokens_fini(&tokens);
    return status < 0 ? api_error_mark(error, API_BAD_REQUEST, "invalid_value", "content") : 0;
}

int detokenize_read(struct api_request *request, const json_t *body, struct api_error *error) {
    json_t *ids = NULL;
    if (field_typed(body, "tokens", JSON_ARRAY, &ids, error) < 0) return -1;
    if (!ids) return api_refuse(error, "tokens", "tokens is missing");
    struct tokens tokens = {0};
    struct buffer text = {0};
    int status = field_tokens(ids, "tokens", request->model->n_vocab, &tokens, error);
    for (size_t i = 0; i < tokens.count && status == 0; i++) {
        buffer_append(&text, tokenizer_spelling(request->model->tokenizer, tokens.ids[i]));
        if (text.size > MAX_TEXT_BYTES)
            status =
                api_refuse(error, "tokens", "the text would be longer than the limit of %d MiB",
                           MAX_TEXT_BYTES >> 20);
    }
    if (status == 0)
        field_write(&request->result,
                    json_pack("{s:o}", "content", field_of_bytes(buffer_span(&text))));
    buffer_fini(&text);
    tokens_fini(&tokens);
    return status;
}
