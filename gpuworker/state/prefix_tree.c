#include "gpuworker/state/prefix_tree.h"

#include <stdlib.h>
#include <string.h>

#include "shared/util.h"

static bool is_same(struct prefix_scope a, struct prefix_scope b) {
    return a.user == b.user && a.salt == b.salt;
}

void search_in(struct search *search, const struct prefix *prefix) {
    uint32_t n_most = (uint32_t)min_u64(search->n_tokens, prefix->n_tokens), count = 0;
    if (!is_same(prefix->scope, search->scope) || n_most <= search->n_found ||
        prefix->tokens[search->n_found] != search->tokens[search->n_found])
        return;
    for (; count < n_most && prefix->tokens[count] == search->tokens[count]; count++) {
        if (count % KERN_PAGE_SLOTS) continue;
        const struct page *page = prefix->pages[count / KERN_PAGE_SLOTS];
        if (search->needs_frames ? !page_is_placed(page) : page_is_lost(page)) break;
    }
    if (count <= search->n_found) return;
    search->n_found = count;
    search->pages = prefix->pages;
}

static void discard(struct prefix_list *shelf, struct pages *pages, uint32_t index) {
    struct prefix *prefix = &shelf->prefixes[index];
    for (uint32_t i = 0; i < pages_for(prefix->n_tokens); i++) page_forget(pages, prefix->pages[i]);
    free(prefix->pages);
    free(prefix->tokens);
    memmove(prefix, prefix + 1, (--shelf->count - index) * sizeof *prefix);
}

static bool is_needless(const struct prefix *older, const struct prefix *newer) {
    return page_is_lost(older->pages[0]) ||
           (is_same(older->scope, newer->scope) && older->n_tokens <= newer->n_tokens &&
            memcmp(older->tokens, newer->tokens, older->n_tokens * sizeof *older->tokens) == 0);
}

void shelf_add(struct prefix_list *shelf, struct pages *pages, struct prefix prefix) {
    pages_keep(pages, prefix.pages, pages_for(prefix.n_tokens));
    for (uint32_t i = shelf->count; i-- > 0;)
        if (is_needless(&shelf->prefixes[i], &prefix)) discard(shelf, pages, i);
    if (shelf->count == SHELF_MAX_PREFIXES) discard(shelf, pages, 0);
    shelf->prefixes[shelf->count++] = prefix;
}

void shelf_clear(struct prefix_list *shelf, struct pages *pages) {
    while (shelf->count > 0) discard(shelf, pages, shelf->count - 1);
}
