/* mutate COUNT: gives the fuzz target that many seeded mutations of the templates on standard
 * input, which are parted by NUL, and prints how many of them rendered. */
#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/buffer.h"
#include "frontend/text/input.h"
#include "shared/util.h"
#include "tests/template/fuzz.h"

enum { MAX_SEEDS = 1024, MAX_CUT_BYTES = 12 };

static size_t below(size_t bound) {
    static unsigned short state[3] = {1, 2, 3};
    return (size_t)nrand48(state) % bound;
}

static struct span some_part(struct span text) {
    size_t start = below(text.size + 1);
    return span_slice(text, start, min_u64(text.size, start + below(MAX_CUT_BYTES)));
}

/* `seed`, with a part replaced by one of `donor`, or cut short. */
static void try_mutation(struct span seed, struct span donor) {
    struct span cut = some_part(seed);
    size_t start = (size_t)(cut.data - seed.data);
    struct buffer mutant = {0};
    buffer_append(&mutant, span_slice(seed, 0, start));
    buffer_append(&mutant, some_part(donor));
    if (below(16) > 0) buffer_append(&mutant, span_slice(seed, start + cut.size, seed.size));
    LLVMFuzzerTestOneInput((const uint8_t *)mutant.data, mutant.size);
    buffer_fini(&mutant);
}

int main(int argc, char **argv) {
    struct err err;
    int64_t count;
    size_t size, n_seeds = 0;
    if (argc != 2 || parse_int(argv[1], 1, INT64_MAX, &count, &err) < 0) return 2;
    char *input = prompt_read_raw(NULL, &size, &err);
    if (!input) return 2;
    static struct span seeds[MAX_SEEDS];
    for (size_t at = 0; at <= size && n_seeds < MAX_SEEDS; at += seeds[n_seeds++].size + 1)
        seeds[n_seeds] = span_of(input + at);
    for (int64_t i = 0; i < count; i++) {
        struct span seed = seeds[below(n_seeds)];
        try_mutation(seed, seeds[below(n_seeds)]);
    }
    printf("%zu\n", fuzz_n_rendered);
    free(input);
    return 0;
}
