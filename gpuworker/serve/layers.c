#include "gpuworker/serve/layers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpuworker/model/vocabulary.h"

/* The layers at either end translate from and to tokens, which no other can do for them. */
static bool is_in_the_middle(uint32_t layer, uint32_t n_layers) {
    uint32_t n_at_an_end = (uint32_t)div_up(n_layers, 8);
    return layer >= n_at_an_end && layer + n_at_an_end < n_layers;
}

/* As in "3, 5-7". */
static void list_skipped(char *text, const float *worth, uint32_t n_layers) {
    const char *comma = "";
    for (uint32_t first = 0, end = 0; first < n_layers; first = ++end) {
        while (end < n_layers && worth[end] == 0) end++;
        if (end == first) continue;
        text += sprintf(text, "%s%u", comma, first);
        if (end > first + 1) text += sprintf(text, "-%u", end - 1);
        comma = ", ";
    }
}

static void say_skipped(const float *worth, const double *similarity, uint32_t n_layers) {
    char list[WORK_MAX_LAYERS * sizeof "1023, "];
    uint32_t n_skipped = 0;
    double most = 0;
    for (uint32_t layer = 0; layer < n_layers; layer++) {
        n_skipped += worth[layer] == 0;
        if (is_in_the_middle(layer, n_layers)) most = fmax(most, similarity[layer]);
    }
    list_skipped(list, worth, n_layers);
    if (n_skipped)
        log_note("skipping %u of %u layers, so the output differs from the model's own: %s",
                 n_skipped, n_layers, list);
    else
        log_note("no layer is skipped: the highest similarity of a middle layer is %.4f", most);
}

float *layers_judge(const struct settings *settings, const struct models *models, struct pass *pass,
                    const struct progress *progress, struct err *err) {
    uint32_t n_layers = models->target->n_layers;
    int32_t tokens[VOCABULARY_MAX_SAMPLE];
    double similarity[WORK_MAX_LAYERS];
    uint32_t n_tokens =
        vocabulary_sample(shards_metadata(models->shards), models->target->n_vocab, tokens);
    if (pass_compare_layers(pass, tokens, n_tokens, similarity, progress, err) < 0) return NULL;

    float *worth = xcalloc(n_layers, sizeof *worth);
    bool may_skip = settings->skip_threshold > 0;
    for (uint32_t layer = 0; layer < n_layers; layer++) {
        bool is_middle = is_in_the_middle(layer, n_layers);
        log_debug("layer %u has a similarity of %.6f%s", layer, similarity[layer],
                  is_middle ? "" : ", and is never skipped");
        if (may_skip && is_middle && similarity[layer] > settings->skip_threshold) continue;
        worth[layer] =
            settings->draft == WORK_DRAFT_SELF ? fmaxf((float)(1 - similarity[layer]), FLT_MIN) : 1;
    }
    if (may_skip) say_skipped(worth, similarity, n_layers);
    return worth;
}
