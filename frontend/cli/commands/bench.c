/* `ntx bench`: prefill and decode rates as llama-bench takes them, each from its own runs on random
 * tokens, except that decoding goes through the sampler and the round trip, as in real use. It
 * speculates only if asked to, since a model's answers to random tokens tend to repeat. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/commands/commands.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/setup.h"
#include "frontend/engine/generation/generate.h"
#include "frontend/engine/monitor/hits.h"
#include "shared/util.h"

enum {
    DEFAULT_REPETITIONS = 5,
    DEFAULT_PATIENCE_S = 10,
    ADAPTING_TOKENS = 32, /* enough for a useless draft to be unloaded */
};

/* Totals over the timed repetitions of one part. */
struct tally {
    uint32_t n_repetitions;
    double rate_sum, rate_square_sum; /* tokens a second */
    uint64_t time_ns, tokens, passes, nodes, draft_passes, draft_nodes;

    /* These include any lead-in. */
    uint64_t whole_ns, whole_tokens, pass_ns, h2d_bytes, read_bytes;
    uint64_t n_chosen, n_repeats;
    struct work_expert_stats experts;
};

/* A repetition is n_steps steps of n_tokens in each lane; one of the two numbers is 1. */
struct bench_part {
    const char *name;
    uint32_t n_steps, n_tokens;
    uint32_t n_warm_up_steps;
    bool has_lead_in; /* a step before those, untimed, since a prompt's step has no guesses */
    struct tally tally;
};

/* One generation in each lane, side by side. */
struct round {
    const struct client_progress *bar;
    uint32_t n_running;
    uint64_t n_chosen, n_to_choose;
    bool *was_chosen; /* [n_vocab] */
    uint64_t n_repeats;
    uint64_t n_evaluated; /* tokens that went through the model, without wrong guesses */
    uint64_t start_ns, first_token_ns, end_ns;
    struct err failure; /* code 0 if there was none */
};

struct bench {
    const struct options *options;
    struct session *session;
    struct client *client;
    struct generator *generator;
    struct sampler_params sampling;
    struct spec_settings speculation;
    uint32_t depth, n_lanes;
    /* For each lane: the depth, which repetitions share, and then what the first step feeds. */
    int32_t *prompts[WORK_MAX_IN_FLIGHT];
    unsigned short random[3];
    bool *was_chosen;
    struct round round;
    struct bench_part prefill, decode;
    struct work_ceilings ceilings;
};

static void randomize(struct bench *bench, int32_t *tokens, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = (int32_t)(nrand48(bench->random) % client_model(bench->client)->n_vocab);
}

static struct spec_settings asked_speculation(const struct bench *bench) {
    struct spec_settings settings = setup_speculation(bench->options);
    bool has_draft = client_model(bench->client)->draft != WORK_DRAFT_NONE;
    bool has_shape = settings.n_nodes || settings.max_depth;
    bool looks_up = settings.lookup == SPEC_LOOKUP_ON || (has_shape && !has_draft);
    settings.lookup = looks_up ? SPEC_LOOKUP_ON : SPEC_LOOKUP_OFF;
    settings.is_off |= !looks_up && !has_draft;
    return settings;
}

/* Lanes that had to take turns, or trees that had to shrink, would give other figures. */
static int check_room(const struct bench *bench, uint64_t length, struct err *err) {
    char need[64];
    snprintf(need, sizeof need, "the test needs %" PRIu64 " tokens", length);
    if (setup_check_context(bench->client, bench->options, length, need, err) < 0) return -1;
    uint64_t total = bench->n_lanes * round_up(length, GENERATOR_PAGE_TOKENS);
    uint64_t capacity = client_model(bench->client)->kv_tokens;
    if (total <= capacity) return 0;
    return err_set(err, E2BIG,
                   "the test needs %" PRIu64 " tokens for its %u sequences, but the KV cache holds "
                   "%" PRIu64 "; lower --parallel, or raise --kv-size",
                   total, bench->n_lanes, capacity);
}

/* A worker that somebody else started may not be what the options describe. */
static int check_expert_options(const struct bench *bench, struct err *err) {
    const struct work_model *model = client_model(bench->client);
    const char *routing = bench->options->routing.text;
    bool wants_fixed = is_given(bench->options->fixed_experts);
    if ((routing || wants_fixed) && !model->n_experts)
        return err_set(err, OUTCOME_USAGE, "%s is for mixtures of experts, and %s is dense",
                       routing ? "--routing" : "--fixed-experts", model->source_name);
    if (routing && strcmp(routing, work_routing_name(model->routing)) != 0)
        return err_set(err, OUTCOME_USAGE, "the worker was not started with --routing %s", routing);
    if (wants_fixed && !model->are_experts_fixed)
        return err_set(err, OUTCOME_USAGE, "the worker was not started with --fixed-experts");
    return 0;
}

static int prepare(struct bench *bench, struct err *err) {
    if (check_expert_options(bench, err) < 0) return -1;
    bench->speculation = asked_speculation(bench);
    uint64_t n_decoded = bench->decode.n_steps;
    if (n_decoded && !bench->speculation.is_off) {
        bench->decode.has_lead_in = true;
        bench->decode.n_warm_up_steps = bench->speculation.n_nodes ? 1 : ADAPTING_TOKENS;
        n_decoded =
            1 + max_u64(n_decoded, bench->decode.n_warm_up_steps) + bench->speculation.n_nodes;
    }
    uint64_t length = bench->depth + max_u64(bench->prefill.n_tokens, n_decoded);
    if (check_room(bench, length, err) < 0) return -1;

    struct gguf *header = client_read_header(bench->client, err);
    int status = header ? setup_sampling(bench->options, header, &bench->sampling, err) : -1;
    gguf_free(header);
    if (status < 0) return -1;
    /* With the same tokens each time, a second run would find them in the worker's caches. */
    memcpy(bench->random, &bench->sampling.seed, sizeof bench->random);
    bench->was_chosen = xcalloc(client_model(bench->client)->n_vocab, sizeof *bench->was_chosen);
    bench->generator = generator_new(bench->client, NULL);
    generator_set_speculation(bench->generator, bench->speculation);
    generator_set_max_running(bench->generator, bench->n_lanes);
    for (uint32_t i = 0; i < bench->n_lanes; i++) {
        bench->prompts[i] = xcalloc(length, sizeof *bench->prompts[i]);
        randomize(bench, bench->prompts[i], bench->depth);
    }
    return 0;
}

static void on_prefill(void *context, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    struct round *round = context;
    if (!round->start_ns) round->start_ns = now_ns();
}

static bool on_token(void *context, const struct generation_token *token) {
    struct round *round = context;
    round->n_repeats += round->was_chosen[token->id];
    round->was_chosen[token->id] = true;
    round->end_ns = now_ns();
    if (!round->first_token_ns) round->first_token_ns = round->end_ns;
    round->bar->report(round->bar->context, ++round->n_chosen, round->n_to_choose);
    return true;
}

static void on_end(void *context, const struct generation_end *end) {
    struct round *round = context;
    round->n_running--;
    round->n_evaluated += end->n_prompt - end->n_cached + sub_or_zero(end->n_generated, 1);
    if (end->reason == GENERATION_FAILED) round->failure = end->err;
}

static int run_round(struct bench *bench, const struct client_progress *bar, uint32_t n_prompt,
                     uint32_t n_steps, struct err *err) {
    struct round *round = &bench->round;
    *round = (struct round){bar, .n_to_choose = (uint64_t)n_steps * bench->n_lanes,
                            .was_chosen = bench->was_chosen};
    memset(round->was_chosen, 0, client_model(bench->client)->n_vocab * sizeof *round->was_chosen);
    for (uint32_t i = 0; i < bench->n_lanes; i++, bench->sampling.seed++) {
        struct generation_request request = {
            .prompt = bench->prompts[i],
            .n_prompt = n_prompt,
            .max_tokens = n_steps,
            .sampling = bench->sampling,
            .may_overhang = true,
            .on_prefill = on_prefill,
            .on_token = on_token,
            .on_end = on_end,
            .context = round,
        };
        if (!generation_start(bench->generator, &request, err)) return -1;
        round->n_running++;
    }
    /* Until the sequences are closed too, so that the next round starts with every lane free. */
    while (round->n_running > 0 || generator_load(bench->generator).n_running > 0)
        if (client_wait_once(bench->client, err) < 0) return -1;
    if (!round->failure.code) return 0;
    *err = round->failure;
    return -1;
}

static int time_round(struct bench *bench, struct bench_part *part,
                      const struct client_progress *bar, struct err *err) {
    for (uint32_t i = 0; i < bench->n_lanes; i++)
        randomize(bench, bench->prompts[i] + bench->depth, part->n_tokens);
    struct work_stats before, after;
    if (client_stats(bench->client, &before, err) < 0 ||
        run_round(bench, bar, bench->depth + part->n_tokens, part->has_lead_in + part->n_steps,
                  err) < 0 ||
        client_stats(bench->client, &after, err) < 0)
        return -1;

    struct tally *tally = &part->tally;
    const struct round *round = &bench->round;
    uint64_t n_untimed = part->has_lead_in ? bench->n_lanes : 0;
    uint64_t time_ns = round->end_ns - (n_untimed ? round->first_token_ns : round->start_ns);
    double rate = (double)(round->n_evaluated - n_untimed) * 1e9 / (double)time_ns;
    tally->n_repetitions++;
    tally->rate_sum += rate;
    tally->rate_square_sum += rate * rate;
    tally->time_ns += time_ns;
    tally->tokens += round->n_evaluated - n_untimed;
    tally->passes += after.passes - before.passes - part->has_lead_in;
    tally->nodes += after.nodes - before.nodes - n_untimed;
    tally->draft_passes += after.draft_passes - before.draft_passes;
    tally->draft_nodes += after.draft_nodes - before.draft_nodes;
    tally->whole_ns += round->end_ns - round->start_ns;
    tally->whole_tokens += round->n_evaluated;
    tally->n_chosen += round->n_chosen;
    tally->n_repeats += round->n_repeats;
    hits_add(&tally->experts, &before.experts, &after.experts);
    tally->pass_ns += after.pass_ns - before.pass_ns;
    tally->h2d_bytes += after.h2d_bytes - before.h2d_bytes;
    tally->read_bytes += after.read_bytes - before.read_bytes;
    return 0;
}

/* The first round leaves the depth in the worker's cache, where the timed one finds it. */
static int repeat_once(struct bench *bench, struct bench_part *part, struct err *err) {
    const struct client_progress *bar =
        session_begin_progress(bench->session, part->name, PROGRESS_TOKENS, 0);
    int status = bench->depth ? run_round(bench, bar, bench->depth, 0, err) : 0;
    if (status == 0) status = time_round(bench, part, bar, err);
    session_end_progress(bench->session);
    return status;
}

static int run_part(struct bench *bench, struct bench_part *part, struct err *err) {
    if (part->n_steps == 0 || part->n_tokens == 0) return 0;
    struct bench_part warm_up = *part;
    warm_up.name = "warming up";
    warm_up.n_steps = part->n_warm_up_steps;
    for (int64_t i = 0; i <= integer_or(bench->options->n_warmups, 0); i++) {
        if (repeat_once(bench, &warm_up, err) < 0) return -1;
        warm_up.n_steps = part->n_steps;
    }

    struct setting repetitions = bench->options->repetitions;
    /* A second repetition would meet the same two sets of favourites, and find them cached. */
    bool is_skewed = client_model(bench->client)->routing == WORK_ROUTING_SKEWED;
    uint64_t start_ns = now_ns();
    for (int64_t i = 0; i < integer_or(repetitions, is_skewed ? 1 : DEFAULT_REPETITIONS); i++) {
        if (!is_given(repetitions) && (now_ns() - start_ns) / 1000000000 >= DEFAULT_PATIENCE_S)
            break;
        if (repeat_once(bench, part, err) < 0) return -1;
    }
    return 0;
}

static int measure_ceilings(struct bench *bench, struct err *err) {
    session_begin_progress(bench->session, "measuring the ceilings", PROGRESS_BYTES, 0);
    int status = client_measure(bench->client, &bench->ceilings, err);
    session_end_progress(bench->session);
    return status;
}

/* NAN stands for what was not measured. */
static double ratio(double amount, uint64_t count) {
    return count ? amount / (double)count : NAN;
}

static double per_pass(const struct bench *bench, uint64_t total) {
    return ratio((double)total, bench->decode.tally.passes);
}

static double mean_rate(const struct tally *tally) {
    return ratio(tally->rate_sum, tally->n_repetitions);
}

static double per_token(const struct tally *tally, uint64_t total) {
    return ratio((double)total, tally->whole_tokens);
}

/* A text that runs in circles keeps choosing the same experts. */
static double repeated_share(const struct bench *bench) {
    return ratio((double)bench->decode.tally.n_repeats, bench->decode.tally.n_chosen);
}

static double prefetch_accuracy(const struct tally *tally) {
    return ratio((double)tally->experts.right_guesses, tally->experts.guesses);
}

static void print_traffic(const struct tally *tally) {
    printf("%8s hits: %s\n", "", hits_format(hits_counted(&tally->experts)).text);
    printf("%8s a token: %.2f MB of experts missed, %.2f over the link, %.2f from storage\n", "",
           per_token(tally, tally->experts.missed_bytes) / 1e6,
           per_token(tally, tally->h2d_bytes) / 1e6, per_token(tally, tally->read_bytes) / 1e6);
    if (tally->experts.guesses)
        printf("%8s prefetched: %.1f experts a token, of which %.0f%% were then chosen\n", "",
               per_token(tally, tally->experts.guesses), 100 * prefetch_accuracy(tally));
}

static void print_routing(const struct bench *bench) {
    const struct work_model *model = client_model(bench->client);
    printf("%-8s %10s, with %s experts", "routing", work_routing_name(model->routing),
           model->are_experts_fixed ? "fixed" : "cached");
    if (model->routing == WORK_ROUTING_MODEL && !isnan(repeated_share(bench)))
        printf("; %.0f%% of the decoded tokens were repeats", 100 * repeated_share(bench));
    putchar('\n');
}

static json_t *traffic_json(const struct tally *tally) {
    if (tally->n_repetitions == 0) return json_null();
    /* clang-format off */
    return json_pack("{s:o,s:o,s:o,s:o,s:o,s:o,s:o}",
        "hits", hits_json(hits_counted(&tally->experts)),
        "missed_bytes_per_token", output_json_number(per_token(tally, tally->experts.missed_bytes)),
        "missed_storage_bytes_per_token",
            output_json_number(per_token(tally, tally->experts.missed_storage_bytes)),
        "h2d_bytes_per_token", output_json_number(per_token(tally, tally->h2d_bytes)),
        "storage_bytes_per_token", output_json_number(per_token(tally, tally->read_bytes)),
        "prefetches_per_token", output_json_number(per_token(tally, tally->experts.guesses)),
        "prefetch_accuracy", output_json_number(prefetch_accuracy(tally)));
    /* clang-format on */
}

static json_t *experts_json(const struct bench *bench) {
    const struct work_model *model = client_model(bench->client);
    if (!model->n_experts) return json_null();
    /* clang-format off */
    return json_pack("{s:s,s:b,s:o,s:o,s:o}",
        "routing", work_routing_name(model->routing),
        "fixed", model->are_experts_fixed != 0,
        "repeated_tokens", output_json_number(repeated_share(bench)),
        "prefill", traffic_json(&bench->prefill.tally),
        "decode", traffic_json(&bench->decode.tally));
    /* clang-format on */
}

static void print_part(const struct bench *bench, const struct bench_part *part) {
    const struct tally *tally = &part->tally;
    if (tally->n_repetitions == 0) return;
    double mean = mean_rate(tally);
    printf("%-8s %10.2f tok/s", part->name, mean);
    if (tally->n_repetitions > 1) {
        double squares = fmax(tally->rate_square_sum - mean * tally->rate_sum, 0);
        printf(" +/- %.2f", sqrt(squares / (tally->n_repetitions - 1)));
    }
    printf("  (-r %u, %u tokens", tally->n_repetitions, part->n_steps * part->n_tokens);
    if (bench->n_lanes > 1) printf(" in each of %u sequences", bench->n_lanes);
    if (bench->depth) printf(" at depth %u", bench->depth);
    puts(")");
    if (client_model(bench->client)->n_experts) print_traffic(tally);
}

static void print_path(const char *name, const char *when, double gb_s, double ceiling_gb_s) {
    if (isnan(ceiling_gb_s)) {
        if (gb_s >= 0.005) printf("%-8s %10.2f GB/s %s\n", name, gb_s, when);
        return;
    }
    if (isnan(gb_s))
        printf("%-8s %10.2f GB/s ceiling\n", name, ceiling_gb_s);
    else
        printf("%-8s %10.2f GB/s %s, %.0f%% of the %.2f GB/s ceiling\n", name, gb_s, when,
               100 * gb_s / ceiling_gb_s, ceiling_gb_s);
}

static int report(const struct bench *bench, struct err *err) {
    const struct tally *decode = &bench->decode.tally;
    double pass_ms = ratio((double)decode->time_ns / 1e6, decode->passes);
    double h2d = ratio((double)decode->h2d_bytes, decode->whole_ns); /* a byte a ns is a GB/s */
    double storage = ratio((double)decode->read_bytes, decode->whole_ns);
    bool is_plain = bench->speculation.is_off;
    double round_trip_ms =
        is_plain ? pass_ms - ratio((double)decode->pass_ns / 1e6, decode->passes) : NAN;
    double h2d_ceiling = bench->ceilings.h2d_gb_s > 0 ? bench->ceilings.h2d_gb_s : NAN;
    double storage_ceiling = bench->ceilings.storage_gb_s > 0 ? bench->ceilings.storage_gb_s : NAN;
    double blocks_ceiling =
        bench->ceilings.storage_blocks_s > 0 ? bench->ceilings.storage_blocks_s : NAN;

    if (is_given(bench->options->json)) {
        json_t *result = json_object();
        const struct {
            const char *key;
            double value;
        } fields[] = {
            {"prefill_tok_s", mean_rate(&bench->prefill.tally)},
            {"decode_tok_s", mean_rate(decode)},
            {"pass_ms", pass_ms},
            {"round_trip_ms", round_trip_ms},
            {"tokens_per_pass", per_pass(bench, decode->tokens)},
            {"nodes_per_pass", per_pass(bench, decode->nodes)},
            {"draft_steps_per_pass", per_pass(bench, decode->draft_passes)},
            {"draft_nodes_per_pass", per_pass(bench, decode->draft_nodes)},
            {"h2d_gb_s", h2d},
            {"h2d_ceiling_gb_s", h2d_ceiling},
            {"storage_gb_s", storage},
            {"storage_ceiling_gb_s", storage_ceiling},
            {"storage_ceiling_blocks_s", blocks_ceiling},
        };
        for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
            json_object_set_new(result, fields[i].key, output_json_number(fields[i].value));
        json_object_set_new(result, "experts", experts_json(bench));
        return output_json(result, err);
    }
    print_part(bench, &bench->prefill);
    print_part(bench, &bench->decode);
    if (client_model(bench->client)->n_experts) print_routing(bench);
    if (!isnan(round_trip_ms))
        printf("%-8s %10.2f ms, of which %.3f outside the worker\n", "pass", pass_ms,
               round_trip_ms);
    else if (!isnan(pass_ms))
        printf(
            "%-8s %10.2f ms with drafting: %.2f tokens from %.1f nodes, after %.1f draft steps\n",
            "pass", pass_ms, per_pass(bench, decode->tokens), per_pass(bench, decode->nodes),
            per_pass(bench, decode->draft_passes));
    print_path("H2D", "while decoding", h2d, h2d_ceiling);
    const struct tally *prefill = &bench->prefill.tally;
    if (prefill->read_bytes)
        print_path("storage", "in prefill", ratio((double)prefill->read_bytes, prefill->whole_ns),
                   storage_ceiling);
    if (!prefill->read_bytes || decode->n_repetitions)
        print_path("storage", "while decoding", storage, storage_ceiling);
    return output_flush(err);
}

int command_bench(struct session *session, const struct options *options, struct err *err) {
    struct bench bench = {
        .options = options,
        .session = session,
        .client = session_connect(session, options, err),
        .depth = (uint32_t)integer_or(options->depth, 0),
        .n_lanes = (uint32_t)integer_or(options->parallel, 1),
        .prefill = {.name = "prefill",
                    .n_steps = 1,
                    .n_warm_up_steps = 1,
                    .n_tokens = (uint32_t)integer_or(options->n_prefill, DEFAULT_BENCH_PREFILL)},
        .decode = {.name = "decode",
                   .n_tokens = 1,
                   .n_warm_up_steps = 1,
                   .n_steps = (uint32_t)integer_or(options->n_decode, DEFAULT_BENCH_DECODE)},
    };
    int status = bench.client ? prepare(&bench, err) : -1;
    if (status == 0) status = session_await(session, err);
    if (status == 0) status = run_part(&bench, &bench.prefill, err);
    if (status == 0) status = run_part(&bench, &bench.decode, err);
    if (status == 0 && !is_given(options->no_ceilings)) status = measure_ceilings(&bench, err);
    if (status == 0) status = report(&bench, err);
    generator_free(bench.generator);
    for (uint32_t i = 0; i < bench.n_lanes; i++) free(bench.prompts[i]);
    free(bench.was_chosen);
    return status;
}
