#include "gpuworker/pass/path_choice.h"

/* The device spares a layer about so much. For one token of Flash-Next on an H100, it was 0.25 ms
 * where a layer read 2 MB, and 0.7 ms where it read 13. */
#define LAYER_GAIN_S 0.5e-3

/* But it needs slots for all of a layer's misses at once, where the host takes them in rounds. For
 * several tokens it therefore reads this part more, on the traces of tests/worker/test_replay.c. */
#define EXTRA_READS 0.125
#define EXTRA_READS_IN_SWEEP 0.5

#define PASS_WEIGHT (1.0 / 8)

/* Giving up wastes a pass, and a recurrent sequence's state. A daemon that was stopped does it
 * once, and a drive that has become slow does it again and again. So the host takes one pass, and
 * each time 16 times as many, until the device has been trouble-free for a while. */
enum { REST_BITS = 4, MOST_GIVE_UPS = 4, FORGIVING_PASSES = 1024 };

void path_note_reads(struct path_choice *path, uint32_t n_tokens, double layer_read_s) {
    double weight = path->has_mean ? PASS_WEIGHT : 1;
    path->token_read_s += weight * (layer_read_s / n_tokens - path->token_read_s);
    path->has_mean = true;
}

bool path_is_device_quicker(const struct path_choice *path, uint32_t n_tokens, bool is_sweep) {
    double extra = is_sweep ? EXTRA_READS_IN_SWEEP : EXTRA_READS;
    return n_tokens == 1 ||
           (path->has_mean && extra * n_tokens * path->token_read_s <= LAYER_GAIN_S);
}

void path_note_give_up(struct path_choice *path) {
    if (path->n_give_ups < MOST_GIVE_UPS) path->n_give_ups++;
    path->n_passes_since = 0;
}

bool path_rests_device(struct path_choice *path) {
    if (path->n_give_ups == 0) return false;
    uint32_t n_resting = 1u << REST_BITS * (path->n_give_ups - 1);
    if (++path->n_passes_since > n_resting + FORGIVING_PASSES) path->n_give_ups = 0;
    return path->n_passes_since <= n_resting;
}
