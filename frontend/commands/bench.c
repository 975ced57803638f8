/* `ntx bench`: prefill and decode rates as llama-bench takes them, each from its own runs on random
 * tokens, except that decoding goes through the sampler and the round trip, as in real use. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/output.h"
#include "frontend/commands/commands.h"
#include "frontend/commands/setup.h"
#include "frontend/sequence.h"
#include "shared/util.h"

enum { DEFAULT_REPETITIONS = 5, DEFAULT_PATIENCE_S = 10 };

/* One of the sequences that run side by side. */
struct lane {
    struct sequence *sequence;
    int32_t *tokens; /* the depth, which repetitions share, and then what the next step feeds */
};

/* Totals over the timed repetitions of one part. */
struct tally {
    uint32_t n_repetitions;
    double rate_sum, rate_square_sum; /* tokens a second */
    uint64_t time_ns, passes, h2d_bytes, read_bytes;
};

/* A repetition is n_steps steps of n_tokens in each lane. */
struct part {
    const char *name;
    uint32_t n_steps, n_tokens;
    struct tally tally;
};

struct bench {
    const struct options *options;
    struct session *session;
    struct client *client;
    uint32_t depth, n_lanes;
    struct lane lanes[WORK_MAX_IN_FLIGHT];
    unsigned short random[3];
    struct part prefill, decode;
    struct work_ceilings ceilings;
};

static void randomize(struct bench *bench, int32_t *tokens, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = (int32_t)(nrand48(bench->random) % client_model(bench->client)->n_vocab);
}

static int prepare(struct bench *bench, struct err *err) {
    uint64_t length = bench->depth + max_u64(bench->prefill.n_tokens, bench->decode.n_steps);
    char need[64];
    snprintf(need, sizeof need, "the test needs %" PRIu64 " tokens", length);
    if (setup_check_context(bench->client, bench->options, length, need, err) < 0) return -1;

    struct sampler_params params;
    struct gguf *header = client_read_header(bench->client, err);
    int status = header ? setup_sampling(bench->options, header, &params, err) : -1;
    gguf_free(header);
    if (status < 0) return -1;
    for (uint32_t i = 0; i < bench->n_lanes; i++, params.seed++) {
        struct lane *lane = &bench->lanes[i];
        lane->sequence = sequence_new(bench->client, &params, 0, err);
        if (!lane->sequence) return -1;
        lane->tokens = xcalloc(length, sizeof *lane->tokens);
        randomize(bench, lane->tokens, bench->depth);
    }
    return 0;
}

/* Only the depth may come from the cache: the worker is shown nothing beyond it. */
static int open_at_depth(struct bench *bench, struct lane *lane, struct err *err) {
    uint32_t n_cached, n_shown = (uint32_t)max_u64(bench->depth, 1);
    if (sequence_open(lane->sequence, lane->tokens, n_shown, &n_cached, err) < 0) return -1;
    if (bench->depth == 0) return 0;
    int32_t unused;
    if (sequence_feed(lane->sequence, lane->tokens + n_cached, bench->depth - n_cached, NULL, err) <
        0)
        return -1;
    return sequence_sample(lane->sequence, &unused, err);
}

/* Every lane submits before any waits, so that the worker can put them all in one pass. */
static int step_lanes(struct bench *bench, uint32_t n_tokens, struct err *err) {
    for (struct lane *lane = bench->lanes; lane < bench->lanes + bench->n_lanes; lane++)
        if (sequence_feed(lane->sequence, lane->tokens + bench->depth, n_tokens, NULL, err) < 0)
            return -1;
    for (struct lane *lane = bench->lanes; lane < bench->lanes + bench->n_lanes; lane++)
        if (sequence_sample(lane->sequence, &lane->tokens[bench->depth], err) < 0) return -1;
    return 0;
}

static int time_steps(struct bench *bench, struct part *part, const struct client_progress *bar,
                      struct err *err) {
    uint64_t step_tokens = (uint64_t)part->n_tokens * bench->n_lanes;
    struct work_stats before, after;
    if (client_stats(bench->client, &before, err) < 0) return -1;
    uint64_t start_ns = now_ns();
    for (uint32_t step = 1; step <= part->n_steps; step++) {
        if (step_lanes(bench, part->n_tokens, err) < 0) return -1;
        bar->report(bar->context, step * step_tokens, part->n_steps * step_tokens);
    }
    uint64_t time_ns = now_ns() - start_ns;
    if (client_stats(bench->client, &after, err) < 0) return -1;

    struct tally *tally = &part->tally;
    double rate = (double)(part->n_steps * step_tokens) * 1e9 / (double)time_ns;
    tally->n_repetitions++;
    tally->rate_sum += rate;
    tally->rate_square_sum += rate * rate;
    tally->time_ns += time_ns;
    tally->passes += after.passes - before.passes;
    tally->h2d_bytes += after.h2d_bytes - before.h2d_bytes;
    tally->read_bytes += after.read_bytes - before.read_bytes;
    return 0;
}

static int repeat_once(struct bench *bench, struct part *part, struct err *err) {
    const struct client_progress *bar =
        session_begin_progress(bench->session, part->name, PROGRESS_TOKENS, 0);
    int status = 0;
    for (uint32_t i = 0; status == 0 && i < bench->n_lanes; i++) {
        randomize(bench, bench->lanes[i].tokens + bench->depth, part->n_tokens);
        status = open_at_depth(bench, &bench->lanes[i], err);
    }
    if (status == 0) status = time_steps(bench, part, bar, err);
    for (uint32_t i = 0; status == 0 && i < bench->n_lanes; i++)
        status = sequence_close(bench->lanes[i].sequence, err);
    session_end_progress(bench->session);
    return status;
}

static int run_part(struct bench *bench, struct part *part, struct err *err) {
    if (part->n_steps == 0 || part->n_tokens == 0) return 0;
    struct part warm_up = {.name = "warming up", .n_steps = 1, .n_tokens = part->n_tokens};
    if (repeat_once(bench, &warm_up, err) < 0) return -1;

    struct setting repetitions = bench->options->repetitions;
    uint64_t start_ns = now_ns();
    for (int64_t i = 0; i < integer_or(repetitions, DEFAULT_REPETITIONS); i++) {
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

static double mean_rate(const struct tally *tally) {
    return ratio(tally->rate_sum, tally->n_repetitions);
}

static void print_part(const struct bench *bench, const struct part *part) {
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
}

static void print_path(const char *name, double gb_s, double ceiling_gb_s) {
    if (isnan(ceiling_gb_s)) return;
    if (isnan(gb_s))
        printf("%-8s %10.2f GB/s ceiling\n", name, ceiling_gb_s);
    else
        printf("%-8s %10.2f GB/s while decoding, %.0f%% of the %.2f GB/s ceiling\n", name, gb_s,
               100 * gb_s / ceiling_gb_s, ceiling_gb_s);
}

static int report(const struct bench *bench, struct err *err) {
    const struct tally *decode = &bench->decode.tally;
    double pass_ms = ratio((double)decode->time_ns / 1e6, decode->passes);
    double h2d = ratio((double)decode->h2d_bytes, decode->time_ns); /* a byte a ns is a GB/s */
    double storage = ratio((double)decode->read_bytes, decode->time_ns);
    double h2d_ceiling = bench->ceilings.h2d_gb_s > 0 ? bench->ceilings.h2d_gb_s : NAN;
    double storage_ceiling = bench->ceilings.storage_gb_s > 0 ? bench->ceilings.storage_gb_s : NAN;

    if (is_given(bench->options->json)) {
        json_t *result = json_object();
        const struct {
            const char *key;
            double value;
        } fields[] = {
            {"prefill_tok_s", mean_rate(&bench->prefill.tally)},
            {"decode_tok_s", mean_rate(decode)},
            {"pass_ms", pass_ms},
            {"h2d_gb_s", h2d},
            {"h2d_ceiling_gb_s", h2d_ceiling},
            {"storage_gb_s", storage},
            {"storage_ceiling_gb_s", storage_ceiling},
        };
        for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
            json_object_set_new(result, fields[i].key, output_json_number(fields[i].value));
        return output_json(result, err);
    }
    print_part(bench, &bench->prefill);
    print_part(bench, &bench->decode);
    if (!isnan(pass_ms)) printf("%-8s %10.2f ms\n", "pass", pass_ms);
    print_path("H2D", h2d, h2d_ceiling);
    print_path("storage", storage, storage_ceiling);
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
                    .n_tokens = (uint32_t)integer_or(options->n_prefill, DEFAULT_BENCH_PREFILL)},
        .decode = {.name = "decode",
                   .n_tokens = 1,
                   .n_steps = (uint32_t)integer_or(options->n_decode, DEFAULT_BENCH_DECODE)},
    };
    int status = bench.client ? prepare(&bench, err) : -1;
    if (status == 0) status = session_await(session, err);
    if (status == 0) status = run_part(&bench, &bench.prefill, err);
    if (status == 0) status = run_part(&bench, &bench.decode, err);
    if (status == 0) status = measure_ceilings(&bench, err);
    if (status == 0) status = report(&bench, err);
    for (uint32_t i = 0; i < bench.n_lanes; i++) {
        free(bench.lanes[i].tokens);
        sequence_free(bench.lanes[i].sequence);
    }
    return status;
}
