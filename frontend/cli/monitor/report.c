#include "frontend/cli/monitor/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "frontend/cli/monitor/plan.h"
#include "frontend/engine/monitor/verdict.h"
#include "shared/util.h"

enum { BAR_CELLS = 20, LABEL_COLUMNS = 11, LINE_COLUMNS = 80 };

static const char *const state_words[DEVICE_N_STATES] = {
    [DEVICE_COMPUTING] = "computing",
    [DEVICE_WAIT_LINK] = "waiting for the link",
    [DEVICE_WAIT_STORAGE] = "waiting for storage",
    [DEVICE_WAIT_CPU] = "waiting for the CPU's share",
};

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
        printf("%s, %.1f s in all\n", state_words[state], total_s);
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
