/* Shows the Python tests what no command prints.
 *   probe vocab FILE   a line for each token: 1 if it ends generation, else 0, then its bytes in
 * hex probe sample JSON  a line for each token: how often it was drawn */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/engine/sampler.h"
#include "frontend/text/tokenizer/tokenizer.h"
#include "shared/util.h"

static int print_vocab(const char *path, struct err *err) {
    struct gguf *gguf = gguf_read_file(path, err);
    struct tokenizer *tokenizer = gguf ? tokenizer_new(gguf, err) : NULL;
    gguf_free(gguf);
    if (!tokenizer) return -1;
    for (int32_t token = 0; token < (int32_t)tokenizer_n_tokens(tokenizer); token++) {
        struct span piece = tokenizer_piece(tokenizer, token);
        printf("%d", tokenizer_is_end(tokenizer, token));
        for (size_t i = 0; i < piece.size; i++) printf("%02x", (uint8_t)piece.data[i]);
        putchar('\n');
    }
    tokenizer_free(tokenizer);
    return 0;
}

static float number(const json_t *request, const char *key) {
    return (float)json_number_value(json_object_get(request, key));
}

static struct sampler *new_sampler(const json_t *request, uint32_t n_vocab, struct err *err) {
    struct sampler_bias bias = {(int32_t)number(request, "bias_token"), number(request, "bias")};
    struct sampler_params params = {
        .penalty_window = SAMPLER_PENALTY_WINDOW,
        .temperature = number(request, "temperature"),
        .top_k = (uint32_t)number(request, "top_k"),
        .top_p = number(request, "top_p"),
        .min_p = number(request, "min_p"),
        .repeat_penalty = number(request, "repeat"),
        .frequency_penalty = number(request, "frequency"),
        .presence_penalty = number(request, "presence"),
        .biases = &bias,
        .n_biases = 1,
    };
    struct sampler *sampler = sampler_new(&params, n_vocab, err);
    const json_t *history = json_object_get(request, "history");
    for (size_t i = 0; sampler && i < json_array_size(history); i++)
        sampler_accept(sampler, (int32_t)json_integer_value(json_array_get(history, i)));
    return sampler;
}

static int print_draws(const char *text, struct err *err) {
    json_t *request = json_loads(text, 0, NULL);
    const json_t *logits = json_object_get(request, "logits");
    uint32_t n_vocab = (uint32_t)json_array_size(logits);
    float *row = xcalloc(n_vocab, sizeof *row);
    int *counts = xcalloc(n_vocab, sizeof *counts);
    for (uint32_t i = 0; i < n_vocab; i++)
        row[i] = (float)json_number_value(json_array_get(logits, i));

    struct sampler *sampler = new_sampler(request, n_vocab, err);
    int status = sampler ? 0 : -1;
    for (int left = (int)number(request, "n_draws"); left > 0 && status == 0; left--) {
        int32_t token = 0;
        status = sampler_pick_row(sampler, row, &token, err);
        counts[token]++;
    }
    for (uint32_t i = 0; i < n_vocab; i++) printf("%d\n", counts[i]);

    sampler_free(sampler);
    free(counts);
    free(row);
    json_decref(request);
    return status;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    struct err err;
    if ((strcmp(argv[1], "vocab") == 0 ? print_vocab : print_draws)(argv[2], &err) == 0) return 0;
    fprintf(stderr, "%s\n", err.text);
    return 1;
}
