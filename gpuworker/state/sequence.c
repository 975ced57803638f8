#include "gpuworker/state/sequence.h"

#include <errno.h>
#include <stdlib.h>

#include "shared/util.h"

/* `n_earlier` nodes are pending before these. */
static int check_nodes(const struct work_node *nodes, uint32_t n_nodes, uint32_t n_earlier,
                       bool is_chain, uint32_t n_vocab, struct err *err) {
    for (uint32_t i = 0; i < n_nodes; i++) {
        int32_t index = (int32_t)(n_earlier + i);
        if (nodes[i].token < 0 || (uint32_t)nodes[i].token >= n_vocab)
            return err_set(err, EINVAL, "token %d is outside the model's vocabulary of %u",
                           nodes[i].token, n_vocab);
        if (nodes[i].parent < WORK_ROOT || nodes[i].parent >= index)
            return err_set(err, EINVAL, "node %d has parent %d, which is not an earlier node",
                           index, nodes[i].parent);
        is_chain = is_chain && nodes[i].parent == index - 1;
    }
    if (!is_chain && n_earlier + n_nodes > WORK_MAX_TREE_NODES)
        return err_set(err, ERANGE, "a tree of %u nodes is above the limit of %d",
                       n_earlier + n_nodes, WORK_MAX_TREE_NODES);
    return 0;
}

/* `n_certain` of the `n_earlier` nodes are certain. */
static int check_guesses(const struct work_step *step, const struct work_node *nodes,
                         uint32_t n_earlier, uint32_t n_certain, uint32_t most, struct err *err) {
    if (step->n_guesses > step->n_nodes)
        return err_set(err, EINVAL, "%u of %u nodes cannot be guesses", step->n_guesses,
                       step->n_nodes);
    for (uint32_t i = 0; i < step->n_nodes; i++) {
        bool is_certain = i < step->n_nodes - step->n_guesses;
        if (nodes[i].parent < (int32_t)n_certain - 1 || (is_certain && n_certain != n_earlier + i))
            return err_set(err, EINVAL, "node %u does not follow the nodes that are certain",
                           n_earlier + i);
        n_certain += is_certain;
    }
    if (n_earlier + step->n_nodes - n_certain > most)
        return err_set(err, ERANGE, "%u guesses are above the limit of %u",
                       n_earlier + step->n_nodes - n_certain, most);
    return 0;
}

static int check_mtp(const struct sequence *seq, const struct work_step *step,
                     const struct work_node *nodes, uint32_t n_earlier, bool has_mtp,
                     struct err *err) {
    if (seq->is_drafted && step->commit >= 0)
        return err_set(err, EINVAL, "the MTP layer's nodes cannot be committed");
    if (n_earlier && step->n_nodes && seq->is_drafted != (step->is_for_mtp != 0))
        return err_set(err, EINVAL, "the MTP layer's nodes and the model's cannot share a tree");
    if (step->is_for_mtp && !has_mtp) return err_set(err, ENOTSUP, "no MTP layer is loaded");
    for (uint32_t i = 0; step->is_for_mtp && i < step->n_nodes; i++)
        if (step->n_guesses < step->n_nodes || nodes[i].parent >= (int32_t)n_earlier)
            return err_set(err, EINVAL,
                           "the MTP layer's node %u is not a guess below an earlier step's",
                           n_earlier + i);
    return 0;
}

static int check_rows(const struct sequence *seq, const struct work_step *step, const int32_t *rows,
                      uint32_t n_earlier, struct err *err) {
    uint32_t n_pending = n_earlier + step->n_nodes;
    for (uint32_t i = 0; i < step->n_rows; i++) {
        uint32_t node = (uint32_t)rows[i];
        if (node >= n_pending)
            return err_set(err, EINVAL, "logits of node %d were asked for, but %u are pending",
                           rows[i], n_pending);
        if (node < n_earlier ? !seq->nodes[node].hidden : node < n_pending - step->n_keep)
            return err_set(err, EINVAL, "node %u was not kept for logits", node);
    }
    return 0;
}

int sequence_check_step(const struct sequence *seq, const struct work_step *step,
                        const struct work_node *nodes, const int32_t *rows,
                        const struct sequence_limits *limits, struct err *err) {
    if (step->commit < WORK_NO_COMMIT || step->commit >= (int32_t)seq->n_pending)
        return err_set(err, EINVAL, "cannot commit node %d: %u are pending", step->commit,
                       seq->n_pending);
    if (step->commit != WORK_NO_COMMIT && step->commit < (int32_t)seq->n_certain - 1)
        return err_set(err, EINVAL, "cannot commit node %d: the first %u were certain",
                       step->commit, seq->n_certain);
    if (step->n_keep > step->n_nodes)
        return err_set(err, EINVAL, "cannot keep %u of %u nodes", step->n_keep, step->n_nodes);
    if (step->n_top > WORK_MAX_TOP || step->n_top > limits->n_vocab)
        return err_set(err, ERANGE, "%u candidates are above the limit of %u", step->n_top,
                       (uint32_t)min_u64(WORK_MAX_TOP, limits->n_vocab));

    uint32_t n_earlier = step->commit == WORK_NO_COMMIT ? seq->n_pending : 0;
    uint32_t n_path = step->commit >= 0 ? seq->nodes[step->commit].depth + 1 : 0;
    uint32_t n_slots = seq->n_committed + n_path + n_earlier + step->n_nodes;
    if (n_slots > limits->ctx_size)
        return err_set(err, ERANGE, "%u tokens do not fit the context of %u; raise --ctx-size",
                       n_slots, limits->ctx_size);
    if (check_nodes(nodes, step->n_nodes, n_earlier, seq->n_chain >= n_earlier, limits->n_vocab,
                    err) < 0 ||
        check_mtp(seq, step, nodes, n_earlier, limits->has_mtp, err) < 0 ||
        check_guesses(step, nodes, n_earlier, n_earlier ? seq->n_certain : 0, limits->n_guesses,
                      err) < 0)
        return -1;
    return check_rows(seq, step, rows, n_earlier, err);
}

static void keep_nodes(struct sequence *seq, uint32_t count) {
    while (seq->n_pending > count) free(seq->nodes[--seq->n_pending].hidden);
    seq->n_evaluated = (uint32_t)min_u64(seq->n_evaluated, count);
    seq->n_chain = (uint32_t)min_u64(seq->n_chain, count);
    seq->n_certain = (uint32_t)min_u64(seq->n_certain, count);
    seq->is_drafted &= count > 0;
}

/* Makes the path to `node` part of the committed tokens, which must be in their slots. */
static void end_at(struct sequence *seq, int32_t node) {
    if (node != WORK_ROOT) {
        free(seq->hidden);
        seq->hidden = seq->nodes[node].hidden;
        seq->nodes[node].hidden = NULL;
        seq->n_committed += seq->nodes[node].depth + 1;
    }
    keep_nodes(seq, 0);
}

uint32_t sequence_commit(struct sequence *seq, int32_t node, uint32_t *moves) {
    /* A node whose number equals its depth is in place, and so are its ancestors. */
    uint32_t n_moves = 0;
    for (int32_t i = node; i != WORK_ROOT && (uint32_t)i != seq->nodes[i].depth;
         i = seq->nodes[i].parent)
        n_moves++;
    uint32_t *move = moves + (size_t)2 * n_moves;
    for (int32_t i = node; move > moves; i = seq->nodes[i].parent) {
        *--move = seq->n_committed + seq->nodes[i].depth;
        *--move = seq->n_committed + (uint32_t)i;
    }
    /* From the root down, no move overwrites the source of a later one. */
    for (uint32_t i = 0; i < n_moves; i++, move += 2) seq->tokens[move[1]] = seq->tokens[move[0]];

    end_at(seq, node);
    return n_moves;
}

void sequence_add(struct sequence *seq, const struct work_node *nodes, uint32_t n_nodes,
                  uint32_t n_guesses) {
    if (n_nodes == 0) return;
    seq->n_certain += n_nodes - n_guesses;
    uint32_t n_pending = seq->n_pending + n_nodes;
    seq->tokens = xrealloc(seq->tokens, seq->n_committed + n_pending, sizeof *seq->tokens);
    seq->nodes = xrealloc(seq->nodes, n_pending, sizeof *seq->nodes);
    for (uint32_t i = seq->n_pending; i < n_pending; i++, nodes++) {
        uint32_t depth = nodes->parent == WORK_ROOT ? 0 : seq->nodes[nodes->parent].depth + 1;
        seq->nodes[i] = (struct node){.parent = nodes->parent, .depth = depth};
        seq->tokens[seq->n_committed + i] = nodes->token;
        if (depth == i) seq->n_chain++;
    }
    seq->n_pending = n_pending;
}

void sequence_drop_unevaluated(struct sequence *seq) {
    keep_nodes(seq, seq->n_evaluated);
}

void sequence_settle(struct sequence *seq, bool with_guesses) {
    end_at(seq,
           (int32_t)min_u64(with_guesses ? seq->n_chain : seq->n_certain, seq->n_evaluated) - 1);
}

void sequence_mask(const struct sequence *seq, uint32_t node, uint32_t *mask) {
    for (int32_t i = (int32_t)node; i != WORK_ROOT; i = seq->nodes[i].parent)
        mask[i / 32] |= UINT32_C(1) << i % 32;
}

void sequence_fini(struct sequence *seq) {
    keep_nodes(seq, 0);
    free(seq->tokens);
    free(seq->nodes);
    free(seq->hidden);
    for (int kind = 0; kind < STATE_N_KINDS; kind++) free(seq->tables[kind].pages);
    *seq = (struct sequence){0};
}
