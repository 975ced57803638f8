/* ntx_tokenize and ntx_detokenize. */
#include "frontend/libntx/handle.h"

static int check_flags(unsigned flags, struct err *err) {
    unsigned unknown = flags & ~(unsigned)(NTX_ADD_BOS | NTX_CONTROL_TOKENS);
    return unknown ? handle_refuse(err, "this libntx does not know the flags %#x", unknown) : 0;
}

static int encode(struct ntx *ntx, const char *text, size_t size, unsigned flags, struct err *err) {
    if (handle_check_connected(ntx, err) < 0 || check_flags(flags, err) < 0) return -1;
    if (!text && size) return handle_refuse(err, "the text is NULL");
    unsigned how = (flags & NTX_ADD_BOS ? TOKENIZE_ADD_BOS : 0) |
                   (flags & NTX_CONTROL_TOKENS ? TOKENIZE_PARSE_SPECIAL : 0);
    if (tokenizer_encode(ntx->model->tokenizer, text ? text : "", size, how, &ntx->tokens, err) ==
        0)
        return 0;
    return handle_blame_input(err);
}

int ntx_tokenize(struct ntx *ntx, const char *text, size_t size, unsigned flags,
                 const int32_t **tokens, size_t *n_tokens) {
    if (!tokens || !n_tokens)
        return handle_finish(ntx, handle_refuse(&ntx->failure, "the result has nowhere to go"));
    ntx->tokens.count = 0;
    int status = encode(ntx, text, size, flags, &ntx->failure);
    *tokens = ntx->tokens.ids;
    *n_tokens = ntx->tokens.count;
    return handle_finish(ntx, status);
}

static int decode(struct ntx *ntx, const int32_t *tokens, size_t n_tokens, unsigned flags,
                  struct err *err) {
    if (handle_check_connected(ntx, err) < 0 || check_flags(flags, err) < 0 ||
        handle_check_tokens(ntx, tokens, n_tokens, err) < 0)
        return -1;
    for (size_t i = 0; i < n_tokens; i++) {
        buffer_append(&ntx->spelling, flags & NTX_CONTROL_TOKENS
                                          ? tokenizer_spelling(ntx->model->tokenizer, tokens[i])
                                          : tokenizer_piece(ntx->model->tokenizer, tokens[i]));
        if (ntx->spelling.size > 4 * (size_t)TOKENIZER_MAX_TEXT_BYTES)
            return err_set(err, HANDLE_CODE(NTX_ERROR_TOO_LONG),
                           "the text would pass the limit of 64 MiB");
    }
    return 0;
}

int ntx_detokenize(struct ntx *ntx, const int32_t *tokens, size_t n_tokens, unsigned flags,
                   const char **text, size_t *size) {
    if (!text)
        return handle_finish(ntx, handle_refuse(&ntx->failure, "the result has nowhere to go"));
    ntx->spelling.size = 0;
    int status = decode(ntx, tokens, n_tokens, flags, &ntx->failure);
    if (status < 0) ntx->spelling.size = 0;
    *text = handle_lend(&ntx->spelling);
    if (size) *size = ntx->spelling.size;
    return handle_finish(ntx, status);
}
