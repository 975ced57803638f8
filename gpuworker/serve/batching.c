#include "gpuworker/serve/batching.h"

#include <math.h>

#include "shared/util.h"

enum {
    LEAST_TOKENS_AN_EXPERT = 8, /* with fewer, a chunk's time goes into reading weights */
    LEAST_BACKGROUND_TURN = 16,
    FOREGROUND_PARTS = 8, /* of time, for each that the background adds */
};

bool batching_is_prompt(const struct job *job) {
    return job->request.step.n_nodes > KERN_PAGE_SLOTS && sequence_is_chain(job->seq);
}

static void invite(struct step_batch *batch, const struct job_list *stepping, uint32_t n_most,
                   bool with_background) {
    for (struct job *job = stepping->first; job && batch->count < n_most; job = job->next) {
        struct sequence *seq = job->seq;
        if (seq->rank.is_background && !with_background) continue;
        batch->n_foreground += !seq->rank.is_background;
        batch->jobs[batch->count] = job;
        batch->parts[batch->count++] = (struct batch_part){
            .seq = seq, .n_nodes = 1, .first_kept = seq->n_pending - job->request.step.n_keep};
    }
    batch->n_nodes = batch->count;
}

static uint32_t n_left_out(const struct batch_part *part) {
    return sequence_n_unevaluated(part->seq) - part->n_nodes;
}

/* Returns how many of the `n_offered` it took. */
static uint32_t offer(struct step_batch *batch, struct batch_part *part, uint64_t n_offered) {
    uint32_t n_taken = (uint32_t)min_u64(n_left_out(part), n_offered);
    part->n_nodes += n_taken;
    batch->n_nodes += n_taken;
    return n_taken;
}

static uint64_t rank(const struct batch_part *part) {
    return (uint64_t)part->seq->rank.is_background << 32 | n_left_out(part);
}

/* Of those that have nodes left out, or NULL. */
static struct batch_part *shortest(struct step_batch *batch) {
    struct batch_part *best = NULL;
    for (struct batch_part *part = batch->parts; part < batch->parts + batch->count; part++)
        if (n_left_out(part) && (!best || rank(part) < rank(best))) best = part;
    return best;
}

void batching_form(struct step_batch *batch, const struct job_list *stepping,
                   struct batching_rules rules) {
    batch->count = batch->n_foreground = 0;
    if (!rules.mixes) invite(batch, stepping, rules.n_nodes, false);
    if (batch->count == 0) invite(batch, stepping, rules.n_nodes, true);

    uint64_t n_for_prompts = rules.n_prompt_nodes;
    uint32_t oldest = 0;
    while (oldest < batch->count && !batching_is_prompt(batch->jobs[oldest])) oldest++;
    if (oldest < batch->count)
        n_for_prompts -= offer(batch, &batch->parts[oldest],
                               min_u64(n_for_prompts / 2, (rules.n_nodes - batch->n_nodes) / 4));

    for (uint32_t i = 0; i < batch->count; i++)
        if (!batching_is_prompt(batch->jobs[i]))
            offer(batch, &batch->parts[i], rules.n_nodes - batch->n_nodes);

    n_for_prompts = min_u64(n_for_prompts, rules.n_nodes - batch->n_nodes);
    for (struct batch_part *part; n_for_prompts > 0 && (part = shortest(batch));)
        n_for_prompts -= offer(batch, part, n_for_prompts);

    for (uint32_t i = 0; i < batch->count; i++)
        if (!n_left_out(&batch->parts[i])) batch->parts[i].step = &batch->jobs[i]->request.step;
}

struct batching_queue batching_survey(const struct job_list *stepping) {
    struct batching_queue queue = {0};
    struct prompt_left foreground = {0}, background = {.must_yield = true};
    for (const struct job *job = stepping->first; job; job = job->next, queue.n_steps++) {
        const struct sequence *seq = job->seq;
        if (!batching_is_prompt(job)) {
            queue.n_other_nodes += sequence_n_unevaluated(seq);
            continue;
        }
        struct prompt_left *prompts = seq->rank.is_background ? &background : &foreground;
        prompts->must_yield |= prompts->n_tokens > 0;
        prompts->n_tokens += sequence_n_unevaluated(seq);
        prompts->position =
            (uint32_t)max_u64(prompts->position, seq->n_committed + seq->n_evaluated);
    }
    queue.prompts = foreground.n_tokens ? foreground : background;
    return queue;
}

/* On resident weights, each token of a prompt delays those who decode. The more is streamed, the
 * more tokens ride for nothing. Any chunk fetches nearly all that a mixture lacks, while each of
 * its tokens computes with a small part, so a few missing experts make cutting a loss. */
uint32_t batching_chunk(const struct pass_load *load, uint32_t n_pass_nodes) {
    double token_gb = load->dense_gb + load->chosen * load->experts_gb;
    double fetched_gb =
        load->streamed_gb + fmax(load->experts_streamed_gb, load->experts_stored_gb);
    double n_nodes = n_pass_nodes * fmax(2 * fetched_gb / token_gb, 1.0 / 8);
    if (load->chosen > 0) n_nodes = fmax(n_nodes, LEAST_TOKENS_AN_EXPERT / load->chosen);
    return (uint32_t)fmin(n_nodes, n_pass_nodes);
}

uint32_t batching_background_turn(const struct pass_load *load, const struct rates *rates,
                                  uint32_t n_foreground, uint32_t n_background) {
    double growth = cost_pass_s(load, rates, n_foreground + n_background) /
                    cost_pass_s(load, rates, n_foreground);
    return (uint32_t)fmax(FOREGROUND_PARTS * (growth - 1), LEAST_BACKGROUND_TURN);
}

double batching_saving(const struct pass_load *load, const struct rates *rates,
                       const struct step_batch *batch) {
    uint32_t n_more = batch->n_nodes / batch->count;
    double own_s = cost_pass_s(load, rates, batch->n_nodes);
    double more_s = cost_pass_s(load, rates, batch->n_nodes + n_more) - own_s;
    return fmax(cost_pass_s(load, rates, n_more) - more_s, 0) / own_s;
}
