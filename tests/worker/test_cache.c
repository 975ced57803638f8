/* The KV cache on the CPU back end's memory. A slot holds a hash of the tokens up to its own, which
 * stands for a key and a value. */
#include "gpuworker/state/cache.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "shared/util.h"
#include "tests/worker/random.h"

enum { PAGE = KERN_PAGE_SLOTS, N_FRAMES = 16, N_SLOTS = N_FRAMES * PAGE };

static const struct cache_owner first_user = {1, {1000, 0}}, same_user = {2, {1000, 0}},
                                other_user = {3, {1001, 0}}, other_salt = {4, {1000, 1}};

static struct {
    struct backend *backend;
    struct kern_kv kv;
    struct store *store;
    struct cache *cache;
    struct page_limits limits;
    uint64_t lent_bytes, n_loans;
    bool refuses_loans;
    struct err err;
} rig;

static int lend(void *context, uint64_t size_bytes, struct err *err) {
    (void)context;
    if (rig.refuses_loans && size_bytes > rig.lent_bytes) return err_set(err, ENOMEM, "no");
    assert_true(store_mapped_bytes(rig.store) <= size_bytes);
    rig.lent_bytes = size_bytes;
    rig.n_loans++;
    return 0;
}

static int set_up(void **state) {
    (void)state;
    memset(&rig, 0, sizeof rig);
    rig.backend = backend_cpu_open(1, &rig.err);
    /* Four such pages are 64 KiB, which is a whole piece with any page size of the host's. */
    rig.kv = (struct kern_kv){NULL, 1, 1, 64, QUANT_F16};
    rig.store = store_new(rig.backend, &rig.kv, N_FRAMES * kern_kv_page_bytes(&rig.kv),
                          (struct store_lender){lend, NULL}, &rig.err);
    rig.cache = cache_new(rig.store);
    rig.limits = (struct page_limits){N_FRAMES, N_FRAMES, N_FRAMES, 0};
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    cache_free(rig.cache);
    store_free(rig.store);
    rig.backend->ops->close(rig.backend);
    return 0;
}

static uint32_t *cell(const struct sequence *seq, uint32_t slot) {
    size_t page_bytes = kern_kv_page_bytes(&rig.kv);
    return (uint32_t *)((char *)rig.kv.data + seq->pages[slot / PAGE] * page_bytes +
                        slot % PAGE * (page_bytes / PAGE));
}

/* What the slot should hold, if the one before it on its path is right. */
static uint32_t hash_at(const struct sequence *seq, uint32_t slot) {
    uint32_t before = slot - 1;
    if (slot >= seq->n_committed)
        before = seq->n_committed + (uint32_t)seq->nodes[slot - seq->n_committed].parent;
    return (before == UINT32_MAX ? 1 : *cell(seq, before)) * 16777619 + (uint32_t)seq->tokens[slot];
}

static void evaluate(struct sequence *seq, uint32_t n_nodes) {
    for (; n_nodes > 0; n_nodes--, seq->n_evaluated++)
        *cell(seq, seq->n_committed + seq->n_evaluated) =
            hash_at(seq, seq->n_committed + seq->n_evaluated);
}

static void check(const struct sequence *seq) {
    for (uint32_t slot = 0; slot < seq->n_committed + seq->n_evaluated; slot++)
        assert_int_equal(*cell(seq, slot), hash_at(seq, slot));
}

static struct sequence *open_with(struct cache_owner owner, const int32_t *tokens,
                                  uint32_t n_tokens) {
    uint32_t index;
    struct sequence *seq = cache_open(rig.cache, owner, tokens, n_tokens, &index, &rig.err);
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
        sequence_add(seq, &(struct work_node){tokens[slot], (int32_t)seq->n_pending - 1}, 1);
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
    cache_close(rig.cache, seq);
    return n_cached;
}

static void trim(void) {
    assert_int_equal(cache_trim(rig.cache, &rig.limits, 0, UINT64_MAX, &rig.err), 0);
}

static void a_prefix_serves_only_its_own_user(void **state) {
    (void)state;
    struct sequence *open = feed(first_user, 1, 200);
    struct sequence *other = open_with(other_user, prompt(1), 200);
    assert_int_equal(extend(other, prompt(1), 200), 0);
    cache_catch_up(rig.cache, other, 1);
    assert_int_equal(other->n_committed + other->n_evaluated, 0);
    cache_close(rig.cache, open);
    assert_int_equal(open_with(other_user, prompt(1), 200)->n_committed, 0);
    assert_int_equal(open_with(other_salt, prompt(1), 200)->n_committed, 0);
    assert_int_equal(open_with(same_user, prompt(1), 200)->n_committed, 199);
}

static void open_sequences_share_all_but_the_page_that_they_write_in(void **state) {
    (void)state;
    for (uint32_t i = 0; i < 6; i++) {
        assert_int_equal(feed(first_user, 1, 10 * PAGE + 9)->n_committed, i ? 10 * PAGE + 8 : 0);
        assert_int_equal(cache_count(rig.cache).n_used, 11 + i);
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
    cache_catch_up(rig.cache, seqs[1], 50);
    cache_catch_up(rig.cache, seqs[2], 50);
    assert_int_equal(seqs[1]->n_evaluated, 3 * PAGE);
    assert_int_equal(seqs[2]->n_evaluated, 0);
    assert_int_equal(cache_count(rig.cache).n_used, 15 - 3);
    check(seqs[1]);
}

static void one_sequence_can_fill_the_cache_from_its_own_prefix(void **state) {
    (void)state;
    ask(first_user, 1, N_SLOTS - 5);
    assert_int_equal(ask(first_user, 1, N_SLOTS), N_SLOTS - 5);
}

static void idle_pages_spill_before_the_store_grows_and_come_back(void **state) {
    (void)state;
    rig.limits = (struct page_limits){N_FRAMES, .n_spare = 8, .n_idle = 8, .n_saved = 8};
    ask(first_user, 1, 7 * PAGE);
    ask(first_user, 2, 8 * PAGE);
    assert_int_equal(cache_count(rig.cache).n_saved, 7);
    assert_int_equal(ask(first_user, 1, 8 * PAGE), 7 * PAGE);
    assert_int_equal(store_n_frames(rig.store), 8);
}

static void only_recent_prefixes_displace_weights(void **state) {
    (void)state;
    rig.limits = (struct page_limits){N_FRAMES, .n_spare = 4, .n_idle = 4};
    ask(first_user, 1, 12 * PAGE);
    assert_int_equal(rig.n_loans, 2); /* the spare room, and then all the rest at once */
    ask(first_user, 2, PAGE);
    trim();
    assert_int_equal(ask(first_user, 1, 12 * PAGE + 1), 12 * PAGE);
    for (int i = 0; i < PAGES_RECENT_CLOSES; i++) ask(first_user, 3 + i, PAGE);
    trim();
    assert_int_equal(store_n_frames(rig.store), 4);
}

static void the_store_shrinks_past_a_sequence_at_its_end(void **state) {
    (void)state;
    rig.limits = (struct page_limits){N_FRAMES, .n_saved = N_FRAMES};
    struct sequence *first = feed(first_user, 1, 13 * PAGE), *last = feed(first_user, 2, 3 * PAGE);
    cache_close(rig.cache, first);
    assert_int_equal(cache_trim(rig.cache, &rig.limits, 0, 0, &rig.err), 1); /* out of time */
    trim();
    assert_int_equal(rig.lent_bytes, 4 * kern_kv_page_bytes(&rig.kv));
    check(last);
    assert_int_equal(ask(first_user, 1, 13 * PAGE), 13 * PAGE - 1);
}

static void refuses_more_sequences_than_the_limit(void **state) {
    (void)state;
    uint32_t index;
    for (int i = 0; i < CACHE_MAX_SEQUENCES; i++) open_with(first_user, NULL, 0);
    assert_null(cache_open(rig.cache, first_user, NULL, 0, &index, &rig.err));
    assert_int_equal(rig.err.code, EMFILE);
}

static void the_youngest_in_the_background_makes_room_and_resumes(void **state) {
    (void)state;
    rig.limits.n_saved = N_FRAMES;
    struct sequence *seqs[] = {feed(first_user, 1, 6 * PAGE), feed(first_user, 2, 6 * PAGE),
                               open_with(first_user, NULL, 0)};
    for (int i = 0; i < 3; i++) seqs[i]->is_background = true;
    assert_int_equal(extend(seqs[2], prompt(3), 6 * PAGE), -1);
    struct sequence *urgent = feed(other_user, 4, 4 * PAGE);
    assert_false(seqs[1]->is_evicted);
    assert_int_equal(extend(urgent, prompt(4), 4 * PAGE + 1), 0);
    assert_true(!seqs[0]->is_evicted && seqs[1]->is_evicted && !seqs[2]->is_evicted);
    assert_int_equal(seqs[1]->n_committed + seqs[1]->n_pending + seqs[1]->n_pages, 0);
    cache_close(rig.cache, urgent);
    assert_int_equal(ask(first_user, 2, 6 * PAGE + 1), 6 * PAGE);
}

/* Random clients */

enum { N_CLIENTS = 5, CTX = N_SLOTS / 2 };

struct client {
    struct sequence *seq;
    bool has_frames;
    int32_t tokens[CTX];
};

enum event { SHARED, CAUGHT_UP, REFUSED, EVICTED, MOVED, RESTORED, SHRUNK, N_EVENTS };

static void commit_somewhere(struct sequence *seq, uint64_t *seed, uint32_t *tally) {
    uint32_t moves[2 * CTX];
    int32_t node = (int32_t)random_below(seed, seq->n_pending + 1) - 1;
    uint32_t n_moves = sequence_commit(seq, node, moves);
    for (size_t i = 0; i < n_moves; i++) *cell(seq, moves[2 * i + 1]) = *cell(seq, moves[2 * i]);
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
    bool is_tree = random_below(seed, 4) == 0;
    uint32_t slot = seq->n_committed + seq->n_pending;
    uint32_t end = (uint32_t)min_u64(slot + random_below(seed, is_tree ? 80 : 300), CTX);
    for (; slot < end; slot++) {
        uint32_t back = 1 + (is_tree ? random_below(seed, 2) : 0);
        int32_t parent = seq->n_pending < back ? WORK_ROOT : (int32_t)(seq->n_pending - back);
        sequence_add(seq, &(struct work_node){c->tokens[slot] + is_tree, parent}, 1);
    }
    uint32_t n_saved = cache_count(rig.cache).n_saved, n_pages = n_pages_of_all(clients);
    if (fit(seq) == 0) {
        c->has_frames |= sequence_n_unevaluated(seq) > 0;
        tally[RESTORED] += cache_count(rig.cache).n_saved < n_saved;
    } else {
        assert_true(rig.err.code == ENOSPC ? n_pages > rig.limits.n_frames : rig.refuses_loans);
        tally[REFUSED]++;
    }
}

static void act(struct client *clients, struct client *c, uint64_t *seed, uint32_t *tally) {
    struct sequence *seq = c->seq;
    if (!seq) {
        memcpy(c->tokens, clients[random_below(seed, N_CLIENTS)].tokens, sizeof c->tokens);
        if (random_below(seed, 2)) c->tokens[random_below(seed, CTX)] ^= 1;
        c->seq = open_with(first_user, c->tokens, random_below(seed, CTX));
        c->seq->is_background = random_below(seed, 3) == 0;
        c->has_frames = false;
        tally[SHARED] += c->seq->n_committed > PAGE;
    } else if (seq->is_evicted || random_below(seed, 8) == 0) {
        tally[EVICTED] += seq->is_evicted;
        sequence_drop_unevaluated(seq);
        cache_close(rig.cache, seq);
        c->seq = NULL;
    } else if (sequence_n_unevaluated(seq)) {
        uint32_t n_before = seq->n_evaluated;
        cache_catch_up(rig.cache, seq, 1);
        tally[CAUGHT_UP] += seq->n_evaluated > n_before;
        evaluate(seq, (uint32_t)min_u64(sequence_n_unevaluated(seq), random_below(seed, 200)));
    } else {
        step(clients, c, seed, tally);
    }
}

static void sequences_never_see_a_wrong_page(void **state) {
    (void)state;
    static struct client clients[N_CLIENTS];
    uint32_t tally[N_EVENTS] = {0};
    uint64_t seed = 1;
    rig.limits = (struct page_limits){N_FRAMES - 1, .n_saved = 6};
    for (int round = 0; round < 20000; round++) {
        if (round % 100 == 0) {
            rig.limits.n_spare = random_below(&seed, N_FRAMES);
            rig.limits.n_idle = random_below(&seed, N_FRAMES);
            rig.refuses_loans = random_below(&seed, 8) == 0;
        }
        if (random_below(&seed, 10) == 0) {
            uint64_t lent_bytes = rig.lent_bytes;
            trim();
            tally[SHRUNK] += rig.lent_bytes < lent_bytes;
        }
        act(clients, &clients[random_below(&seed, N_CLIENTS)], &seed, tally);

        for (const struct client *c = clients; c < clients + N_CLIENTS; c++)
            if (c->seq && c->has_frames) check(c->seq);
        struct page_counts count = cache_count(rig.cache);
        assert_true(count.n_saved <= rig.limits.n_saved);
        assert_true(count.n_used + count.n_idle <= store_n_frames(rig.store));
        assert_int_equal(store_mapped_bytes(rig.store), rig.lent_bytes);
    }
    for (int i = 0; i < N_EVENTS; i++) assert_in_range(tally[i], 10, UINT32_MAX);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_prefix_serves_only_its_own_user),
        TEST(open_sequences_share_all_but_the_page_that_they_write_in),
        TEST(a_prompt_catches_up_with_one_that_came_with_it),
        TEST(one_sequence_can_fill_the_cache_from_its_own_prefix),
        TEST(idle_pages_spill_before_the_store_grows_and_come_back),
        TEST(only_recent_prefixes_displace_weights),
        TEST(the_store_shrinks_past_a_sequence_at_its_end),
        TEST(refuses_more_sequences_than_the_limit),
        TEST(the_youngest_in_the_background_makes_room_and_resumes),
        TEST(sequences_never_see_a_wrong_page),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
