/* From counters to rates and a sentence, for machines that the tests do not have. */
#include "frontend/engine/monitor/verdict.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#include "shared/util.h"

#define MS UINT64_C(1000000)
#define GB UINT64_C(1000000000)

/* One second, in milliseconds and GB. */
struct second {
    const char *bottleneck, *words;
    uint64_t computing, wait_link, wait_storage, wait_cpu;
    uint64_t copying, copied, reading, read;
    uint64_t busy_outside_passes, frontend, tokens_a_pass;
};

static struct snapshot before, now;
static struct usage usage;

static void live_through(const struct second *s) {
    before = now;
    uint64_t *work = now.worker.counters, *io = now.ioserver.counters;
    uint64_t in_passes = s->computing + s->wait_link + s->wait_storage + s->wait_cpu;
    now.time_ns += 1000 * MS;
    now.stats.passes += in_passes > 0;
    now.stats.nodes += in_passes > 0 ? max_u64(s->tokens_a_pass, 1) : 0;
    now.frontends[0].main_thread_cpu_s += 1e-3 * (double)s->frontend;
    work[TRACE_RING_BUSY_NS] += (in_passes + s->busy_outside_passes) * MS;
    work[TRACE_RING_DEVICE_NS] += in_passes * MS;
    work[TRACE_RING_COMPUTING_NS] += s->computing * MS;
    work[TRACE_RING_WAIT_LINK_NS] += s->wait_link * MS;
    work[TRACE_RING_WAIT_STORAGE_NS] += s->wait_storage * MS;
    work[TRACE_RING_WAIT_CPU_NS] += s->wait_cpu * MS;
    work[TRACE_RING_COPYING_NS] += s->copying * MS;
    work[TRACE_RING_COPIED_BYTES] += s->copied * GB;
    io[TRACE_RING_BUSY_NS] += s->reading * MS;
    io[TRACE_RING_READ_BYTES] += s->read * GB;
    usage_between(&usage, &before, &now);
}

static int start_afresh(void **state) {
    (void)state;
    now = (struct snapshot){.model.backend = "cuda", .n_frontends = 1, .frontends = {{.pid = 77}}};
    return 0;
}

static void check_verdicts(const struct second *seconds, size_t count) {
    for (const struct second *s = seconds; s < seconds + count; s++) {
        live_through(s);
        struct verdict verdict = verdict_on(&usage);
        assert_string_equal(verdict.bottleneck, s->bottleneck);
        if (!strstr(verdict.sentence, s->words)) fail_msg("%s", verdict.sentence);
        assert_int_equal(verdict.sentence[strlen(verdict.sentence) - 1], '.');
    }
}

static void each_bottleneck_is_named_with_its_cure(void **state) {
    (void)state;
    static const struct second seconds[] = {
        {"idle", "Nothing has run yet", .computing = 0},
        {"loading", "7.00 GB/s", .busy_outside_passes = 1000, .reading = 1000, .read = 7},
        {"link", "95% of a pass, and more --vram", 50, 950, .copying = 1000, .copied = 24},
        {"idle", "so far the bottleneck was the link", .computing = 0},
        {"link", "often idle", 50, 950, .copying = 200, .copied = 5},
        {"storage", "a faster drive", 400, 250, 350, .reading = 1000, .read = 7},
        {"cpu", "faster RAM", 100, 200, 0, 700, .copying = 950, .copied = 22},
        {"cpu", "a lower --cpu-share", 100, 0, 0, 900, .copying = 300, .copied = 7},
        {"compute", "a smaller quantization", 980, .frontend = 20},
        {"compute", "only a faster GPU", 600, 400, .tokens_a_pass = 2048},
        {"compute", "idle for 70%", 300, .frontend = 20},
        {"frontend", "pid 77", 300, .frontend = 700},
    };
    check_verdicts(seconds, ARRAY_SIZE(seconds));
}

static void a_mixture_is_not_told_to_draft_or_that_its_paths_are_late(void **state) {
    (void)state;
    static const struct second seconds[] = {
        {"link", "and more --vram or a smaller quantization would", 300, 700, .copying = 400,
         .copied = 10},
        {"storage", "or a faster drive would", 300, 300, 400, .reading = 400, .read = 1},
        {"cpu", "more cores", 100, .wait_cpu = 900},
        {"compute", "or parallel requests would", 980, .tokens_a_pass = 64},
        {"compute", "only a faster GPU", 980, .tokens_a_pass = 2048},
    };
    now.model.n_experts = 128;
    now.model.n_choices = 8;
    check_verdicts(seconds, ARRAY_SIZE(seconds));
}

static void hits_are_those_of_the_interval_or_else_of_all_time(void **state) {
    (void)state;
    live_through(&(struct second){0});
    assert_false(hits_are_known(usage.hits));
    now.stats.experts = (struct work_expert_stats){.choices = {0, 0, 100}};
    live_through(&(struct second){.computing = 1});
    now.stats.experts = (struct work_expert_stats){{75, 25, 100}, .cpu_choices = 10};
    usage_between(&usage, &before, &now);
    assert_string_equal(hits_format(usage.hits).text,
                        "75.0% in VRAM, 25.0% in RAM, 0.0% on storage; 10.0% by the CPU");
    live_through(&(struct second){0});
    assert_true(usage.hits.tiers[WORK_TIER_STORAGE] == 0.5);
}

static void a_ceiling_is_the_latest_rate_while_there_was_work(void **state) {
    (void)state;
    live_through(&(struct second){0});
    assert_true(usage.storage.gb_s == 0 && isnan(usage.storage.ceiling_gb_s));
    live_through(&(struct second){.reading = 1000, .read = 17}); /* from the page cache */
    live_through(&(struct second){.reading = 500, .read = 1});
    assert_true(usage.storage.gb_s == 1 && usage.storage.ceiling_gb_s == 2);
    live_through(&(struct second){0});
    assert_true(usage.storage.gb_s == 0 && usage.storage.ceiling_gb_s == 12);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(each_bottleneck_is_named_with_its_cure, start_afresh),
        cmocka_unit_test_setup(a_mixture_is_not_told_to_draft_or_that_its_paths_are_late,
                               start_afresh),
        cmocka_unit_test_setup(hits_are_those_of_the_interval_or_else_of_all_time, start_afresh),
        cmocka_unit_test_setup(a_ceiling_is_the_latest_rate_while_there_was_work, start_afresh),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
