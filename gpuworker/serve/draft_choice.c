#include "gpuworker/serve/draft_choice.h"

#include <errno.h>
#include <stdlib.h>

#include "gpuworker/arch/published_drafts.h"
#include "gpuworker/plan/capacity.h"
#include "shared/draft/acceptance.h"
#include "shared/draft/speed.h"
#include "shared/log.h"

/* The acceptance of a pair that has no record. A draft that is taken in vain is soon unloaded and
 * gets a record, and one that is left out gets none, so these are not cautious. */
static const double assumed[] = {
    [WORK_DRAFT_MTP] = 0.7,   /* llama.cpp's users report 0.77 for Qwen's dense 27B */
    [WORK_DRAFT_MODEL] = 0.7, /* SmolLM2's pair has 0.72 to 0.77 */
    [WORK_DRAFT_SELF] = 0.3,  /* with 17 of the 24 layers of SmolLM2-1.7B */
};

/* The least speed-up that is worth a draft's memory. On a CPU the cost of a guess is less certain,
 * since it depends on how much arithmetic the reading of weights hides. */
#define LEAST_GAIN 1.1
#define LEAST_MODEL_GAIN_ON_CPU 1.5

/* A download is worth suggesting if it gains that much even with a poorer pair. */
#define LEAST_DOWNLOAD_GAIN 1.5
#define DOWNLOAD_ACCEPTANCE 0.6

static int plan_with(struct runner *r, enum work_draft draft, const struct draft_file *file,
                     struct err *err) {
    struct acceptance record = file ? acceptance_load(file->pair_id) : (struct acceptance){0};
    r->draft_acceptance = acceptance_estimate(record, assumed[draft]);
    return runner_plan_with(r, draft, file, err);
}

static double tok_s(const struct runner *r, const struct plan *plan, struct pass_load draft,
                    double acceptance) {
    struct draft_pair pair = {plan->load, draft, acceptance, machine_has_gpu(&r->machine)};
    return draft_tok_s(&pair, &r->machine.rates);
}

/* Plans with it, and returns how many times as fast as `plain_s` a token should then come. */
static double try_draft(struct runner *r, enum work_draft draft, const struct draft_file *file,
                        double plain_s) {
    const char *name = draft == WORK_DRAFT_MTP ? "the MTP layer" : file->name;
    struct err err;
    if (plan_with(r, draft, file, &err) < 0 || r->draft_ctx_size == 0) {
        log_debug("there is no room to draft with %s", name);
        return 0;
    }
    const struct program *program = &r->programs[WORK_DRAFT];
    struct pass_load load = cost_resident_load(
        program_weight_bytes(program), program_mark_layers(program, (struct layer_set){0}.has));
    double gain = plain_s * tok_s(r, r->plan, load, r->draft_acceptance);
    log_debug("with %s, of whose guesses %.0f%% should be right, the speed is %.2f times as high",
              name, 100 * r->draft_acceptance, gain);
    return gain;
}

/* The same for a draft whose header is not here, beside the present plan, which has none. It is
 * given as much for activations and for a short context as the target has. */
static double guess_gain(const struct runner *r, const struct published_draft *draft,
                         double plain_s) {
    const struct state_layout *state = &r->programs[WORK_TARGET].state;
    uint64_t size_bytes = draft->size_mb * UINT64_C(1000000);
    struct demand demand = r->demand;
    demand.workspace_bytes = 2 * demand.workspace_bytes + size_bytes;
    demand.kv_bytes +=
        2 * state_page_bytes(state, STATE_PAGED) * CAPACITY_LEAST_TOKENS / KERN_PAGE_SLOTS;
    struct plan *plan = machine_plan(&r->machine, &demand, &(struct err){0});
    bool has_room = plan && plan_is_streamed(plan) == plan_is_streamed(r->plan);
    struct pass_load load = cost_resident_load(size_bytes, draft->n_layers);
    double gain = has_room ? plain_s * tok_s(r, plan, load, DOWNLOAD_ACCEPTANCE) : 0;
    free(plan);
    return gain;
}

static void suggest(const struct runner *r, double plain_s) {
    const struct published_draft *draft = published_draft_for(r->models);
    if (!draft) return;
    double gain = guess_gain(r, draft, plain_s);
    if (gain >= LEAST_DOWNLOAD_GAIN)
        log_note("a draft model should give the same answers about %.1f times as fast: "
                 "`ntx pull %s` fetches one of %u MB",
                 gain, draft->name, draft->size_mb);
}

static int choose(struct runner *r, struct err *err) {
    const struct models *models = r->models;
    if (plan_with(r, WORK_DRAFT_NONE, NULL, err) < 0) return -1;
    double plain_s = cost_pass_s(&r->plan->load, &r->machine.rates, 1);
    if (models->target->mtp.head && r->settings->mtp == SETTINGS_MTP_AUTO &&
        try_draft(r, WORK_DRAFT_MTP, &models->mtp, plain_s) >= LEAST_GAIN)
        return 0;

    const struct draft_file *best = NULL;
    double best_gain = machine_has_gpu(&r->machine) ? LEAST_GAIN : LEAST_MODEL_GAIN_ON_CPU;
    for (uint32_t i = 0; i < models->n_drafts; i++) {
        double gain = try_draft(r, WORK_DRAFT_MODEL, &models->drafts[i], plain_s);
        if (gain > best_gain) best_gain = gain, best = &models->drafts[i];
    }
    if (best) {
        log_note("drafting with %s, for the same answers about %.1f times as fast; "
                 "--draft-model none turns that off",
                 best->name, best_gain);
        return plan_with(r, WORK_DRAFT_MODEL, best, err);
    }
    if (r->draft != WORK_DRAFT_NONE && plan_with(r, WORK_DRAFT_NONE, NULL, err) < 0) return -1;
    if (r->settings->suggests_draft) suggest(r, plain_s);
    return 0;
}

int draft_choose_and_plan(struct runner *r, struct err *err) {
    const struct settings *settings = r->settings;
    const struct models *models = r->models;
    if (settings->draft == WORK_DRAFT_SELF) return plan_with(r, WORK_DRAFT_SELF, NULL, err);
    if (settings->draft == WORK_DRAFT_MODEL && models->n_drafts)
        return plan_with(r, WORK_DRAFT_MODEL, models->drafts, err);
    if (settings->mtp == SETTINGS_MTP_ON && !models->target->mtp.head)
        return err_set(err, ENOTSUP, "this model has no MTP layer; name its companion file");
    if (settings->mtp == SETTINGS_MTP_ON || settings->draft == WORK_DRAFT_MODEL)
        return plan_with(r, WORK_DRAFT_MTP, &models->mtp, err);
    return choose(r, err);
}
