/* Every option, declared once. options.h makes a field of struct options from each OPTION, and
 * table.c an entry of the table that the parser, --help, the manual pages and the launcher read.
 *
 *   OPTION(field, names, what its value is called, help, group, commands, kind [, daemon])
 *   ALSO(...)      fills an earlier option's field, with other words for other commands
 *   UNSTORED(...)  has no field
 *
 * It has no guard, since each of those defines the three macros and includes it. */

/* clang-format off */
OPTION(model_name, {"-m", "--model"}, "MODEL",
       "a GGUF file, hf:ORG/REPO[:QUANT], or a part of a listed name",
       GROUP_MODEL, WITH_MODEL, TEXT)
OPTION(hf_repo, {"-hf", "--hf-repo"}, "REPO", "the same as -m hf:REPO",
       GROUP_MODEL, WITH_MODEL, TEXT)
OPTION(nvme, {"--nvme"}, "BDF", "read the model from this raw drive; needs root, and no -m",
       GROUP_MODEL, PLACING | DOCTOR, TEXT, FOR_IOSERVER)
OPTION(nvme_lba, {"--nvme-lba"}, "N", "the block of that drive at which the model starts (0)",
       GROUP_MODEL, PLACING, INTEGER(0, INT64_MAX), FOR_IOSERVER)
OPTION(offline, {"--offline"}, NULL, "never download",
       GROUP_MODEL, ALL, FLAG)
OPTION(run_dir_name, {"--run-dir"}, "DIR", "where the sockets of `ntx up` are ($NTX_RUN_DIR)",
       GROUP_MODEL, ALL, TEXT)
OPTION(user, {"--user"}, "NAME", "for root: whom all but the ioserver run as (sudo's caller)",
       GROUP_MODEL, ALL, TEXT)

OPTION(prompt, {"-p", "--prompt"}, "TEXT",
       "the text to continue, after any -f (else standard input)",
       GROUP_COMMAND, RUN, TEXT)
OPTION(file, {"-f", "--file"}, "FILE", "read the text from a file; - is standard input",
       GROUP_COMMAND, RUN | PERPLEXITY, TEXT)
ALSO(prompt, {"-p", "--prompt"}, "TEXT", "answer this one message, after any -f, and end",
       GROUP_COMMAND, CHAT, TEXT)
ALSO(file, {"-f", "--file"}, "FILE", "the same, from a file; - is standard input",
       GROUP_COMMAND, CHAT, TEXT)
OPTION(system, {"--system", "-sys", "--system-prompt"}, "TEXT", "the system message",
       GROUP_COMMAND, CHAT, TEXT)
OPTION(reasoning, {"-rea", "--reasoning"}, "on|off|auto", "whether a model that can think does (auto)",
       GROUP_COMMAND, CHAT | SERVE | BATCH, CHOICE)
OPTION(reasoning_effort, {"--reasoning-effort"}, "LEVEL",
       "for the template: low, medium, high, or none for no thinking",
       GROUP_COMMAND, CHAT | SERVE | BATCH, TEXT)
OPTION(reasoning_budget, {"--reasoning-budget"}, "N", "the most tokens of thinking (-1: no limit)",
       GROUP_COMMAND, CHAT | SERVE | BATCH, INTEGER(-1, INT32_MAX))
OPTION(template_variables, {"--chat-template-kwargs"}, "JSON",
       "variables for the template, such as enable_thinking",
       GROUP_COMMAND, CHAT | SERVE | BATCH, TEXT)
OPTION(template_file, {"--template", "--chat-template-file"}, "FILE",
       "a Jinja template in place of the model's",
       GROUP_COMMAND, CHAT | SERVE | BATCH | TEMPLATE, TEXT)
OPTION(host, {"--host"}, "ADDRESS", "where to listen (127.0.0.1)",
       GROUP_COMMAND, SERVE, TEXT)
OPTION(port, {"--port"}, "P", "0 takes any free one (8080)",
       GROUP_COMMAND, SERVE, INTEGER(0, 65535))
OPTION(models_dir, {"--models-dir"}, "DIR", "without a model, also serve the GGUF files here",
       GROUP_COMMAND, SERVE, TEXT)
OPTION(alias, {"--alias"}, "NAME", "what answers call the model (its file's name)",
       GROUP_COMMAND, SERVE | BATCH, TEXT)
OPTION(api_key, {"--api-key"}, "KEY", "require this key of every client ($NTX_API_KEY)",
       GROUP_COMMAND, SERVE, TEXT)
OPTION(cors_origin, {"--cors-origin"}, "ORIGINS",
       "web pages that may call it, joined by commas, or * (none)",
       GROUP_COMMAND, SERVE, TEXT)
OPTION(idle_unload, {"--idle-unload"}, "SECONDS",
       "give VRAM and RAM back after so long without a request",
       GROUP_COMMAND, SERVE, INTEGER(1, INT32_MAX))
OPTION(input, {"-i", "--input"}, "FILE", "a request on each line",
       GROUP_COMMAND, BATCH, TEXT)
OPTION(output, {"-o", "--output"}, "FILE", "gets a record for each; running again resumes",
       GROUP_COMMAND, BATCH, TEXT)
OPTION(overwrite, {"--overwrite"}, NULL, "start again instead of resuming",
       GROUP_COMMAND, BATCH, FLAG)
OPTION(retry_failed, {"--retry-failed"}, NULL, "do again the lines that have an error record",
       GROUP_COMMAND, BATCH, FLAG)
OPTION(shard, {"--shard"}, "I/N", "do only part I of N, counted from 0",
       GROUP_COMMAND, BATCH, TEXT)
OPTION(detach, {"--detach"}, NULL, "return once the weights are loaded",
       GROUP_COMMAND, UP, FLAG)
OPTION(group, {"--group"}, "NAME", "let this group's members attach too",
       GROUP_COMMAND, UP, TEXT, FOR_WORKER)
OPTION(interval, {"--interval"}, "SECONDS", "how long to measure (0.25)",
       GROUP_COMMAND, STATUS, REAL(0, 3600))
ALSO(interval, {"-d", "--interval"}, "SECONDS", "between reports (1)",
       GROUP_COMMAND, TOP, REAL(0, 3600))
OPTION(n_reports, {"-n", "--iterations"}, "N",
       "how many reports (-1, no end, on a terminal; else 1)",
       GROUP_COMMAND, TOP, INTEGER(-1, INT32_MAX))
OPTION(new_vram, {"--vram"}, "SIZE", "the new GPU budget",
       GROUP_COMMAND, REPLAN, SIZE)
OPTION(new_ram, {"--ram"}, "SIZE", "the new host memory budget",
       GROUP_COMMAND, REPLAN, SIZE)
OPTION(n_prefill, {"-p", "--n-prompt"}, "N", "tokens to prefill; 0 skips that part (512)",
       GROUP_COMMAND, BENCH, INTEGER(0, WORK_MAX_CTX))
OPTION(n_decode, {"-n", "--n-gen", "--n-tokens"}, "N", "tokens to decode; 0 skips that part (128)",
       GROUP_COMMAND, BENCH, INTEGER(0, WORK_MAX_CTX))
OPTION(depth, {"-d", "--n-depth"}, "N", "tokens in the context before each part (0)",
       GROUP_COMMAND, BENCH, INTEGER(0, WORK_MAX_CTX))
OPTION(repetitions, {"-r", "--repetitions"}, "N",
       "of each part (5, or as many as begin within 10 s)",
       GROUP_COMMAND, BENCH, INTEGER(1, 1000000))
OPTION(n_warmups, {"--warmup"}, "N", "repetitions before those, which do not count (0)",
       GROUP_COMMAND, BENCH, INTEGER(0, 1000000))
OPTION(no_ceilings, {"--no-ceilings"}, NULL, "do not measure PCIe and storage afterwards",
       GROUP_COMMAND, BENCH, FLAG)
OPTION(parallel, {"--parallel"}, "N", "sequences at once (1)",
       GROUP_COMMAND, BENCH, INTEGER(1, WORK_MAX_IN_FLIGHT))
OPTION(chunk_size, {"-c", "--ctx-size"}, "N", "tokens in a chunk (512)",
       GROUP_COMMAND, PERPLEXITY, INTEGER(4, WORK_MAX_CTX))
OPTION(chunks, {"--chunks"}, "N", "score at most so many chunks (-1: all)",
       GROUP_COMMAND, PERPLEXITY, INTEGER(-1, INT32_MAX))
OPTION(no_bos, {"--no-bos"}, NULL, "add no beginning-of-text token",
       GROUP_COMMAND, TOKENIZE, FLAG)
OPTION(no_special, {"--no-special"}, NULL, "keep the names of control tokens as text",
       GROUP_COMMAND, TOKENIZE, FLAG)

OPTION(backend, {"--backend"}, "auto|cuda|cpu", "what computes (auto)",
       GROUP_PLACEMENT, PLACING, CHOICE, FOR_WORKER)
OPTION(device, {"--device"}, "N", "which GPU (0)",
       GROUP_PLACEMENT, PLACING, INTEGER(0, 255), FOR_WORKER)
OPTION(matmul, {"--matmul"}, "auto|f16|int8", "the tensor cores that multiply batches (auto)",
       GROUP_PLACEMENT, PLACING, CHOICE, FOR_WORKER)
OPTION(vram, {"--vram"}, "SIZE", "the most GPU memory to use, such as 24G",
       GROUP_PLACEMENT, PLACING, SIZE, FOR_WORKER)
OPTION(vram_reserve, {"--vram-reserve"}, "SIZE", "GPU memory to leave free without --vram (1G)",
       GROUP_PLACEMENT, PLACING, SIZE, FOR_WORKER)
OPTION(ram, {"--ram"}, "SIZE", "the most host memory for weights; 0 keeps none there",
       GROUP_PLACEMENT, PLACING, SIZE, FOR_WORKER)
OPTION(pin_limit, {"--pin-limit"}, "SIZE", "the most host memory to pin",
       GROUP_PLACEMENT, PLACING, SIZE, FOR_WORKER)
OPTION(cpu_share, {"--cpu-share"}, "auto|0..1",
       "how much of the weights in RAM the CPU computes (auto)",
       GROUP_PLACEMENT, PLACING, SHARE, FOR_WORKER)
OPTION(threads, {"--threads"}, "N", "CPU threads (one a core)",
       GROUP_PLACEMENT, PLACING, INTEGER(1, 1024), FOR_WORKER)
OPTION(ctx_size, {"-c", "--ctx-size"}, "N", "tokens of context for each sequence (the model's own)",
       GROUP_PLACEMENT, PLACING & ~PERPLEXITY, INTEGER(0, WORK_MAX_CTX))
OPTION(pass_tokens, {"--pass-tokens"}, "N", "tokens of a prompt in one pass (as many as pay)",
       GROUP_PLACEMENT, PLACING, INTEGER(WORK_MAX_SEQUENCES, WORK_MAX_PASS_NODES), FOR_WORKER)
OPTION(kv_size, {"--kv-size"}, "N", "tokens that all sequences may hold (-c, or what fits)",
       GROUP_PLACEMENT, PLACING, INTEGER(0, INT32_MAX))
OPTION(kv_type, {"--kv-type"}, "f16|q8_0", "how the context is stored; q8_0 halves it (f16)",
       GROUP_PLACEMENT, PLACING, CHOICE, FOR_WORKER)
OPTION(cache_ram, {"--cache-ram"}, "SIZE",
       "host memory for idle prefixes (half of the rest, up to 16G)",
       GROUP_PLACEMENT, PLACING, SIZE, FOR_WORKER)
OPTION(cache_disk, {"--cache-disk"}, "SIZE", "keep so much of prefixes on disk, across restarts (none)",
       GROUP_PLACEMENT, PLACING, SIZE, FOR_WORKER)
OPTION(cache_dir, {"--cache-dir"}, "DIR", "where --cache-disk keeps them (~/.cache/ntx/prefixes)",
       GROUP_PLACEMENT, PLACING, TEXT, FOR_WORKER)
OPTION(io, {"--io"}, "auto|direct|buffered|mmap", "how the model is read (auto)",
       GROUP_PLACEMENT, PLACING, CHOICE, FOR_IOSERVER)
OPTION(draft_model, {"-md", "--draft-model", "--model-draft"}, "MODEL",
       "a small model to draft with, or auto, mtp or none (auto)",
       GROUP_PLACEMENT, DRAFTING, TEXT)
OPTION(self_spec, {"--self-spec"}, NULL, "draft with the layers that are in VRAM",
       GROUP_PLACEMENT, DRAFTING, FLAG, FOR_WORKER)
OPTION(skip_threshold, {"--skip-threshold"}, "X",
       "skip middle layers with a similarity above X; changes output",
       GROUP_PLACEMENT, PLACING, REAL(0, 1), FOR_WORKER)
OPTION(routing, {"--routing"}, "model|uniform|skewed", "who chooses a mixture's experts (model)",
       GROUP_PLACEMENT, BENCH, CHOICE)
OPTION(fixed_experts, {"--fixed-experts"}, NULL, "keep a mixture's experts where loading put them",
       GROUP_PLACEMENT, BENCH, FLAG, FOR_WORKER)
OPTION(reads, {"--reads"}, "auto|host|device", "who starts the reads of a mixture's experts (auto)",
       GROUP_PLACEMENT, PLACING, CHOICE, FOR_WORKER)

OPTION(n_tokens, {"-n", "--n-tokens", "--n-predict"}, "N",
       "the most tokens to generate (256; -1: no limit)",
       GROUP_SAMPLING, RUN, INTEGER(-1, INT32_MAX))
ALSO(n_tokens, {"-n", "--n-tokens", "--n-predict"}, "N",
       "the most tokens in an answer (-1: no limit)",
       GROUP_SAMPLING, GENERATING & ~RUN, INTEGER(-1, INT32_MAX))
OPTION(temperature, {"-t", "--temp", "--temperature"}, "X", "0 takes the likeliest token (0.7)",
       GROUP_SAMPLING, SAMPLING, REAL(0, 1000))
OPTION(top_k, {"--top-k"}, "N", "keep the N likeliest tokens; 0 keeps all (40)",
       GROUP_SAMPLING, SAMPLING, INTEGER(0, INT32_MAX))
OPTION(top_p, {"--top-p"}, "X", "keep the likeliest that add up to X (0.9)",
       GROUP_SAMPLING, SAMPLING, REAL(0, 1))
OPTION(min_p, {"--min-p"}, "X", "keep those at least X times as likely as the best (0)",
       GROUP_SAMPLING, SAMPLING, REAL(0, 1))
OPTION(repeat_penalty, {"--repeat-penalty"}, "X", "above 1 discourages recent tokens (1)",
       GROUP_SAMPLING, SAMPLING, REAL(0, 1000))
OPTION(presence_penalty, {"--presence-penalty"}, "X", "taken from a recent token's logit (0)",
       GROUP_SAMPLING, SAMPLING, REAL(-2, 2))
OPTION(frequency_penalty, {"--frequency-penalty"}, "X", "the same, for each time it came (0)",
       GROUP_SAMPLING, SAMPLING, REAL(-2, 2))
OPTION(repeat_last_n, {"--repeat-last-n"}, "N", "how many tokens are recent; -1: all (64)",
       GROUP_SAMPLING, SAMPLING, INTEGER(-1, INT32_MAX))
OPTION(seed, {"-s", "--seed"}, "N", "for repeatable output (-1: random)",
       GROUP_SAMPLING, SAMPLING, INTEGER(-1, INT64_MAX))
UNSTORED({"--stop"}, "TEXT", "end before this text; may be repeated",
       GROUP_SAMPLING, GENERATING, .kind = OPTION_STOP)
OPTION(ignore_eos, {"--ignore-eos"}, NULL, "never choose a token that ends the text",
       GROUP_SAMPLING, GENERATING, FLAG)

OPTION(lookup, {"--lookup"}, NULL, "draft from the context (on if weights are streamed)",
       GROUP_SPECULATION, SAMPLING, FLAG)
OPTION(no_spec, {"--no-spec"}, NULL, "decode one token a pass",
       GROUP_SPECULATION, SAMPLING, FLAG)
OPTION(draft_k, {"--draft-k"}, "N", "the most tokens to guess ahead",
       GROUP_SPECULATION, SAMPLING, INTEGER(1, 64))
OPTION(draft_nodes, {"--draft-nodes"}, "N", "fix the tokens in a pass, instead of adapting",
       GROUP_SPECULATION, SAMPLING, INTEGER(2, WORK_MAX_TREE_NODES))

OPTION(json, {"--json"}, NULL, "print one JSON object",
       GROUP_OUTPUT, ALL, FLAG)
OPTION(logprobs, {"--logprobs"}, "K", "with --json, the K likeliest tokens at each step",
       GROUP_OUTPUT, RUN | CHAT, INTEGER(0, WORK_MAX_VOCAB))
OPTION(trace, {"--trace"}, "FILE", "write a Perfetto timeline of the three processes",
       GROUP_OUTPUT, SAMPLING | PERPLEXITY | TOP, TEXT)
OPTION(quiet, {"-q", "--quiet"}, NULL, "only errors on standard error",
       GROUP_OUTPUT, ALL, FLAG)
OPTION(verbose, {"-v", "--verbose"}, NULL, "also say what was decided",
       GROUP_OUTPUT, ALL, FLAG)
OPTION(help, {"-h", "--help"}, NULL, "show this help",
       GROUP_OUTPUT, ALL, FLAG)
OPTION(version, {"--version"}, NULL, "show the version",
       GROUP_OUTPUT, ALL, FLAG)

UNSTORED({"--chat"}, NULL, NULL, GROUP_HIDDEN, CHAT, .kind = OPTION_COMMAND)
UNSTORED({"--benchmark"}, NULL, NULL, GROUP_HIDDEN, BENCH, .kind = OPTION_COMMAND)
OPTION(for_library, {"--for-library"}, NULL, NULL, GROUP_HIDDEN, UP, FLAG)
OPTION(key_type, {"-ctk", "--cache-type-k"}, "f16|q8_0", "with the same -ctv, means --kv-type",
       GROUP_HIDDEN, ALL, CHOICE)
OPTION(value_type, {"-ctv", "--cache-type-v"}, "f16|q8_0", "with the same -ctk, means --kv-type",
       GROUP_HIDDEN, ALL, CHOICE)

OPTION(worker, {"--worker"}, "ADDRESS", "the worker's socket, if not that of `ntx up`",
       GROUP_INTERNAL, ALL, TEXT)
OPTION(model_file, {"--model-file"}, "PATH", "the file that -m or -hf stands for",
       GROUP_INTERNAL, ALL, TEXT)
OPTION(manifest, {"--manifest"}, "PATH", "the manifest that -m ollama:NAME stands for",
       GROUP_INTERNAL, ALL, TEXT)
OPTION(launcher_fd, {"--launcher-fd"}, "N", "report failure to the launcher on this socket",
       GROUP_INTERNAL, ALL, INTEGER(3, INT32_MAX))
OPTION(models_fd, {"--models-fd"}, "N", "have the launcher list and start models, on this socket",
       GROUP_INTERNAL, ALL, INTEGER(3, INT32_MAX))
OPTION(notes_fd, {"--notes-fd"}, "N", "show the daemons' notes from this pipe",
       GROUP_INTERNAL, ALL, INTEGER(3, INT32_MAX))
/* clang-format on */
