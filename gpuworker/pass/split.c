#include "gpuworker/pass/split.h"

#include <math.h>

#define JOB_WEIGHT (1.0 / 16) /* of the latest job in the means */
#define MOST_SURPRISE 2.0     /* a job that lost its cores says little about the next */

/* An idle CPU is not measured, so a bad spell would rule it out for good. Its rate therefore drifts
 * back up to what was probed, or to the link's, since the probe too may have met one. */
#define HOPE_WEIGHT (1.0 / 1024)

/* Beside busy processes some jobs wait a time slice for a core, and the GPU waits with them. The
 * means hide that, so stalls have a budget: a share of the time that the link alone would take. */
#define STALL_SHARE 0.1
#define LEAST_STALL_S 0.5e-3 /* Linux's shortest default slice is 0.7 ms */
#define MOST_STALL_S 10e-3   /* that one job is charged */
#define STALL_BURST_S 20e-3  /* is free, as an idle machine has a hiccup now and then */

/* The CPU spares the link about half of what it may share. But its threads, which spin between
 * jobs, hold up reads: on one virtual disk, by a third. So it must spare this part of the drive's
 * time. */
#define LEAST_GAIN_BESIDE_READS 0.05
#define PASS_WEIGHT (1.0 / 8)

static double blend(double mean, double sample, double weight) {
    return mean + weight * (sample - mean);
}

bool split_may_use_cpu(const struct split *s) {
    return s->fraction < 0 ? s->stalled_s <= STALL_BURST_S : s->fraction > 0;
}

void split_offer(const struct split *s, struct kern_terms *terms) {
    const struct miss_rates *r = &s->rates->misses;
    terms->cpu_fraction = (float)s->fraction;
    terms->cpu_read_s = (float)(cost_cpu_work(0) / r->cpu_gb_s);
    terms->cpu_use_s = (float)((cost_cpu_work(1) - cost_cpu_work(0)) / r->cpu_gb_s);
    terms->cpu_lead_s = (float)r->cpu_lead_s;
    __atomic_store_n(&terms->is_cpu_ready, split_may_use_cpu(s), __ATOMIC_RELEASE);
}

void split_note_layer(struct split *s, double missed_gb, bool has_job) {
    struct miss_rates *r = &s->rates->misses;
    s->stalled_s = fmax(s->stalled_s - STALL_SHARE * missed_gb / r->link_gb_s, 0);
    if (has_job) return;
    double hoped_gb_s = fmax(s->rates->cpu[0].gb_s, r->link_gb_s);
    r->cpu_gb_s = blend(r->cpu_gb_s, fmax(r->cpu_gb_s, hoped_gb_s), HOPE_WEIGHT);
    r->cpu_lead_s = blend(r->cpu_lead_s, 0, HOPE_WEIGHT);
}

bool split_note_delay(struct split *s, double seconds) {
    if (seconds <= LEAST_STALL_S) return false;
    s->stalled_s = fmin(s->stalled_s, STALL_BURST_S) + fmin(seconds, MOST_STALL_S);
    return true;
}

void split_note_pass(struct split *s, double shareable_gb, double read_gb) {
    double drive_s = cost_read_s(s->rates, read_gb);
    double gain_s = shareable_gb / s->rates->link_gb_s / 2;
    s->surplus_s = blend(s->surplus_s, gain_s - LEAST_GAIN_BESIDE_READS * drive_s, PASS_WEIGHT);
}

bool split_is_worthwhile(const struct split *s) {
    return s->fraction >= 0 || s->surplus_s >= 0;
}

uint32_t split_misses(struct split *s, const uint32_t *n_uses, uint32_t count, double expert_gb,
                      double backlog_s) {
    if (s->fraction >= 0) {
        s->owed += s->fraction * count;
        uint32_t n_on_cpu = (uint32_t)fmin(s->owed, count);
        s->owed -= n_on_cpu;
        return count - n_on_cpu;
    }
    struct miss_rates *r = &s->rates->misses;
    uint32_t best = count;
    double link_s = expert_gb / r->link_gb_s, best_s = backlog_s + count * link_s;
    double cpu_s = r->cpu_lead_s;
    for (uint32_t n_sent = count; split_may_use_cpu(s) && n_sent-- > 0;) {
        cpu_s += cost_cpu_work(n_uses[n_sent]) * expert_gb / r->cpu_gb_s;
        double end_s = fmax(cpu_s, n_sent ? backlog_s + n_sent * link_s : 0);
        if (end_s < best_s) best_s = end_s, best = n_sent;
    }
    split_note_layer(s, count * expert_gb, best < count);
    return best;
}

void split_note_job(struct split *s, double work_gb, double lead_s, double seconds) {
    struct miss_rates *r = &s->rates->misses;
    double expected_s = work_gb / r->cpu_gb_s;
    split_note_delay(s, lead_s + seconds - MOST_SURPRISE * expected_s);
    r->cpu_gb_s =
        work_gb / blend(expected_s, fmin(seconds, MOST_SURPRISE * expected_s), JOB_WEIGHT);
    r->cpu_lead_s = blend(r->cpu_lead_s, fmin(lead_s, MOST_SURPRISE * expected_s), JOB_WEIGHT);
}
