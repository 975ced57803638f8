#include "frontend/engine/monitor/hits.h"

#include <stdio.h>

#include "frontend/text/field.h"
#include "shared/util.h"

void hits_add(struct work_expert_stats *sum, const struct work_expert_stats *before,
              const struct work_expert_stats *after) {
    for (int tier = 0; tier < WORK_N_TIERS; tier++)
        sum->choices[tier] += sub_or_zero(after->choices[tier], before->choices[tier]);
    sum->cpu_choices += sub_or_zero(after->cpu_choices, before->cpu_choices);
    sum->missed_bytes += sub_or_zero(after->missed_bytes, before->missed_bytes);
    sum->missed_storage_bytes +=
        sub_or_zero(after->missed_storage_bytes, before->missed_storage_bytes);
    sum->guesses += sub_or_zero(after->guesses, before->guesses);
    sum->right_guesses += sub_or_zero(after->right_guesses, before->right_guesses);
}

struct hits hits_counted(const struct work_expert_stats *stats) {
    double total = 0;
    for (int tier = 0; tier < WORK_N_TIERS; tier++) total += (double)stats->choices[tier];
    if (total == 0) total = NAN;
    struct hits hits = {.cpu = (double)stats->cpu_choices / total};
    for (int tier = 0; tier < WORK_N_TIERS; tier++)
        hits.tiers[tier] = (double)stats->choices[tier] / total;
    return hits;
}

struct hits hits_expected(const struct work_model *model) {
    struct hits hits = {.cpu = NAN};
    for (int tier = 0; tier < WORK_N_TIERS; tier++)
        hits.tiers[tier] = model->n_experts ? model->expected_hits[tier] : NAN;
    return hits;
}

struct hits_text hits_format(struct hits hits) {
    struct hits_text result;
    char cpu[32] = "";
    if (hits.cpu > 0) snprintf(cpu, sizeof cpu, "; %.1f%% by the CPU", 100 * hits.cpu);
    snprintf(result.text, sizeof result.text, "%.1f%% in VRAM, %.1f%% in RAM, %.1f%% on storage%s",
             100 * hits.tiers[WORK_TIER_VRAM], 100 * hits.tiers[WORK_TIER_RAM],
             100 * hits.tiers[WORK_TIER_STORAGE], cpu);
    return result;
}

json_t *hits_json(struct hits hits) {
    if (!hits_are_known(hits)) return json_null();
    /* clang-format off */
    return json_pack("{s:o,s:o,s:o,s:o}",
        "vram", field_of_number(hits.tiers[WORK_TIER_VRAM]),
        "ram", field_of_number(hits.tiers[WORK_TIER_RAM]),
        "storage", field_of_number(hits.tiers[WORK_TIER_STORAGE]),
        "cpu", field_of_number(hits.cpu));
    /* clang-format on */
}
