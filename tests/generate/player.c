/* Plays a scene of generations on one generator: a JSON array of them comes on standard input, and
 * each event goes out as a line of JSON. scenes.py describes both. */
#include <stdio.h>
#include <stdlib.h>

#include "frontend/engine/generation/generate.h"
#include "frontend/text/reply/form.h"
#include "shared/util.h"

struct actor {
    struct scene *scene;
    int index;
    json_t *role;
    struct reply_form *form;
    struct generation *generation; /* NULL before its start and after its end */
    int n_tokens;
};

struct scene {
    const struct tokenizer *tokenizer;
    struct generator *generator;
    struct actor *actors;
    size_t n_actors, n_alive;
};

static double number(const json_t *role, const char *key, double fallback) {
    json_t *value = json_object_get(role, key);
    return value ? json_number_value(value) : fallback;
}

static void tell(json_t *event) {
    json_dumpf(event, stdout, JSON_COMPACT);
    putchar('\n');
    fflush(stdout);
    json_decref(event);
}

static void start(struct actor *actor);

static void leave(struct actor *actor) {
    actor->generation = NULL;
    actor->scene->n_alive--;
    reply_form_free(actor->form);
    actor->form = NULL;
}

static void act(struct actor *actor, const char *verb) {
    tell(json_pack("{s:i,s:s}", "who", actor->index, "cue", verb));
    if (strcmp(verb, "start") == 0) start(actor);
    if (!actor->generation) return;
    if (strcmp(verb, "cancel") == 0) generation_cancel(actor->generation);
    if (strcmp(verb, "pause") == 0) generation_pause(actor->generation);
    if (strcmp(verb, "resume") == 0) generation_resume(actor->generation);
    if (strcmp(verb, "abandon") != 0) return;
    generation_abandon(actor->generation);
    leave(actor);
}

/* Carries out, once, the [verb, who] pairs that the role has for this moment. */
static void cue(struct actor *actor, const char *moment) {
    json_t *cues = json_object_get(actor->role, "cues");
    json_t *pairs = json_incref(json_object_get(cues, moment));
    json_object_del(cues, moment);
    for (size_t i = 0; i < json_array_size(pairs); i++) {
        json_t *pair = json_array_get(pairs, i);
        act(&actor->scene->actors[json_integer_value(json_array_get(pair, 1))],
            json_string_value(json_array_get(pair, 0)));
    }
    json_decref(pairs);
}

static void on_prefill(void *context, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    cue(context, "prefill");
}

static bool on_token(void *context, const struct generation_token *token) {
    struct actor *actor = context;
    json_t *top = json_array();
    for (uint32_t i = 0; i < token->n_top; i++)
        json_array_append_new(top, json_pack("[i,f]", token->top[i].token, token->top[i].logprob));
    tell(json_pack("{s:i,s:i,s:s%,s:f,s:o}", "who", actor->index, "token", token->id, "text",
                   token->text.data, token->text.size, "logprob", token->logprob, "top", top));
    char moment[16];
    snprintf(moment, sizeof moment, "%d", ++actor->n_tokens);
    cue(actor, moment);
    return true;
}

static void on_end(void *context, const struct generation_end *end) {
    static const char *const reasons[] = {"stop", "length", "context full", "cancelled", "failed"};
    struct actor *actor = context;
    tell(json_pack("{s:i,s:s,s:s%,s:s,s:i,s:i,s:i}", "who", actor->index, "end",
                   reasons[end->reason], "text", end->text.data, end->text.size, "error",
                   end->err.text, "cached", end->n_cached, "preemptions", end->n_preemptions,
                   "passes", end->n_passes));
    leave(actor);
    cue(actor, "end");
}

static void start(struct actor *actor) {
    const json_t *role = actor->role, *ids = json_object_get(role, "prompt");
    struct tokens prompt = {0};
    for (size_t i = 0; i < json_array_size(ids); i++)
        tokens_push(&prompt, (int32_t)json_integer_value(json_array_get(ids, i)));
    struct generation_request request = {
        .prompt = prompt.ids,
        .n_prompt = prompt.count,
        .max_tokens = (uint32_t)number(role, "max_tokens", GENERATION_NO_LIMIT),
        .sampling = sampler_defaults(),
        .want_logprobs = true,
        .n_top_logprobs = (uint32_t)number(role, "n_top", 0),
        .is_background = number(role, "background", 0) != 0,
        .on_prefill = on_prefill,
        .on_token = on_token,
        .on_end = on_end,
        .context = actor,
    };
    struct sampler_bias ban = {(int32_t)number(role, "ban", 0), -1000};
    request.sampling.biases = &ban;
    request.sampling.n_biases = 1;
    request.sampling.seed = (uint64_t)number(role, "seed", 0);
    request.sampling.temperature = (float)number(role, "temperature", 1);
    request.sampling.top_k = (uint32_t)number(role, "top_k", 40);
    request.sampling.repeat_penalty = (float)number(role, "repeat_penalty", 1);

    struct err err;
    struct reply_spec spec = {actor->scene->tokenizer, .schema = json_object_get(role, "schema")};
    actor->form = reply_form_new(&spec, NULL, &err);
    if (actor->form) request.grammar = reply_form_grammar(actor->form);
    if (actor->form) actor->generation = generation_start(actor->scene->generator, &request, &err);
    tokens_fini(&prompt);
    actor->scene->n_alive++;
    if (actor->generation) return;
    tell(json_pack("{s:i,s:s,s:s}", "who", actor->index, "end", "refused", "error", err.text));
    leave(actor);
}

/* Ends with what the worker holds once all is closed, while we are still connected. */
static int play(struct scene *scene, struct client *client, json_t *roles, struct err *err) {
    for (size_t i = 0; i < scene->n_actors; i++)
        scene->actors[i] = (struct actor){scene, (int)i, .role = json_array_get(roles, i)};
    for (struct actor *actor = scene->actors; actor < scene->actors + scene->n_actors; actor++)
        if (number(actor->role, "late", 0) == 0) start(actor);
    while (scene->n_alive > 0 || generator_load(scene->generator).n_running > 0)
        if (client_wait_once(client, err) < 0) return -1;
    struct work_stats stats;
    if (client_stats(client, &stats, err) < 0) return -1;
    tell(json_pack("{s:i,s:I,s:I}", "sequences", stats.n_sequences, "passes",
                   (json_int_t)stats.passes, "nodes", (json_int_t)stats.nodes));
    return 0;
}

static struct spec_settings read_settings(const char *text) {
    json_t *given = json_loads(text, 0, NULL);
    struct spec_settings settings = {
        .is_off = number(given, "off", 0) != 0,
        .lookup = (enum spec_lookup)number(given, "lookup", SPEC_LOOKUP_IF_STREAMED),
        .n_nodes = (uint32_t)number(given, "n_nodes", 0),
    };
    json_decref(given);
    return settings;
}

int main(int argc, char **argv) {
    json_t *roles = argc == 2 || argc == 3 ? json_loadf(stdin, 0, NULL) : NULL;
    if (!roles) {
        fputs("usage: player SOCKET [SPECULATION] < SCENE\n", stderr);
        return 2;
    }
    struct err err;
    struct client *client = client_connect(argv[1], &err);
    struct gguf *header = client ? client_read_header(client, &err) : NULL;
    struct tokenizer *tokenizer = header ? tokenizer_new(header, &err) : NULL;
    struct scene scene = {tokenizer, .n_actors = json_array_size(roles)};
    scene.actors = xcalloc(scene.n_actors, sizeof *scene.actors);
    if (tokenizer) scene.generator = generator_new(client, tokenizer);
    if (tokenizer && argc == 3) generator_set_speculation(scene.generator, read_settings(argv[2]));
    int status = tokenizer ? play(&scene, client, roles, &err) : -1;
    if (status < 0) fprintf(stderr, "player: %s\n", err.text);
    generator_free(scene.generator);
    free(scene.actors);
    tokenizer_free(tokenizer);
    gguf_free(header);
    client_free(client);
    json_decref(roles);
    return status < 0;
}
