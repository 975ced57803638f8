#include "frontend/cli/batch/job.h"

#include <errno.h>
#include <inttypes.h>
#include <nettle/base16.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/outcome.h"
#include "frontend/hub/sha256.h"
#include "frontend/text/input.h"
#include "shared/util.h"

/* A change to what any sum covers needs a new version. */
enum { FORMAT_VERSION = 2, DIGEST_DIGITS = 10, LINE_DIGITS = 16 };

static uint64_t first_digits(struct sha256_ctx hash, int n_digits) {
    struct sha256_hex hex = sha256_finish(&hash);
    hex.text[n_digits] = '\0';
    return strtoull(hex.text, NULL, 16);
}

static void set_digest(struct job *job, enum job_part part, struct sha256_ctx *hash) {
    snprintf(job->parts[part], JOB_PART_BYTES, "%.*s", DIGEST_DIGITS, sha256_finish(hash).text);
}

/* Each text follows its tag and size, so that no two lists of them run together alike. */
static void add_text(struct sha256_ctx *hash, uint32_t tag, struct span text) {
    char head[48];
    int size = snprintf(head, sizeof head, "%u %zu ", tag, text.size);
    sha256_update(hash, (size_t)size, (const uint8_t *)head);
    sha256_update(hash, text.size, (const uint8_t *)text.data);
}

static int parse_shard(struct job *job, const char *text, struct err *err) {
    char *index_text = xstrdup(text), *slash = strchr(index_text, '/');
    int64_t index = 0, count = 0;
    if (slash) *slash = '\0';
    bool is_valid = slash && parse_int(slash + 1, 1, JOB_MAX_SHARDS, &count, err) == 0 &&
                    parse_int(index_text, 0, count - 1, &index, err) == 0;
    free(index_text);
    if (!is_valid)
        return err_set(err, OUTCOME_USAGE,
                       "--shard takes I/N, with I from 0 to N - 1 and N at most %d, not '%s'",
                       JOB_MAX_SHARDS, text);
    job->shard = (uint32_t)index;
    job->n_shards = (uint32_t)count;
    return 0;
}

int job_init(struct job *job, const char *shard, struct err *err) {
    *job = (struct job){.n_shards = 1};
    if (shard && parse_shard(job, shard, err) < 0) return -1;
    snprintf(job->parts[JOB_SHARD], JOB_PART_BYTES, "%uof%u", job->shard % JOB_MAX_SHARDS,
             job->n_shards % (JOB_MAX_SHARDS + 1));
    return 0;
}

bool job_includes(const struct job *job, const struct input_line *line) {
    return line->ordinal % job->n_shards == job->shard;
}

struct job_line job_line_of(const struct input_line *line) {
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, line->text.size, (const uint8_t *)line->text.data);
    return (struct job_line){first_digits(hash, LINE_DIGITS), line->number};
}

int job_add_input(struct job *job, struct input *input, struct err *err) {
    struct input_line line;
    int status;
    while ((status = input_next(input, &line, err)) > 0) {
        if (!job_includes(job, &line)) continue;
        job->n_requests++;
        job->last_line = line.number;
    }
    input_rewind(input);
    return status;
}

int job_input_starts_with(struct input *input, uint64_t sum, struct err *err) {
    struct sha256_ctx hash;
    struct input_line line;
    int status;
    sha256_init(&hash);
    while ((status = input_next(input, &line, err)) > 0) {
        add_text(&hash, line.number, line.text);
        if (first_digits(hash, DIGEST_DIGITS) == sum) break;
    }
    input_rewind(input);
    return status;
}

static void add_weights(struct job *job, const struct work_fingerprint *fingerprint) {
    _Static_assert(2 * sizeof *fingerprint < JOB_PART_BYTES, "it must fit as text");
    base16_encode_update(job->parts[JOB_WEIGHTS], sizeof *fingerprint,
                         (const uint8_t *)fingerprint);
}

/* Adds nothing for NULL or an empty object. */
static void add_json(struct sha256_ctx *hash, uint32_t tag, const json_t *json) {
    if (json_object_size(json) + json_array_size(json) == 0) return;
    char *text = json_dumps(json, JSON_COMPACT | JSON_SORT_KEYS);
    add_text(hash, tag, span_of(text ? text : ""));
    free(text);
}

/* By their effect, so that it does not matter how they were spelled or whether a default was. What
 * was added later counts only if it is used, so that earlier records keep their ids. */
static int add_options(struct job *job, const struct model *model, const struct options *options,
                       struct err *err) {
    enum {
        TAG_NUMBERS,
        TAG_STOP,
        TAG_TEMPLATE,
        TAG_SKIPPED_LAYERS,
        TAG_KV_TYPE,
        TAG_PENALTIES,
        TAG_VARIABLES,
        TAG_SYSTEM,
        TAG_EXAMPLES,
        TAG_REASONING_BUDGET,
    };
    const struct work_model *facts = client_model(model->client);
    const struct turn_params *turn = &model->defaults;
    const struct sampler_params p = turn->sampling;
    int64_t limit = turn->max_tokens == GENERATION_NO_LIMIT ? -1 : (int64_t)turn->max_tokens;
    struct sha256_ctx hash;
    sha256_init(&hash);
    char *numbers =
        xasprintf("%a %u %a %a %a %" PRId64 " %" PRId64 " %d", p.temperature, p.top_k, p.top_p,
                  p.min_p, p.repeat_penalty, turn->seed, limit, turn->ignores_eos);
    add_text(&hash, TAG_NUMBERS, span_of(numbers));
    free(numbers);
    for (size_t i = 0; i < turn->n_stops; i++) add_text(&hash, TAG_STOP, span_of(turn->stops[i]));
    if (is_given(options->template_file)) {
        size_t size;
        char *source = prompt_read(options->template_file.text, &size, err);
        if (!source) return -1;
        add_text(&hash, TAG_TEMPLATE, (struct span){source, size});
        free(source);
    }
    if (facts->n_skipped_layers)
        add_text(&hash, TAG_SKIPPED_LAYERS,
                 (struct span){(const char *)facts->skipped_layers,
                               div_up(min_u64(facts->n_layers, WORK_MAX_LAYERS), 8)});
    if (facts->kv_type == WORK_KV_Q8_0) add_text(&hash, TAG_KV_TYPE, span_of("q8_0"));
    if (p.presence_penalty != 0 || p.frequency_penalty != 0 ||
        (p.penalty_window != SAMPLER_PENALTY_WINDOW && is_given(options->repeat_last_n))) {
        numbers = xasprintf("%a %a %u", p.presence_penalty, p.frequency_penalty, p.penalty_window);
        add_text(&hash, TAG_PENALTIES, span_of(numbers));
        free(numbers);
    }
    add_json(&hash, TAG_VARIABLES, model->variables);
    add_json(&hash, TAG_SYSTEM, model->system);
    add_json(&hash, TAG_EXAMPLES, model->examples);
    if (turn->limits_reasoning) {
        numbers = xasprintf("%" PRIu32, turn->max_reasoning);
        add_text(&hash, TAG_REASONING_BUDGET, span_of(numbers));
        free(numbers);
    }
    set_digest(job, JOB_OPTIONS, &hash);
    return 0;
}

int job_add_model(struct job *job, const struct model *model, const struct options *options,
                  struct err *err) {
    const struct client *client = model->client;
    struct gguf *header = client_read_header(client, err);
    if (!header) return -1;
    struct sha256_ctx hash;
    size_t size;
    const void *bytes = gguf_header(header, &size);
    sha256_init(&hash);
    sha256_update(&hash, size, bytes);
    set_digest(job, JOB_HEADER, &hash);
    add_weights(job, &client_model(client)->fingerprint);
    gguf_free(header);
    return add_options(job, model, options, err);
}

char *job_record_id(const struct job *job, struct job_line line) {
    const char(*parts)[JOB_PART_BYTES] = job->parts;
    return xasprintf(JOB_ID_PREFIX "%d-%0*" PRIx64 "-%s-%s-%s-%s-%u", FORMAT_VERSION, LINE_DIGITS,
                     line.sum, parts[JOB_HEADER], parts[JOB_WEIGHTS], parts[JOB_OPTIONS],
                     parts[JOB_SHARD], line.number);
}

/* Takes a number and the character `then` off `*text`. */
static bool take_number(const char **text, int base, char then, uint64_t *number) {
    char *end;
    *number = strtoull(*text, &end, base);
    bool is_taken = end > *text && *end == then;
    *text = end + 1;
    return is_taken;
}

static bool do_parts_agree(uint64_t version, enum job_part part, struct span ours,
                           struct span theirs) {
    if (version == 1 && part == JOB_WEIGHTS)
        return span_equals(theirs, span_of("x")) ||
               span_equals(theirs, span_slice(ours, 0, DIGEST_DIGITS));
    return span_equals(ours, theirs);
}

int job_parse_id(const struct job *job, const char *id, struct job_line *line, struct err *err) {
    static const char *const differences[JOB_N_PARTS] = {
        [JOB_HEADER] = "with a different model",
        [JOB_WEIGHTS] = "with a different model",
        [JOB_OPTIONS] = ("with different options (for sampling, -n, --stop, --template, "
                         "--skip-threshold or --kv-type)"),
        [JOB_SHARD] = "for a different --shard",
    };
    if (!span_starts_with(span_of(id), span_of(JOB_ID_PREFIX)))
        return err_set(err, EILSEQ, "not a record's id");
    const char *rest = id + strlen(JOB_ID_PREFIX);
    uint64_t version, number;
    if (!take_number(&rest, 10, '-', &version)) return err_set(err, EILSEQ, "not a record's id");
    if (version < 1 || version > FORMAT_VERSION)
        return err_set(err, ESTALE, "was written in another version of the batch format");
    if (!take_number(&rest, 16, '-', &line->sum)) return err_set(err, EILSEQ, "not a record's id");
    for (enum job_part part = 0; part < JOB_N_PARTS; part++) {
        struct span theirs = {rest, strcspn(rest, "-")};
        if (!rest[theirs.size]) return err_set(err, EILSEQ, "not a record's id");
        if (!do_parts_agree(version, part, span_of(job->parts[part]), theirs))
            return err_set(err, ESTALE, "was written %s", differences[part]);
        rest += theirs.size + 1;
    }
    if (!take_number(&rest, 10, '\0', &number) || number < 1 || number > INPUT_MAX_LINES)
        return err_set(err, EILSEQ, "not a record's id");
    line->number = (uint32_t)number;
    return (int)version;
}
