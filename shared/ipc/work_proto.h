/* The messages between a frontend and the worker.
 *
 * Every request gets exactly one WORK_DONE or WORK_FAILED with its id, and perhaps WORK_PROGRESS
 * before that. Bulk data lies in the channel's arena, at offsets that the frontend chooses
 * (multiples of 8) and leaves alone until the reply.
 *
 * A sequence is a committed run of tokens plus a pending tree of nodes that hangs from its end. A
 * prompt is a chain of nodes, a decode step is one node, and a draft is a tree.
 *
 * A node is certain or a guess. The certain ones are a chain at the top of the tree, and a commit
 * has to keep them, since recurrent layers take them into their state at once.
 *
 * An open or a step that finds no room waits for it, and the worker closes sequences that have
 * stalled, are in the background or are younger. A step of one that was evicted so fails with
 * ESTALE: open it again with its ticket, and go on from what is cached. Guesses, and all requests
 * on the draft, only save time, so they do not wait, and fail with ENOSPC or EMFILE. */
#ifndef NTX_SHARED_IPC_WORK_PROTO_H
#define NTX_SHARED_IPC_WORK_PROTO_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "shared/err.h"
#include "shared/ipc/channel.h"
#include "shared/ipc/cost.h"

enum {
    WORK_VERSION = 12,
    WORK_ARENA_BYTES = 32 << 20,
    WORK_MAX_CTX = 1 << 20,
    WORK_MAX_VOCAB = 1 << 20,
    WORK_MAX_LAYERS = 1024,
    WORK_MAX_IN_FLIGHT = 64,    /* requests of one frontend; of one sequence, only one */
    WORK_MAX_TREE_NODES = 1024, /* pending nodes of a tree that is not a chain */
    /* A sequence that is alone has room for a tree so large, or a pass of so much of a prompt. A
     * larger tree needs memory that happens to be spare, if the model has a sliding window. */
    WORK_ASSURED_NODES = 512,
    WORK_MAX_PASS_NODES = 16384,
    WORK_MAX_SEQUENCES = 256, /* that are open on one model */
    WORK_MAX_MARKS = 64,
    WORK_MAX_TOP = 1024, /* candidates in a row; ask for the whole row beyond that */
};

static const struct channel_protocol work_protocol = {"ntx-gpuworker", WORK_VERSION,
                                                      WORK_ARENA_BYTES};

#define WORK_SIZE_AUTO UINT64_MAX

/* Set in a salt that means nothing after a restart, or something else. Its prefixes are not saved.
 */
#define WORK_SALT_TRANSIENT (UINT64_C(1) << 63)

enum work_request_kind {
    /* Answered without waiting for loading or a pass. */
    WORK_DESCRIBE = 1, /* -> model, and a descriptor of the first shard's GGUF header */
    WORK_STATS,        /* -> stats */
    WORK_CANCEL,       /* cancel: that request fails with ECANCELED, unless it is done first */
    /* Answered once the weights are loaded; WORK_PROGRESS counts bytes until then. */
    WORK_AWAIT,   /* -> model, which only now says what is skipped */
    WORK_OPEN,    /* open -> opened */
    WORK_CLOSE,   /* close; the tokens, with any pending chain, stay cached for this user */
    WORK_STEP,    /* step; WORK_PROGRESS counts nodes */
    WORK_REPLAN,  /* replan -> model; moves weights between passes, and sequences go on */
    WORK_MEASURE, /* -> ceilings; takes a few seconds */
    /* Gives back the weights' memory and the KV cache, or fails with EBUSY if a sequence is open.
     * The next request that needs them loads them again, and fails alone if it cannot. */
    WORK_UNLOAD,
    /* trace ring -> the descriptor of a daemon's trace ring (shared/trace/trace_ring.h), at once.
     */
    WORK_TRACE_RING,
};

/* What a sequence runs on. The two have the same context size, take the same tokens, and give rows
 * of the same n_vocab; each has its own KV cache. A draft that has no open sequence soon leaves
 * VRAM to the target, and opening one brings it back. */
enum work_role { WORK_TARGET, WORK_DRAFT, WORK_N_ROLES };

enum work_draft {
    WORK_DRAFT_NONE,  /* opening a draft sequence fails with ENOTSUP */
    WORK_DRAFT_MODEL, /* a second model */
    WORK_DRAFT_SELF,  /* those of the target's layers that are in VRAM */
    WORK_DRAFT_MTP,   /* a layer that has no sequences of its own: see is_for_mtp in a step */
};

enum work_kv_type { WORK_KV_F16, WORK_KV_Q8_0 };

/* Who chooses a mixture's experts. All but the first spoil the logits, and are for benchmarks. */
enum work_routing {
    WORK_ROUTING_MODEL,
    WORK_ROUTING_UNIFORM,
    WORK_ROUTING_SKEWED, /* nine choices in ten go to a fifth of each layer's experts */
    WORK_N_ROUTINGS,
};

static inline const char *work_routing_name(enum work_routing routing) {
    static const char *const names[WORK_N_ROUTINGS] = {"model", "uniform", "skewed"};
    return names[routing];
}

enum {
    WORK_ROOT = -1,      /* as a parent: the last committed token. As a commit: keep no node */
    WORK_NO_COMMIT = -2, /* the pending tree stays and grows */
};

/* Pending nodes are numbered from 0 in the order added since the last commit. */
struct work_node {
    int32_t token;
    int32_t parent; /* an earlier node, or WORK_ROOT */
};

/* Commit, then eval, then logits, each optional, in one round trip. An invalid step changes
 * nothing. One that finds no room has committed. One that is cancelled may have
 * done any part of its work, or lost a recurrent state, so the sequence is best closed. */
struct work_step {
    uint32_t sequence;
    int32_t commit; /* the path from the root to this node is kept, and the rest dropped */

    uint32_t n_nodes, nodes_at; /* struct work_node[n_nodes] */
    uint32_t n_guesses;         /* so many of the last of them are guesses */
    uint32_t n_keep;            /* so many of the last of them can give logits, until a commit */
    /* The nodes run on the MTP layer. They are guesses whose parents came in earlier steps, and the
     * next commit has to drop them all. */
    uint32_t is_for_mtp;

    uint32_t n_rows, rows_at; /* int32_t[n_rows]: the nodes whose logits are wanted */
    uint32_t n_top;           /* 0: float[n_vocab] a row. Else a struct work_top a row */
    uint32_t want_log_sum;    /* it costs an exponential for each token of the vocabulary */
    uint32_t logits_at;
};

struct work_candidate {
    int32_t token;
    float logit;
};

struct work_top {
    double log_sum_exp;           /* over the whole row, if asked for */
    struct work_candidate best[]; /* n_top <= n_vocab, falling; the lower token first in a tie */
};

struct work_request {
    uint32_t kind, id;
    union {
        struct {
            uint32_t n_tokens, tokens_at; /* int32_t[n_tokens], only to look for a cached prefix */
            uint32_t is_background;       /* it yields passes and room to the others */
            uint32_t model;               /* enum work_role */
            /* uint32_t[n_marks]: lengths of those starts of the tokens after which another prompt
             * is likely to part from this one. A recurrent model keeps its state there. */
            uint32_t n_marks, marks_at;
            uint64_t salt; /* prefixes are shared only by one Unix user, under one salt */
            /* 0, or that of the sequence which this one replaces or drafts for, to have its age. */
            uint64_t ticket;
        } open;
        struct {
            uint32_t sequence;
        } close;
        struct work_step step;
        struct {
            uint32_t id;
        } cancel;
        struct {
            uint64_t vram_bytes, ram_bytes; /* WORK_SIZE_AUTO leaves that budget as it is */
        } replan;
        struct {
            uint32_t is_of_ioserver;
            uint32_t wants_detail; /* every kernel is timed until this frontend has gone */
        } trace_ring;
    };
};

enum work_tier {
    WORK_TIER_VRAM,
    WORK_TIER_RAM,
    WORK_TIER_STORAGE,
    WORK_N_TIERS,
    WORK_N_MEMORIES = WORK_TIER_STORAGE,
};

/* Sums of samples of a model's files: see gpuworker/io/fingerprint.h. */
enum { WORK_FINGERPRINT_BYTES = 5 };
struct work_fingerprint {
    uint8_t first_shard[WORK_FINGERPRINT_BYTES], tensors[WORK_FINGERPRINT_BYTES];
};

/* In the terms of --vram and --ram. A memory in which the worker keeps no weights has 0. */
struct work_memory {
    uint64_t vram_bytes, ram_bytes;
};

/* A larger --ram, and the speed that is projected for it. */
struct work_more_ram {
    uint64_t ram_bytes;
    double decode_tok_s;
};

struct work_model {
    uint32_t n_vocab, n_layers, ctx_size, train_ctx_size;
    uint64_t header_bytes;
    uint64_t source_device, source_inode;      /* of the first shard: which model is up */
    uint64_t source_bytes, source_modified_ns; /* and when it was opened */
    struct work_fingerprint fingerprint;
    uint64_t weight_bytes[WORK_N_TIERS];
    uint64_t vram_total_bytes; /* with KV cache, staging, activations and the CUDA context */
    uint64_t ram_total_bytes;  /* weights and rings */
    uint64_t kv_bytes, staging_bytes;
    struct work_memory budgets; /* what it may take */
    struct work_memory need;    /* budgets with which its whole context displaces no weight */
    struct pass_load load;      /* the target's, for cost_pass_s */
    struct rates rates;         /* as they were when the weights last moved */
    char backend[8], device[80], io_method[16], source_name[256];

    uint64_t kv_tokens;        /* the most that all sequences together can hold */
    uint64_t context_kv_bytes; /* what is set aside for one sequence of ctx_size tokens */
    uint32_t kv_type;          /* enum work_kv_type */
    uint32_t draft;            /* enum work_draft */
    uint32_t n_draft_layers, n_skipped_layers;
    uint64_t draft_bytes;    /* the weights that a pass of the draft reads, all of them in VRAM */
    uint64_t draft_pair_id;  /* for shared/draft/acceptance.h; 0 if there is nothing to learn */
    float draft_acceptance;  /* as the plan expects it */
    uint32_t draft_ctx_size; /* in a longer context, the draft has no room */
    char draft_name[256];    /* of its file, if it has one of its own */
    uint8_t skipped_layers[WORK_MAX_LAYERS / 8]; /* see work_is_skipped */

    /* A mixture's; else all 0. Its weight_bytes count an expert in the fastest tier that has it. */
    uint32_t n_experts, n_choices;       /* in a layer, and for a token */
    uint64_t expert_bytes;               /* of all experts of the layers that run */
    uint64_t dense_bytes;                /* what a pass reads besides experts */
    float expected_hits[WORK_N_TIERS];   /* the share of choices that should be found there */
    uint32_t routing, are_experts_fixed; /* enum work_routing, and whether the caches never adapt */

    /* If passes read from storage; else all 0. */
    struct work_more_ram twice_the_ram; /* also 0 if that would be enough */
    struct work_more_ram enough_ram;    /* for them to read nothing from there */
    uint32_t is_storage_assumed;        /* the file has no weights to time the drive with */
};

static inline bool work_is_skipped(const struct work_model *model, uint32_t layer) {
    return model->skipped_layers[layer / 8] >> layer % 8 & 1;
}

static inline bool work_is_on_gpu(const struct work_model *model) {
    return strcmp(model->backend, "cpu") != 0;
}

/* The target's, since the start. A choice is one token's use of one expert. */
struct work_expert_stats {
    uint64_t choices[WORK_N_TIERS];  /* by the fastest tier that had the expert before the pass */
    uint64_t cpu_choices;            /* those of the misses in VRAM that the CPU computed */
    uint64_t missed_bytes;           /* of experts outside the fastest tier, once a pass */
    uint64_t missed_storage_bytes;   /* those of them on storage */
    uint64_t guesses, right_guesses; /* transfers that later layers' routers started; those used */
};

struct work_stats {
    int32_t worker_pid, ioserver_pid;
    uint32_t worker_uid, ioserver_uid;
    uint32_t is_loaded, n_sequences;
    uint64_t passes, pass_ns, nodes; /* the target's, since the start */
    uint64_t h2d_bytes, read_bytes;  /* weights copied to the device, and read by the ioserver */
    uint64_t draft_passes, draft_pass_ns, draft_nodes;
    uint64_t kv_bytes, cache_ram_bytes; /* now: KV caches on the device, and what they spilled */
    uint64_t kv_used_tokens, kv_idle_tokens; /* the target's on the device: open, and closed */
    uint64_t checkpoint_bytes; /* of windowed and recurrent state that only checkpoints keep */
    uint64_t restored_tokens;  /* of prompts, from saved prefixes, since the start */
    uint64_t is_saving;        /* some prefixes have yet to reach --cache-disk */
    struct work_expert_stats experts;
};

struct work_ceilings { /* 0 where this set-up has no such path */
    double h2d_gb_s, storage_gb_s;
    double storage_blocks_s; /* scattered reads of 4 KiB, if n-gram rows share the drive */
};

enum work_reply_kind {
    WORK_DONE = 1,
    WORK_FAILED,
    WORK_PROGRESS,
    WORK_REPLANNED, /* model; unasked, when another frontend's replan has changed the context */
};

struct work_reply {
    uint32_t kind, id;
    union {
        struct err err;
        struct {
            uint64_t done, total;
            uint32_t is_waiting; /* for room */
        } progress;
        struct {
            uint32_t sequence;
            uint32_t n_cached; /* committed already; at most n_tokens - 1 */
            uint64_t ticket;
        } opened;
        struct { /* the step's last pass, with its logits; all 0 for a step without nodes */
            uint64_t pass_ns, wait_ns; /* the second is for room, before its first pass */
            uint32_t n_pass_nodes, n_pass_steps;
            uint32_t is_streamed; /* some of the target's weights are outside VRAM by now */
        } stepped;
        struct work_model model;
        struct work_stats stats;
        struct work_ceilings ceilings;
    };
};

_Static_assert(sizeof(struct work_request) == 56, "a change of layout needs a new WORK_VERSION");
_Static_assert(sizeof(struct work_reply) == 1280, "a change of layout needs a new WORK_VERSION");

#endif
