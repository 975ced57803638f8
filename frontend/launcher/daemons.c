#include "frontend/launcher/daemons.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "frontend/cli/attach.h"
#include "frontend/cli/outcome.h"
#include "frontend/cli/table.h"
#include "frontend/hub/companion.h"
#include "frontend/hub/files.h"
#include "frontend/hub/ollama.h"
#include "frontend/launcher/candidates.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/nvidia.h"
#include "frontend/launcher/prefixes.h"
#include "frontend/launcher/privilege.h"
#include "frontend/launcher/signals.h"
#include "shared/ipc/daemon.h"
#include "shared/ipc/io_proto.h"
#include "shared/ipc/socket.h"
#include "shared/ipc/trust.h"
#include "shared/model/gguf.h"
#include "shared/util.h"

/* Anyone may take a name in the abstract namespace, so ours must not be guessable. */
static char *private_address(const char *name) {
    uint64_t nonce;
    if (getrandom(&nonce, sizeof nonce, 0) != sizeof nonce) nonce = now_ns();
    return xasprintf("@ntx-%d-%016" PRIx64 "-%s" TRUST_ADDRESS_OWNER, getpid(), nonce, name,
                     geteuid());
}

static char *choose_address(const struct options *options, const char *name) {
    return options_share_daemons(options) ? attach_address(options, name) : private_address(name);
}

static void add_log_level(struct child *child) {
    if (log_level() == LOG_QUIET) child_add(child, "-q");
    if (log_level() == LOG_VERBOSE) child_add(child, "-v");
}

/* Of one sequence, in whole pages, with room for a draft and for warming up. */
static uint64_t bench_length(const struct options *options) {
    enum { WARM_UP_TOKENS = 32, PAGE_MULTIPLE = 256 };
    int64_t n_prefill = integer_or(options->n_prefill, DEFAULT_BENCH_PREFILL);
    int64_t n_decode = integer_or(options->n_decode, DEFAULT_BENCH_DECODE) + WARM_UP_TOKENS +
                       integer_or(options->draft_nodes, 0);
    uint64_t longest = max_u64((uint64_t)n_prefill, (uint64_t)n_decode);
    return round_up((uint64_t)integer_or(options->depth, 0) + longest, PAGE_MULTIPLE);
}

int64_t daemons_modelfile_context(const char *manifest) {
    struct modelfile modelfile = {0};
    uint64_t n_tokens = 0;
    if (manifest && modelfile_read(&modelfile, manifest, &(struct err){0}) == 0 &&
        !json_whole(json_given(modelfile.parameters, "num_ctx"), WORK_MAX_CTX, &n_tokens))
        n_tokens = 0;
    modelfile_fini(&modelfile);
    return (int64_t)n_tokens;
}

/* Perplexity and a large benchmark know how much context they need. 0 leaves it to the worker. */
static void add_context(struct child *worker, const struct options *options,
                        const struct hub_files *model) {
    enum { USUAL_TOKENS = 4096 }; /* which the worker always has room for */
    uint64_t ctx_size =
        (uint64_t)integer_or(options->ctx_size, daemons_modelfile_context(model->manifest));
    uint64_t kv_size = (uint64_t)integer_or(options->kv_size, 0);
    if (options->command == COMMAND_PERPLEXITY)
        ctx_size = (uint64_t)integer_or(options->chunk_size, DEFAULT_PERPLEXITY_CTX);
    if (options->command == COMMAND_BENCH && !ctx_size && !kv_size) {
        uint64_t length = min_u64(bench_length(options), WORK_MAX_CTX);
        uint64_t total = length * (uint64_t)integer_or(options->parallel, 1);
        if (total > USUAL_TOKENS) {
            ctx_size = length;
            kv_size = total;
        }
    }
    if (ctx_size) child_add_number(worker, "--ctx-size", (int)ctx_size);
    if (kv_size) child_add_number(worker, "--kv-size", (int)kv_size);
}

/* Skewed routing changes its favourites in the middle of what the benchmark decodes. */
static void add_routing(struct child *worker, const struct options *options) {
    if (!is_given(options->routing)) return;
    int64_t n_decode = integer_or(options->n_decode, DEFAULT_BENCH_DECODE);
    child_add_option(worker, "--routing", options->routing.text);
    child_add_number(worker, "--shift-position",
                     (int)(integer_or(options->depth, 0) + n_decode / 2));
}

static void hand_over(struct child *child, const struct options *options,
                      enum option_daemon daemon) {
    for (const struct option_spec *spec = option_specs; spec->names[0]; spec++) {
        const struct setting *setting = (const void *)((const char *)options + spec->offset);
        if (spec->daemon != daemon || !is_given(*setting)) continue;
        if (spec->value)
            child_add_option(child, spec->names[0], setting->text);
        else
            child_add(child, spec->names[0]);
    }
}

/* All but its files. */
static void describe_ioserver(struct daemons *daemons, const struct options *options) {
    struct child *ioserver = &daemons->ioserver;
    child_add_option(ioserver, "--listen", daemons->ioserver_address);
    hand_over(ioserver, options, OPTION_FOR_IOSERVER);
    add_log_level(ioserver);
    child_add(ioserver, "--");
}

static void add_files(struct child *ioserver, const struct hub_files *files) {
    for (size_t i = 0; i < files->count; i++) child_add(ioserver, files->paths[i]);
}

static void describe_worker(struct daemons *daemons, const struct options *options,
                            const struct hub_files *model) {
    struct child *worker = &daemons->worker;
    child_add_option(worker, "--listen", daemons->worker_address);
    child_add_option(worker, "--ioserver", daemons->ioserver_address);
    hand_over(worker, options, OPTION_FOR_WORKER);
    add_context(worker, options, model);
    add_routing(worker, options);
    prefixes_share_with(worker);
    if (options->command == COMMAND_PLAN) child_add(worker, "--plan-only");
    add_log_level(worker);
}

static int start_one(struct child *child, int error_fd, struct err *err) {
    return child_start_daemon(child, error_fd, err) < 0 ? -1 : child_await_report(child, err);
}

/* Root has no business in the user's run directory, so the address is always private. */
static int reserve_ioserver(struct daemons *daemons, const struct options *options, uid_t user,
                            struct err *err) {
    char *number = xasprintf("%u", user);
    child_add_option(&daemons->ioserver, "--user", number);
    free(number);
    daemons->ioserver_address = private_address(DAEMON_IOSERVER_SOCKET);
    describe_ioserver(daemons, options);
    return child_reserve(&daemons->ioserver, err);
}

bool daemons_may_be_needed(const struct options *options) {
    switch (options->command) {
    case COMMAND_TOKENIZE:
    case COMMAND_TEMPLATE:
    case COMMAND_PULL:
    case COMMAND_SHOW:
    case COMMAND_RM:
    case COMMAND_DOCTOR: return false;
    default: return options->model || is_given(options->nvme);
    }
}

static bool may_use_gpu(const struct options *options) {
    return !is_given(options->backend) || strcmp(options->backend.text, "cpu") != 0;
}

int daemons_prepare(struct daemons *daemons, struct options *options, struct err *err) {
    *daemons = DAEMONS;
    uid_t user;
    if (child_find_programs(err) < 0 || privilege_choose_user(options, &user, err) < 0) return -1;
    if (user == 0) return 0;
    options->has_root_reader = daemons_may_be_needed(options);
    bool may_start_worker = options->has_root_reader || options->command == COMMAND_SERVE;
    if (may_start_worker && may_use_gpu(options)) nvidia_make_devices();
    if (options->has_root_reader && reserve_ioserver(daemons, options, user, err) < 0) return -1;
    return privilege_drop(options, user, err);
}

static bool is_word(struct setting setting, const char *word) {
    return is_given(setting) && strcmp(setting.text, word) == 0;
}

/* The ioserver does not start if it cannot open one of its files. */
static bool is_readable(const char *companion) {
    struct err err;
    struct gguf *header = gguf_read_file(companion, &err);
    bool is_read = header != NULL;
    if (!is_read) log_note("going on without the model's MTP layer: %s", err.text);
    gguf_free(header);
    return is_read;
}

/* The worker decides which of these to use, if any. A benchmark's random prompts would say nothing
 * about a small model that nobody has named. */
static void offer_drafts(struct daemons *daemons, const struct options *options,
                         const struct hub_files *model, int source) {
    bool wants_mtp = is_word(options->draft_model, "mtp");
    char *companion = companion_find(model->paths[0]);
    if (companion && (wants_mtp || is_readable(companion))) {
        child_add(&daemons->ioserver, companion);
        child_add_number(&daemons->worker, "--companion-source", source++);
    }
    free(companion);
    if (wants_mtp || options->command == COMMAND_BENCH) return;
    struct hub_files candidates =
        candidates_find(model, (size_t)sub_or_zero(IO_MAX_SOURCES, (uint64_t)source));
    add_files(&daemons->ioserver, &candidates);
    if (candidates.count)
        child_add_number(&daemons->worker, "--candidate-source", source);
    else
        child_add(&daemons->worker, "--suggest-draft");
    hub_files_fini(&candidates);
}

static int add_draft(struct daemons *daemons, const struct options *options,
                     const struct hub_files *model, struct err *err) {
    struct setting draft = options->draft_model;
    int first_source = is_given(options->nvme) ? 1 : (int)model->count;
    bool is_auto = !is_given(draft) || is_word(draft, "auto");
    bool is_idle = is_given(options->no_spec) || options->command == COMMAND_PERPLEXITY;
    if (is_word(draft, "none") || (is_auto && (is_idle || is_given(options->self_spec)))) {
        child_add_option(&daemons->worker, "--mtp", "off");
    } else if (is_auto || is_word(draft, "mtp")) {
        if (!is_auto) child_add_option(&daemons->worker, "--mtp", "on");
        if (model->count) offer_drafts(daemons, options, model, first_source);
    } else {
        struct hub_files files;
        if (models_resolve(options, draft.text, &files, err) < 0) return -1;
        add_files(&daemons->ioserver, &files);
        hub_files_fini(&files);
        child_add_number(&daemons->worker, "--draft-source", first_source);
    }
    return 0;
}

int daemons_start(struct daemons *daemons, const struct options *options,
                  const struct hub_files *model, int error_fd, struct err *err) {
    if (!daemons->ioserver_address) {
        daemons->ioserver_address = choose_address(options, DAEMON_IOSERVER_SOCKET);
        describe_ioserver(daemons, options);
    }
    if (!is_given(options->nvme)) add_files(&daemons->ioserver, model);
    if (add_draft(daemons, options, model, err) < 0) return -1;
    daemons->worker_address = choose_address(options, DAEMON_GPUWORKER_SOCKET);
    describe_worker(daemons, options, model);

    if (start_one(&daemons->ioserver, error_fd, err) < 0) return -1;
    return start_one(&daemons->worker, error_fd, err);
}

bool daemons_are_running(struct daemons *daemons) {
    return child_is_running(&daemons->ioserver) && child_is_running(&daemons->worker);
}

static bool has_refused_usage(const struct child *child) {
    enum { USAGE_STATUS = 2 };
    return WIFEXITED(child->wait_status) && WEXITSTATUS(child->wait_status) == USAGE_STATUS;
}

/* A crash is the cause of whatever else went wrong, and the ioserver's of the worker's. A daemon
 * that has reported a failure exits with 1, which is no news. */
static int find_cause(const struct daemons *daemons, int status, struct err *err) {
    if (child_check_crash(&daemons->ioserver, err) < 0) return -1;
    if (child_check_crash(&daemons->worker, err) < 0) return -1;
    if (status < 0 &&
        (has_refused_usage(&daemons->ioserver) || has_refused_usage(&daemons->worker)))
        err->code = OUTCOME_USAGE;
    if (status < 0) return -1;
    if (child_check_exit(&daemons->ioserver, err) < 0) return -1;
    return child_check_exit(&daemons->worker, err);
}

/* One that was killed has left its socket. */
static void stop_one(struct child *child, char **address) {
    struct err ignored;
    child_fini(child);
    if (*address) socket_remove_stale(*address, &ignored);
    free(*address);
    *address = NULL;
}

void daemons_fini(struct daemons *daemons) {
    stop_one(&daemons->worker, &daemons->worker_address);
    stop_one(&daemons->ioserver, &daemons->ioserver_address);
}

int daemons_stop(struct daemons *daemons, int status, struct err *err) {
    daemons_fini(daemons);
    /* After a signal to stop, their ends are no surprise: a service manager signals everyone. */
    return signals_stop() ? status : find_cause(daemons, status, err);
}
