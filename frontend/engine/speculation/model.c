/* Drafts with the worker's draft. The first step of a tree gives the root its children, and each
 * further step gives children to the likeliest leaves, all in one pass.
 *
 * A model has a sequence of its own that trails the text, and the first step brings that up to
 * date. An MTP layer drafts on the target's sequence, and the first step does the target's commit.
 */
#include <errno.h>
#include <stdlib.h>

#include "frontend/engine/speculation/drafter.h"
#include "shared/util.h"

enum { N_CHILDREN = 16, MAX_WIDTH = 64 };

_Static_assert((int)TREE_NONE == (int)WORK_ROOT,
               "a root without a slot is the last committed token");

enum call_kind { CALL_OPEN, CALL_CATCH_UP, CALL_LEVEL, CALL_CLOSE };

struct model_drafter {
    struct drafter base;
    enum call_kind call_kind;
    uint64_t call_ns;

    bool is_mtp;
    bool is_open, is_warm; /* warm: it has read the prompt */
    uint32_t sequence;
    uint32_t n_held;   /* tokens of the text, with the path to last_node */
    int32_t last_node; /* what the next commit keeps */

    uint32_t n_steps, n_slots; /* for this tree; a slot is a pending node on the worker */
    uint32_t n_leaves;         /* that the step in flight is for */
    int32_t leaves[MAX_WIDTH];
    uint32_t n_top;
    struct work_candidate top[MAX_WIDTH * N_CHILDREN];
};

static struct model_drafter *model_of(struct drafter *drafter) {
    return CONTAINER_OF(drafter, struct model_drafter, base);
}

/* What the draft has computed along the text's path is kept. The last token is always fed again,
 * for its logits. */
static void begin(struct drafter *drafter) {
    struct model_drafter *m = model_of(drafter);
    const struct tokens *text = drafter->context->tokens;
    for (int32_t node = 0; !m->is_mtp && m->n_slots && m->n_held + 1 < text->count; m->n_held++) {
        node = tree_child(&drafter->tree, node, text->ids[m->n_held]);
        if (node == TREE_NONE || drafter->tree.nodes[node].slot == TREE_NONE) break;
        m->last_node = drafter->tree.nodes[node].slot;
    }
    m->n_steps = m->n_slots = 0;
}

/* Submitting */

static enum draft_status submitted(struct model_drafter *m, enum call_kind kind, int status,
                                   const struct err *err) {
    m->call_kind = kind;
    m->call_ns = now_ns();
    if (status == 0) return DRAFT_CALLING;
    return err->code == EAGAIN ? DRAFT_CONGESTED : DRAFT_DONE; /* else the worker is lost */
}

static enum draft_status submit_open(struct model_drafter *m) {
    const struct draft_context *c = m->base.context;
    struct client_opening opening = *c->opening;
    opening.model = WORK_DRAFT;
    struct err err;
    int status = client_submit_open(c->client, c->call, c->tokens->ids, (uint32_t)c->tokens->count,
                                    &opening, &err);
    return submitted(m, CALL_OPEN, status, &err);
}

/* The last n_leaves of the nodes are the leaves. */
static enum draft_status submit_step(struct model_drafter *m, enum call_kind kind,
                                     const struct work_node *nodes, uint32_t n_nodes) {
    int32_t rows[MAX_WIDTH];
    for (uint32_t i = 0; i < m->n_leaves; i++)
        rows[i] = (int32_t)(m->n_slots + n_nodes - m->n_leaves + i);
    struct client_step step = {
        .sequence = m->sequence,
        .commit = m->n_slots ? WORK_NO_COMMIT : m->last_node,
        .nodes = nodes,
        .n_nodes = n_nodes,
        .n_guesses = kind == CALL_CATCH_UP ? 0 : n_nodes,
        .is_for_mtp = m->is_mtp,
        .n_keep = m->n_leaves,
        .rows = rows,
        .n_rows = m->n_leaves,
        .n_top = m->n_top,
        .top = m->top,
    };
    const struct draft_context *c = m->base.context;
    struct err err;
    return submitted(m, kind, client_submit_step(c->client, c->call, &step, &err), &err);
}

static enum draft_status submit_catch_up(struct model_drafter *m) {
    const struct tokens *text = m->base.context->tokens;
    uint32_t n_nodes = (uint32_t)text->count - m->n_held;
    struct work_node *nodes = xcalloc(n_nodes, sizeof *nodes);
    client_chain(nodes, text->ids + m->n_held, n_nodes);
    m->n_leaves = 1;
    m->leaves[0] = 0;
    enum draft_status status = submit_step(m, CALL_CATCH_UP, nodes, n_nodes);
    free(nodes);
    return status;
}

/* The root is the first level. */
static enum draft_status submit_mtp_root(struct model_drafter *m) {
    const struct draft_context *c = m->base.context;
    m->sequence = *c->sequence;
    m->last_node = *c->last_node;
    m->n_leaves = 1;
    m->leaves[0] = 0;
    struct work_node root = {m->base.tree.nodes[0].token, WORK_ROOT};
    enum draft_status status = submit_step(m, CALL_LEVEL, &root, 1);
    if (status == DRAFT_CALLING) *c->last_node = WORK_ROOT;
    return status;
}

static bool can_branch(const struct drafter *drafter, int32_t number) {
    const struct tree_node *node = &drafter->tree.nodes[number];
    return node->first_child == TREE_NONE && node->depth < drafter->shape.max_depth;
}

static int32_t likeliest_of_deepest(const struct tree *tree) {
    const struct tree_node *best = tree->nodes;
    for (const struct tree_node *node = best; node < tree->nodes + tree->n_nodes; node++)
        if (node->depth > best->depth ||
            (node->depth == best->depth && node->chance > best->chance))
            best = node;
    return (int32_t)(best - tree->nodes);
}

/* A tree of a fixed shape takes equal steps, and each goes a level deeper. */
static void pick_leaves(struct model_drafter *m) {
    const struct drafter *drafter = &m->base;
    const struct draft_shape *shape = &drafter->shape;
    uint64_t width = min_u64(MAX_WIDTH, shape->max_nodes - !m->is_mtp - m->n_slots);
    int32_t deepest = TREE_NONE;
    m->n_leaves = 0;
    if (m->n_steps == shape->max_depth || width == 0) return;
    if (!shape->sizing) {
        width = min_u64(width, div_up(shape->max_nodes - 1, shape->max_depth));
        m->leaves[m->n_leaves++] = deepest = likeliest_of_deepest(&drafter->tree);
    }
    for (uint32_t rank = 1; rank < drafter->tree.n_best && m->n_leaves < width; rank++) {
        int32_t node = drafter->tree.best[rank];
        if (node != deepest && can_branch(drafter, node)) m->leaves[m->n_leaves++] = node;
    }
    if (shape->sizing)
        m->n_leaves =
            sizing_width(shape->sizing, &drafter->tree, drafter->draft_s, m->leaves, m->n_leaves);
}

static enum draft_status submit_level(struct model_drafter *m) {
    pick_leaves(m);
    if (m->n_leaves == 0) return DRAFT_DONE;
    const struct tree_node *all = m->base.tree.nodes;
    struct work_node nodes[MAX_WIDTH];
    for (uint32_t i = 0; i < m->n_leaves; i++) {
        const struct tree_node *leaf = &all[m->leaves[i]];
        nodes[i] = (struct work_node){leaf->token, all[leaf->parent].slot};
    }
    return submit_step(m, CALL_LEVEL, nodes, m->n_leaves);
}

static enum draft_status grow(struct drafter *drafter) {
    struct model_drafter *m = model_of(drafter);
    if (m->n_steps) return submit_level(m);
    if (m->is_mtp) return submit_mtp_root(m);
    return m->is_open ? submit_catch_up(m) : submit_open(m);
}

static enum draft_status release(struct drafter *drafter) {
    struct model_drafter *m = model_of(drafter);
    if (!m->is_open) return DRAFT_DONE;
    const struct draft_context *c = drafter->context;
    struct work_request request = {WORK_CLOSE, .close.sequence = m->sequence};
    struct err err;
    return submitted(m, CALL_CLOSE, client_submit(c->client, c->call, request, &err), &err);
}

/* Taking replies */

static void branch(struct model_drafter *m, int32_t leaf, const struct work_candidate *top) {
    int32_t tokens[N_CHILDREN];
    float claims[N_CHILDREN];
    for (uint32_t i = 0; i < m->n_top; i++) tokens[i] = top[i].token;
    sampler_forecast(m->base.context->sampler, top, m->n_top, claims);
    drafter_branch(&m->base, leaf, tokens, claims, m->n_top);
}

static void take_step(struct model_drafter *m, const struct work_reply *reply) {
    struct drafter *drafter = &m->base;
    if (!m->is_warm)
        drafter->setup_s += (double)(now_ns() - m->call_ns) / 1e9;
    else if (drafter->shape.sizing)
        drafter->draft_s += sizing_record_draft(drafter->shape.sizing, reply);
    m->is_warm = true;
    m->n_steps++;

    if (m->call_kind == CALL_CATCH_UP) {
        m->last_node = (int32_t)(drafter->context->tokens->count - m->n_held) - 1;
        m->n_held = (uint32_t)drafter->context->tokens->count;
    } else {
        m->last_node = WORK_ROOT;
        for (uint32_t i = 0; i < m->n_leaves; i++)
            drafter->tree.nodes[m->leaves[i]].slot = (int32_t)m->n_slots++;
    }
    for (size_t i = 0; i < m->n_leaves; i++) branch(m, m->leaves[i], m->top + i * m->n_top);
}

static void take_opened(struct model_drafter *m, const struct work_reply *reply) {
    m->base.setup_s += (double)(now_ns() - m->call_ns) / 1e9;
    m->is_open = true;
    m->sequence = reply->opened.sequence;
    m->n_held = reply->opened.n_cached;
    m->last_node = WORK_ROOT;
}

static void take_reply(struct drafter *drafter) {
    struct model_drafter *m = model_of(drafter);
    const struct work_reply *reply = &drafter->context->call->reply;
    if (m->call_kind == CALL_CLOSE)
        m->is_open = m->is_warm = false;
    else if (reply->kind == WORK_DONE)
        (m->call_kind == CALL_OPEN ? take_opened : take_step)(m, reply);
}

struct drafter *drafter_new_model(const struct draft_context *context, struct odds *odds) {
    static const struct drafter_ops ops = {begin, grow, release, take_reply};
    struct model_drafter *m = xcalloc(1, sizeof *m);
    m->base = (struct drafter){&ops, context, odds, .at = TREE_NONE};
    m->is_mtp = m->is_warm = client_model(context->client)->draft == WORK_DRAFT_MTP;
    m->n_top = (uint32_t)min_u64(N_CHILDREN, client_model(context->client)->n_vocab);
    return &m->base;
}
