/* Counts the passes that a drafter would need for an answer that is known already, without a pass
 * of the target. The case comes on standard input, as score.py writes it. */
#include <stdio.h>
#include <stdlib.h>

#include <jansson.h>

#include "frontend/engine/speculation/drafter.h"
#include "shared/util.h"

struct scorer {
    struct draft_context context;
    struct client_call call;
    struct tokens text;
    struct odds odds;
    struct drafter *drafter;
    const json_t *answer;
    size_t n_answered;
};

static json_int_t integer(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static int32_t token_at(const json_t *ids, size_t index) {
    return (int32_t)json_integer_value(json_array_get(ids, index));
}

/* Adds the answer's next token, and returns whether it was among the tree's best nodes. */
static bool is_next_guessed(struct scorer *s) {
    int32_t token = token_at(s->answer, s->n_answered++);
    tokens_push(&s->text, token);
    drafter_follow(s->drafter, token);
    for (uint32_t rank = 0; rank < s->drafter->tree.n_best; rank++)
        if (s->drafter->tree.best[rank] == s->drafter->at) return true;
    return false;
}

static int draft(struct scorer *s, struct draft_shape shape, struct err *err) {
    drafter_begin(s->drafter, shape);
    while (s->drafter->ops->grow(s->drafter) == DRAFT_CALLING) {
        if (client_wait(s->context.client, &s->call, err) < 0) return -1;
        s->drafter->ops->take_reply(s->drafter);
    }
    return 0;
}

/* A chain of unlimited length needs a new pass only where its next token is wrong, so it is scored
 * one token at a time. The first token comes from the prompt's pass, which is not counted. */
static int count_passes(struct scorer *s, struct draft_shape shape, struct err *err) {
    bool is_chain = shape.max_nodes == 0, is_guessed = is_next_guessed(s);
    size_t n_tokens = json_array_size(s->answer);
    int n_passes = 0;
    while (s->n_answered < n_tokens) {
        n_passes += !is_guessed;
        if (is_chain) s->odds = (struct odds){0}; /* its guess is the drafter's own first */
        if (draft(s, is_chain ? (struct draft_shape){2, 1, NULL} : shape, err) < 0) return -1;
        do is_guessed = is_next_guessed(s);
        while (is_guessed && !is_chain && s->n_answered < n_tokens);
    }
    return n_passes;
}

static int score(struct client *client, const json_t *job, struct err *err) {
    uint32_t n_vocab = client_model(client)->n_vocab;
    struct sampler_params params = sampler_defaults();
    params.temperature = (float)json_number_value(json_object_get(job, "temperature"));
    struct scorer s = {.answer = json_object_get(job, "output_ids")};
    struct sampler *sampler = sampler_new(&params, n_vocab, err);
    if (!sampler) return -1;
    static const struct client_opening opening;
    s.context = (struct draft_context){client, &s.call, &s.text, sampler, .opening = &opening};
    s.drafter =
        (integer(job, "lookup") ? drafter_new_lookup : drafter_new_model)(&s.context, &s.odds);
    const json_t *prompt = json_object_get(job, "prompt_ids");
    for (size_t i = 0; i < json_array_size(prompt); i++) tokens_push(&s.text, token_at(prompt, i));

    struct draft_shape shape = {(uint32_t)integer(job, "nodes"), (uint32_t)integer(job, "depth"),
                                NULL};
    int n_passes = count_passes(&s, shape, err);
    drafter_free(s.drafter);
    sampler_free(sampler);
    tokens_fini(&s.text);
    return n_passes;
}

int main(int argc, char **argv) {
    json_t *job = argc == 2 ? json_loadf(stdin, 0, NULL) : NULL;
    if (!job) {
        fputs("usage: scorer SOCKET < CASE\n", stderr);
        return 2;
    }
    struct err err;
    struct client *client = client_connect(argv[1], &err);
    int n_passes = client ? score(client, job, &err) : -1;
    if (n_passes < 0)
        fprintf(stderr, "scorer: %s\n", err.text);
    else
        printf("%d\n", n_passes);
    client_free(client);
    json_decref(job);
    return n_passes < 0;
}
