/* A mixture's experts, cached in VRAM and in RAM: how hot each is, and the transfers that bring it
 * nearer. cache_resize.h sizes and fills the caches, and dispatch.h uses them. */
#ifndef NTX_GPUWORKER_WEIGHTS_EXPERT_CACHE_H
#define NTX_GPUWORKER_WEIGHTS_EXPERT_CACHE_H

#include "gpuworker/weights/forecast.h"
#include "gpuworker/weights/slot_pool.h"

struct expert_cache {
    struct expert_layout layout;
    struct transfers *transfers;
    struct slot_pool *pools[WORK_N_MEMORIES]; /* [size] */
    uint64_t budget_bytes[WORK_N_MEMORIES];
    bool is_filled;             /* every pool has the slots that it should */
    bool is_whole;              /* experts_near has them all */
    uint64_t n_unranked_tokens; /* since the pools were last measured against the heats */
    uint64_t latest_ticket;     /* of a copy of an expert */
    uint32_t n_all;
    struct expert *all;           /* [layer][index] */
    struct kern_expert *matrices; /* like `all`: where they lie, if it is whole and so none moves */

    bool is_fixed; /* heats never change, so the first placement stays */
    bool is_sweep;
    double use_heat;                   /* what one use adds, as of the last pass's end */
    double pass_use_heat, pass_growth; /* its mean in this pass, and the factor that it grows by */
    uint32_t *sweep_uses;              /* like `all` */

    struct forecast forecast;
    double pass_use_weight; /* with which it counts a use in this pass */
    uint64_t pass_read_bytes;
    /* Reads since the forecast's last review, as a part of all that the caches hold. */
    double unreviewed_turnovers;
    bool has_run;

    uint32_t next_to_warm; /* in `all`, for prefetch.h */

    /* For use_counts.h. */
    bool keeps_uses, has_unsaved_uses;
    uint64_t saved_ns;
};

/* With no slots yet. It fills in `rows` of the residency table, one for each expert. */
struct expert_cache *experts_new(const struct model *model, struct residency *rows,
                                 struct vram *vram, struct transfers *transfers);
void experts_free(struct expert_cache *x);

static inline struct expert *experts_of_layer(const struct expert_cache *x, uint32_t layer) {
    const struct model *model = x->layout.model;
    return x->all + (size_t)(layer - model->n_leading_dense) * model->n_experts;
}

static inline struct slot_pool *experts_pool(const struct expert_cache *x, enum work_tier tier,
                                             uint32_t layer) {
    return &x->pools[tier][x->layout.layers[layer].size];
}

/* The tier that the device computes from. */
static inline enum work_tier experts_near(const struct expert_cache *x) {
    return x->budget_bytes[WORK_TIER_VRAM] ? WORK_TIER_VRAM : WORK_TIER_RAM;
}

/* Whether no pass can need storage, whatever leaves VRAM. */
bool experts_are_all_in_ram(const struct expert_cache *x);

/* A pass that touches most experts is a sweep. Left to recency, it would push out just those that
 * it is about to need. So those stay in memory, its uses add to heats only when it ends, and what
 * it brings into VRAM goes first. If it is cut short they add nothing, since that would favour the
 * first layers. `n_uses` has a count for each of the layer's experts. */
void experts_begin_pass(struct expert_cache *x, uint32_t n_tokens);
void experts_count_uses(struct expert_cache *x, uint32_t layer, const uint32_t *n_uses);
void experts_end_pass(struct expert_cache *x, bool is_complete);

/* Ranks the experts anew by the forecast. Call it in each pass, before any use is counted. */
void experts_review_if_due(struct expert_cache *x);

/* How often a token has lately chosen it. */
double experts_use_rate(const struct expert_cache *x, const struct expert *expert);

/* Sets that rate, before the first pass. */
void experts_assume_rate(const struct expert_cache *x, struct expert *expert, double rate);

/* Starts reading it into RAM. Returns 1, or 0 if it must wait for a slot. */
int experts_read(struct expert_cache *x, struct expert *expert, enum read_priority priority,
                 struct err *err);

/* Starts copying experts of one layer from RAM to VRAM, and holds them there. No kernel may be
 * using a slot that is not held. Returns how many of the first could be given a slot. */
int experts_send(struct expert_cache *x, struct expert *const *batch, uint32_t count,
                 struct err *err);

#endif
