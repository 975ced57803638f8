/* Speculation: what to put into a generation's next pass besides its last token.
 *
 * The drafters' best guesses become a tree, which the target evaluates in that pass. The generation
 * then samples as it always does, and needs no new pass while each token is a child of the last. So
 * nothing in this folder can change a token, only how soon it comes. */
#ifndef NTX_FRONTEND_ENGINE_SPECULATION_SPECULATION_H
#define NTX_FRONTEND_ENGINE_SPECULATION_SPECULATION_H

#include "frontend/engine/speculation/drafter.h"
#include "frontend/engine/speculation/settings.h"
#include "frontend/engine/speculation/trial.h"
#include "shared/draft/acceptance.h"

enum { SPEC_LOOKUP, SPEC_MODEL, SPEC_N_DRAFTERS };

/* What the generations of one client learn together. */
struct speculator {
    struct spec_settings settings;
    bool is_streamed; /* as of the target's last pass */
    struct sizing sizing;
    struct odds odds[SPEC_N_DRAFTERS];
    struct trial trial;
    struct acceptance acceptance; /* of the worker's draft */
};

void speculator_init(struct speculator *speculator, const struct work_model *model,
                     struct spec_settings settings);

struct speculation;

/* Copies `context`. What that points to must outlive the speculation, as must the speculator. */
struct speculation *speculation_new(struct speculator *speculator,
                                    const struct draft_context *context);
void speculation_free(struct speculation *speculation);

/* It may get one later, if weights come to be streamed. */
bool speculation_has_drafter(const struct speculation *speculation);

/* Makes the tree for the text's last token, if it is not made yet. `max_nodes` is the room in the
 * context, and `n_wanted` how many more tokens may be of use. */
enum draft_status speculation_draft(struct speculation *speculation, uint32_t max_nodes,
                                    uint32_t n_wanted);

/* Whether there is something on the worker that is no longer of use; with `is_leaving`, all is. */
enum draft_status speculation_release(struct speculation *speculation, bool is_leaving);

/* After either has returned DRAFT_CALLING, once the call is done. */
void speculation_take_reply(struct speculation *speculation);

/* The size of the tree, with its root; 0 while there is none. It lasts until the text leaves it. */
uint32_t speculation_n_nodes(const struct speculation *speculation);

/* The tree as the nodes of a step that commits. */
void speculation_get_nodes(const struct speculation *speculation, struct work_node *nodes);

/* The nodes whose logits are best fetched together with those of `node`, which comes first. */
uint32_t speculation_get_rows(const struct speculation *speculation, int32_t node, int32_t *rows,
                              uint32_t max_rows);

/* For each of the target's steps that had nodes, be they a tree or a prompt. */
void speculation_take_pass(struct speculation *speculation, const struct work_reply *reply);

/* For each token that is added to the text. Returns its node, or TREE_NONE if it leaves the tree.
 */
int32_t speculation_follow(struct speculation *speculation, int32_t token);

/* Drops the tree, and makes none for a while: the worker is short of room. */
void speculation_hold_off(struct speculation *speculation);

#endif
