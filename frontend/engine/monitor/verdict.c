#include "frontend/engine/monitor/verdict.h"

#include <stdarg.h>
#include <stdio.h>

#define MOSTLY 0.5
#define NEARLY_FULL 0.8

/* From about so many tokens on, a pass spends its time on arithmetic and not on reading weights. */
enum { LARGE_PASS_TOKENS = 32 };

#define MORE_TOKENS "more tokens a pass (--draft-model, parallel requests)"

struct verdict_finding {
    const char *bottleneck, *subject, *cure;
};

const char *verdict_device(const struct work_model *model) {
    return work_is_on_gpu(model) ? "GPU" : "CPU";
}

/* Waits that together outweigh computing make the longest of them the bottleneck. */
static enum device_state limiting_state(const struct usage *u) {
    if (u->states[DEVICE_COMPUTING] >= MOSTLY) return DEVICE_COMPUTING;
    enum device_state longest = DEVICE_WAIT_LINK;
    for (enum device_state state = longest; state < DEVICE_N_STATES; state++)
        if (u->states[state] > u->states[longest]) longest = state;
    return longest;
}

/* How many of a pass's tokens use each weight. */
static double tokens_a_weight(const struct usage *u) {
    const struct work_model *model = &u->now->model;
    return model->n_experts ? u->pass_tokens * model->n_choices / model->n_experts : u->pass_tokens;
}

static struct verdict_finding find_for_computing(const struct usage *u) {
    const char *cure = u->now->model.n_experts ? "a smaller quantization or parallel requests"
                                               : "a smaller quantization or " MORE_TOKENS;
    if (!work_is_on_gpu(&u->now->model))
        cure = "a GPU, more cores or a smaller model";
    else if (tokens_a_weight(u) >= LARGE_PASS_TOKENS)
        cure = "only a faster GPU or a smaller model";
    return (struct verdict_finding){"compute", "computing", cure};
}

/* A path that is waited for and yet often has no work is not too slow: its work comes late. */
static const char *cure_for(const struct path_usage *path, const char *if_too_slow) {
    if (path->gb_s > 0 && path->gb_s < MOSTLY * path->ceiling_gb_s)
        return "since it is often idle, less other work on the CPU or larger budgets";
    return if_too_slow;
}

/* A mixture waits for the experts that it misses. More tokens a pass miss more of them, and a path
 * must rest until a router has chosen, so neither is a matter for advice. */
static struct verdict_finding find_for_mixture(const struct usage *u, enum device_state state) {
    switch (state) {
    case DEVICE_WAIT_STORAGE:
        return (struct verdict_finding){
            "storage", "storage", "more --ram or --vram, a smaller quantization or a faster drive"};
    case DEVICE_WAIT_LINK:
        return (struct verdict_finding){"link", "the link",
                                        "more --vram or a smaller quantization"};
    case DEVICE_WAIT_CPU:
        return (struct verdict_finding){"cpu", "the CPU's share",
                                        "more --vram, more cores or faster RAM"};
    default: return find_for_computing(u);
    }
}

static struct verdict_finding find(const struct usage *u, enum device_state state) {
    if (u->now->model.n_experts) return find_for_mixture(u, state);
    switch (state) {
    case DEVICE_WAIT_STORAGE:
        return (struct verdict_finding){
            "storage", "storage",
            cure_for(&u->storage, "more --ram or --vram, a faster drive or " MORE_TOKENS)};
    case DEVICE_WAIT_LINK:
        return (struct verdict_finding){
            "link", "the link",
            cure_for(&u->link, "more --vram, a smaller quantization or " MORE_TOKENS)};
    case DEVICE_WAIT_CPU:
        if (u->link.gb_s >= NEARLY_FULL * u->link.ceiling_gb_s)
            return (struct verdict_finding){"cpu", "the CPU's share beside a full link",
                                            "more --vram, faster RAM or " MORE_TOKENS};
        return (struct verdict_finding){"cpu", "the CPU's share",
                                        "a lower --cpu-share, more --threads or more --vram"};
    default: return find_for_computing(u);
    }
}

static const struct process_usage *busiest_frontend(const struct usage *u) {
    const struct process_usage *busiest = NULL;
    for (const struct process_usage *f = u->frontends; f < u->frontends + u->now->n_frontends; f++)
        if (f->busy > (busiest ? busiest->busy : MOSTLY)) busiest = f;
    return busiest;
}

__attribute__((format(printf, 2, 3))) static struct verdict say(const char *bottleneck,
                                                                const char *format, ...) {
    struct verdict verdict = {.bottleneck = bottleneck};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(verdict.sentence, sizeof verdict.sentence, format, arguments);
    va_end(arguments);
    return verdict;
}

static struct verdict verdict_on_loading(const struct usage *u) {
    if (u->ioserver.busy <= MOSTLY)
        return say("loading", "The worker is placing weights or reserving memory for them.");
    return say("loading",
               "Weights are being placed at the pace of storage, %.2f GB/s, and a faster drive "
               "would help.",
               u->storage.gb_s);
}

struct verdict verdict_on(const struct usage *u) {
    if (u->in_passes == 0 && u->worker.busy > MOSTLY) return verdict_on_loading(u);
    if (u->in_passes == 0 && u->now->stats.passes == 0)
        return say("idle", "Nothing has run yet, so there is no bottleneck.");

    const char *device = verdict_device(&u->now->model);
    enum device_state state = limiting_state(u);
    struct verdict_finding found = find(u, state);
    double percent = 100 * u->states[state], idle_percent = 100 * (1 - u->in_passes);
    if (u->in_passes == 0)
        return say("idle",
                   "Nothing is running; so far the bottleneck was %s, at %.0f%% of a pass, and %s "
                   "would help.",
                   found.subject, percent, found.cure);
    if (u->in_passes >= MOSTLY)
        return say(found.bottleneck,
                   "The bottleneck is %s: the %s %s for %.0f%% of a pass, and %s would help.",
                   found.subject, device, state == DEVICE_COMPUTING ? "works" : "waits for it",
                   percent, found.cure);

    const struct process_usage *frontend = busiest_frontend(u);
    if (frontend)
        return say("frontend",
                   "The bottleneck is the frontend with pid %d: the %s is idle for %.0f%% of the "
                   "time, and simpler sampling or a second frontend would help.",
                   frontend->now.pid, device, idle_percent);
    return say(found.bottleneck,
               "The %s is idle for %.0f%% of the time, so more requests would help; within a pass "
               "the bottleneck is %s, at %.0f%%.",
               device, idle_percent, found.subject, percent);
}
