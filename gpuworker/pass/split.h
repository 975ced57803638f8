/* Which of a layer's misses in VRAM the link should carry, and which the CPU should compute where
 * they lie, so that both finish as early as they can. It learns the CPU's pace from its jobs. */
#ifndef NTX_GPUWORKER_PASS_SPLIT_H
#define NTX_GPUWORKER_PASS_SPLIT_H

#include <stdint.h>

struct split {
    double fraction; /* of the misses for the CPU, or negative to follow the rates */
    double owed;     /* to the CPU under that rule, in experts */
    double link_gb_s;
    double cpu_gb_s, nominal_cpu_gb_s; /* of split_cpu_work */
    double cpu_lead_s;                 /* from the decision until the CPU begins */
};

/* With the rates to expect until some have been measured. */
static inline struct split split_start(double fraction, double link_gb_s, double cpu_gb_s) {
    return (struct split){fraction, .link_gb_s = link_gb_s, .cpu_gb_s = cpu_gb_s,
                          .nominal_cpu_gb_s = cpu_gb_s};
}

/* What an expert of 1 GB costs the CPU for so many tokens, in GB for one. */
double split_cpu_work(uint32_t n_uses);

/* Returns how many of the first misses go over the link, which is still busy for `backlog_s`. Each
 * is `expert_gb` large, and those with most uses should come first. */
uint32_t split_misses(struct split *split, const uint32_t *n_uses, uint32_t count, double expert_gb,
                      double backlog_s);

void split_note_job(struct split *split, double work_gb, double lead_s, double seconds);

#endif
