/* Whether the device or the host should see to a short pass's misses, judged by earlier passes.
 * Pure arithmetic. */
#ifndef NTX_GPUWORKER_PASS_PATH_CHOICE_H
#define NTX_GPUWORKER_PASS_PATH_CHOICE_H

#include <stdbool.h>
#include <stdint.h>

struct path_choice {     /* it starts as zeros */
    double token_read_s; /* a running mean of the drive's time, for one token in one layer */
    bool has_mean;
    uint32_t n_give_ups, n_passes_since; /* the second counts from the latest */
};

/* The drive took that long for the mean layer. */
void path_note_reads(struct path_choice *path, uint32_t n_tokens, double layer_read_s);

/* Whether the device would be quicker at a pass that may read. */
bool path_is_device_quicker(const struct path_choice *path, uint32_t n_tokens, bool is_sweep);

/* A kernel has run out of patience. The second function counts a pass, and says whether the host
 * must take it for that reason. */
void path_note_give_up(struct path_choice *path);
bool path_rests_device(struct path_choice *path);

#endif
