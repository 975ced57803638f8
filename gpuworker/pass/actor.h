/* What the sequences of one role run on: a model, the layers of it that run, and their memory. */
#ifndef NTX_GPUWORKER_PASS_ACTOR_H
#define NTX_GPUWORKER_PASS_ACTOR_H

#include "gpuworker/pass/workspace.h"
#include "shared/ipc/work_proto.h"

enum { ACTOR_LEFT_OUT = -1 };

struct actor {
    const struct model *model; /* NULL if there is no draft */
    uint32_t n_vocab;          /* the target's, which a draft's own may fall short of */
    struct workspace ws;
    struct kern_kv kv; /* its shape; whoever maps the KV cache sets `data`, which passes follow */
    int16_t kv_layers[WORK_MAX_LAYERS]; /* each layer's place in `kv`, or ACTOR_LEFT_OUT */
    struct pass *pass;                  /* while it is loaded */
};

static inline bool actor_runs(const struct actor *actor, uint32_t layer) {
    return actor->kv_layers[layer] != ACTOR_LEFT_OUT;
}

#endif
