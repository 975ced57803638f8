#include "gpuworker/serve/settings.h"

#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared/ipc/daemon.h"
#include "shared/util.h"

static const char help[] =
    "Usage: ntx-gpuworker [OPTION]...\n"
    "Runs the model that an ntx-ioserver serves, for any number of ntx-frontends.\n"
    "`ntx` starts it for you.\n"
    "\n"
    "  --listen ADDRESS       its socket (" DAEMON_GPUWORKER_SOCKET " in the run directory)\n"
    "  --ioserver ADDRESS     the ioserver's (" DAEMON_IOSERVER_SOCKET " in the run directory)\n"
    "  --group NAME           let this group's members attach too\n"
    "  --backend NAME         auto, cuda or cpu (auto)\n"
    "  --device N             which GPU (0)\n"
    "  --matmul PATH          tensor cores for batches: f16, int8, or auto for the faster (auto)\n"
    "  --vram SIZE            all the VRAM that it may use (what is free, less the reserve)\n"
    "  --vram-reserve SIZE    left free when --vram is not given (1G)\n"
    "  --ram SIZE             host memory for weights and rings (most of what is available)\n"
    "  --pin-limit SIZE       pin no more host memory than this (no limit)\n"
    "  --cpu-share X          auto, or from 0 to 1: what the CPU computes of the weights in RAM\n"
    "  --threads N            for the CPU (one for each core)\n"
    "  -c, --ctx-size N       tokens in a sequence (the model's own, as far as memory holds it)\n"
    "  --pass-tokens N        of a prompt in one pass (as many as pay)\n"
    "  --kv-type TYPE         f16, or q8_0 for a KV cache of half the size (f16)\n"
    "  --kv-size N            the most tokens of all sequences together (what memory holds)\n"
    "  --cache-ram SIZE       host memory for idle prefixes (some of what the weights leave)\n"
    "  --cache-disk SIZE      keep so much of prefixes on disk, across restarts (none)\n"
    "  --cache-dir DIR        where (prefixes in ntx's cache)\n"
    "  --keep-fd N            without --cache-disk: a memfd in which prefixes outlast this worker\n"
    "  --keep-size SIZE       the most that it holds\n"
    "  --draft-source N       the ioserver's sources from N on, counted from 0, are a draft model\n"
    "  --companion-source N   the same for a file that may hold its MTP layer, and is left if not\n"
    "  --candidate-source N   each source from N on is a small model, to draft if that should "
    "gain\n"
    "  --suggest-draft        if a small model that is not there should gain, say how to get it\n"
    "  --mtp WHEN             draft with the MTP layer: on, off, or auto if that should gain "
    "(auto)\n"
    "  --self-spec            draft with the layers that are in VRAM\n"
    "  --skip-threshold X     skip middle layers whose input and output are more alike than X\n"
    "  --routing KIND         for benchmarks: model, uniform or skewed choice of experts (model)\n"
    "  --shift-position N     for benchmarks: where skewed routing changes its favourites (0)\n"
    "  --fixed-experts        for benchmarks: experts stay where loading put them\n"
    "  --reads WHO            who starts the reads of experts: auto, host or device (auto)\n"
    "  --plan-only            describe the placement, and load nothing\n"
    "  --launcher-fd N        report the start there, and stop when it closes\n"
    "  -q, -v                 say less, or more\n"
    "  --help, --version\n";

enum {
    OPT_LISTEN = 256,
    OPT_IOSERVER,
    OPT_GROUP,
    OPT_BACKEND,
    OPT_DEVICE,
    OPT_MATMUL,
    OPT_VRAM,
    OPT_VRAM_RESERVE,
    OPT_RAM,
    OPT_PIN_LIMIT,
    OPT_CPU_SHARE,
    OPT_THREADS,
    OPT_PASS_TOKENS,
    OPT_KV_TYPE,
    OPT_KV_SIZE,
    OPT_CACHE_RAM,
    OPT_CACHE_DISK,
    OPT_CACHE_DIR,
    OPT_KEEP_FD,
    OPT_KEEP_SIZE,
    OPT_DRAFT_SOURCE,
    OPT_COMPANION_SOURCE,
    OPT_CANDIDATE_SOURCE,
    OPT_SUGGEST_DRAFT,
    OPT_MTP,
    OPT_SELF_SPEC,
    OPT_SKIP_THRESHOLD,
    OPT_ROUTING,
    OPT_SHIFT_POSITION,
    OPT_FIXED_EXPERTS,
    OPT_READS,
    OPT_PLAN_ONLY,
    OPT_LAUNCHER_FD,
    OPT_HELP,
    OPT_VERSION
};

static const struct option options[] = {
    {"listen", required_argument, NULL, OPT_LISTEN},
    {"ioserver", required_argument, NULL, OPT_IOSERVER},
    {"group", required_argument, NULL, OPT_GROUP},
    {"backend", required_argument, NULL, OPT_BACKEND},
    {"device", required_argument, NULL, OPT_DEVICE},
    {"matmul", required_argument, NULL, OPT_MATMUL},
    {"vram", required_argument, NULL, OPT_VRAM},
    {"vram-reserve", required_argument, NULL, OPT_VRAM_RESERVE},
    {"ram", required_argument, NULL, OPT_RAM},
    {"pin-limit", required_argument, NULL, OPT_PIN_LIMIT},
    {"cpu-share", required_argument, NULL, OPT_CPU_SHARE},
    {"threads", required_argument, NULL, OPT_THREADS},
    {"ctx-size", required_argument, NULL, 'c'},
    {"pass-tokens", required_argument, NULL, OPT_PASS_TOKENS},
    {"kv-type", required_argument, NULL, OPT_KV_TYPE},
    {"kv-size", required_argument, NULL, OPT_KV_SIZE},
    {"cache-ram", required_argument, NULL, OPT_CACHE_RAM},
    {"cache-disk", required_argument, NULL, OPT_CACHE_DISK},
    {"cache-dir", required_argument, NULL, OPT_CACHE_DIR},
    {"keep-fd", required_argument, NULL, OPT_KEEP_FD},
    {"keep-size", required_argument, NULL, OPT_KEEP_SIZE},
    {"draft-source", required_argument, NULL, OPT_DRAFT_SOURCE},
    {"companion-source", required_argument, NULL, OPT_COMPANION_SOURCE},
    {"candidate-source", required_argument, NULL, OPT_CANDIDATE_SOURCE},
    {"suggest-draft", no_argument, NULL, OPT_SUGGEST_DRAFT},
    {"mtp", required_argument, NULL, OPT_MTP},
    {"self-spec", no_argument, NULL, OPT_SELF_SPEC},
    {"skip-threshold", required_argument, NULL, OPT_SKIP_THRESHOLD},
    {"routing", required_argument, NULL, OPT_ROUTING},
    {"shift-position", required_argument, NULL, OPT_SHIFT_POSITION},
    {"fixed-experts", no_argument, NULL, OPT_FIXED_EXPERTS},
    {"reads", required_argument, NULL, OPT_READS},
    {"plan-only", no_argument, NULL, OPT_PLAN_ONLY},
    {"launcher-fd", required_argument, NULL, OPT_LAUNCHER_FD},
    {"help", no_argument, NULL, OPT_HELP},
    {"version", no_argument, NULL, OPT_VERSION},
    {0},
};

static int parse_count(const char *text, unsigned most, unsigned *count, struct err *err) {
    int64_t value;
    if (parse_int(text, 0, most, &value, err) < 0) return -1;
    *count = (unsigned)value;
    return 0;
}

static int parse_backend(struct settings *s, const char *name, struct err *err) {
    static const char *const names[] = {"auto", "cuda", "cpu"};
    for (s->backend = SETTINGS_AUTO; s->backend <= SETTINGS_CPU; s->backend++)
        if (strcmp(name, names[s->backend]) == 0) return 0;
    return err_set(err, EINVAL, "'%s' is not auto, cuda or cpu", name);
}

static int parse_matmul(struct settings *s, const char *name, struct err *err) {
    static const char *const names[] = {"auto", "f16", "int8"};
    for (s->matmul = KERN_MATMUL_AUTO; s->matmul <= KERN_MATMUL_INT8; s->matmul++)
        if (strcmp(name, names[s->matmul]) == 0) return 0;
    return err_set(err, EINVAL, "'%s' is not auto, f16 or int8", name);
}

static int parse_kv_type(struct settings *s, const char *name, struct err *err) {
    s->kv_type = strcmp(name, "q8_0") == 0 ? WORK_KV_Q8_0 : WORK_KV_F16;
    if (s->kv_type == WORK_KV_Q8_0 || strcmp(name, "f16") == 0) return 0;
    return err_set(err, EINVAL, "'%s' is not f16 or q8_0", name);
}

static int parse_routing(struct settings *s, const char *name, struct err *err) {
    for (s->routing = WORK_ROUTING_MODEL; s->routing < WORK_N_ROUTINGS; s->routing++)
        if (strcmp(name, work_routing_name(s->routing)) == 0) return 0;
    return err_set(err, EINVAL, "'%s' is not model, uniform or skewed", name);
}

static int parse_reads(struct settings *s, const char *name, struct err *err) {
    static const char *const names[] = {"auto", "host", "device"};
    for (s->reads = DISPATCH_READS_AUTO; s->reads <= DISPATCH_READS_DEVICE; s->reads++)
        if (strcmp(name, names[s->reads]) == 0) return 0;
    return err_set(err, EINVAL, "'%s' is not auto, host or device", name);
}

static int choose_draft(struct settings *s, enum work_draft draft, struct err *err) {
    if (s->draft != WORK_DRAFT_NONE && s->draft != draft)
        return err_set(err, EINVAL, "a draft model and --self-spec exclude each other");
    s->draft = draft;
    return 0;
}

static int parse_source(struct settings *s, const char *text, uint32_t *source, struct err *err) {
    const struct model_sources *all = &s->sources;
    bool has_offers = all->companion || all->first_candidate;
    int64_t number;
    if (*source || all->first_draft || (has_offers && source == &all->first_draft))
        return err_set(err, EINVAL, "a draft's source was given already");
    if (parse_int(text, 1, INT_MAX, &number, err) < 0) return -1;
    *source = (uint32_t)number;
    return 0;
}

static int parse_mtp(struct settings *s, const char *name, struct err *err) {
    static const char *const names[] = {"auto", "on", "off"};
    for (s->mtp = SETTINGS_MTP_AUTO; s->mtp <= SETTINGS_MTP_OFF; s->mtp++)
        if (strcmp(name, names[s->mtp]) == 0) return 0;
    return err_set(err, EINVAL, "'%s' is not auto, on or off", name);
}

static bool is_fraction(const char *text, double *value) {
    char *end;
    *value = strtod(text, &end);
    return end > text && !*end && *value >= 0 && *value <= 1;
}

static int parse_threshold(const char *text, double *threshold, struct err *err) {
    if (is_fraction(text, threshold) && *threshold > 0) return 0;
    return err_set(err, EINVAL, "'%s' is not a number above 0 and at most 1", text);
}

static int parse_share(const char *text, double *share, struct err *err) {
    if (is_fraction(text, share)) return 0;
    *share = -1;
    return strcmp(text, "auto") == 0
               ? 0
               : err_set(err, EINVAL, "'%s' is not auto or a number from 0 to 1", text);
}

static int replace(char **text, const char *with) {
    free(*text);
    *text = xstrdup(with);
    return 0;
}

static int take_option(struct settings *s, int option, const char *value, struct err *err) {
    switch (option) {
    case OPT_LISTEN: return replace(&s->address, value);
    case OPT_IOSERVER: return replace(&s->ioserver_address, value);
    case OPT_GROUP: s->group = value; return 0;
    case OPT_BACKEND: return parse_backend(s, value, err);
    case OPT_DEVICE: return parse_count(value, INT_MAX, &s->device, err);
    case OPT_MATMUL: return parse_matmul(s, value, err);
    case OPT_VRAM: return parse_size(value, &s->budgets.vram_bytes, err);
    case OPT_VRAM_RESERVE: return parse_size(value, &s->vram_reserve_bytes, err);
    case OPT_RAM: return parse_size(value, &s->budgets.ram_bytes, err);
    case OPT_PIN_LIMIT: return parse_size(value, &s->pin_limit_bytes, err);
    case OPT_CPU_SHARE: return parse_share(value, &s->cpu_share, err);
    case OPT_THREADS: return parse_count(value, 1024, &s->n_threads, err);
    case 'c': return parse_count(value, WORK_MAX_CTX, &s->ctx_size, err);
    case OPT_PASS_TOKENS: return parse_count(value, WORK_MAX_PASS_NODES, &s->pass_tokens, err);
    case OPT_KV_TYPE: return parse_kv_type(s, value, err);
    case OPT_KV_SIZE: return parse_count(value, INT_MAX, &s->kv_size, err);
    case OPT_CACHE_RAM: return parse_size(value, &s->cache_ram_bytes, err);
    case OPT_CACHE_DISK: return parse_size(value, &s->cache_disk_bytes, err);
    case OPT_CACHE_DIR:
        s->cache_dir = value;
        return *value ? 0 : err_set(err, EINVAL, "it is empty");
    case OPT_KEEP_FD: return parse_count(value, INT_MAX, (unsigned *)&s->keep_fd, err);
    case OPT_KEEP_SIZE: return parse_size(value, &s->keep_bytes, err);
    case OPT_DRAFT_SOURCE:
        if (parse_source(s, value, &s->sources.first_draft, err) < 0) return -1;
        return choose_draft(s, WORK_DRAFT_MODEL, err);
    case OPT_COMPANION_SOURCE: return parse_source(s, value, &s->sources.companion, err);
    case OPT_CANDIDATE_SOURCE: return parse_source(s, value, &s->sources.first_candidate, err);
    case OPT_SUGGEST_DRAFT: s->suggests_draft = true; return 0;
    case OPT_MTP: return parse_mtp(s, value, err);
    case OPT_SELF_SPEC: return choose_draft(s, WORK_DRAFT_SELF, err);
    case OPT_SKIP_THRESHOLD: return parse_threshold(value, &s->skip_threshold, err);
    case OPT_ROUTING: return parse_routing(s, value, err);
    case OPT_SHIFT_POSITION: return parse_count(value, INT_MAX, &s->shift_position, err);
    case OPT_FIXED_EXPERTS: s->are_experts_fixed = true; return 0;
    case OPT_READS: return parse_reads(s, value, err);
    case OPT_LAUNCHER_FD: return parse_count(value, INT_MAX, (unsigned *)&s->launcher_fd, err);
    case OPT_PLAN_ONLY: s->plan_only = true; return 0;
    case 'q': s->log_level = LOG_QUIET; return 0;
    case 'v': s->log_level = LOG_VERBOSE; return 0;
    case OPT_HELP: fputs(help, stdout); return 1;
    case OPT_VERSION: puts("ntx-gpuworker " PACKAGE_VERSION); return 1;
    case ':': return err_set(err, EINVAL, "it needs a value");
    default: return err_set(err, EINVAL, "no such option; see --help");
    }
}

static int check_cache_disk(struct settings *s, struct err *err) {
    if (s->cache_disk_bytes == WORK_SIZE_AUTO && s->cache_dir)
        return err_set(err, EINVAL, "--cache-dir needs a size, such as --cache-disk 20G");
    if (s->cache_disk_bytes == WORK_SIZE_AUTO) s->cache_disk_bytes = 0;
    if (s->cache_disk_bytes == 0 || s->cache_disk_bytes >= MIB) return 0;
    return err_set(err, EINVAL, "--cache-disk %s holds no prefix; give a size such as 20G",
                   format_size(s->cache_disk_bytes).text);
}

int settings_parse(struct settings *s, int argc, char **argv, struct err *err) {
    char *run_dir = daemon_default_run_dir();
    *s = (struct settings){.address = xasprintf("%s/%s", run_dir, DAEMON_GPUWORKER_SOCKET),
                           .ioserver_address = xasprintf("%s/%s", run_dir, DAEMON_IOSERVER_SOCKET),
                           .launcher_fd = -1,
                           .log_level = LOG_NORMAL,
                           .budgets = {WORK_SIZE_AUTO, WORK_SIZE_AUTO},
                           .vram_reserve_bytes = GIB,
                           .cpu_share = -1,
                           .cache_ram_bytes = WORK_SIZE_AUTO,
                           .cache_disk_bytes = WORK_SIZE_AUTO,
                           .keep_fd = -1,
                           .pin_limit_bytes = UINT64_MAX};
    free(run_dir);

    for (;;) {
        const char *word = argv[optind];
        int option = getopt_long(argc, argv, "+:c:qv", options, NULL);
        if (option == -1) break;
        int result = take_option(s, option, optarg, err);
        if (result) return result < 0 ? err_wrap(err, "%s", word) : result;
    }
    if (optind < argc)
        return err_set(err, EINVAL, "unexpected argument '%s': the ioserver names the model",
                       argv[optind]);
    if (s->kv_size && s->kv_size < s->ctx_size)
        return err_set(err, EINVAL, "--kv-size %u is below --ctx-size %u", s->kv_size, s->ctx_size);
    return check_cache_disk(s, err);
}

void settings_fini(struct settings *s) {
    free(s->address);
    free(s->ioserver_address);
}
