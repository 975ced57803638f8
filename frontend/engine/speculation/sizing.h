/* How large a tree is worth drafting and verifying: the one that gives the most tokens a second.
 *
 * Sequences that share a pass are taken to choose alike, so each bears its part of a pass that is
 * that many times as large. All times here are such parts. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_SIZING_H
#define NTX_FRONTEND_ENGINE_SPECULATION_SIZING_H

#include <stdbool.h>
#include <stdint.h>

#include "frontend/engine/speculation/costs.h"
#include "frontend/engine/speculation/tree.h"
#include "shared/ipc/work_proto.h"

struct sizing {
    bool is_on_gpu;
    uint32_t n_sharing; /* the steps in the target's last pass */
    struct costs target, draft;
};

void sizing_init(struct sizing *sizing, const struct work_model *model);

/* Each takes the reply to a step that had nodes, and returns that step's part of the time. */
double sizing_record_target(struct sizing *sizing, const struct work_reply *reply);
double sizing_record_draft(struct sizing *sizing, const struct work_reply *reply);

/* Whether the time of a pass without guesses is known. The functions below need it. */
bool sizing_knows_plain(const struct sizing *sizing);

double sizing_verify_s(const struct sizing *sizing, uint32_t n_nodes);

/* The largest tree to try next. */
uint32_t sizing_max_nodes(const struct sizing *sizing);

/* How many of the tree's best nodes to verify, after `draft_s` went into drafting it. */
uint32_t sizing_n_nodes(const struct sizing *sizing, const struct tree *tree, double draft_s);

/* How many of `leaves`, which are in order of falling chance, to give children in one more step of
 * the draft. 0 if that step would not pay. */
uint32_t sizing_width(const struct sizing *sizing, const struct tree *tree, double draft_s,
                      const int32_t *leaves, uint32_t n_leaves);

#endif
