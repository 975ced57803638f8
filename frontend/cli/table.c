#include "frontend/cli/table.h"

#include "shared/ipc/work_proto.h"

const struct command_spec command_specs[N_COMMANDS] = {
    [COMMAND_RUN] = {"run", "MODEL [-p TEXT | -f FILE]", "continue a text (the default command)",
                     false},
    [COMMAND_CHAT] = {"chat", "MODEL [-p TEXT]", "talk to a model", false},
    [COMMAND_SERVE] = {"serve", "[MODEL] [--port P]", "serve a web page and the HTTP APIs", false},
    [COMMAND_BATCH] = {"batch", "MODEL -i IN -o OUT", "run a file of requests", false},
    [COMMAND_UP] = {"up", "MODEL [--detach]", "load a model and keep it loaded", true},
    [COMMAND_DOWN] = {"down", "", "stop the daemons that are up", true},
    [COMMAND_STATUS] = {"status", "", "show the processes and the bottleneck", false},
    [COMMAND_TOP] = {"top", "[--interval SECONDS] [-n N]", "the same, live", false},
    [COMMAND_PLAN] = {"plan", "MODEL", "show placement and expected speed", false},
    [COMMAND_REPLAN] = {"replan", "--vram SIZE | --ram SIZE", "change the daemons' budgets", false},
    [COMMAND_BENCH] = {"bench", "MODEL [-p N] [-n N] [-d N]", "measure prefill and decode", false},
    [COMMAND_PERPLEXITY] = {"perplexity", "MODEL -f FILE", "score a text as llama.cpp does", false},
    [COMMAND_TOKENIZE] = {"tokenize", "MODEL", "turn standard input into token ids", false},
    [COMMAND_TEMPLATE] = {"template", "MODEL | --template FILE",
                          "render a chat request from standard input", false},
    [COMMAND_PULL] = {"pull", "[hf:ORG/REPO[:QUANT]]", "download a model and print its path", true},
    [COMMAND_LIST] = {"list", "", "list the models on this machine", true},
    [COMMAND_SHOW] = {"show", "MODEL", "show its size, context, tools and draft", true},
    [COMMAND_RM] = {"rm", "MODEL", "delete a model that ntx has downloaded", true},
    [COMMAND_DOCTOR] = {"doctor", "[MODEL] [--nvme BDF]", "check the GPU, memory and storage",
                        true},
};

enum {
    RUN = 1 << COMMAND_RUN,
    CHAT = 1 << COMMAND_CHAT,
    SERVE = 1 << COMMAND_SERVE,
    BATCH = 1 << COMMAND_BATCH,
    UP = 1 << COMMAND_UP,
    STATUS = 1 << COMMAND_STATUS,
    TOP = 1 << COMMAND_TOP,
    PLAN = 1 << COMMAND_PLAN,
    REPLAN = 1 << COMMAND_REPLAN,
    BENCH = 1 << COMMAND_BENCH,
    PERPLEXITY = 1 << COMMAND_PERPLEXITY,
    TOKENIZE = 1 << COMMAND_TOKENIZE,
    TEMPLATE = 1 << COMMAND_TEMPLATE,
    PULL = 1 << COMMAND_PULL,
    SHOW = 1 << COMMAND_SHOW,
    RM = 1 << COMMAND_RM,
    DOCTOR = 1 << COMMAND_DOCTOR,

    GENERATING = RUN | CHAT | SERVE | BATCH,
    SAMPLING = GENERATING | BENCH,
    DRAFTING = SAMPLING | UP | PLAN,
    PLACING = DRAFTING | PERPLEXITY,
    WITH_MODEL = PLACING | TOKENIZE | TEMPLATE | PULL | SHOW | RM | DOCTOR,
    ALL = (1 << N_COMMANDS) - 1,
};

bool command_takes_model(enum command command) {
    return WITH_MODEL & 1U << command;
}

#define FLAG .kind = OPTION_FLAG
#define TEXT .kind = OPTION_TEXT
#define CHOICE .kind = OPTION_CHOICE
#define SHARE .kind = OPTION_SHARE
#define SIZE .kind = OPTION_SIZE
#define INTEGER(from, to) .kind = OPTION_INTEGER, .least = (from), .most = (to)
#define REAL(from, to) .kind = OPTION_REAL, .least = (from), .most = (to)
#define FOR_WORKER .daemon = OPTION_FOR_WORKER
#define FOR_IOSERVER .daemon = OPTION_FOR_IOSERVER

const struct option_spec option_specs[] = {
#define OPTION(field, ...) {__VA_ARGS__, .offset = offsetof(struct options, field)},
#define ALSO OPTION
#define UNSTORED(...) {__VA_ARGS__},
#include "frontend/cli/option_list.h"
    {.names = {NULL}},
};
