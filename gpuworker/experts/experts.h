/* A mixture's experts, cached in VRAM and in RAM: how hot each is, and the transfers that bring it
 * nearer. stock.h sizes and fills the caches, and dispatch.h uses them. */
#ifndef NTX_GPUWORKER_EXPERTS_EXPERTS_H
#define NTX_GPUWORKER_EXPERTS_EXPERTS_H

#include "gpuworker/experts/shelf.h"

enum { EXPERTS_N_TICKETS = 64 };

struct experts {
    struct layout layout;
    struct link *link;
    struct shelf *shelves[LAYOUT_N_MEMORIES]; /* [size] */
    uint64_t budget_bytes[LAYOUT_N_MEMORIES];
    bool is_stocked;            /* every shelf has the slots that it should */
    bool is_whole;              /* experts_near has them all */
    uint64_t n_unranked_tokens; /* since the shelves were last measured against the heats */
    uint32_t n_all;
    struct expert *all; /* [layer][index] */

    bool is_fixed, is_sweep;
    double use_heat;                   /* what one use adds, as of the last pass's end */
    double pass_use_heat, pass_growth; /* its mean in this pass, and the factor that it grows by */
    uint32_t *sweep_uses;              /* like `all` */

    struct expert *being_read; /* a list */
    uint64_t n_sent, n_landed; /* tickets, which count from 1: one for each lot of copies */
    struct backend_event *landings[EXPERTS_N_TICKETS];
};

/* With no slots yet. If `is_fixed`, heats never change, so the first placement stays. */
struct experts *experts_new(const struct model *model, struct pool *pool, struct link *link,
                            bool is_fixed, struct err *err);
void experts_free(struct experts *x);

static inline struct expert *experts_of_layer(const struct experts *x, uint32_t layer) {
    return x->all + (size_t)layer * x->layout.model->n_experts;
}

static inline struct shelf *experts_shelf(const struct experts *x, enum work_tier tier,
                                          uint32_t layer) {
    return &x->shelves[tier][x->layout.layers[layer].size];
}

/* The tier that the device computes from. */
static inline enum work_tier experts_near(const struct experts *x) {
    return x->budget_bytes[WORK_TIER_VRAM] ? WORK_TIER_VRAM : WORK_TIER_RAM;
}

/* A pass that touches most experts is a sweep. Left to recency, it would push out just those that
 * it is about to need. So its uses count only when it ends, and what it brings in goes first.
 * If it is cut short they do not count at all, since that would favour the first layers. */
void experts_begin_pass(struct experts *x, uint32_t n_tokens);
void experts_count_uses(struct experts *x, struct expert *expert, uint32_t n_uses);
void experts_end_pass(struct experts *x, bool is_complete);

/* How often a token has lately chosen it. */
double experts_use_rate(const struct experts *x, const struct expert *expert);

/* Starts reading it into RAM. Returns 1, or 0 if no slot can be taken now. */
int experts_read(struct experts *x, struct expert *expert, struct err *err);

/* Notes the reads that have ended, waiting as io_poll does. */
int experts_poll(struct experts *x, int64_t timeout_us, struct err *err);

/* Starts copying experts of one layer from RAM to VRAM, and holds them there. No kernel may be
 * using a slot that is not held. Returns how many of the first could be given a slot. */
int experts_send(struct experts *x, struct expert *const *lot, uint32_t count, struct err *err);

/* Returns 1 if the link has carried all that it was given. */
int experts_have_landed(struct experts *x, struct err *err);

/* Holds back the compute stream until the copies with this ticket have landed. */
int experts_await(struct experts *x, uint64_t ticket, struct err *err);

/* Blocks until no read, copy or kernel is under way. */
int experts_settle(struct experts *x, struct err *err);

#endif
