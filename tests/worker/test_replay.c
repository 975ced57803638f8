/* Replays routing through the caches of experts, on the simulator, beside LRU and the best
 * possible. Those two have one cache with the slots of both tiers, as if VRAM could write back for
 * free. */
#include <ftw.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "gpuworker/pass/synthetic_routing.h"
#include "gpuworker/weights/heap.h"
#include "gpuworker/weights/use_counts.h"
#include "tests/worker/random.h"
#include "tests/worker/simulator.h"

struct trace {
    struct simulated_model model;
    uint32_t n_tokens;
    struct kern_choice *choices; /* [token][layer][choice] */
};

static size_t token_size(const struct trace *t) {
    return (size_t)t->model.n_layers * t->model.n_choices;
}

static uint32_t n_all(const struct trace *t) {
    return t->model.n_layers * t->model.n_experts;
}

static struct trace trace_new(struct simulated_model model, uint32_t n_tokens) {
    struct trace t = {model, n_tokens, NULL};
    t.choices = xcalloc(n_tokens * token_size(&t), sizeof *t.choices);
    return t;
}

/* Four topics, one after the other: see record_routing.py. */
static struct trace granite(void) {
    struct trace t = trace_new((struct simulated_model){24, 32, 8, MIB, MIB}, 4 * 384);
    const char *top = getenv("srcdir"); /* from make check */
    char *path = xasprintf("%s/tests/worker/granite.routing", top ? top : ".");
    FILE *file = fopen(path, "rb");
    free(path);
    assert_non_null(file);
    struct kern_choice *choice = t.choices;
    for (uint8_t bits[4]; fread(bits, sizeof bits, 1, file) == 1;)
        for (uint32_t i = 0; i < t.model.n_experts; i++)
            if (bits[i / 8] >> i % 8 & 1) choice++->expert = i;
    fclose(file);
    assert_int_equal(choice - t.choices, t.n_tokens * token_size(&t));
    return t;
}

/* The favourites change every `period` tokens. */
static struct trace skewed(struct simulated_model shape, uint32_t n_tokens, uint32_t period) {
    struct trace t = trace_new(shape, n_tokens);
    struct model model = {.n_expert_rows = shape.n_layers,
                          .n_experts = shape.n_experts,
                          .n_choices = shape.n_choices};
    struct synthetic_routing *routing = synthetic_routing_new(&model, WORK_ROUTING_SKEWED);
    for (size_t i = 0; i < (size_t)n_tokens * shape.n_layers; i++)
        synthetic_routing_choose(routing, i % shape.n_layers, i / shape.n_layers / period % 2, 1,
                                 t.choices + i * shape.n_choices);
    free(routing);
    return t;
}

static double random_normal(uint64_t *seed) {
    double a = (1.0 + random_below(seed, 1 << 24)) / (1 << 24);
    return sqrt(-2 * log(a)) * cos(2 * M_PI * random_below(seed, 1 << 24) / (1 << 24));
}

/* Some experts are chosen often, some hardly ever, and there are all grades between: each has a
 * random score, of a size that is its own. A third of them get 87% of the uses, as in the large
 * trained models. */
static struct trace graded(struct simulated_model shape, uint32_t n_tokens) {
    struct trace t = trace_new(shape, n_tokens);
    uint64_t seed = 1;
    for (size_t layer = 0; layer < shape.n_layers; layer++) {
        double sizes[KERN_MAX_EXPERTS], scores[KERN_MAX_EXPERTS];
        for (uint32_t i = 0; i < shape.n_experts; i++)
            sizes[i] = exp(8.6 / sqrt(shape.n_experts) * random_normal(&seed));
        for (size_t token = 0; token < n_tokens; token++) {
            for (uint32_t i = 0; i < shape.n_experts; i++)
                scores[i] = sizes[i] * random_normal(&seed);
            struct kern_choice *choice =
                t.choices + token * token_size(&t) + layer * shape.n_choices;
            for (uint32_t n = 0; n < shape.n_choices; n++, scores[choice++->expert] = -INFINITY)
                for (uint32_t i = 0; i < shape.n_experts; i++)
                    if (scores[i] > scores[choice->expert]) choice->expert = i;
        }
    }
    return t;
}

/* Each expert has a chance of its own, whose logarithm has that deviation. */
static struct trace biased(struct simulated_model shape, uint32_t n_tokens, double deviation) {
    enum { N_LOTS = 1 << 16 };
    struct trace t = trace_new(shape, n_tokens);
    uint16_t *lots = xcalloc(N_LOTS, sizeof *lots);
    uint64_t seed = 1;
    for (size_t layer = 0; layer < shape.n_layers; layer++) {
        double ends[KERN_MAX_EXPERTS], total = 0;
        for (uint32_t i = 0; i < shape.n_experts; i++)
            ends[i] = total += exp(deviation * random_normal(&seed));
        for (uint32_t lot = 0, i = 0; i < shape.n_experts; i++)
            for (; lot < N_LOTS * (ends[i] / total); lot++) lots[lot] = (uint16_t)i;
        for (size_t token = 0; token < n_tokens; token++) {
            struct kern_choice *choices =
                t.choices + token * token_size(&t) + layer * shape.n_choices;
            bool is_taken[KERN_MAX_EXPERTS] = {0};
            for (uint32_t n = 0; n < shape.n_choices; is_taken[choices[n++].expert] = true) {
                do choices[n].expert = lots[random_below(&seed, N_LOTS)];
                while (is_taken[choices[n].expert]);
            }
        }
    }
    free(lots);
    return t;
}

/* Qwen3-235B-A22B in Q4_K_M, cut down to 36 layers. With --vram 16G --ram 16G, about these parts of
 * its experts fit beside the rest. */
static const struct simulated_model qwen = {36, 128, 8, 3538944, 5160960};
#define QWEN_IN_VRAM 0.26
#define QWEN_IN_RAM 0.32

/* Flash-Next in Q2_0, with --vram 8G --ram 12G. A long prompt's workspace takes most of that VRAM.
 */
static const struct simulated_model flash_next = {48, 512, 10, 458752, 458752};
#define FLASH_IN_VRAM 0.12
#define FLASH_IN_VRAM_BESIDE_PROMPT 0.04
#define FLASH_IN_RAM 0.37

/* Other policies */

static uint32_t expert_of(const struct trace *t, size_t choice) {
    uint32_t layer = choice / t->model.n_choices % t->model.n_layers;
    return layer * t->model.n_experts + t->choices[choice].expert;
}

/* LRU gives up what was used longest ago, and Belady's policy what will be needed latest. Both
 * start with the first experts of each layer, as the worker does. */
static uint64_t count_misses(const struct trace *t, uint32_t n_slots, bool knows_future) {
    size_t count = t->n_tokens * token_size(t), n_choices = t->model.n_choices;
    double *keys = xcalloc(count, sizeof *keys);
    struct {
        struct heap_item item;
        size_t next_use;
        bool is_in;
    } *experts = xcalloc(n_all(t), sizeof *experts), *e;
    for (e = experts; e < experts + n_all(t); e++) e->next_use = count;
    for (size_t i = count; i-- > 0; e->next_use = i) {
        e = &experts[expert_of(t, i)];
        keys[i] = knows_future ? -(double)e->next_use : (double)i;
    }
    struct heap cache = {0};
    for (uint32_t i = 0; i < n_slots; i++) {
        e = &experts[i % t->model.n_layers * t->model.n_experts + i / t->model.n_layers];
        heap_add(&cache, &e->item, knows_future ? -(double)e->next_use : -1.0 - i);
        e->is_in = true;
    }

    uint64_t n_misses = 0;
    for (size_t first = 0; first < count; first += n_choices) {
        for (size_t i = 0; i < n_choices; i++) {
            e = &experts[expert_of(t, first + i)];
            if (e->is_in) heap_update(&cache, &e->item, keys[first + i]);
        }
        for (size_t i = 0; i < n_choices; i++) {
            if (experts[expert_of(t, first + i)].is_in) continue;
            e = (void *)cache.items[0];
            heap_remove(&cache, &e->item);
            e->is_in = false;
            e = &experts[expert_of(t, first + i)];
            heap_add(&cache, &e->item, keys[first + i]);
            e->is_in = true;
            n_misses++;
        }
    }
    heap_fini(&cache);
    free(experts);
    free(keys);
    return n_misses;
}

/* Ours */

static enum dispatch_reads reads = DISPATCH_READS_HOST; /* unless a test's set-up says otherwise */

static int let_device_read(void **state) {
    (void)state;
    reads = DISPATCH_READS_DEVICE;
    return 0;
}

static int let_host_read(void **state) {
    (void)state;
    reads = DISPATCH_READS_HOST;
    return 0;
}

#define DEVICE_TEST(name) cmocka_unit_test_setup_teardown(name, let_device_read, let_host_read)

static void load(const struct simulator *s, double in_vram, double in_ram) {
    double all_bytes = (double)s->x->layout.weight_bytes;
    simulator_load((uint64_t)(in_vram * all_bytes), (uint64_t)(in_ram * all_bytes));
}

static uint32_t count_slots(const struct expert_cache *x) {
    uint32_t count = 0;
    for (int tier = 0; tier < WORK_N_MEMORIES; tier++)
        for (uint32_t size = 0; size < x->layout.n_sizes; size++)
            count += slot_pool_n_slots(&x->pools[tier][size]);
    return min_u64(count, x->n_all);
}

static uint32_t count_stored(const struct expert_cache *x) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < x->n_all; i++) count += expert_tier(&x->all[i]) == WORK_TIER_STORAGE;
    return count;
}

static void decode(const struct trace *t, uint32_t first, uint32_t n_tokens) {
    for (size_t i = first; i < first + n_tokens; i++)
        simulator_run_pass(1, t->choices + i * token_size(t));
}

/* Runs those tokens as one pass. Returns the size of the experts that they need from storage. */
static uint64_t prefill(const struct simulator *s, const struct trace *t, uint32_t first,
                        uint32_t n_tokens) {
    size_t n_choices = t->model.n_choices;
    struct kern_choice *by_layer = xcalloc(n_tokens * token_size(t), sizeof *by_layer),
                       *next = by_layer;
    bool *is_needed = xcalloc(n_all(t), sizeof *is_needed);
    for (size_t layer = 0; layer < t->model.n_layers; layer++)
        for (size_t token = first; token < first + n_tokens; token++)
            for (size_t i = 0; i < n_choices; i++) {
                size_t at = token * token_size(t) + layer * n_choices + i;
                *next++ = t->choices[at];
                is_needed[expert_of(t, at)] = true;
            }
    uint64_t missing_bytes = 0;
    for (uint32_t i = 0; i < n_all(t); i++)
        if (is_needed[i] && expert_tier(&s->x->all[i]) == WORK_TIER_STORAGE)
            missing_bytes += layout_expert_bytes(&s->model, s->x->all[i].layer);
    simulator_run_pass(n_tokens, by_layer);
    free(is_needed);
    free(by_layer);
    return missing_bytes;
}

/* Returns our misses in percent of LRU's. */
static uint64_t compare(const char *name, const struct trace *t, double in_vram, double in_ram,
                        double cpu_share) {
    const struct simulator *s = simulator_new(t->model, cpu_share, reads);
    load(s, in_vram, in_ram);
    uint64_t lru = count_misses(t, count_slots(s->x), false);
    uint64_t best = count_misses(t, count_slots(s->x), true);
    decode(t, 0, t->n_tokens);
    uint64_t ours = s->stats.choices[WORK_TIER_STORAGE];
    double n_tokens = t->n_tokens;
    print_message("%s in %.2f + %.2f: %.1f misses a token (%.0f MB); LRU %.1f, Belady %.1f\n", name,
                  in_vram, in_ram, (double)ours / n_tokens, 1e-6 * (double)s->read_bytes / n_tokens,
                  (double)lru / n_tokens, (double)best / n_tokens);
    simulator_free();
    assert_true(ours >= best);
    return div_up(100 * ours, max_u64(lru, 1));
}

static void real_routing_misses_less_than_with_lru(void **state) {
    (void)state;
    struct trace t = granite();
    assert_in_range(compare("Granite", &t, 0.1, 0.2, -1), 0, 90);
    assert_in_range(compare("Granite", &t, 0.26, 0.32, -1), 0, 85);
    assert_in_range(compare("Granite", &t, 0.15, 0.7, -1), 0, 85);
    assert_in_range(compare("Granite", &t, 0.55, 0.1, 0), 0, 85);
    assert_in_range(compare("Granite", &t, 0, 0.6, 0), 0, 85);
    free(t.choices);
}

/* It chooses among slots that were listed before the pass, and its guesses take some. */
static void so_it_does_if_the_device_starts_the_reads(void **state) {
    (void)state;
    struct trace t = granite();
    assert_in_range(compare("Granite", &t, 0.1, 0.2, -1), 0, 92);
    assert_in_range(compare("Granite", &t, 0.26, 0.32, -1), 0, 85);
    assert_in_range(compare("Granite", &t, 0.15, 0.7, -1), 0, 92);
    free(t.choices);
}

static void a_change_of_topic_is_learnt_as_fast_as_with_lru(void **state) {
    (void)state;
    struct trace t = skewed(qwen, 1024, 256);
    assert_in_range(compare("shifting", &t, QWEN_IN_VRAM, QWEN_IN_RAM, -1), 0, 100);
    /* Where only one set of favourites fits, dropping them all at once is just right. */
    assert_in_range(compare("shifting", &t, 0.12, 0.18, -1), 0, 100);
    assert_in_range(compare("shifting", &t, 0.16, 0.24, -1), 0, 100);
    free(t.choices);
}

/* All but the favourites are equally likely, so that no policy can do better without foresight.
 * And RAM's second copies leave 0.8% more experts on storage than LRU's one cache does. */
static void skewed_routing_misses_as_with_lru(void **state) {
    (void)state;
    struct trace t = skewed(qwen, 512, 512);
    assert_in_range(compare("skewed", &t, QWEN_IN_VRAM, QWEN_IN_RAM, -1), 0, 101);
    free(t.choices);
}

static void rare_experts_are_told_from_rarer_ones(void **state) {
    (void)state;
    struct trace t = graded(qwen, 512);
    assert_in_range(compare("graded", &t, QWEN_IN_VRAM, QWEN_IN_RAM, -1), 0, 90);
    free(t.choices);
}

struct workload {
    const struct trace *trace;
    uint32_t n_pass_tokens;
    double in_vram, in_ram;
};

/* Gives the time of a token. One guess in twelve is of any expert: of the guesses that lead to
 * reads about six in ten are then right, as of Granite's. */
static double time_tokens(struct workload w, enum dispatch_reads who) {
    struct simulator *s = simulator_new(w.trace->model, -1, who);
    s->wrong_guess_percent = 8;
    load(s, w.in_vram, w.in_ram);
    uint64_t start_ns = s->now_ns;
    for (uint32_t first = 0; first < 256; first += w.n_pass_tokens)
        prefill(s, w.trace, first, w.n_pass_tokens);
    double token_ms = 1e-6 * (double)(s->now_ns - start_ns) / 256;
    print_message("%u a pass in %.2f + %.2f, reads %d: %.1f ms and %.0f MB a token\n",
                  w.n_pass_tokens, w.in_vram, w.in_ram, who, token_ms,
                  1e-6 * (double)s->read_bytes / 256);
    simulator_free();
    return token_ms;
}

static void reads_that_the_device_starts_keep_up_with_the_hosts(void **state) {
    (void)state;
    struct trace real = granite(), large = skewed(qwen, 256, 256);
    const struct {
        struct workload workload;
        double most; /* of the time that it takes if the host starts them */
    } cases[] = {{{&real, 1, 0.3, 1.1}, 0.9},   {{&real, 1, 0.15, 0.7}, 1},
                 {{&real, 1, 0.1, 0.2}, 1.02},  {{&large, 1, QWEN_IN_VRAM, QWEN_IN_RAM}, 1},
                 {{&real, 2, 0.3, 0.6}, 0.95},  {{&real, 4, 0.12, 0.37}, 1.02},
                 {{&real, 8, 0.3, 0.75}, 0.95}, {{&real, 16, 0.12, 0.75}, 1.02}};
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        double by_host = time_tokens(cases[i].workload, DISPATCH_READS_HOST);
        assert_true(time_tokens(cases[i].workload, DISPATCH_READS_AUTO) <= cases[i].most * by_host);
    }
    free(large.choices);
    free(real.choices);
}

/* Each layer sends VRAM more experts than one token would. */
static void tokens_that_share_a_pass_take_less_time(void **state) {
    (void)state;
    struct trace t = biased(flash_next, 256, 1.2);
    assert_true(time_tokens((struct workload){&t, 32, FLASH_IN_VRAM, 0.75}, DISPATCH_READS_HOST) <
                time_tokens((struct workload){&t, 4, FLASH_IN_VRAM, 0.75}, DISPATCH_READS_HOST));
    free(t.choices);
}

static bool device_reads_for(struct simulated_model model) {
    struct trace t = biased(model, 1, 0);
    const struct simulator *s = simulator_new(model, 0, DISPATCH_READS_AUTO);
    load(s, 0.4, 0.4);
    decode(&t, 0, 1);
    bool has_guessed = s->stats.guesses > 0; /* as the host does not */
    simulator_free();
    free(t.choices);
    return has_guessed;
}

/* A token's experts of a layer take the drive 450 ms, or 520. */
static void the_host_starts_reads_that_could_outlast_a_kernels_patience(void **state) {
    (void)state;
    assert_true(device_reads_for((struct simulated_model){6, 64, 8, 48 * MIB, 48 * MIB}));
    assert_false(device_reads_for((struct simulated_model){6, 64, 8, 56 * MIB, 56 * MIB}));
}

/* The share of the drive's rate that goes to experts which are then chosen. */
static double useful_share(const struct trace *t, uint64_t latency_ns) {
    struct simulator *s = simulator_new(t->model, -1, DISPATCH_READS_AUTO);
    s->drive_latency_ns = latency_ns;
    s->wrong_guess_percent = 45; /* as of Flash-Next's guesses that lead to reads */
    load(s, 0.12, 0.6);
    uint64_t start_ns = s->now_ns;
    decode(t, 0, t->n_tokens);
    double most_bytes = SIMULATED_DRIVE_GB_S * (double)(s->now_ns - start_ns);
    double share = (double)s->stats.missed_storage_bytes / most_bytes;
    print_message("latency %d us: the drive is at %.3f, and at %.3f with chosen experts\n",
                  (int)(latency_ns / 1000), (double)s->read_bytes / most_bytes, share);
    simulator_free();
    return share;
}

/* Each layer misses a few small experts, so the drive would drain and start again for each. No
 * fixed number of guesses under way suits both drives. */
static void guesses_hide_a_drives_latency_and_go_no_further(void **state) {
    (void)state;
    struct trace t = biased(flash_next, 32, 0);
    double quick = useful_share(&t, 20000), slow = useful_share(&t, 400000);
    assert_true(quick > 0.955);
    assert_true(slow > 0.87);
    free(t.choices);
}

/* Of the choices that miss VRAM, once the first tokens have shown the pace. */
static double cpus_share(const struct trace *t, double in_vram, double in_ram) {
    struct simulator *s = simulator_new(t->model, -1, DISPATCH_READS_DEVICE);
    load(s, in_vram, in_ram);
    decode(t, 0, t->n_tokens / 2);
    s->stats = (struct work_expert_stats){0};
    decode(t, t->n_tokens / 2, t->n_tokens / 2);
    uint64_t n_misses = s->stats.choices[WORK_TIER_RAM] + s->stats.choices[WORK_TIER_STORAGE];
    double share = (double)s->stats.cpu_choices / (double)n_misses;
    print_message("the CPU took %.3f of the misses\n", share);
    simulator_free();
    return share;
}

static void the_cpu_rests_where_nearly_every_layer_reads(void **state) {
    (void)state;
    struct trace many = biased(flash_next, 128, 1), few = graded(qwen, 512);
    assert_true(cpus_share(&many, FLASH_IN_VRAM, FLASH_IN_RAM) == 0);
    assert_true(cpus_share(&few, QWEN_IN_VRAM, QWEN_IN_RAM) > 0.25);
    free(few.choices);
    free(many.choices);
}

/* Prompts */

/* The experts are small, so that computing takes a good part of the time that reading does. */
static void a_long_prompt_reads_what_is_missing_once_in_order_and_without_a_pause(void **state) {
    (void)state;
    struct trace t = skewed((struct simulated_model){36, 128, 8, MIB / 2, MIB / 2}, 8192, 4096);
    const struct simulator *s = simulator_new(t.model, -1, reads);
    load(s, QWEN_IN_VRAM, QWEN_IN_RAM);
    uint64_t start_ns = s->now_ns, missing_bytes = 0;
    for (uint32_t first = 0; first < t.n_tokens; first += 2048)
        missing_bytes += prefill(s, &t, first, 2048);
    double busy = (double)s->read_bytes / SIMULATED_DRIVE_GB_S / (double)(s->now_ns - start_ns);
    print_message("read %.3f of what was missing, with the drive at %.2f\n",
                  (double)s->read_bytes / (double)missing_bytes, busy);
    assert_in_range(s->read_bytes, missing_bytes, missing_bytes * 103 / 100);
    assert_int_equal(s->n_repeated_reads, 0);
    assert_in_range(s->n_backward_reads, 0, 4 * t.model.n_layers); /* after a layer's guesses */
    assert_true(busy > 0.97);
    simulator_free();
    free(t.choices);
}

/* What passes through VRAM leaves second copies there, in place of what RAM lacks. The second
 * prompt finds the last layers in RAM, and so has nothing to read for them. */
static void a_prompt_that_waits_for_the_drive_takes_little_of_vram(void **state) {
    (void)state;
    struct trace t = biased(flash_next, 2 * 1024, 0.5);
    const struct simulator *s = simulator_new(t.model, -1, reads);
    load(s, FLASH_IN_VRAM, FLASH_IN_RAM);
    uint32_t n_stored = count_stored(s->x);
    prefill(s, &t, 0, 1024);
    prefill(s, &t, 1024, 1024);
    assert_in_range(count_stored(s->x) - n_stored, 0, t.model.n_experts / 4);
    simulator_free();
    free(t.choices);
}

static void a_prompt_that_reads_nothing_keeps_the_link_busy(void **state) {
    (void)state;
    struct trace t = biased(flash_next, 2048, 1.2);
    const struct simulator *s = simulator_new(t.model, -1, reads);
    load(s, 0.3, 0.72);
    uint64_t start_ns = s->now_ns;
    assert_int_equal(prefill(s, &t, 0, t.n_tokens), 0);
    double most_bytes = simulator_rates().link_gb_s * (double)(s->now_ns - start_ns);
    assert_in_range(100 * (double)s->copied_bytes / most_bytes, 85, 100);
    simulator_free();
    free(t.choices);
}

/* Even layers use all their experts, which bears out the guess that odd ones will. Those use eight.
 */
static void wrong_guesses_are_cancelled(void **state) {
    (void)state;
    struct trace t = trace_new(qwen, 512);
    for (size_t i = 0; i < t.n_tokens * token_size(&t); i++) {
        size_t token = i / token_size(&t), layer = i / qwen.n_choices % qwen.n_layers;
        size_t first = layer % 2 ? qwen.n_experts - qwen.n_choices : token * qwen.n_choices;
        t.choices[i].expert = (first + i % qwen.n_choices) % qwen.n_experts;
    }
    const struct simulator *s = simulator_new(qwen, -1, reads);
    load(s, QWEN_IN_VRAM, QWEN_IN_RAM);
    uint64_t missing_bytes = prefill(s, &t, 0, t.n_tokens);
    uint64_t n_wasted = (s->read_bytes - missing_bytes) / layout_expert_bytes(&s->model, 1);
    print_message("%d reads were wasted\n", (int)n_wasted);
    assert_in_range(n_wasted, 1, qwen.n_layers); /* two for each wrong layer, of about 50 guesses */
    simulator_free();
    free(t.choices);
}

static void what_a_prompt_pushes_out_of_memory_returns_while_the_drive_idles(void **state) {
    (void)state;
    struct trace t = skewed(qwen, 256, 256);
    const struct simulator *s = simulator_new(qwen, -1, reads);
    load(s, 0.3, 0.72);
    assert_int_equal(prefill(s, &t, 0, 256), 0);
    assert_in_range(count_stored(s->x), 32, 256);
    decode(&t, 0, 256);
    assert_int_equal(count_stored(s->x), 0);
    simulator_free();
    free(t.choices);
}

static void no_size_of_cache_or_pass_uses_a_slot_too_early_or_too_late(void **state) {
    (void)state;
    static const double parts[] = {0.02, 0.1, 0.45, 0.6, 1.1}, shares[] = {-1, 0, 0.5, 1};
    static const uint32_t pass_sizes[] = {1, 1, 1, 2, 5, 24, 100};
    struct trace t = granite();
    t.model.wide_bytes = 2 * MIB;
    uint64_t seed = 1;
    for (size_t i = 0; i < ARRAY_SIZE(parts) * (ARRAY_SIZE(parts) + 1); i++) {
        const struct simulator *s = simulator_new(t.model, shares[i % ARRAY_SIZE(shares)], reads);
        size_t vram = i / ARRAY_SIZE(parts);
        load(s, vram ? parts[vram - 1] : 0, parts[i % ARRAY_SIZE(parts)]);
        for (uint32_t first = 0, n_tokens; first < 700; first += n_tokens) {
            n_tokens = pass_sizes[random_below(&seed, ARRAY_SIZE(pass_sizes))];
            prefill(s, &t, first, n_tokens);
        }
        assert_int_equal(s->n_repeated_reads, 0);
        simulator_free();
    }
    free(t.choices);
}

/* A background copy keeps its source in RAM, while the next layer may need every slot there. */
static void copies_leave_ram_for_a_layer_whose_experts_are_all_on_storage(void **state) {
    (void)state;
    struct simulator *s =
        simulator_new((struct simulated_model){3, 8, 2, 8 * MIB, 8 * MIB}, 0, DISPATCH_READS_AUTO);
    s->wrong_guess_percent = 0;
    load(s, 0.5, 2.5 / 24);
    static const struct kern_choice choices[] = {{.expert = 0}, {.expert = 1}, {.expert = 6},
                                                 {.expert = 7}, {.expert = 0}, {.expert = 3}};
    static const enum work_tier tiers[] = {WORK_TIER_VRAM,    WORK_TIER_VRAM, WORK_TIER_STORAGE,
                                           WORK_TIER_STORAGE, WORK_TIER_VRAM, WORK_TIER_RAM};
    for (size_t i = 0; i < ARRAY_SIZE(choices); i++)
        assert_int_equal(expert_tier(experts_of_layer(s->x, i / 2) + choices[i].expert), tiers[i]);
    assert_int_equal(slot_pool_n_slots(experts_pool(s->x, WORK_TIER_RAM, 0)), 2);
    simulator_run_pass(1, choices);
    assert_int_equal(s->stats.guesses, 0);
    simulator_free();
}

/* Starts */

/* One life of a worker. Gives the misses of its first 64 tokens, and their mean over the rest. */
static void live(const struct trace *t, uint32_t first, uint32_t n_tokens, uint64_t n_misses[2]) {
    struct simulator *s = simulator_new(t->model, -1, reads);
    use_counts_load(s->x);
    load(s, QWEN_IN_VRAM, QWEN_IN_RAM);
    decode(t, first, 64);
    n_misses[0] = s->stats.choices[WORK_TIER_STORAGE];
    decode(t, first + 64, n_tokens - 64);
    n_misses[1] = (s->stats.choices[WORK_TIER_STORAGE] - n_misses[0]) * 64 / (n_tokens - 64);
    print_message("%.1f misses a token at first, then %.1f\n", (double)n_misses[0] / 64,
                  (double)n_misses[1] / 64);
    use_counts_save(s->x);
    simulator_free();
}

static void a_second_start_is_warm(void **state) {
    (void)state;
    struct trace t = skewed(qwen, 512, 512);
    uint64_t cold[2], warm[2];
    live(&t, 0, 256, cold);
    live(&t, 256, 256, warm);
    assert_true(cold[0] > cold[1] * 5 / 4);
    assert_true(warm[0] < cold[1] * 21 / 20);
    free(t.choices);
}

/* Of a cache that holds the experts with the most uses, in the tokens from `first` on. */
static double share_missed(const struct trace *t, const float *n_uses, uint32_t n_slots,
                           uint32_t first) {
    struct heap cache = {0};
    struct heap_item *items = xcalloc(n_all(t), sizeof *items);
    bool *is_out = xcalloc(n_all(t), sizeof *is_out);
    for (uint32_t i = 0; i < n_all(t); i++) heap_add(&cache, &items[i], n_uses[i]);
    for (; cache.n_items > n_slots; heap_remove(&cache, cache.items[0]))
        is_out[cache.items[0] - items] = true;
    double n_misses = 0;
    for (size_t i = first * token_size(t); i < t->n_tokens * token_size(t); i++)
        n_misses += is_out[expert_of(t, i)];
    heap_fini(&cache);
    free(items);
    free(is_out);
    return n_misses / (double)((t->n_tokens - first) * token_size(t));
}

/* Taken at their word, the counts of 32 tokens would promise the largest cache no miss at all. */
static void even_a_short_record_foresees_the_misses_of_later_tokens(void **state) {
    (void)state;
    struct trace t = graded(qwen, 512);
    for (uint32_t n_recorded = 32; n_recorded <= 256; n_recorded *= 8) {
        float *n_uses = xcalloc(n_all(&t), sizeof *n_uses);
        for (size_t i = 0; i < n_recorded * token_size(&t); i++) n_uses[expert_of(&t, i)]++;
        const double parts[] = {0.1, 0.3, 0.6};
        double missed[ARRAY_SIZE(parts)];
        for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
            missed[i] = share_missed(&t, n_uses, (uint32_t)(parts[i] * n_all(&t)), n_recorded);
        struct miss_curve curve = miss_curve_of(n_uses, n_all(&t));
        for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
            double foreseen = (1 - parts[i]) * (1 - miss_curve_rarity(&curve, parts[i]));
            assert_in_range(100 * foreseen / missed[i], 85, 115);
        }
        free(n_uses);
    }
    free(t.choices);
}

/* Plans */

/* The time of a token by `ntx plan`, from the saved use counts, with the caches as they are. */
static double planned_token_s(const struct simulator *s) {
    struct plan_unit none[1] = {0};
    struct plan_input input = {.units = none,
                               .n_layers = s->model.n_layers,
                               .mixture = layout_mixture(&s->x->layout),
                               .vram_budget_bytes = s->x->budget_bytes[WORK_TIER_VRAM],
                               .ram_budget_bytes = s->x->budget_bytes[WORK_TIER_RAM],
                               .cpu_share = -1};
    input.mixture.misses = use_counts_misses(&s->model, NULL);
    struct plan *plan = plan_new(&input, &(struct err){0});
    struct rates rates = simulator_rates();
    double token_s = cost_pass_s(&plan->load, &rates, 1);
    free(plan);
    return token_s;
}

static struct simulator *start(const struct trace *t, double in_vram, double in_ram) {
    struct simulator *s = simulator_new(t->model, -1, DISPATCH_READS_AUTO);
    s->wrong_guess_percent = 8;
    use_counts_load(s->x);
    load(s, in_vram, in_ram);
    return s;
}

static double decoded_token_s(const struct simulator *s, const struct trace *t, uint32_t first,
                              uint32_t n_tokens) {
    uint64_t start_ns = s->now_ns;
    decode(t, first, n_tokens);
    return 1e-9 * (double)(s->now_ns - start_ns) / n_tokens;
}

static uint64_t planned_percent_of_speed(const struct simulator *s, double token_s) {
    double planned_s = planned_token_s(s);
    print_message("%.1f ms a token, planned %.1f\n", 1e3 * token_s, 1e3 * planned_s);
    return (uint64_t)(100 * token_s / planned_s);
}

static void a_plan_foresees_the_speed_after_a_restart(void **state) {
    (void)state;
    struct trace t = graded(qwen, 512);
    const struct simulator *s = start(&t, QWEN_IN_VRAM, QWEN_IN_RAM);
    decode(&t, 0, 384);
    use_counts_save(s->x);
    simulator_free();
    static const double in_ram[] = {0.1, QWEN_IN_RAM, 1.1};
    for (size_t i = 0; i < ARRAY_SIZE(in_ram); i++) {
        s = start(&t, QWEN_IN_VRAM, in_ram[i]);
        assert_in_range(planned_percent_of_speed(s, decoded_token_s(s, &t, 384, 128)), 90, 110);
        simulator_free();
    }
    free(t.choices);
}

/* As in `ntx bench`. The random weights of this shape have such favourites after a few layers. */
static void long_prompts_leave_the_favourites_that_a_plan_expects(void **state) {
    (void)state;
    struct trace t = biased(flash_next, 2 * 1024 + 32, 1.2);
    const struct simulator *s = start(&t, FLASH_IN_VRAM_BESIDE_PROMPT, FLASH_IN_RAM);
    prefill(s, &t, 0, 1024);
    prefill(s, &t, 1024, 1024);
    load(s, FLASH_IN_VRAM, FLASH_IN_RAM);
    double token_s = decoded_token_s(s, &t, 2 * 1024, 32);
    use_counts_save(s->x);
    assert_in_range(planned_percent_of_speed(s, token_s), 75, 125);
    simulator_free();
    free(t.choices);
}

static int make_state_folder(void **state) {
    *state = xstrdup("/tmp/ntx-test-XXXXXX");
    return mkdtemp(*state) ? setenv("XDG_STATE_HOME", *state, 1) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static int remove_state_folder(void **state) {
    int result = nftw(*state, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

#define STATE_TEST(name)                                                                           \
    cmocka_unit_test_setup_teardown(name, make_state_folder, remove_state_folder)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(real_routing_misses_less_than_with_lru),
        DEVICE_TEST(so_it_does_if_the_device_starts_the_reads),
        cmocka_unit_test(a_change_of_topic_is_learnt_as_fast_as_with_lru),
        DEVICE_TEST(a_change_of_topic_is_learnt_as_fast_as_with_lru),
        cmocka_unit_test(skewed_routing_misses_as_with_lru),
        cmocka_unit_test(rare_experts_are_told_from_rarer_ones),
        DEVICE_TEST(rare_experts_are_told_from_rarer_ones),
        cmocka_unit_test(reads_that_the_device_starts_keep_up_with_the_hosts),
        cmocka_unit_test(tokens_that_share_a_pass_take_less_time),
        cmocka_unit_test(the_host_starts_reads_that_could_outlast_a_kernels_patience),
        cmocka_unit_test(guesses_hide_a_drives_latency_and_go_no_further),
        cmocka_unit_test(the_cpu_rests_where_nearly_every_layer_reads),
        cmocka_unit_test(a_long_prompt_reads_what_is_missing_once_in_order_and_without_a_pause),
        cmocka_unit_test(a_prompt_that_waits_for_the_drive_takes_little_of_vram),
        cmocka_unit_test(a_prompt_that_reads_nothing_keeps_the_link_busy),
        cmocka_unit_test(wrong_guesses_are_cancelled),
        cmocka_unit_test(what_a_prompt_pushes_out_of_memory_returns_while_the_drive_idles),
        cmocka_unit_test(no_size_of_cache_or_pass_uses_a_slot_too_early_or_too_late),
        DEVICE_TEST(what_a_prompt_pushes_out_of_memory_returns_while_the_drive_idles),
        DEVICE_TEST(no_size_of_cache_or_pass_uses_a_slot_too_early_or_too_late),
        cmocka_unit_test(copies_leave_ram_for_a_layer_whose_experts_are_all_on_storage),
        cmocka_unit_test(even_a_short_record_foresees_the_misses_of_later_tokens),
        STATE_TEST(a_second_start_is_warm),
        STATE_TEST(a_plan_foresees_the_speed_after_a_restart),
        STATE_TEST(long_prompts_leave_the_favourites_that_a_plan_expects),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
