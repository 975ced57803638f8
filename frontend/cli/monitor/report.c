#include "frontend/cli/monitor/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "frontend/cli/monitor/plan.h"
#include "frontend/cli/monitor/verdict.h"
#include "frontend/cli/output.h"
#include "shared/util.h"

enum { BAR_CELLS = 20, LABEL_COLUMNS = 11, LINE_COLUMNS = 80 };

static const struct {
    const char *key, *words;
} states[DEVICE_N_STATES] = {
    [DEVICE_COMPUTING] = {"computing", "computing"},
    [DEVICE_WAIT_LINK] = {"waiting_for_link", "waiting for the link"},
    [DEVICE_WAIT_STORAGE] = {"waiting_for_storage", "waiting for storage"},
    [DEVICE_WAIT_CPU] = {"waiting_for_cpu", "waiting for the CPU's share"},
};

/* For people */

/* Both give "?" for what is not known. */
static struct size_text whole(double number) {
    struct size_text result = {"?"};
    if (!isnan(number)) snprintf(result.text, sizeof result.text, "%.0f", number);
    return result;
}

static struct size_text size(double bytes) {
    return isnan(bytes) ? whole(NAN) : format_size((uint64_t)bytes);
}

static void print_process(const char *label, const struct process_usage *p) {
    printf("%-*spid %-7d uid %-5s %4s%% CPU %4s%% busy  %s", LABEL_COLUMNS, label, p->now.pid,
           whole(p->now.uid).text, whole(100 * p->cpu_cores).text, whole(100 * p->busy).text,
           size(p->now.resident_bytes).text);
    if (p->now.shared_bytes > 0) printf(", %s shared", size(p->now.shared_bytes).text);
    putchar('\n');
}

static void print_bar(const char *label, double share) {
    printf("%-*s[", LABEL_COLUMNS, label);
    for (int i = 0; i < BAR_CELLS; i++) putchar(i + 0.5 < share * BAR_CELLS ? '#' : ' ');
    printf("] %3.0f%% ", 100 * share);
}

static void print_path(const char *label, const struct path_usage *path, uint64_t total_bytes) {
    bool is_known = path->ceiling_gb_s > 0;
    print_bar(label, is_known ? path->gb_s / path->ceiling_gb_s : 0);
    if (is_known) printf("%.2f of %.2f GB/s, ", path->gb_s, path->ceiling_gb_s);
    printf("%s in all\n", format_size(total_bytes).text);
}

static void print_device(const struct usage *u) {
    for (enum device_state state = 0; state < DEVICE_N_STATES; state++) {
        double total_s = usage_total_s(u->now, state);
        if (state == DEVICE_WAIT_CPU && total_s == 0) continue;
        print_bar(state == 0 ? verdict_device(&u->now->model) : "",
                  u->in_passes * u->states[state]);
        printf("%s, %.1f s in all\n", states[state].words, total_s);
    }
    print_bar("", 1 - u->in_passes);
    puts("idle");
}

static void print_wrapped(const char *text) {
    while (strlen(text) >= LINE_COLUMNS) {
        const char *end = memrchr(text, ' ', LINE_COLUMNS);
        printf("%.*s\n", (int)(end - text), text);
        text = end + 1;
    }
    puts(text);
}

void report_print(const struct usage *u) {
    const struct work_stats *stats = &u->now->stats;
    plan_print(&u->now->model);
    printf("cache      %" PRIu64 " tokens in use and %" PRIu64 " idle in %s, and %s spilled\n",
           stats->kv_used_tokens, stats->kv_idle_tokens, format_size(stats->kv_bytes).text,
           format_size(stats->cache_ram_bytes).text);
    printf("work       %s, %u sequences, %" PRIu64 " passes",
           stats->is_loaded ? "loaded" : "not loaded", stats->n_sequences, stats->passes);
    if (stats->passes) printf(", lately of %.1f ms and %.1f tokens", u->pass_ms, u->pass_tokens);
    if (hits_are_known(u->hits)) printf("\nhits       %s", hits_format(u->hits).text);
    puts("\n");
    print_process("ioserver", &u->ioserver);
    print_process("gpuworker", &u->worker);
    for (size_t i = 0; i < u->now->n_frontends; i++) print_process("frontend", &u->frontends[i]);
    putchar('\n');
    print_path("storage", &u->storage, stats->read_bytes);
    print_path("link", &u->link, stats->h2d_bytes);
    print_device(u);
    putchar('\n');
    print_wrapped(verdict_on(u).sentence);
}

/* JSON */

static json_t *whole_json(double number) {
    return isnan(number) ? json_null() : json_integer((json_int_t)number);
}

/* Takes over `more`. */
static json_t *process_json(const struct process_usage *p, json_t *more) {
    /* clang-format off */
    json_t *object = json_pack("{s:i,s:o,s:o,s:o,s:o,s:o}",
        "pid", p->now.pid,
        "uid", whole_json(p->now.uid),
        "cpu_cores", output_json_number(p->cpu_cores),
        "busy", output_json_number(p->busy),
        "resident_bytes", whole_json(p->now.resident_bytes),
        "shared_bytes", whole_json(p->now.shared_bytes));
    /* clang-format on */
    json_object_update(object, more);
    json_decref(more);
    return object;
}

static json_t *worker_json(const struct work_stats *stats) {
    /* clang-format off */
    return json_pack("{s:I,s:I,s:I,s:b,s:I,s:I,s:I,s:I,s:I,s:I}",
        "passes", (json_int_t)stats->passes,
        "h2d_bytes", (json_int_t)stats->h2d_bytes,
        "sequences", (json_int_t)stats->n_sequences,
        "loaded", stats->is_loaded != 0,
        "draft_passes", (json_int_t)stats->draft_passes,
        "kv_bytes", (json_int_t)stats->kv_bytes,
        "kv_used_tokens", (json_int_t)stats->kv_used_tokens,
        "kv_idle_tokens", (json_int_t)stats->kv_idle_tokens,
        "checkpoint_bytes", (json_int_t)stats->checkpoint_bytes,
        "cache_ram_bytes", (json_int_t)stats->cache_ram_bytes);
    /* clang-format on */
}

json_t *report_json(const struct usage *u) {
    const struct work_stats *stats = &u->now->stats;
    json_t *frontends = json_array(), *shares = json_object(), *totals = json_object();
    for (size_t i = 0; i < u->now->n_frontends; i++)
        json_array_append_new(frontends, process_json(&u->frontends[i], json_object()));
    for (enum device_state state = 0; state < DEVICE_N_STATES; state++) {
        json_object_set_new(shares, states[state].key, json_real(u->in_passes * u->states[state]));
        json_object_set_new(totals, states[state].key, json_real(usage_total_s(u->now, state)));
    }
    json_object_set_new(shares, "idle", json_real(1 - u->in_passes));
    struct verdict verdict = verdict_on(u);
    /* clang-format off */
    return json_pack("{s:o,s:o,s:o,s:o,s:f,s:f,s:o,s:o,s:o,s:f,s:o,s:f,s:o,s:o,s:o,s:s,s:s}",
        "ioserver", process_json(&u->ioserver,
                                 json_pack("{s:I}", "read_bytes", (json_int_t)stats->read_bytes)),
        "gpuworker", process_json(&u->worker, worker_json(stats)),
        "frontends", frontends,
        "plan", plan_json(&u->now->model),
        "interval_s", u->interval_s,
        "passes_s", u->passes_s,
        "pass_ms", output_json_number(u->pass_ms),
        "pass_tokens", output_json_number(u->pass_tokens),
        "hits", hits_json(u->hits),
        "storage_gb_s", u->storage.gb_s,
        "storage_ceiling_gb_s", output_json_number(u->storage.ceiling_gb_s),
        "h2d_gb_s", u->link.gb_s,
        "h2d_ceiling_gb_s", output_json_number(u->link.ceiling_gb_s),
        "device", shares,
        "device_total_s", totals,
        "bottleneck", verdict.bottleneck,
        "advice", verdict.sentence);
    /* clang-format on */
}
