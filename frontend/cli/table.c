#include "frontend/cli/table.h"

#include "shared/ipc/work_proto.h"

const struct command_spec command_specs[N_COMMANDS] = {
    [COMMAND_RUN] = {"run", "-m MODEL [-p TEXT | -f FILE]", "continue a text (the default command)",
                     false},
    [COMMAND_UP] = {"up", "-m MODEL [--detach]", "load a model and keep it loaded", true},
    [COMMAND_DOWN] = {"down", "", "stop the daemons that are up", true},
    [COMMAND_STATUS] = {"status", "", "show the daemons and their counters", false},
    [COMMAND_PLAN] = {"plan", "-m MODEL", "show placement and expected speed", false},
    [COMMAND_REPLAN] = {"replan", "[--vram SIZE] [--ram SIZE]", "change the daemons' budgets",
                        false},
    [COMMAND_BENCH] = {"bench", "-m MODEL [-p N] [-n N] [-d N]", "measure prefill and decode",
                       false},
    [COMMAND_PERPLEXITY] = {"perplexity", "-m MODEL -f FILE", "score a text as llama.cpp does",
                            false},
    [COMMAND_TOKENIZE] = {"tokenize", "-m MODEL", "turn standard input into token ids", false},
    [COMMAND_PULL] = {"pull", "[hf:ORG/REPO[:QUANT]]", "download a model and print its path", true},
    [COMMAND_LIST] = {"list", "", "list the models on this machine", true},
};

enum {
    RUN = 1 << COMMAND_RUN,
    UP = 1 << COMMAND_UP,
    PLAN = 1 << COMMAND_PLAN,
    REPLAN = 1 << COMMAND_REPLAN,
    BENCH = 1 << COMMAND_BENCH,
    PERPLEXITY = 1 << COMMAND_PERPLEXITY,
    TOKENIZE = 1 << COMMAND_TOKENIZE,
    PULL = 1 << COMMAND_PULL,

    SAMPLING = RUN | BENCH,
    PLACING = SAMPLING | UP | PLAN | PERPLEXITY,
    WITH_MODEL = PLACING | TOKENIZE | PULL,
    ALL = (1 << N_COMMANDS) - 1,
};

#define FIELD(name) .offset = offsetof(struct options, name)
#define FLAG(name) .kind = OPTION_FLAG, FIELD(name)
#define TEXT(name) .kind = OPTION_TEXT, FIELD(name)
#define CHOICE(name) .kind = OPTION_CHOICE, FIELD(name)
#define SIZE(name) .kind = OPTION_SIZE, FIELD(name)
#define INTEGER(name, from, to) .kind = OPTION_INTEGER, FIELD(name), .least = (from), .most = (to)
#define REAL(name, from, to) .kind = OPTION_REAL, FIELD(name), .least = (from), .most = (to)

static const char use_vram[] = "ntx places the weights by itself; to limit its share of the GPU, "
                               "give --vram SIZE";

/* clang-format off */
const struct option_spec option_specs[] = {
    {{"-m", "--model"}, "MODEL", "a GGUF file, ollama:NAME[:TAG] or hf:ORG/REPO[:QUANT]",
     GROUP_MODEL, WITH_MODEL, TEXT(model_name)},
    {{"-hf", "--hf-repo"}, "REPO", "the same as -m hf:REPO",
     GROUP_MODEL, WITH_MODEL, TEXT(hf_repo)},
    {{"--offline"}, NULL, "never download",
     GROUP_MODEL, ALL, FLAG(offline)},
    {{"--run-dir"}, "DIR", "where the sockets of `ntx up` are ($NTX_RUN_DIR)",
     GROUP_MODEL, ALL, TEXT(run_dir_name)},

    {{"-p", "--prompt"}, "TEXT", "the text to continue (else -f, else standard input)",
     GROUP_COMMAND, RUN, TEXT(prompt)},
    {{"-f", "--file"}, "FILE", "read the text from a file; - is standard input",
     GROUP_COMMAND, RUN | PERPLEXITY, TEXT(file)},
    {{"--detach"}, NULL, "return once the weights are loaded",
     GROUP_COMMAND, UP, FLAG(detach)},
    {{"--vram"}, "SIZE", "the new GPU budget",
     GROUP_COMMAND, REPLAN, SIZE(new_vram)},
    {{"--ram"}, "SIZE", "the new host memory budget",
     GROUP_COMMAND, REPLAN, SIZE(new_ram)},
    {{"-p", "--n-prompt"}, "N", "tokens to prefill; 0 skips that part (512)",
     GROUP_COMMAND, BENCH, INTEGER(n_prefill, 0, WORK_MAX_CTX)},
    {{"-n", "--n-gen", "--n-tokens"}, "N", "tokens to decode; 0 skips that part (128)",
     GROUP_COMMAND, BENCH, INTEGER(n_decode, 0, WORK_MAX_CTX)},
    {{"-d", "--n-depth"}, "N", "tokens in the context before each part (0)",
     GROUP_COMMAND, BENCH, INTEGER(depth, 0, WORK_MAX_CTX)},
    {{"-r", "--repetitions"}, "N", "of each part (5, or as many as begin within 10 s)",
     GROUP_COMMAND, BENCH, INTEGER(repetitions, 1, 1000000)},
    {{"--parallel"}, "N", "sequences at once (1)",
     GROUP_COMMAND, BENCH, INTEGER(parallel, 1, WORK_MAX_IN_FLIGHT)},
    {{"-c", "--ctx-size"}, "N", "tokens in a chunk (512)",
     GROUP_COMMAND, PERPLEXITY, INTEGER(chunk_size, 4, WORK_MAX_CTX)},
    {{"--chunks"}, "N", "score at most so many chunks (-1: all)",
     GROUP_COMMAND, PERPLEXITY, INTEGER(chunks, -1, INT32_MAX)},
    {{"--no-bos"}, NULL, "add no beginning-of-text token",
     GROUP_COMMAND, TOKENIZE, FLAG(no_bos)},
    {{"--no-special"}, NULL, "keep the names of control tokens as text",
     GROUP_COMMAND, TOKENIZE, FLAG(no_special)},

    {{"--backend"}, "auto|cuda|cpu", "what computes (auto)",
     GROUP_PLACEMENT, PLACING, CHOICE(backend)},
    {{"--device"}, "N", "which GPU (0)",
     GROUP_PLACEMENT, PLACING, INTEGER(device, 0, 255)},
    {{"--vram"}, "SIZE", "the most GPU memory to use, such as 24G",
     GROUP_PLACEMENT, PLACING, SIZE(vram)},
    {{"--vram-reserve"}, "SIZE", "GPU memory to leave free without --vram (1G)",
     GROUP_PLACEMENT, PLACING, SIZE(vram_reserve)},
    {{"--ram"}, "SIZE", "the most host memory for weights; 0 keeps none there",
     GROUP_PLACEMENT, PLACING, SIZE(ram)},
    {{"--pin-limit"}, "SIZE", "the most host memory to pin",
     GROUP_PLACEMENT, PLACING, SIZE(pin_limit)},
    {{"--cpu-share"}, "auto|0", "the CPU's share of a GPU run; it takes none",
     GROUP_PLACEMENT, PLACING, TEXT(cpu_share)},
    {{"--threads"}, "N", "CPU threads (one a core)",
     GROUP_PLACEMENT, PLACING, INTEGER(threads, 1, 1024)},
    {{"-c", "--ctx-size"}, "N", "tokens of context for each sequence (0: automatic)",
     GROUP_PLACEMENT, PLACING & ~PERPLEXITY, INTEGER(ctx_size, 0, WORK_MAX_CTX)},
    {{"--io"}, "auto|direct|buffered|mmap", "how the model is read (auto)",
     GROUP_PLACEMENT, PLACING, CHOICE(io)},

    {{"-n", "--n-tokens", "--n-predict"}, "N", "the most tokens to generate (256; -1: no limit)",
     GROUP_SAMPLING, RUN, INTEGER(n_tokens, -1, INT32_MAX)},
    {{"-t", "--temp", "--temperature"}, "X", "0 takes the likeliest token (0.7)",
     GROUP_SAMPLING, SAMPLING, REAL(temperature, 0, 1000)},
    {{"--top-k"}, "N", "keep the N likeliest tokens; 0 keeps all (40)",
     GROUP_SAMPLING, SAMPLING, INTEGER(top_k, 0, INT32_MAX)},
    {{"--top-p"}, "X", "keep the likeliest that add up to X (0.9)",
     GROUP_SAMPLING, SAMPLING, REAL(top_p, 0, 1)},
    {{"--min-p"}, "X", "keep those at least X times as likely as the best (0)",
     GROUP_SAMPLING, SAMPLING, REAL(min_p, 0, 1)},
    {{"--repeat-penalty"}, "X", "above 1 discourages the last 64 tokens (1)",
     GROUP_SAMPLING, SAMPLING, REAL(repeat_penalty, 0, 1000)},
    {{"-s", "--seed"}, "N", "for repeatable output (-1: random)",
     GROUP_SAMPLING, SAMPLING, INTEGER(seed, -1, INT64_MAX)},
    {{"--stop"}, "TEXT", "end before this text; may be repeated",
     GROUP_SAMPLING, RUN, .kind = OPTION_STOP},
    {{"--ignore-eos"}, NULL, "never choose a token that ends the text",
     GROUP_SAMPLING, RUN, FLAG(ignore_eos)},
    {{"--no-spec"}, NULL, "decode one token a pass",
     GROUP_SAMPLING, SAMPLING, .kind = OPTION_IGNORED},

    {{"--json"}, NULL, "print one JSON object",
     GROUP_OUTPUT, ALL, FLAG(json)},
    {{"--logprobs"}, "K", "with --json, the K likeliest tokens at each step",
     GROUP_OUTPUT, RUN, INTEGER(logprobs, 0, WORK_MAX_VOCAB)},
    {{"-q", "--quiet"}, NULL, "only errors on standard error",
     GROUP_OUTPUT, ALL, FLAG(quiet)},
    {{"-v", "--verbose"}, NULL, "also say what was decided",
     GROUP_OUTPUT, ALL, FLAG(verbose)},
    {{"-h", "--help"}, NULL, "show this help",
     GROUP_OUTPUT, ALL, FLAG(help)},
    {{"--version"}, NULL, "show the version",
     GROUP_OUTPUT, ALL, FLAG(version)},

    {{"--benchmark"}, NULL, NULL, GROUP_HIDDEN, BENCH, .kind = OPTION_COMMAND},
    {{"--streaming"}, NULL, NULL, GROUP_HIDDEN, ALL, .kind = OPTION_IGNORED},
    {{"-ngl", "--n-gpu-layers", "--gpu-layers"}, "N", use_vram,
     GROUP_HIDDEN, ALL, .kind = OPTION_REFUSED},
    {{"-ot", "--override-tensor"}, "RULE", use_vram, GROUP_HIDDEN, ALL, .kind = OPTION_REFUSED},
    {{"-ncmoe", "--n-cpu-moe"}, "N", use_vram, GROUP_HIDDEN, ALL, .kind = OPTION_REFUSED},

    {{"--worker"}, "ADDRESS", "the worker's socket, if not that of `ntx up`",
     GROUP_INTERNAL, ALL, TEXT(worker)},
    {{"--model-file"}, "PATH", "the file that -m or -hf stands for",
     GROUP_INTERNAL, ALL, TEXT(model_file)},
    {{"--launcher-fd"}, "N", "report failure to the launcher on this socket",
     GROUP_INTERNAL, ALL, INTEGER(launcher_fd, 3, INT32_MAX)},
    {{"--notes-fd"}, "N", "show the daemons' notes from this pipe",
     GROUP_INTERNAL, ALL, INTEGER(notes_fd, 3, INT32_MAX)},
    {.names = {NULL}},
};
/* clang-format on */
