#include "frontend/cli/foreign.h"

#include <stdlib.h>

#include "shared/util.h"

#define ANY FOREIGN_ANY
#define SWITCH "on|off|auto|true|false|enabled|disabled|1|0"
#define IGNORED FOREIGN_IGNORED, NULL
#define RENAMED FOREIGN_RENAMED
#define REFUSED FOREIGN_REFUSED

static const char use_vram[] = "ntx places the weights by itself, so leave it out; to limit its "
                               "share of the GPU, give --vram SIZE";
static const char use_caches[] = "ntx keeps the most used experts in VRAM by itself, so leave it "
                                 "out; to limit its caches, give --vram SIZE and --ram SIZE";
static const char use_cache_disk[] = "give --cache-disk SIZE to keep prompts across restarts, and "
                                     "--cache-dir DIR to say where";
static const char one_gpu[] = "ntx uses one GPU, which --device N chooses";
static const char no_sampler[] = "ntx lacks this sampler; it has the penalties, --top-k, --top-p, "
                                 "--min-p and --temp, in that order";
static const char only_text[] = "ntx only generates text, from text";
static const char use_template[] =
    "ntx uses the model's Jinja template, or that of --template FILE";
static const char use_chat[] = "`ntx chat` is a conversation, `ntx chat -p` gives one answer, and "
                               "`ntx run` continues a text";

/* clang-format off */
const struct foreign_option foreign_options[] = {
    /* Placement */
    {"-ngl --gpu-layers --n-gpu-layers", "all|auto|-1|99|100|999|1000|9999", IGNORED},
    {"-ngl --gpu-layers --n-gpu-layers", "0", REFUSED,
     "give --backend cpu to do without the GPU, or --vram SIZE to limit ntx's share of it"},
    {"-ngl --gpu-layers --n-gpu-layers -ot --override-tensor -ncffn --n-cpu-ffn", ANY,
     REFUSED, use_vram},
    {"-nkvo --no-kv-offload", NULL, REFUSED, use_vram},
    {"-ncmoe --n-cpu-moe --moe-cache-mib", ANY, REFUSED, use_caches},
    {"-cmoe --cpu-moe", NULL, REFUSED, use_caches},
    {"-fitt --fit-target", ANY, REFUSED, "give --vram-reserve SIZE, such as 512M"},
    {"-cram", ANY, REFUSED, "give --cache-ram SIZE, such as 8G"},
    {"--list-devices", NULL, REFUSED, "`ntx doctor` lists the GPUs"},
    {"-mg --main-gpu", ANY, RENAMED, "--device"},
    {"-sm --split-mode", "none", IGNORED},
    {"-sm --split-mode -ts --tensor-split -dev --rpc", ANY, REFUSED, one_gpu},

    /* Speed */
    {"-fa --flash-attn -fit --fit -mmp -dio", SWITCH, IGNORED},
    {"-fa --flash-attn --mlock --mmap --no-mmap -dio --direct-io --no-warmup --no-op-offload "
     "--no-repack --no-host --swa-full -kvu --kv-unified -cb --cont-batching --streaming",
     NULL, IGNORED},
    {"-b --batch-size -ub --ubatch-size -tb --threads-batch --threads-http -np --parallel -lm "
     "--load-mode --numa --prio --poll -fitc --fit-ctx --cache-reuse -ctxcp --ctx-checkpoints",
     ANY, IGNORED},

    /* Saved prompts */
    {"--prompt-cache --slot-save-path", ANY, REFUSED, use_cache_disk},
    {"--prompt-cache-all --prompt-cache-ro", NULL, REFUSED, use_cache_disk},
    {"--cache-prompt", NULL, IGNORED},
    {"--no-cache-prompt", NULL, REFUSED, "give \"cache_prompt\": false in a request"},
    {"-sps --slot-prompt-similarity --swa-checkpoints -cms --checkpoint-min-step", ANY, IGNORED},

    /* Drafts */
    {"--spec-draft-model", ANY, RENAMED, "--draft-model"},
    {"--spec-draft-n-max --draft --draft-n --draft-max", ANY, RENAMED, "--draft-k"},
    {"--spec-type", "none", RENAMED, "--no-spec"},
    {"--spec-type --spec-draft-n-min --draft-min --spec-draft-p-min --draft-p-min -ngld "
     "--spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -ctkd -ctvd --cache-type-k-draft "
     "--cache-type-v-draft -devd --device-draft -cd --ctx-size-draft", ANY, IGNORED},
    {"-hfd -hfrd --hf-repo-draft --spec-draft-hf", ANY, REFUSED, "give -md hf:ORG/REPO[:QUANT]"},

    /* The model */
    {"-hfr", ANY, RENAMED, "--hf-repo"},
    {"-hff --hf-file", ANY, REFUSED, "name the model as hf:ORG/REPO:FILE"},
    {"-hft --hf-token", ANY, REFUSED, "set HF_TOKEN"},
    {"--lora --lora-scaled --control-vector", ANY, REFUSED,
     "ntx applies no adapters; use the merged model"},
    {"--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --override-kv",
     ANY, REFUSED, "ntx takes this from the model's file alone"},
    {"--no-mmproj", NULL, IGNORED},
    {"-mm --mmproj --image --pooling", ANY, REFUSED, only_text},
    {"--embedding --embeddings --rerank --reranking", NULL, REFUSED, only_text},

    /* The prompt */
    {"--jinja --no-context-shift --no-escape", NULL, IGNORED},
    {"--no-jinja", NULL, REFUSED, use_template},
    {"--chat-template", ANY, REFUSED, use_template},
    {"--context-shift", NULL, REFUSED,
     "ntx never shifts a context; `ntx chat` leaves out the oldest messages, and -c N gives room"},
    {"--keep", ANY, IGNORED},
    {"-e --escape", NULL, REFUSED, "ntx takes a prompt as it is; in bash, write $'one\\ntwo'"},
    {"-sysf --system-prompt-file", ANY, REFUSED, "give --system \"$(cat FILE)\""},
    {"-cnv --conversation -no-cnv --no-conversation -st --single-turn --interactive", NULL,
     REFUSED, use_chat},
    {"--think", "false", RENAMED, "--reasoning=off"},
    {"--think", "true", RENAMED, "--reasoning=on"},
    {"--think", "low|medium|high", RENAMED, "--reasoning-effort"},
    {"--think", NULL, RENAMED, "--reasoning=on"},
    {"--hidethinking", NULL, REFUSED, "reasoning goes to standard error, where -q hides it"},
    {"--reasoning-format", "auto|deepseek", IGNORED},
    {"--reasoning-format", ANY, REFUSED, "ntx always puts reasoning in reasoning_content"},

    /* Sampling. A sampler that is off is no reason to refuse. */
    {"--predict", ANY, RENAMED, "--n-predict"},
    {"-r --reverse-prompt", ANY, RENAMED, "--stop"},
    {"--mirostat --dry-multiplier --xtc-probability --dynatemp-range", "0", IGNORED},
    {"--typical --typical-p", "1", IGNORED},
    {"--top-nsigma --top-n-sigma", "-1", IGNORED},
    {"--mirostat --dry-multiplier --xtc-probability --dynatemp-range --typical --typical-p "
     "--top-nsigma --top-n-sigma --samplers --sampling-seq", ANY, REFUSED, no_sampler},
    {"-l --logit-bias", ANY, REFUSED, "give logit_bias in a request to `ntx serve` or `ntx batch`"},
    {"-j --json-schema -jf --json-schema-file --grammar --grammar-file --format", ANY, REFUSED,
     "give a JSON schema as response_format, in a request to `ntx serve` or `ntx batch`"},

    /* The server */
    {"-a", ANY, RENAMED, "--alias"},
    {"--cors-origins", ANY, RENAMED, "--cors-origin"},
    {"--sleep-idle-seconds", "-1", IGNORED},
    {"--sleep-idle-seconds", ANY, RENAMED, "--idle-unload"},
    {"--keepalive", ANY, REFUSED, "give --idle-unload SECONDS to `ntx serve`, or use `ntx up`"},
    {"--models-max", ANY, REFUSED, "ntx loads as many models as fit in --vram SIZE and --ram SIZE"},
    {"-to --timeout", ANY, IGNORED},
    {"--api-key-file", ANY, REFUSED, "set NTX_API_KEY"},
    {"--ssl-key-file --ssl-cert-file", ANY, REFUSED, "ntx has no TLS; put a proxy before it"},
    {"--metrics --slots --no-slots --webui --no-webui --ui --no-ui", NULL, IGNORED},

    /* The terminal */
    {"--log-disable", NULL, RENAMED, "--quiet"},
    {"--log-verbose", NULL, RENAMED, "--verbose"},
    {"-lv --verbosity --log-verbosity", ANY, REFUSED, "give -v for more, or -q for less"},
    {"--log-file", ANY, REFUSED, "ntx logs to standard error; add 2>FILE"},
    {"-co --color --log-colors", SWITCH, IGNORED},
    {"-co --color --no-display-prompt --simple-io --no-perf --log-timestamps --nowordwrap",
     NULL, IGNORED},
    {.names = NULL},
};
/* clang-format on */

bool foreign_is_spelling(struct span typed, struct span name) {
    if (typed.size != name.size) return false;
    for (size_t i = 0; i < name.size; i++)
        if (typed.data[i] != name.data[i] &&
            !(i > 1 && typed.data[i] == '_' && name.data[i] == '-'))
            return false;
    return true;
}

/* "0.0" is "0". */
static bool is_same_value(struct span typed, struct span listed) {
    char *typed_end, *listed_end;
    bool is_equal = strtod(typed.data, &typed_end) == strtod(listed.data, &listed_end);
    return span_equals(typed, listed) ||
           (is_equal && typed.size && !*typed_end && listed_end == listed.data + listed.size);
}

static bool is_listed(struct span typed, const char *list, const char *separator,
                      bool (*is_same)(struct span typed, struct span listed)) {
    while (*list) {
        struct span listed = {list, strcspn(list, separator)};
        if (is_same(typed, listed)) return true;
        list += listed.size + strspn(list + listed.size, separator);
    }
    return false;
}

static bool takes(const struct foreign_option *row, const char *value) {
    if (!row->values || !value) return !row->values && !value;
    return strcmp(row->values, ANY) == 0 ||
           is_listed(span_of(value), row->values, "|", is_same_value);
}

const struct foreign_option *foreign_find(struct span name, const char *value) {
    for (const struct foreign_option *row = foreign_options; row->names; row++)
        if (is_listed(name, row->names, " ", foreign_is_spelling) && takes(row, value)) return row;
    return NULL;
}

const char *foreign_command(const char *word) {
    static const char *const commands[][2] = {
        {"ls", "list"}, {"ps", "status"}, {"stop", "down"}, {"start", "serve"}, {"help", "--help"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        if (strcmp(word, commands[i][0]) == 0) return commands[i][1];
    return NULL;
}
