#include "gpuworker/pass/pass.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gpuworker/backend/memory.h"
#include "gpuworker/pass/ngram_rows.h"
#include "gpuworker/pass/vectors.h"
#include "shared/util.h"

struct pass {
    struct pass_setup setup;
    struct backend *backend;
    struct workspace ws;
    uint8_t *memory;                 /* addresses for the largest workspace */
    struct vram_block least, beyond; /* the two parts of those that are mapped */
    uint8_t *frames[STATE_N_KINDS];
    struct schedule *schedule;
    struct logits *logits;
    struct ngram_rows *ngrams; /* or NULL */

    uint8_t *input;                  /* the host's side of the workspace's */
    size_t host_bytes;               /* of the buffer that starts with it */
    float *earlier, *mtp_embeddings; /* see struct batch */
    int32_t *tokens;
    struct rope_turns rope_turns;
};

static size_t row_bytes(const struct program *program) {
    return sizeof(float) * program->n_residual;
}

static uint8_t *device_input(const struct pass *p) {
    return p->memory + p->ws.input_at;
}

static int upload_input(struct pass *p, size_t size_bytes, struct err *err) {
    return p->backend->ops->upload(p->backend, device_input(p), p->input, size_bytes, err);
}

/* For what runs on `seq`, which may be NULL. */
static struct forward forward_of(const struct pass *p, const struct sequence *seq) {
    return (struct forward){.program = seq && seq->is_drafted ? p->setup.mtp : p->setup.program,
                            .x = (float *)device_input(p),
                            .ws = &p->ws,
                            .memory = p->memory,
                            .frames = p->frames,
                            .schedule = p->schedule,
                            .weights = p->setup.weights,
                            .ngrams = p->ngrams,
                            .share = p->setup.share};
}

static int load_rope(struct pass *p, enum state_kind kind, struct err *err) {
    const struct rope *rope = model_rope(p->setup.program->model, kind);
    double *turns = p->rope_turns.of[kind];
    float divisors[ARRAY_SIZE(p->rope_turns.of[kind])];
    for (uint32_t i = 0; i < rope->n_pairs; i++) divisors[i] = 1;
    if (rope->divisors.n_cols &&
        weights_decode(p->setup.weights, &rope->divisors, 1, divisors, err) < 0)
        return -1;
    for (uint32_t i = 0; i < rope->n_pairs; i++) {
        turns[i] = rope_turn(rope, i) / divisors[i];
        if (!isfinite(turns[i]))
            return err_set(err, EINVAL, "rope_freqs.weight holds %g, which makes no sense",
                           divisors[i]);
    }
    return 0;
}

/* Offsets in a host buffer, which starts with the input. */
struct host_layout {
    size_t earlier_at, mtp_embeddings_at, size_bytes;
};

/* Of a prompt's nodes, only the first has its parent in an earlier pass. */
static struct host_layout lay_out_host(const struct pass *p, const struct workspace *ws) {
    const struct program *mtp = p->setup.mtp;
    size_t n_earlier = min_u64(ws->n_tokens, p->setup.sizes->usual.n_tokens + WORK_MAX_SEQUENCES);
    struct host_layout host = {.earlier_at = round_up(ws->input_bytes, KERN_ALIGN)};
    host.size_bytes = host.earlier_at + (mtp ? n_earlier * row_bytes(p->setup.program) : 0);
    if (mtp && mtp->embedding != p->setup.program->embedding) {
        host.mtp_embeddings_at = host.size_bytes;
        host.size_bytes += ws->n_tokens * row_bytes(p->setup.program);
    }
    return host;
}

static void use_workspace(struct pass *p, const struct workspace *ws) {
    struct host_layout host = lay_out_host(p, ws);
    p->ws = *ws;
    p->earlier = (float *)(p->input + host.earlier_at);
    p->mtp_embeddings = (float *)(p->input + host.mtp_embeddings_at);
}

/* Pinning takes a third of a millisecond for each MiB, so the buffer never shrinks. */
static int grow_host(struct pass *p, const struct workspace *ws, struct err *err) {
    size_t size_bytes = lay_out_host(p, ws).size_bytes;
    if (size_bytes <= p->host_bytes) return 0;
    uint8_t *buffer = memory_host_alloc(p->backend, size_bytes, err);
    if (!buffer) return -1;
    memory_host_free(p->backend, p->input);
    p->input = buffer;
    p->host_bytes = size_bytes;
    return 0;
}

static size_t mapped_bytes(const struct pass *p, const struct workspace *ws) {
    return round_up(ws->size_bytes, p->backend->page_bytes);
}

static int take_memory(struct pass *p, struct err *err) {
    const struct workspaces *sizes = p->setup.sizes;
    struct backend *b = p->backend;
    p->memory = b->ops->reserve(b, mapped_bytes(p, &sizes->most), err);
    if (!p->memory) return -1;
    p->least = (struct vram_block){p->memory, .size_bytes = mapped_bytes(p, &sizes->least)};
    if (vram_fill(p->setup.vram, &p->least, err) < 0 || grow_host(p, &sizes->usual, err) < 0)
        return -1;
    use_workspace(p, &sizes->least);
    const struct model *model = p->setup.program->model;
    if (!(p->logits = logits_new(model, p->setup.n_vocab, b, err))) return -1;
    if (model->ngrams.size == 0) return 0;
    p->ngrams = ngram_rows_new(&model->ngrams, sizes->most.n_tokens, p->setup.transfers,
                               p->setup.share, err);
    return p->ngrams ? 0 : -1;
}

void pass_shrink(struct pass *p, const struct workspace *wanted) {
    if (p->ws.n_tokens == wanted->n_tokens && p->ws.size_bytes == wanted->size_bytes) return;
    vram_empty(p->setup.vram, &p->beyond);
    use_workspace(p, &p->setup.sizes->least);
}

int pass_grow(struct pass *p, const struct workspace *wanted, struct err *err) {
    if (p->ws.n_tokens == wanted->n_tokens) return 0;
    p->beyond = (struct vram_block){p->memory + p->least.size_bytes,
                                    .size_bytes = mapped_bytes(p, wanted) - p->least.size_bytes};
    if (p->beyond.size_bytes && vram_fill(p->setup.vram, &p->beyond, err) < 0) return -1;
    if (grow_host(p, wanted, err) < 0) {
        vram_empty(p->setup.vram, &p->beyond);
        return -1;
    }
    use_workspace(p, wanted);
    return 0;
}

struct pass *pass_new(const struct pass_setup *setup, struct err *err) {
    struct pass *p = xcalloc(1, sizeof *p);
    p->setup = *setup;
    p->backend = setup->vram->backend;
    p->schedule = schedule_new(setup->weights, p->backend, setup->dispatch);
    p->tokens = xcalloc(setup->sizes->most.n_tokens, sizeof *p->tokens);
    if (take_memory(p, err) == 0 && load_rope(p, STATE_PAGED, err) == 0 &&
        load_rope(p, STATE_WINDOWED, err) == 0) {
        struct forward f = forward_of(p, NULL);
        if (vectors_load(&f, p->backend, err) == 0) return p;
    }
    pass_free(p);
    return NULL;
}

void pass_free(struct pass *p) {
    if (!p) return;
    logits_free(p->logits);
    ngram_rows_free(p->ngrams);
    memory_host_free(p->backend, p->input);
    free(p->tokens);
    schedule_free(p->schedule);
    vram_empty(p->setup.vram, &p->beyond);
    vram_empty(p->setup.vram, &p->least);
    if (p->memory)
        p->backend->ops->unreserve(p->backend, p->memory, mapped_bytes(p, &p->setup.sizes->most));
    free(p);
}

void pass_set_frames(struct pass *p, enum state_kind kind, uint8_t *frames) {
    p->frames[kind] = frames;
}

/* Evaluating */

struct embedding {
    struct weights *weights;
    const struct model *model;
    const struct unit *table; /* or NULL, if each token's first stream has its row already */
    const int32_t *tokens;
    float *x;
};

/* Each stream starts as a copy. */
static void embed_tokens(const void *job, uint32_t begin, uint32_t end) {
    const struct embedding *e = job;
    size_t n_embd = e->model->n_embd;
    float scale = e->model->embedding_scale;
    struct err ignored; /* a table in RAM cannot fail */
    for (size_t token = begin; token < end; token++) {
        float *x = e->x + token * model_n_residual(e->model);
        if (e->table) weights_embed(e->weights, e->table, e->tokens + token, 1, x, &ignored);
        for (size_t i = 0; scale != 1 && i < n_embd; i++) x[i] *= scale;
        for (size_t s = 1; s < e->model->n_streams; s++)
            memcpy(x + s * n_embd, x, sizeof *x * n_embd);
    }
}

static int embed(struct pass *p, const struct program *program, uint32_t n_tokens, float *x,
                 struct err *err) {
    const struct model *model = program->model;
    /* Only a draft can meet a token that it lacks, and then merely drafts worse. */
    for (uint32_t i = 0; i < n_tokens; i++)
        if ((uint32_t)p->tokens[i] >= model->n_vocab) p->tokens[i] = 0;
    struct embedding e = {p->setup.weights, model, &model->units[program->embedding], p->tokens, x};
    if (!residency_is_in(weights_where(e.weights, e.table), WORK_TIER_RAM)) {
        if (weights_embed(e.weights, e.table, p->tokens, n_tokens, x, err) < 0) return -1;
        /* The last goes first, so that no source is overwritten. */
        for (size_t token = n_tokens; model->n_streams > 1 && token-- > 1;)
            memcpy(x + token * model_n_residual(model), x + token * model->n_embd,
                   sizeof *x * model->n_embd);
        e.table = NULL;
    }
    share_run(p->setup.share, n_tokens, n_tokens, embed_tokens, &e);
    return 0;
}

/* Completes `batch` and `f`, and gives the device its input. */
static int begin(struct pass *p, struct forward *f, struct batch *batch, struct err *err) {
    const struct pass_setup *setup = &p->setup;
    batch->input = p->input;
    batch->earlier = p->earlier;
    batch->mtp_embeddings = p->mtp_embeddings;
    batch_describe(batch, f->program, &p->rope_turns, p->tokens);
    f->batch = batch;
    f->n_tokens = batch->n_tokens;

    bool is_mtp = f->program == setup->mtp;
    bool reads_ngrams = !is_mtp && f->program->state.n_ngram_rows; /* their layer may be skipped */
    /* The embeddings may be on the drive too. A few are needed sooner than the n-grams' rows, and
     * decoding many would leave the drive idle. */
    bool is_short = batch->n_tokens <= KERN_FETCH_MAX_TOKENS;
    if (reads_ngrams && !is_short && ngram_rows_start(p->ngrams, batch, err) < 0) return -1;
    float *x = (float *)p->input;
    if (setup->share && !is_mtp)
        weights_share(setup->weights, share_gb(setup->share, batch->n_tokens));
    if (embed(p, f->program, batch->n_tokens, x, err) < 0 ||
        (!is_mtp && p->mtp_embeddings != x &&
         embed(p, setup->mtp, batch->n_tokens, p->mtp_embeddings, err) < 0) ||
        (reads_ngrams && is_short && ngram_rows_start(p->ngrams, batch, err) < 0) ||
        upload_input(p, batch->size_bytes, err) < 0)
        return -1;
    if (!setup->dispatch) return 0;
    /* An MTP layer has one router to wait for, and its file is one whose reads may fail. */
    return dispatch_begin_pass(setup->dispatch, batch->n_tokens, batch->parts[0].seq->n_committed,
                               is_mtp ? NULL : p->memory + p->ws.experts_at, err);
}

/* Takes the result so far, and returns the pass's. */
static int end(struct pass *p, int result, struct err *err) {
    struct err later;
    if (p->setup.dispatch &&
        dispatch_end_pass(p->setup.dispatch, result == 0, result == 0 ? err : &later) < 0)
        result = -1;
    if (result < 0) weights_rewind(p->setup.weights);
    return result;
}

static void emit(struct forward f, struct program_block each) {
    each.block->ops->emit(each.block, &f, each.slot);
}

/* Emitting takes a few percent of a short pass, so the device starts on its first quarter. */
static int run_blocks(struct pass *p, const struct forward *f, const struct progress *progress,
                      struct err *err) {
    const struct program *program = f->program;
    bool is_short = f->n_tokens <= KERN_FETCH_MAX_TOKENS;
    for (uint32_t i = 0; i < program->n_blocks; i++) {
        if (is_short && i == program->n_blocks / 4 && schedule_start(p->schedule, err) < 0)
            return -1;
        emit(*f, program->blocks[i]);
    }
    return schedule_run(p->schedule, progress, err);
}

/* Hidden states come back to the rows of `input` that their embeddings left from, a run of them at
 * a time. */
static int download_hidden(struct pass *p, const struct forward *f, struct err *err) {
    const struct batch *batch = f->batch;
    size_t start = 0, at = 0;
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts; part++)
        for (uint32_t i = 0; i < part->n_nodes; i++) {
            bool is_kept = batch_keeps_hidden(f->program, part, part->seq->n_evaluated + i);
            bool is_last = at + row_bytes(f->program) == batch->n_tokens * row_bytes(f->program);
            size_t stop = is_kept ? at + row_bytes(f->program) : at;
            if ((!is_kept || is_last) && start < stop &&
                p->backend->ops->download(p->backend, p->input + start, device_input(p) + start,
                                          stop - start, err) < 0)
                return -1;
            at += row_bytes(f->program);
            if (!is_kept) start = at;
        }
    return 0;
}

static void record_results(struct pass *p, const struct forward *f) {
    const struct batch *batch = f->batch;
    const uint8_t *row = p->input;
    for (const struct batch_part *part = batch->parts; part < batch->parts + batch->n_parts;
         part++) {
        struct sequence *seq = part->seq;
        for (uint32_t node = seq->n_evaluated; node < seq->n_evaluated + part->n_nodes;
             node++, row += row_bytes(f->program))
            if (batch_keeps_hidden(f->program, part, node))
                seq->nodes[node].hidden =
                    memcpy(xcalloc(1, row_bytes(f->program)), row, row_bytes(f->program));
        seq->n_evaluated += part->n_nodes;
    }
}

int pass_eval(struct pass *p, const struct batch_part *parts, uint32_t n_parts,
              const struct progress *progress, struct err *err) {
    struct forward f = forward_of(p, parts->seq);
    struct batch batch = {.parts = parts, .n_parts = n_parts};
    if (begin(p, &f, &batch, err) < 0) return -1;
    int result = run_blocks(p, &f, progress, err);
    struct schedule_tally tally = schedule_tally(p->schedule);
    if (result == 0 && p->setup.share && f.program != p->setup.mtp)
        share_note_pass(p->setup.share, batch.n_tokens, tally.cpu, tally.n_hand_offs);

    if (result == 0) result = logits_follow(p->logits, &f, err);
    if (result == 0) result = download_hidden(p, &f, err);
    if (end(p, result, err) < 0 || weights_sync(p->setup.weights, err) < 0) return -1;
    record_results(p, &f);
    return 0;
}

const void *pass_logits(struct pass *p, const struct pass_rows *rows, struct err *err) {
    struct forward f = forward_of(p, rows->seq);
    return logits_get(p->logits, &f, rows, p->input, err);
}

/* Committing */

/* What a commit tells the device. The room that the input has for a batch's masks is enough. */
struct commit_cells {
    uint32_t moves[STATE_N_KV_KINDS][2 * WORK_MAX_TREE_NODES];
    uint32_t guesses[KERN_DELTA_MAX_GUESSES];
};

static uint32_t cell_of(const struct page_table *table, uint32_t slot, uint32_t n_page_slots) {
    return page_at(table, slot / n_page_slots)->frame * n_page_slots + slot % n_page_slots;
}

/* The guesses on the path to `node`, for a recurrent sequence. */
static struct replay find_replay(const struct sequence *seq, int32_t node, uint32_t *cells) {
    if (node < (int32_t)seq->n_certain) return (struct replay){0};
    struct replay replay = {.state = page_at(&seq->tables[STATE_RECURRENT], 0)->frame,
                            .is_empty = sequence_n_stored(seq) == 0,
                            .n_guesses = seq->nodes[node].depth + 1 - seq->n_certain};
    for (uint32_t i = replay.n_guesses; i-- > 0; node = seq->nodes[node].parent)
        cells[i] = cell_of(&seq->tables[STATE_GUESSES], (uint32_t)node - seq->n_certain,
                           KERN_DELTA_PAGE_GUESSES);
    return replay;
}

int pass_commit(struct pass *p, struct sequence *seq, int32_t node, struct err *err) {
    const struct forward f = forward_of(p, NULL);
    const struct state_layout *state = &f.program->state;
    struct commit_cells *cells = (struct commit_cells *)p->input;
    const struct commit_cells *uploaded = (const struct commit_cells *)device_input(p);
    struct replay replay =
        state_is_recurrent(state) ? find_replay(seq, node, cells->guesses) : (struct replay){0};
    uint32_t slots[2 * WORK_MAX_TREE_NODES], n_moves = sequence_commit(seq, node, slots);
    if (n_moves == 0 && replay.n_guesses == 0) return 0;

    for (int kind = 0; kind < STATE_N_KV_KINDS; kind++)
        for (uint32_t i = 0; state->kv[kind].n_layers && i < 2 * n_moves; i++)
            cells->moves[kind][i] = cell_of(&seq->tables[kind], slots[i], KERN_PAGE_SLOTS);
    if (upload_input(p, sizeof *cells, err) < 0) return -1;
    for (int kind = 0; n_moves && kind < STATE_N_KV_KINDS; kind++) {
        struct kern_kv_move move = {state->kv[kind], n_moves, uploaded->moves[kind]};
        move.kv.data = p->frames[kind];
        if (move.kv.n_layers && p->backend->ops->kv_move(p->backend, &move, err) < 0) return -1;
    }

    replay.cells = uploaded->guesses;
    for (uint32_t i = 0; replay.n_guesses && i < f.program->n_blocks; i++) {
        const struct program_block *each = &f.program->blocks[i];
        if (each->block->ops->replay)
            each->block->ops->replay(each->block, &f, each->slot, &replay);
    }
    return schedule_run(p->schedule, NULL, err) < 0 ? -1 : weights_sync(p->setup.weights, err);
}

/* Comparing layers */

/* The first token is left out: attention makes a sink of it, and its values dwarf all others. */
static double mean_similarity(const float *a, const float *b, uint32_t n_tokens, size_t n_embd) {
    double sum = 0;
    for (size_t token = 1; token < n_tokens; token++) {
        double ab = 0, aa = 0, bb = 0;
        for (size_t i = token * n_embd; i < (token + 1) * n_embd; i++) {
            ab += (double)a[i] * b[i];
            aa += (double)a[i] * a[i];
            bb += (double)b[i] * b[i];
        }
        sum += ab / sqrt(aa * bb);
    }
    return sum / (n_tokens - 1);
}

static uint64_t bytes_before(const struct model *model, uint32_t layer) {
    uint64_t total = 0;
    for (const struct unit *unit = model->units; unit < model->units + model->n_units; unit++)
        if (unit->layer < layer) total += unit_weight_bytes(unit);
    return total;
}

static int compare_layers(struct pass *p, const struct forward *f, double *similarity,
                          const struct progress *progress, struct err *err) {
    const struct program *program = f->program;
    const struct model *model = program->model;
    size_t size_bytes = f->n_tokens * row_bytes(f->program);
    float *before = xcalloc(1, size_bytes);
    int result = 0;
    for (uint32_t layer = 0, i = 0; result == 0 && layer < model->n_layers; layer++) {
        memcpy(before, p->input, size_bytes);
        for (; i < program->n_blocks && program->blocks[i].block->layer == layer; i++)
            emit(*f, (struct program_block){program->blocks[i].block, 0});
        schedule_to_host(p->schedule, p->input, f->x, size_bytes);
        result = schedule_run(p->schedule, NULL, err);
        similarity[layer] =
            mean_similarity(before, (const float *)p->input, f->n_tokens, model_n_residual(model));
        if (result == 0)
            result = progress_report(progress, bytes_before(model, layer + 1),
                                     bytes_before(model, model->n_layers), err);
    }
    free(before);
    return end(p, result, err);
}

int pass_compare_layers(struct pass *p, const int32_t *tokens, uint32_t n_tokens,
                        double *similarity, const struct progress *progress, struct err *err) {
    if (p->setup.program->model->n_sums)
        return err_set(err, ENOTSUP,
                       "this model's layers read each other's outputs, so none can be skipped; "
                       "leave out --skip-threshold");
    /* No later pass needs the state, so all blocks take turns with the first frames of one room.
     * Compressed attention keeps both kinds of page, so its windows follow the others. */
    enum { N_PAGES = WORKSPACE_LEAST_TOKENS / KERN_PAGE_SLOTS };
    struct program program = *p->setup.program;
    struct state_layout *state = &program.state;
    state->n_hidden = 0;
    state->n_delta_layers = state->n_delta_layers > 0;
    size_t room_bytes = state_page_bytes(state, STATE_RECURRENT), window_at = 0;
    for (int kind = 0; kind < STATE_N_KV_KINDS; kind++) {
        state->kv[kind].n_layers = 1;
        if (kind == STATE_WINDOWED && state->kv[kind].n_extra) window_at = room_bytes;
        room_bytes = max_u64(room_bytes, window_at + N_PAGES * state_page_bytes(state, kind));
    }

    struct page pages[N_PAGES], *table[N_PAGES];
    for (uint32_t i = 0; i < N_PAGES; i++) *(table[i] = &pages[i]) = (struct page){.frame = i};
    struct sequence seq = {0};
    for (int32_t i = 0; i < (int32_t)n_tokens; i++)
        sequence_add(&seq, &(struct work_node){tokens[i], i - 1}, 1, 0);
    for (int kind = 0; kind < STATE_GUESSES; kind++)
        seq.tables[kind] = page_table_slice(&(struct page_table){0, N_PAGES, table}, 0, N_PAGES);

    struct vram_block room = {0};
    int result = vram_alloc(p->setup.vram, &room, room_bytes, err);
    struct forward f = forward_of(p, NULL);
    struct batch batch = {&(struct batch_part){.seq = &seq, .n_nodes = n_tokens}, .n_parts = 1};
    f.program = &program;
    f.frames = (uint8_t *[STATE_N_KINDS]){room.data, room.data + window_at, room.data, room.data};
    if (result == 0) result = begin(p, &f, &batch, err);
    if (result == 0) result = compare_layers(p, &f, similarity, progress, err);

    weights_rewind(p->setup.weights);
    vram_release(p->setup.vram, &room);
    sequence_fini(&seq);
    return result;
}
