/* Sequences' state on the CPU back end's memory. A slot holds a hash of the tokens up to its own,
 * which stands for a key and a value, and a recurrent state holds the hash of all that it has seen.
 */
#include "gpuworker/state/cache.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <cmocka.h>

#include "gpuworker/state/restorer.h"
#include "gpuworker/state/saver.h"
#include "shared/util.h"
#include "tests/worker/random.h"

enum { PAGE = KERN_PAGE_SLOTS, N_FRAMES = 16, N_SLOTS = N_FRAMES * PAGE, N_RECENT = 4 };

static const struct cache_owner first_user = {1, {1000, 0}}, same_user = {2, {1000, 0}},
                                other_user = {3, {1001, 0}}, other_salt = {4, {1000, 1}};

enum { WINDOW = 100 };

/* Four pages of keys and values are 64 KiB, which is a whole piece with any page size of the host.
 */
#define SMALL_KV                                                                                   \
    { .n_layers = 1, .n_kv_heads = 1, .head_size = 64, .type = QUANT_F16 }
static struct state_layout paged = {.kv = {SMALL_KV}};
static struct state_layout windowed = {.kv = {SMALL_KV, SMALL_KV}, .window_size = WINDOW};
static struct state_layout recurrent = {.kv = {SMALL_KV},
                                        .delta_heads = {.n_keys = 1, .n_values = 1},
                                        .n_delta_layers = 1,
                                        .n_hidden = 1};

static struct {
    struct backend *backend;
    const struct state_layout *layout;
    struct store *stores[STATE_N_KINDS];
    struct cache *cache;
    struct cache_limits limits;
    uint64_t lent_bytes[STATE_N_KINDS], n_loans;
    uint64_t most_lent_bytes; /* to all kinds together, or 0 for no limit */
    bool refuses_loans;
    struct err err;
} rig;

static struct page_limits *const kv_limits = &rig.limits.kinds[STATE_PAGED];

static uint64_t all_lent_bytes(void) {
    uint64_t total = 0;
    for (int kind = 0; kind < STATE_N_KINDS; kind++) total += rig.lent_bytes[kind];
    return total;
}

static int lend(void *context, uint64_t size_bytes, struct err *err) {
    uint64_t *lent_bytes = context;
    if (rig.refuses_loans && size_bytes > *lent_bytes) return err_set(err, ENOMEM, "no");
    if (rig.most_lent_bytes && all_lent_bytes() - *lent_bytes + size_bytes > rig.most_lent_bytes)
        return err_set(err, ENOSPC, "no more");
    assert_true(store_mapped_bytes(rig.stores[lent_bytes - rig.lent_bytes]) <= size_bytes);
    *lent_bytes = size_bytes;
    rig.n_loans++;
    return 0;
}

static int set_up(void **state) {
    memset(&rig, 0, sizeof rig);
    rig.backend = backend_cpu_open(1, &rig.err);
    rig.backend->pins.limit_bytes = UINT64_MAX;
    rig.layout = *state;
    rig.limits.n_states = CACHE_MAX_SEQUENCES;
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        size_t page_bytes = state_page_bytes(rig.layout, kind);
        uint32_t n_frames = kind == STATE_PAGED ? N_FRAMES : 256;
        rig.limits.kinds[kind] = (struct page_limits){n_frames, n_frames, n_frames, 0, N_RECENT};
        if (page_bytes)
            rig.stores[kind] =
                store_new(rig.backend, page_bytes, n_frames,
                          (struct store_lender){lend, NULL, &rig.lent_bytes[kind]}, &rig.err);
    }
    rig.cache = cache_new(rig.layout, rig.stores);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    cache_free(rig.cache);
    for (int kind = 0; kind < STATE_N_KINDS; kind++) store_free(rig.stores[kind]);
    rig.backend->ops->close(rig.backend);
    return 0;
}

static struct page_counts count_of(enum state_kind kind) {
    return pages_count(cache_pages(rig.cache, kind));
}

static uint32_t *cell_in(enum state_kind kind, const struct page *page, uint32_t place) {
    assert_true(page_is_placed(page));
    return (uint32_t *)(store_data(rig.stores[kind]) +
                        page->frame * state_page_bytes(rig.layout, kind)) +
           place;
}

static uint32_t *cell(const struct sequence *seq, enum state_kind kind, uint32_t slot) {
    assert_in_range(slot / PAGE, seq->tables[kind].first, seq->tables[kind].end - 1);
    return cell_in(kind, page_at(&seq->tables[kind], slot / PAGE), slot % PAGE);
}

/* What the slot should hold, if the one before it on its path is right. */
static uint32_t hash_at(const struct sequence *seq, uint32_t slot) {
    uint32_t before = slot - 1;
    if (slot >= seq->n_committed)
        before = seq->n_committed + (uint32_t)seq->nodes[slot - seq->n_committed].parent;
    return (before == UINT32_MAX ? 1 : *cell(seq, STATE_PAGED, before)) * 16777619 +
           (uint32_t)seq->tokens[slot];
}

static void evaluate_next(struct sequence *seq) {
    uint32_t slot = seq->n_committed + seq->n_evaluated, hash = hash_at(seq, slot);
    *cell(seq, STATE_PAGED, slot) = hash;
    if (rig.layout->window_size) *cell(seq, STATE_WINDOWED, slot) = hash;
    seq->nodes[seq->n_evaluated].hidden = memcpy(xcalloc(1, sizeof hash), &hash, sizeof hash);
    if (rig.layout->n_delta_layers && seq->n_evaluated >= seq->n_certain) {
        assert_true(seq->n_evaluated - seq->n_certain <
                    seq->tables[STATE_GUESSES].end * KERN_DELTA_PAGE_GUESSES);
    } else if (rig.layout->n_delta_layers) {
        *cell(seq, STATE_RECURRENT, 0) = hash;
        for (uint32_t i = 0; i < seq->n_due; i++)
            if (seq->due[i].position == slot + 1)
                *cell_in(STATE_RECURRENT, seq->due[i].state, 0) = hash;
    }
    seq->n_evaluated++;
}

static int evaluate(struct sequence *seq, uint32_t n_nodes) {
    if (cache_begin_pass(rig.cache, &rig.limits, seq, n_nodes, &rig.err) < 0) return -1;
    while (n_nodes-- > 0) evaluate_next(seq);
    cache_end_pass(rig.cache, &rig.limits, seq);
    return 0;
}

static void check(const struct sequence *seq) {
    uint32_t n_stored = sequence_n_stored(seq);
    for (uint32_t slot = 0; slot < seq->n_committed + seq->n_evaluated; slot++) {
        assert_int_equal(*cell(seq, STATE_PAGED, slot), hash_at(seq, slot));
        if (rig.layout->window_size && slot + WINDOW > n_stored)
            assert_int_equal(*cell(seq, STATE_WINDOWED, slot), hash_at(seq, slot));
    }
    if (!rig.layout->n_delta_layers || n_stored == 0) return;
    assert_int_equal(*cell(seq, STATE_RECURRENT, 0), hash_at(seq, n_stored - 1));
    if (seq->n_committed)
        assert_memory_equal(seq->hidden, cell(seq, STATE_PAGED, seq->n_committed - 1),
                            sizeof(float));
}

static void close_it(struct sequence *seq) {
    cache_close(rig.cache, &rig.limits, seq);
}

static uint32_t marks[WORK_MAX_MARKS], n_marks; /* for the next prompt */

static struct sequence *open_with(struct cache_owner owner, const int32_t *tokens,
                                  uint32_t n_tokens) {
    uint32_t index;
    struct sequence *seq =
        cache_open(rig.cache, owner, (struct cache_prompt){n_tokens, n_marks, tokens, marks},
                   &index, &rig.err);
    n_marks = 0;
    assert_non_null(seq);
    assert_ptr_equal(cache_find(rig.cache, owner.peer, index), seq);
    assert_null(cache_find(rig.cache, owner.peer + 100, index));
    return seq;
}

static int fit(struct sequence *seq) {
    int result = cache_fit(rig.cache, &rig.limits, seq, &rig.err);
    if (result < 0) sequence_drop_unevaluated(seq);
    return result;
}

/* Adds the tokens that a chain lacks. */
static int extend(struct sequence *seq, const int32_t *tokens, uint32_t n_tokens) {
    for (uint32_t slot = seq->n_committed + seq->n_pending; slot < n_tokens; slot++)
        sequence_add(seq, &(struct work_node){tokens[slot], (int32_t)seq->n_pending - 1}, 1, 0);
    return fit(seq);
}

/* Prompts with different `first` tokens have nothing in common. */
static const int32_t *prompt(int32_t first) {
    static int32_t tokens[N_SLOTS];
    tokens[0] = first;
    return tokens;
}

static struct sequence *feed(struct cache_owner owner, int32_t first, uint32_t n_tokens) {
    struct sequence *seq = open_with(owner, prompt(first), n_tokens);
    assert_int_equal(extend(seq, prompt(first), n_tokens), 0);
    evaluate(seq, sequence_n_unevaluated(seq));
    check(seq);
    return seq;
}

/* Returns how much was cached. */
static uint32_t ask(struct cache_owner owner, int32_t first, uint32_t n_tokens) {
    struct sequence *seq = feed(owner, first, n_tokens);
    uint32_t n_cached = seq->n_committed;
    close_it(seq);
    return n_cached;
}

static void trim(void) {
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        if (rig.stores[kind])
            assert_int_equal(pages_trim(cache_pages(rig.cache, kind), &rig.limits.kinds[kind], 0,
                                        UINT64_MAX, &rig.err),
                             0);
}

static void a_prefix_serves_only_its_own_user(void **state) {
    (void)state;
    struct sequence *open = feed(first_user, 1, 200);
    struct sequence *other = open_with(other_user, prompt(1), 200);
    assert_int_equal(extend(other, prompt(1), 200), 0);
    assert_int_equal(cache_catch_up(other, 1, &rig.err), 0);
    assert_int_equal(other->n_committed + other->n_evaluated, 0);
    close_it(open);
    assert_int_equal(open_with(other_user, prompt(1), 200)->n_committed, 0);
    assert_int_equal(open_with(other_salt, prompt(1), 200)->n_committed, 0);
    assert_int_equal(open_with(same_user, prompt(1), 200)->n_committed, 199);
}

static void open_sequences_share_all_but_the_page_that_they_write_in(void **state) {
    (void)state;
    for (uint32_t i = 0; i < 6; i++) {
        assert_int_equal(feed(first_user, 1, 10 * PAGE + 9)->n_committed, i ? 10 * PAGE + 8 : 0);
        assert_int_equal(count_of(STATE_PAGED).n_used, 11 + i);
    }
    assert_int_equal(extend(open_with(first_user, prompt(1), 10), prompt(1), 10), -1);
    assert_int_equal(rig.err.code, ENOSPC);
}

static void a_prompt_catches_up_with_one_that_came_with_it(void **state) {
    (void)state;
    struct sequence *seqs[] = {open_with(first_user, prompt(1), 300),
                               open_with(same_user, prompt(1), 300), open_with(same_user, NULL, 0)};
    for (int i = 0; i < 3; i++) assert_int_equal(extend(seqs[i], prompt(1), 300), 0);
    evaluate(seqs[0], 300);
    assert_int_equal(cache_catch_up(seqs[1], 50, &rig.err), 0);
    assert_int_equal(cache_catch_up(seqs[2], 50, &rig.err), 0);
    assert_int_equal(seqs[1]->n_evaluated, 3 * PAGE);
    assert_int_equal(seqs[2]->n_evaluated, 0);
    assert_int_equal(count_of(STATE_PAGED).n_used, 15 - 3);
    check(seqs[1]);
}

static void a_prompt_jumps_to_the_checkpoint_of_one_that_came_with_it(void **state) {
    (void)state;
    struct sequence *seqs[2];
    for (int i = 0; i < 2; i++) {
        marks[n_marks++] = 3 * PAGE + 7;
        seqs[i] = open_with(first_user, prompt(1), 300);
        assert_int_equal(extend(seqs[i], prompt(1), 300), 0);
    }
    evaluate(seqs[1], PAGE + 5);
    evaluate(seqs[0], 250);
    assert_int_equal(cache_catch_up(seqs[1], 1, &rig.err), 0);
    assert_int_equal(seqs[1]->n_evaluated, 3 * PAGE + 7);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(evaluate(seqs[i], sequence_n_unevaluated(seqs[i])), 0);
        check(seqs[i]);
    }
    assert_int_equal(count_of(STATE_PAGED).n_used, 4 + 2);
}

static void one_sequence_can_fill_the_cache_from_its_own_prefix(void **state) {
    (void)state;
    ask(first_user, 1, N_SLOTS - 5);
    assert_int_equal(ask(first_user, 1, N_SLOTS), N_SLOTS - 5);
}

static void idle_pages_spill_before_the_store_grows_and_come_back(void **state) {
    (void)state;
    *kv_limits = (struct page_limits){N_FRAMES, .n_spare = 8, .n_idle = 8, .n_saved = 8,
                                      .n_recent = N_RECENT};
    ask(first_user, 1, 7 * PAGE);
    ask(first_user, 2, 8 * PAGE);
    assert_int_equal(count_of(STATE_PAGED).n_saved, 7);
    assert_int_equal(ask(first_user, 1, 8 * PAGE), 7 * PAGE);
    assert_int_equal(store_n_frames(rig.stores[STATE_PAGED]), 8);
}

static void only_recent_prefixes_displace_weights(void **state) {
    (void)state;
    *kv_limits = (struct page_limits){N_FRAMES, .n_spare = 4, .n_idle = 4, .n_recent = N_RECENT};
    ask(first_user, 1, 12 * PAGE);
    assert_int_equal(rig.n_loans, 2); /* the spare room, and then all the rest at once */
    ask(first_user, 2, PAGE);
    trim();
    assert_int_equal(ask(first_user, 1, 12 * PAGE + 1), 12 * PAGE);
    for (int i = 0; i < N_RECENT; i++) ask(first_user, 3 + i, PAGE);
    trim();
    assert_int_equal(store_n_frames(rig.stores[STATE_PAGED]), 4);
}

static void the_store_shrinks_past_a_sequence_at_its_end(void **state) {
    (void)state;
    *kv_limits = (struct page_limits){N_FRAMES, .n_saved = N_FRAMES, .n_recent = N_RECENT};
    struct sequence *first = feed(first_user, 1, 13 * PAGE), *last = feed(first_user, 2, 3 * PAGE);
    close_it(first);
    assert_int_equal(pages_trim(cache_pages(rig.cache, STATE_PAGED), kv_limits, 0, 0, &rig.err),
                     1); /* out of time */
    trim();
    assert_int_equal(rig.lent_bytes[STATE_PAGED], 4 * state_page_bytes(&paged, STATE_PAGED));
    check(last);
    assert_int_equal(ask(first_user, 1, 13 * PAGE), 13 * PAGE - 1);
}

static void refuses_more_sequences_than_the_limit(void **state) {
    (void)state;
    uint32_t index;
    for (int i = 0; i < CACHE_MAX_SEQUENCES; i++) open_with(first_user, NULL, 0);
    assert_null(cache_open(rig.cache, first_user, (struct cache_prompt){0}, &index, &rig.err));
    assert_int_equal(rig.err.code, EMFILE);
}

static void a_step_that_found_no_room_fits_once_another_has_closed(void **state) {
    (void)state;
    kv_limits->n_saved = N_FRAMES;
    feed(first_user, 1, 6 * PAGE);
    struct sequence *victim = feed(first_user, 2, 6 * PAGE), *needy = feed(other_user, 3, 4 * PAGE);
    sequence_add(needy, &(struct work_node){0, 4 * PAGE - 1}, 1, 0);
    assert_int_equal(cache_fit(rig.cache, &rig.limits, needy, &rig.err), -1);
    close_it(victim);
    assert_int_equal(cache_fit(rig.cache, &rig.limits, needy, &rig.err), 0);
    evaluate(needy, 1);
    check(needy);
    close_it(needy);
    assert_int_equal(ask(first_user, 2, 6 * PAGE + 1), 6 * PAGE);
}

static void a_page_that_two_prompts_computed_is_kept_once(void **state) {
    (void)state;
    int32_t tokens[2][3 * PAGE] = {[1][2 * PAGE] = 1};
    struct sequence *seqs[2];
    for (int i = 0; i < 2; i++) seqs[i] = open_with(first_user, tokens[i], 3 * PAGE);
    for (int i = 0; i < 2; i++) assert_int_equal(extend(seqs[i], tokens[i], 3 * PAGE), 0);
    for (int i = 0; i < 2; i++) evaluate(seqs[i], 3 * PAGE);
    assert_int_equal(count_of(STATE_PAGED).n_used, 4);
    for (int i = 0; i < 2; i++) close_it(seqs[i]);
    for (int i = 0; i < 2; i++)
        assert_int_equal(open_with(first_user, tokens[i], 3 * PAGE)->n_committed, 3 * PAGE - 1);
}

/* Checkpoints */

/* How much is cached of a prompt that parts from prompt(1) after `n_common` tokens. */
static uint32_t fork_at(uint32_t n_common) {
    static int32_t tokens[N_SLOTS] = {1}, n_forks;
    tokens[n_common] = ++n_forks;
    struct sequence *seq = open_with(first_user, tokens, n_common + 10);
    uint32_t n_cached = seq->n_committed;
    assert_int_equal(extend(seq, tokens, n_common + 10), 0);
    evaluate(seq, sequence_n_unevaluated(seq));
    check(seq);
    close_it(seq);
    tokens[n_common] = 0;
    return n_cached;
}

static void a_prompt_resumes_at_the_last_checkpoint_before_it_parts(void **state) {
    (void)state;
    memcpy(marks, (uint32_t[]){70, 200, 300}, (n_marks = 3) * sizeof *marks);
    ask(first_user, 1, 330);
    assert_int_equal(fork_at(330), 330);
    assert_int_equal(fork_at(329), 300);
    assert_int_equal(fork_at(69), 0);
    assert_int_equal(fork_at(250), 70); /* the second mark was too near the first */
    assert_int_equal(fork_at(250), 250);
}

static void a_checkpoint_that_would_save_few_tokens_is_not_taken(void **state) {
    (void)state;
    marks[n_marks++] = 15;
    marks[n_marks++] = 100;
    ask(first_user, 1, 115);
    assert_int_equal(count_of(STATE_RECURRENT).n_idle, 1);
    assert_int_equal(fork_at(115), 100);
}

static int fail_to_move(struct backend *b, void *to, const void *from, size_t size,
                        struct err *err) {
    (void)b, (void)to, (void)from, (void)size;
    return err_set(err, EIO, "the device has gone");
}

static void a_failed_copy_is_no_jump_to_a_checkpoint(void **state) {
    (void)state;
    struct sequence *seqs[2];
    for (int i = 0; i < 2; i++) {
        marks[n_marks++] = 200;
        seqs[i] = open_with(first_user, prompt(1), 300);
        assert_int_equal(extend(seqs[i], prompt(1), 300), 0);
    }
    evaluate(seqs[0], 250);
    struct backend_ops failing = backend_cpu_ops;
    failing.move = fail_to_move;
    rig.backend->ops = &failing;
    int result = cache_catch_up(seqs[1], 1, &rig.err);
    rig.backend->ops = &backend_cpu_ops;
    assert_int_equal(result, -1);
    assert_int_equal(seqs[1]->n_evaluated, 0);
    assert_true(seqs[1]->is_torn);
}

static void a_window_holds_only_its_own_pages(void **state) {
    (void)state;
    rig.limits.kinds[STATE_WINDOWED].n_idle = rig.limits.kinds[STATE_WINDOWED].n_recent = 0;
    feed(first_user, 1, N_SLOTS);
    assert_int_equal(count_of(STATE_WINDOWED).n_used, div_up(WINDOW, PAGE));
    assert_int_equal(count_of(STATE_WINDOWED).n_idle, 0);
}

static void a_torn_state_is_never_resumed(void **state) {
    (void)state;
    marks[n_marks++] = 100;
    struct sequence *seq = feed(first_user, 1, 200);
    *cell(seq, STATE_RECURRENT, 0) = 0;
    seq->is_torn = true;
    close_it(seq);
    assert_int_equal(fork_at(200), 100);
}

static void states_are_limited(void **state) {
    (void)state;
    rig.limits.n_states = 2;
    feed(first_user, 2, 10);
    feed(first_user, 3, 10);
    assert_int_equal(extend(open_with(first_user, NULL, 0), prompt(4), 10), -1);
    assert_int_equal(rig.err.code, ENOSPC);
}

static void idle_state_of_other_kinds_leaves_room_for_a_whole_context(void **state) {
    (void)state;
    for (int kind = STATE_WINDOWED; kind < STATE_N_KINDS; kind++)
        rig.limits.kinds[kind].n_saved = 100;
    for (int32_t first = 2; first < 6; first++) ask(first_user, first, PAGE);
    struct sequence *seq = feed(first_user, 1, PAGE);
    for (int32_t node = PAGE; node < 3 * PAGE; node++)
        sequence_add(seq, &(struct work_node){0, node - 1}, 1, 1);
    assert_int_equal(fit(seq), 0);
    sequence_drop_unevaluated(seq);

    rig.most_lent_bytes = all_lent_bytes();
    assert_int_equal(extend(seq, prompt(1), N_SLOTS), 0);
    assert_int_equal(evaluate(seq, sequence_n_unevaluated(seq)), 0);
    check(seq);
    close_it(seq);
    rig.most_lent_bytes = 0;
    assert_int_equal(ask(first_user, 1, PAGE), PAGE - 1); /* its checkpoint has only spilled */
}

static void a_long_prompt_gets_few_checkpoints_and_no_long_gaps(void **state) {
    (void)state;
    uint32_t ends[] = {500, 600, 700, 3000, 3100, 29000, 29900, 40000};
    static const uint32_t expected[] = {500, 3000, 5000, 13192, 21384, 29000, 29900};
    struct marks chosen =
        marks_choose(&(struct marks_prompt){30000, 0, 5000, ARRAY_SIZE(ends), ends, 1});
    assert_int_equal(chosen.count, ARRAY_SIZE(expected));
    assert_memory_equal(chosen.positions, expected, sizeof expected);
    free(chosen.positions);
}

/* Random clients */

enum { N_CLIENTS = 5, CTX = N_SLOTS / 2 };

struct client {
    struct sequence *seq;
    bool has_frames, has_jumped;
    int32_t tokens[CTX];
};

enum event { SHARED, CAUGHT_UP, REFUSED, EVICTED, MOVED, RESTORED, SHRUNK, N_EVENTS };

static void commit_somewhere(struct sequence *seq, uint64_t *seed, uint32_t *tally) {
    uint32_t moves[2 * CTX], n_stored = sequence_n_stored(seq);
    int32_t node =
        (int32_t)(seq->n_certain + random_below(seed, seq->n_pending - seq->n_certain + 1)) - 1;
    uint32_t n_moves = sequence_commit(seq, node, moves);
    for (int kind = 0; kind < STATE_N_KV_KINDS; kind++)
        for (size_t i = 0; rig.stores[kind] && i < n_moves; i++)
            *cell(seq, kind, moves[2 * i + 1]) = *cell(seq, kind, moves[2 * i]);
    if (rig.layout->n_delta_layers && seq->n_committed > n_stored)
        *cell(seq, STATE_RECURRENT, 0) = hash_at(seq, seq->n_committed - 1);
    tally[MOVED] += n_moves > 0;
}

/* As if nothing were shared. */
static uint32_t n_pages_of_all(const struct client *clients) {
    uint64_t count = 0;
    for (const struct client *c = clients; c < clients + N_CLIENTS; c++)
        if (c->seq) count += div_up(c->seq->n_committed + c->seq->n_pending, PAGE);
    return (uint32_t)count;
}

static void step(struct client *clients, struct client *c, uint64_t *seed, uint32_t *tally) {
    struct sequence *seq = c->seq;
    if (random_below(seed, 2)) commit_somewhere(seq, seed, tally);
    bool is_tree = seq->n_certain < seq->n_pending || random_below(seed, 4) == 0;
    uint32_t slot = seq->n_committed + seq->n_pending;
    uint32_t end = (uint32_t)min_u64(slot + random_below(seed, is_tree ? 80 : 300), CTX);
    for (; slot < end; slot++) {
        uint32_t back = 1 + (is_tree ? random_below(seed, 2) : 0);
        int32_t parent =
            (int32_t)max_u64(sub_or_zero(seq->n_pending + 1, back), seq->n_certain) - 1;
        sequence_add(seq, &(struct work_node){c->tokens[slot] + is_tree, parent}, 1, is_tree);
    }
    uint32_t n_saved = count_of(STATE_PAGED).n_saved, n_pages = n_pages_of_all(clients);
    if (fit(seq) == 0) {
        c->has_jumped = false;
        c->has_frames |= sequence_n_unevaluated(seq) > 0;
        tally[RESTORED] += count_of(STATE_PAGED).n_saved < n_saved;
    } else {
        assert_true(rig.err.code == ENOSPC ? n_pages > kv_limits->n_frames : rig.refuses_loans);
        tally[REFUSED]++;
    }
}

static void act(struct client *clients, struct client *c, uint64_t *seed, uint32_t *tally) {
    struct sequence *seq = c->seq;
    if (!seq) {
        memcpy(c->tokens, clients[random_below(seed, N_CLIENTS)].tokens, sizeof c->tokens);
        if (random_below(seed, 2)) c->tokens[random_below(seed, CTX)] ^= 1;
        for (n_marks = 0; n_marks < 3; n_marks++) marks[n_marks] = random_below(seed, CTX);
        c->seq = open_with(first_user, c->tokens, random_below(seed, CTX));
        c->has_frames = false;
        tally[SHARED] += c->seq->n_committed > PAGE;
    } else if (random_below(seed, 8) == 0) {
        tally[EVICTED] += sequence_n_unevaluated(seq) > 0; /* in the middle of a step */
        close_it(seq);
        c->seq = NULL;
    } else if (sequence_n_unevaluated(seq)) {
        uint32_t n_before = seq->n_evaluated;
        assert_int_equal(cache_catch_up(seq, 1, &rig.err), 0);
        tally[CAUGHT_UP] += seq->n_evaluated > n_before;
        c->has_jumped |= seq->n_evaluated > n_before;
        uint32_t n_nodes = (uint32_t)min_u64(sequence_n_unevaluated(seq), random_below(seed, 200));
        /* After a jump, a window gets its pages pass by pass. */
        if (evaluate(seq, n_nodes) < 0)
            assert_true(rig.layout->window_size && rig.refuses_loans && c->has_jumped);
    } else {
        step(clients, c, seed, tally);
    }
}

static void change_limits(uint64_t *seed) {
    for (int kind = 0; kind < STATE_N_KINDS; kind++) {
        rig.limits.kinds[kind].n_spare = random_below(seed, N_FRAMES);
        rig.limits.kinds[kind].n_idle = random_below(seed, N_FRAMES);
        rig.limits.kinds[kind].n_saved = 6;
    }
    rig.refuses_loans = random_below(seed, 8) == 0;
}

static void check_counts(enum state_kind kind) {
    struct page_counts count = count_of(kind);
    assert_true(count.n_saved <= rig.limits.kinds[kind].n_saved);
    assert_true(count.n_used + count.n_idle <= store_n_frames(rig.stores[kind]));
    assert_int_equal(store_mapped_bytes(rig.stores[kind]), rig.lent_bytes[kind]);
}

static void sequences_never_see_a_wrong_page(void **state) {
    (void)state;
    struct client *clients = xcalloc(N_CLIENTS, sizeof *clients);
    uint32_t tally[N_EVENTS] = {0};
    uint64_t seed = 1;
    kv_limits->n_frames = N_FRAMES - 1;
    for (int round = 0; round < 20000; round++) {
        if (round % 100 == 0) change_limits(&seed);
        if (random_below(&seed, 10) == 0) {
            uint64_t lent_bytes = rig.lent_bytes[STATE_PAGED];
            trim();
            tally[SHRUNK] += rig.lent_bytes[STATE_PAGED] < lent_bytes;
        }
        act(clients, &clients[random_below(&seed, N_CLIENTS)], &seed, tally);

        for (const struct client *c = clients; c < clients + N_CLIENTS; c++)
            if (c->seq && c->has_frames) check(c->seq);
        for (int kind = 0; kind < STATE_N_KINDS; kind++)
            if (rig.stores[kind]) check_counts(kind);
    }
    free(clients);
    for (int i = 0; i < N_EVENTS; i++) assert_in_range(tally[i], 10, UINT32_MAX);
}

/* Saving and restoring among the random clients */

static const struct archive_key identity = {{1}};

static void save(struct saver *saver, const struct sequence *seq) {
    saver_offer(
        saver, identity,
        &(struct prefix_query){first_user.scope, seq->tokens, .n_tokens = sequence_n_stored(seq)});
    saver_work(saver, cache_pool(rig.cache), UINT64_MAX, true);
}

/* As in a new worker. */
static void start_afresh(struct client *clients) {
    cache_free(rig.cache);
    for (int kind = 0; kind < STATE_N_KINDS; kind++)
        if (rig.stores[kind]) store_resize(rig.stores[kind], 0, &rig.err);
    rig.cache = cache_new(rig.layout, rig.stores);
    for (int i = 0; i < N_CLIENTS; i++) clients[i].seq = NULL;
}

/* A client acts between any two records, and may compute the very same pages. Some restores are
 * cut short. */
static uint32_t restore(struct restorer *restorer, struct client *clients, uint64_t *seed) {
    struct prefix_query query = {first_user.scope, clients[random_below(seed, N_CLIENTS)].tokens,
                                 .n_tokens = random_below(seed, CTX)};
    restorer_begin(restorer, cache_pool(rig.cache), identity, &query);
    for (int n_left = (int)random_below(seed, 20); n_left > 0; n_left--) {
        if (restorer_step(restorer, &rig.limits, UINT64_MAX)) break;
        struct client *c = &clients[random_below(seed, N_CLIENTS)];
        if (c->seq) evaluate(c->seq, (uint32_t)min_u64(sequence_n_unevaluated(c->seq), PAGE));
    }
    return restorer_end(restorer, &rig.limits);
}

static void restored_pages_are_never_wrong(void **state) {
    (void)state;
    struct archive *archive = archive_open_memfd(memfd_create("test", 0), 16 * MIB, &rig.err);
    struct saver *saver = saver_new(archive, LOG_VERBOSE, &rig.err);
    struct restorer *restorer = restorer_new(archive, &rig.err);
    struct client *clients = xcalloc(N_CLIENTS, sizeof *clients);
    uint32_t tally[N_EVENTS] = {0}, n_restored = 0;
    uint64_t seed = 2;
    for (int round = 0; round < 1500; round++) {
        if (round % 100 == 0) change_limits(&seed);
        if (round % 50 == 0) start_afresh(clients);
        if (round % 10 == 0) trim();
        struct client *c = &clients[random_below(&seed, N_CLIENTS)];
        act(clients, c, &seed, tally);
        if (c->seq && sequence_n_stored(c->seq)) save(saver, c->seq);
        if (round % 4 == 0) n_restored += restore(restorer, clients, &seed) > 0;
        for (c = clients; c < clients + N_CLIENTS; c++)
            if (c->seq && c->has_frames) check(c->seq);
    }
    assert_in_range(n_restored, 10, UINT32_MAX);
    free(clients);
    restorer_free(restorer);
    saver_free(saver);
    archive_close(archive);
}

#define TEST_ON(layout, name)                                                                      \
    { #name " on " #layout, name, set_up, tear_down, &(layout) }
#define TEST(name) TEST_ON(paged, name)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_prefix_serves_only_its_own_user),
        TEST(open_sequences_share_all_but_the_page_that_they_write_in),
        TEST(a_prompt_catches_up_with_one_that_came_with_it),
        TEST_ON(windowed, a_prompt_jumps_to_the_checkpoint_of_one_that_came_with_it),
        TEST_ON(recurrent, a_prompt_jumps_to_the_checkpoint_of_one_that_came_with_it),
        TEST(one_sequence_can_fill_the_cache_from_its_own_prefix),
        TEST(idle_pages_spill_before_the_store_grows_and_come_back),
        TEST(only_recent_prefixes_displace_weights),
        TEST(the_store_shrinks_past_a_sequence_at_its_end),
        TEST(refuses_more_sequences_than_the_limit),
        TEST(a_step_that_found_no_room_fits_once_another_has_closed),
        TEST(a_page_that_two_prompts_computed_is_kept_once),
        TEST_ON(windowed, a_prompt_resumes_at_the_last_checkpoint_before_it_parts),
        TEST_ON(recurrent, a_prompt_resumes_at_the_last_checkpoint_before_it_parts),
        TEST_ON(recurrent, a_checkpoint_that_would_save_few_tokens_is_not_taken),
        TEST_ON(recurrent, a_failed_copy_is_no_jump_to_a_checkpoint),
        TEST_ON(windowed, a_window_holds_only_its_own_pages),
        TEST_ON(recurrent, a_torn_state_is_never_resumed),
        TEST_ON(recurrent, states_are_limited),
        TEST_ON(recurrent, idle_state_of_other_kinds_leaves_room_for_a_whole_context),
        TEST(a_long_prompt_gets_few_checkpoints_and_no_long_gaps),
        TEST(restored_pages_are_never_wrong),
        TEST_ON(windowed, restored_pages_are_never_wrong),
        TEST_ON(recurrent, restored_pages_are_never_wrong),
        TEST(sequences_never_see_a_wrong_page),
        TEST_ON(windowed, sequences_never_see_a_wrong_page),
        TEST_ON(recurrent, sequences_never_see_a_wrong_page),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
