#include "frontend/engine/monitor/report.h"

#include "frontend/engine/monitor/plan.h"
#include "frontend/engine/monitor/verdict.h"
#include "frontend/text/field.h"

static const char *const state_keys[DEVICE_N_STATES] = {
    [DEVICE_COMPUTING] = "computing",
    [DEVICE_WAIT_LINK] = "waiting_for_link",
    [DEVICE_WAIT_STORAGE] = "waiting_for_storage",
    [DEVICE_WAIT_CPU] = "waiting_for_cpu",
};

static json_t *whole_json(double number) {
    return isnan(number) ? json_null() : json_integer((json_int_t)number);
}

static json_t *process_json(const struct process_usage *p) {
    /* clang-format off */
    return json_pack("{s:i,s:o,s:o,s:o,s:o,s:o}",
        "pid", p->now.pid,
        "uid", whole_json(p->now.uid),
        "cpu_cores", field_of_number(p->cpu_cores),
        "busy", field_of_number(p->busy),
        "resident_bytes", whole_json(p->now.resident_bytes),
        "shared_bytes", whole_json(p->now.shared_bytes));
    /* clang-format on */
}

static json_t *worker_json(const struct work_stats *stats) {
    /* clang-format off */
    return json_pack("{s:I,s:I,s:I,s:b,s:I,s:I,s:I,s:I,s:I,s:I,s:I,s:b}",
        "passes", (json_int_t)stats->passes,
        "h2d_bytes", (json_int_t)stats->h2d_bytes,
        "sequences", (json_int_t)stats->n_sequences,
        "loaded", stats->is_loaded != 0,
        "draft_passes", (json_int_t)stats->draft_passes,
        "kv_bytes", (json_int_t)stats->kv_bytes,
        "kv_used_tokens", (json_int_t)stats->kv_used_tokens,
        "kv_idle_tokens", (json_int_t)stats->kv_idle_tokens,
        "checkpoint_bytes", (json_int_t)stats->checkpoint_bytes,
        "cache_ram_bytes", (json_int_t)stats->cache_ram_bytes,
        "restored_tokens", (json_int_t)stats->restored_tokens,
        "saving", stats->is_saving != 0);
    /* clang-format on */
}

json_t *report_json_without_processes(const struct usage *u) {
    const struct work_stats *stats = &u->now->stats;
    json_t *shares = json_object(), *totals = json_object();
    for (enum device_state state = 0; state < DEVICE_N_STATES; state++) {
        json_object_set_new(shares, state_keys[state], json_real(u->in_passes * u->states[state]));
        json_object_set_new(totals, state_keys[state], json_real(usage_total_s(u->now, state)));
    }
    json_object_set_new(shares, "idle", json_real(1 - u->in_passes));
    struct verdict verdict = verdict_on(u);
    /* clang-format off */
    return json_pack("{s:{s:I},s:o,s:o,s:f,s:f,s:o,s:o,s:o,s:f,s:o,s:f,s:o,s:o,s:o,s:s,s:s}",
        "ioserver", "read_bytes", (json_int_t)stats->read_bytes,
        "gpuworker", worker_json(stats),
        "plan", plan_json(&u->now->model),
        "interval_s", u->interval_s,
        "passes_s", u->passes_s,
        "pass_ms", field_of_number(u->pass_ms),
        "pass_tokens", field_of_number(u->pass_tokens),
        "hits", hits_json(u->hits),
        "storage_gb_s", u->storage.gb_s,
        "storage_ceiling_gb_s", field_of_number(u->storage.ceiling_gb_s),
        "h2d_gb_s", u->link.gb_s,
        "h2d_ceiling_gb_s", field_of_number(u->link.ceiling_gb_s),
        "device", shares,
        "device_total_s", totals,
        "bottleneck", verdict.bottleneck,
        "advice", verdict.sentence);
    /* clang-format on */
}

json_t *report_json(const struct usage *u) {
    json_t *report = report_json_without_processes(u), *frontends = json_array();
    json_object_update_new(json_object_get(report, "ioserver"), process_json(&u->ioserver));
    json_object_update_new(json_object_get(report, "gpuworker"), process_json(&u->worker));
    for (size_t i = 0; i < u->now->n_frontends; i++)
        json_array_append_new(frontends, process_json(&u->frontends[i]));
    json_object_set_new(report, "frontends", frontends);
    return report;
}
