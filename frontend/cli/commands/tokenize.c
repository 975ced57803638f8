/* `ntx tokenize`: standard input, byte for byte, to a JSON array of ids. */
#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/commands/commands.h"
#include "frontend/cli/output.h"
#include "frontend/text/input.h"
#include "frontend/text/tokenizer/tokenizer.h"

/* A named file is read here, with no daemons: it may hold a vocabulary and no weights. */
static struct tokenizer *load_tokenizer(struct session *session, const struct options *options,
                                        struct err *err) {
    struct client *client = options->model ? NULL : session_connect(session, options, err);
    if (!options->model && !client) return NULL;
    struct gguf *header =
        client ? client_read_header(client, err) : gguf_read_file(options->model, err);
    if (!header) return NULL;
    struct tokenizer *tokenizer = tokenizer_new(header, err);
    if (!tokenizer)
        err_prefix(err, "%s", client ? client_model(client)->source_name : options->model);
    gguf_free(header);
    return tokenizer;
}

/* Not through a JSON tree, which for the largest input would take gigabytes. */
static int print_ids(const struct tokens *tokens, struct err *err) {
    putchar('[');
    for (size_t i = 0; i < tokens->count; i++) printf("%s%d", i ? ", " : "", tokens->ids[i]);
    puts("]");
    return output_flush(err);
}

int command_tokenize(struct session *session, const struct options *options, struct err *err) {
    size_t size;
    char *text = prompt_read_raw(NULL, &size, err);
    if (!text) return -1;
    unsigned flags = (is_given(options->no_bos) ? 0 : TOKENIZE_ADD_BOS) |
                     (is_given(options->no_special) ? 0 : TOKENIZE_PARSE_SPECIAL);
    struct tokens tokens = {0};
    struct tokenizer *tokenizer = load_tokenizer(session, options, err);
    int status = tokenizer ? tokenizer_encode(tokenizer, text, size, flags, &tokens, err) : -1;
    if (status == 0) status = print_ids(&tokens, err);
    tokens_fini(&tokens);
    tokenizer_free(tokenizer);
    free(text);
    return status;
}
