#include "frontend/cli/batch/job.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "frontend/cli/commands/setup.h"
#include "frontend/cli/outcome.h"
#include "frontend/hub/sha256.h"
#include "frontend/text/input.h"
#include "shared/util.h"

/* A change to what any sum covers needs a new version. */
#define VERSION_PART "1"
#define UNKNOWN_PART "x"

enum { DIGEST_DIGITS = 10, N_SAMPLES = 128, SAMPLE_BYTES = 4096 };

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
    *job = (struct job){.parts[JOB_VERSION] = VERSION_PART, .n_shards = 1};
    if (shard && parse_shard(job, shard, err) < 0) return -1;
    snprintf(job->parts[JOB_SHARD], JOB_PART_BYTES, "%uof%u", job->shard % JOB_MAX_SHARDS,
             job->n_shards % (JOB_MAX_SHARDS + 1));
    return 0;
}

bool job_includes(const struct job *job, const struct input_line *line) {
    return line->ordinal % job->n_shards == job->shard;
}

int job_add_input(struct job *job, struct input *input, struct err *err) {
    struct sha256_ctx hash;
    struct input_line line;
    int status;
    sha256_init(&hash);
    while ((status = input_next(input, &line, err)) > 0) {
        add_text(&hash, line.number, line.text);
        if (!job_includes(job, &line)) continue;
        job->n_requests++;
        job->last_line = line.number;
    }
    set_digest(job, JOB_INPUT, &hash);
    input_rewind(input);
    return status;
}

/* The worker's own file, if we can find and read it. */
static int open_weights(const struct work_model *model, const struct options *options,
                        struct stat *file) {
    const char *path =
        is_given(options->model_file) ? options->model_file.text : model->source_name;
    if (stat(path, file) < 0 || !S_ISREG(file->st_mode) || file->st_dev != model->source_device ||
        file->st_ino != model->source_inode)
        return -1;
    return open(path, O_RDONLY | O_CLOEXEC);
}

/* Two tunings of one model can have the same header. Names and dates would not do, since a job may
 * go on with a copy, on another machine; and reading it all would take minutes. */
static void add_weights(struct job *job, const struct work_model *model,
                        const struct options *options) {
    snprintf(job->parts[JOB_WEIGHTS], JOB_PART_BYTES, UNKNOWN_PART);
    struct stat file;
    int fd = open_weights(model, options, &file);
    if (fd < 0) return;
    struct sha256_ctx hash;
    sha256_init(&hash);
    ssize_t size = 0;
    for (uint32_t i = 0; i < N_SAMPLES && size >= 0; i++) {
        char sample[SAMPLE_BYTES];
        size = pread(fd, sample, sizeof sample, file.st_size / N_SAMPLES * i);
        if (size >= 0) add_text(&hash, i, (struct span){sample, (size_t)size});
    }
    if (size >= 0) set_digest(job, JOB_WEIGHTS, &hash);
    close(fd);
}

/* By their effect, so that it does not matter how they were spelled or whether a default was. */
static int add_options(struct job *job, const struct work_model *model,
                       const struct options *options, const struct gguf *header, struct err *err) {
    enum { TAG_NUMBERS, TAG_STOP, TAG_TEMPLATE, TAG_SKIPPED_LAYERS, TAG_KV_TYPE };
    struct sampler_params p;
    if (setup_sampling(options, header, &p, err) < 0) return -1;
    struct sha256_ctx hash;
    sha256_init(&hash);
    char *numbers = xasprintf("%a %u %a %a %a %" PRId64 " %" PRId64 " %d", p.temperature, p.top_k,
                              p.top_p, p.min_p, p.repeat_penalty, integer_or(options->seed, -1),
                              integer_or(options->n_tokens, -1), is_given(options->ignore_eos));
    add_text(&hash, TAG_NUMBERS, span_of(numbers));
    free(numbers);
    for (size_t i = 0; i < options->n_stops; i++)
        add_text(&hash, TAG_STOP, span_of(options->stops[i]));
    if (is_given(options->template_file)) {
        size_t size;
        char *source = prompt_read(options->template_file.text, &size, err);
        if (!source) return -1;
        add_text(&hash, TAG_TEMPLATE, (struct span){source, size});
        free(source);
    }
    if (model->n_skipped_layers)
        add_text(&hash, TAG_SKIPPED_LAYERS,
                 (struct span){(const char *)model->skipped_layers,
                               div_up(min_u64(model->n_layers, WORK_MAX_LAYERS), 8)});
    if (model->kv_type == WORK_KV_Q8_0) add_text(&hash, TAG_KV_TYPE, span_of("q8_0"));
    set_digest(job, JOB_OPTIONS, &hash);
    return 0;
}

int job_add_model(struct job *job, const struct client *client, const struct options *options,
                  struct err *err) {
    struct gguf *header = client_read_header(client, err);
    if (!header) return -1;
    struct sha256_ctx hash;
    size_t size;
    const void *bytes = gguf_header(header, &size);
    sha256_init(&hash);
    sha256_update(&hash, size, bytes);
    set_digest(job, JOB_HEADER, &hash);
    add_weights(job, client_model(client), options);
    int status = add_options(job, client_model(client), options, header, err);
    gguf_free(header);
    return status;
}

char *job_record_id(const struct job *job, uint32_t line) {
    const char(*parts)[JOB_PART_BYTES] = job->parts;
    return xasprintf(JOB_ID_PREFIX "%s-%s-%s-%s-%s-%s-%u", parts[JOB_VERSION], parts[JOB_INPUT],
                     parts[JOB_HEADER], parts[JOB_WEIGHTS], parts[JOB_OPTIONS], parts[JOB_SHARD],
                     line);
}

static bool do_parts_agree(enum job_part part, struct span ours, struct span theirs) {
    const struct span unknown = span_of(UNKNOWN_PART);
    return span_equals(ours, theirs) ||
           (part == JOB_WEIGHTS && (span_equals(ours, unknown) || span_equals(theirs, unknown)));
}

int job_check_id(const struct job *job, const char *id, uint32_t *line, struct err *err) {
    static const char *const differences[JOB_N_PARTS] = {
        [JOB_VERSION] = "in another version of the batch format",
        [JOB_INPUT] = "from a different input",
        [JOB_HEADER] = "with a different model",
        [JOB_WEIGHTS] = "with a different model",
        [JOB_OPTIONS] = ("with different options (for sampling, -n, --stop, --template, "
                         "--skip-threshold or --kv-type)"),
        [JOB_SHARD] = "for a different --shard",
    };
    if (!span_starts_with(span_of(id), span_of(JOB_ID_PREFIX)))
        return err_set(err, EILSEQ, "not a record's id");
    const char *rest = id + strlen(JOB_ID_PREFIX);
    for (enum job_part part = 0; part < JOB_N_PARTS; part++) {
        struct span theirs = {rest, strcspn(rest, "-")};
        if (!rest[theirs.size]) return err_set(err, EILSEQ, "not a record's id");
        if (!do_parts_agree(part, span_of(job->parts[part]), theirs))
            return err_set(err, ESTALE, "%s", differences[part]);
        rest += theirs.size + 1;
    }
    int64_t number;
    if (parse_int(rest, 1, job->last_line, &number, err) < 0)
        return err_set(err, EILSEQ, "not a record's id");
    *line = (uint32_t)number;
    return 0;
}
