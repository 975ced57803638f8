/* Asks a model one question. Ctrl-C stops the answer.
 *
 *     cc example.c $(pkg-config --cflags --libs ntx) -o example
 *     ./example MODEL "Why is the sky blue?"     starts private daemons
 *     ./example - "Why is the sky blue?"         uses those of `ntx up`
 */

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "ntx.h"

static struct ntx *ntx;

static void on_interrupt(int number) {
    (void)number;
    ntx_cancel(ntx); /* NOLINT(bugprone-signal-handler,cert-sig30-c): it is made for this */
}

static int print_chunk(void *context, const struct ntx_chunk *chunk) {
    (void)context;
    FILE *file = chunk->is_reasoning ? stderr : stdout;
    fwrite(chunk->text, 1, chunk->size, file);
    return fflush(file);
}

static int ask(const char *question) {
    struct ntx_params params;
    int status = ntx_default_params(ntx, &params, sizeof params);
    if (status != NTX_OK) return status;
    params.max_tokens = 256;
    params.temperature = 0;

    struct ntx_message message = {"user", question};
    status = ntx_chat(ntx, &message, 1, &params, print_chunk, NULL);
    const struct ntx_result *result = ntx_last_result(ntx);
    if (result->size) puts("");
    if (status == NTX_OK)
        fprintf(stderr, "%zu tokens in, %zu out\n", result->n_prompt, result->n_generated);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: %s (MODEL | -) [QUESTION]\n", argv[0]);
        return 2;
    }
    ntx = ntx_new();
    if (!ntx) {
        perror("ntx_new");
        return 1;
    }
    signal(SIGINT, on_interrupt);
    int status = strcmp(argv[1], "-") == 0 ? ntx_connect(ntx, NULL) : ntx_start(ntx, argv[1], NULL);
    if (status == NTX_OK) status = ask(argc == 3 ? argv[2] : "What is the capital of France?");
    if (status != NTX_OK) fprintf(stderr, "%s\n", ntx_error_message(ntx));
    signal(SIGINT, SIG_DFL);
    ntx_free(ntx);
    return status == NTX_OK ? 0 : 1;
}
