#include "gpuworker/kv/cache.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "kernels/kernels.h"
#include "tests/worker/random.h"

enum { N_PAGES = 8, N_SLOTS = N_PAGES * KERN_PAGE_SLOTS };

static const struct cache_owner first_user = {1, 1000}, same_user = {2, 1000},
                                other_user = {3, 1001};

static struct sequence *open_with(struct cache *cache, struct cache_owner owner,
                                  const int32_t *tokens, uint32_t n_tokens) {
    struct err err;
    uint32_t id;
    struct sequence *seq = cache_open(cache, owner, tokens, n_tokens, &id, &err);
    assert_non_null(seq);
    assert_ptr_equal(cache_find(cache, owner, id, &err), seq);
    assert_null(cache_find(cache, (struct cache_owner){owner.peer + 100, owner.user}, id, &err));
    return seq;
}

/* Evaluates the tokens that `seq` lacks, as a chain. */
static int extend(struct cache *cache, struct sequence *seq, const int32_t *tokens,
                  uint32_t n_tokens, struct err *err) {
    if (cache_resize(cache, seq, n_tokens, err) < 0) return -1;
    for (int32_t i = 0; seq->n_committed + seq->n_pending < n_tokens; i++)
        sequence_add(seq, &(struct work_node){tokens[seq->n_committed + i], i - 1}, 1);
    seq->n_evaluated = seq->n_pending;
    return 0;
}

static void a_prefix_serves_only_its_own_user(void **state) {
    (void)state;
    static const int32_t tokens[] = {5, 6, 7, 8};
    struct err err;
    struct cache *cache = cache_new(N_PAGES);
    assert_int_equal(extend(cache, open_with(cache, first_user, tokens, 4), tokens, 4, &err), 0);
    cache_close_all(cache, first_user);
    assert_int_equal(open_with(cache, other_user, tokens, 4)->n_committed, 0);
    assert_int_equal(open_with(cache, same_user, tokens, 4)->n_committed, 3);
    cache_free(cache);
}

static void an_unrelated_prompt_spares_a_long_prefix(void **state) {
    (void)state;
    static const int32_t document[200] = {1}, question[] = {1, 5, 6, 7, 8, 9};
    struct err err;
    struct cache *cache = cache_new(N_PAGES);
    assert_int_equal(
        extend(cache, open_with(cache, first_user, document, 200), document, 200, &err), 0);
    cache_close_all(cache, first_user);
    assert_int_equal(open_with(cache, first_user, question, 6)->n_committed, 0);
    assert_int_equal(open_with(cache, first_user, document, 200)->n_committed, 199);
    cache_free(cache);
}

static void refuses_more_sequences_than_the_limit(void **state) {
    (void)state;
    struct err err;
    uint32_t id;
    struct cache *cache = cache_new(N_PAGES);
    for (int i = 0; i < CACHE_MAX_SEQUENCES; i++) open_with(cache, first_user, NULL, 0);
    assert_null(cache_open(cache, first_user, NULL, 0, &id, &err));
    assert_int_equal(err.code, EMFILE);
    cache_free(cache);
}

static void the_youngest_in_the_background_makes_room(void **state) {
    (void)state;
    static const int32_t tokens[N_SLOTS];
    struct err err;
    struct cache *cache = cache_new(N_PAGES);
    struct sequence *seqs[3];
    for (int i = 0; i < 3; i++) {
        seqs[i] = open_with(cache, first_user, NULL, 0);
        seqs[i]->is_background = true;
        assert_int_equal(extend(cache, seqs[i], tokens, 3 * KERN_PAGE_SLOTS, &err), i < 2 ? 0 : -1);
    }
    struct sequence *urgent = open_with(cache, other_user, NULL, 0);
    assert_int_equal(cache_resize(cache, urgent, 2 * KERN_PAGE_SLOTS, &err), 0);
    assert_false(seqs[1]->is_evicted);
    assert_int_equal(cache_resize(cache, urgent, 2 * KERN_PAGE_SLOTS + 1, &err), 0);
    assert_true(!seqs[0]->is_evicted && seqs[1]->is_evicted && !seqs[2]->is_evicted);
    assert_int_equal(seqs[1]->n_committed + seqs[1]->n_pending + seqs[1]->n_pages, 0);
    cache_free(cache);
}

/* A cell stands for a key and a value: it holds a hash of all the tokens up to its own. */
static void check_or_store(uint32_t *cells, const struct sequence *seq, const int32_t *tokens,
                           uint32_t n_checked, uint32_t n_tokens) {
    uint32_t hash = 1;
    for (uint32_t slot = 0; slot < n_tokens; slot++) {
        uint32_t *cell =
            &cells[seq->pages[slot / KERN_PAGE_SLOTS] * KERN_PAGE_SLOTS + slot % KERN_PAGE_SLOTS];
        hash = hash * 16777619 + (uint32_t)tokens[slot] + 1;
        if (slot < n_checked) assert_int_equal(*cell, hash);
        *cell = hash;
    }
}

static void sequences_never_see_a_wrong_page(void **state) {
    (void)state;
    static struct {
        struct sequence *seq;
        uint32_t n_tokens;
        int32_t tokens[N_SLOTS];
    } clients[4];
    uint32_t cells[N_SLOTS] = {0}, n_reused = 0, n_refused = 0, n_held = 0;
    uint64_t seed = 1;
    struct cache *cache = cache_new(N_PAGES);
    for (int round = 0; round < 3000; round++) {
        __typeof__(*clients) *c = &clients[random_below(&seed, 4)];
        if (c->seq) {
            check_or_store(cells, c->seq, c->tokens, c->n_tokens, c->n_tokens);
            n_held -= c->seq->n_pages;
            cache_close(cache, c->seq);
            c->seq = NULL;
            continue;
        }
        c->n_tokens = 1 + random_below(&seed, N_SLOTS * 3 / 4);
        c->tokens[random_below(&seed, N_SLOTS)] = (int32_t)random_below(&seed, 3);
        c->seq = open_with(cache, first_user, c->tokens, c->n_tokens);
        uint32_t n_cached = c->seq->n_committed, n_pages = (c->n_tokens - 1) / KERN_PAGE_SLOTS + 1;
        struct err err;
        bool fits = extend(cache, c->seq, c->tokens, c->n_tokens, &err) == 0;
        assert_int_equal(fits, n_held + n_pages <= N_PAGES);
        if (!fits) c->n_tokens = n_cached;
        check_or_store(cells, c->seq, c->tokens, n_cached, c->n_tokens);
        n_held += c->seq->n_pages;
        n_reused += n_cached > KERN_PAGE_SLOTS;
        n_refused += !fits;
    }
    assert_true(n_reused > 100 && n_refused > 100);
    cache_free(cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prefix_serves_only_its_own_user),
        cmocka_unit_test(an_unrelated_prompt_spares_a_long_prefix),
        cmocka_unit_test(refuses_more_sequences_than_the_limit),
        cmocka_unit_test(the_youngest_in_the_background_makes_room),
        cmocka_unit_test(sequences_never_see_a_wrong_page),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
