/* The decisions of fetch.h's operation, in the C that CUDA shares, so that both back ends run the
 * same code. A group of lanes runs it in step: a warp, or one thread. All lanes hold the same
 * `struct fetching`. They share out the loops over experts and slots, and lane 0 makes the changes.
 *
 * The file that includes this first defines:
 *     LANES, N_LANES, lane_index()   a function's qualifiers, and the group
 *     lanes_meet()                   a barrier, after which they see each other's writes
 *     lanes_least(v), lanes_total(v) over all lanes
 *     count_up(word)                 adds 1 to a word that the lanes share, and returns what it was
 *     peek(word), post(word, v)      acquire and release, towards the host and the copy stream
 *     post_alone(word, v)            a store that orders nothing
 *     clock_ns(), idle()             the second is called between two looks of a wait */
#ifndef NTX_KERNELS_FETCH_PLAN_H
#define NTX_KERNELS_FETCH_PLAN_H

#include <string.h>

#include "kernels/fetch.h"

#define FOR_LANES(i, count) for (uint32_t i = lane_index(); (i) < (count); (i) += N_LANES)

/* Misses are taken in this order. */
enum urgency { BEING_COPIED, ONLY_IN_RAM, BEING_READ, AT_HAND };

struct chosen {
    struct kern_entry entry;
    uint16_t expert, is_for_cpu;
    uint32_t origin;
};

/* What the lanes share. */
struct fetch_room {
    union {
        struct kern_terms terms;
        uint32_t term_words[sizeof(struct kern_terms) / sizeof(uint32_t)];
    };
    uint32_t n_needs, n_misses, n_guessed_right;
    uint32_t n_uses[KERN_MAX_EXPERTS];
    struct chosen needs[KERN_MAX_NEEDS];
    uint64_t keys[KERN_MAX_NEEDS];   /* of the misses; the lowest byte is a place in `needs` */
    uint8_t misses[KERN_MAX_NEEDS];  /* those places, by rising keys */
    uint16_t absent[KERN_MAX_NEEDS]; /* for each guess, its expert if that would miss */
};

struct fetching {
    const struct kern_fetch *op;
    struct fetch_room *room;
    struct kern_cache cache; /* a copy */
    float expert_gb;
};

LANES enum kern_tier near_tier(const struct kern_fetch *op) {
    return op->layer.n_spares[KERN_VRAM] ? KERN_VRAM : KERN_RAM;
}

/* It has the order of numbers that are not negative. */
LANES uint32_t leading_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint32_t)(bits >> 32);
}

/* The ring */

LANES bool has_ended(const struct io_ring *ring, uint32_t number) {
    return (int32_t)(peek(&ring->ended[number % IO_RING_PLACES]) - number) >= 0 ||
           peek(&ring->has_failed);
}

LANES void await_read(const struct kern_fetch *op, uint32_t number) {
    while (!has_ended(op->ring, number) && !peek(op->has_given_up)) {
        if (clock_ns() > op->plan->deadline_ns) post_alone(op->has_given_up, true);
        idle();
    }
}

/* Whether that read of this pass can be posted. Once one cannot, no later one can. */
LANES bool await_place(const struct kern_fetch *op, uint32_t read, uint32_t number) {
    if (read <= IO_RING_PLACES) return true;
    await_read(op, number - IO_RING_PLACES);
    return !peek(op->has_given_up);
}

LANES void write_request(struct io_ring_request *request, const struct kern_layer *layer,
                         uint32_t expert, const struct kern_spare *slot, uint32_t rank) {
    request->region = slot->region;
    request->rank = rank;
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++) {
        const struct kern_stored_matrix *stack = &layer->stacks[i];
        uint64_t offset = stack->offset + expert * stack->stride;
        uint32_t lead = offset % IO_RING_ALIGN;
        struct io_ring_extent extent = {
            offset - lead, (uint64_t)slot->first_page * IO_RING_ALIGN + stack->read_at,
            stack->source,
            (lead + stack->size_bytes + IO_RING_ALIGN - 1) / IO_RING_ALIGN * IO_RING_ALIGN};
        request->extents[i] = extent;
    }
}

/* Spare slots */

LANES bool is_chosen(const struct fetching *f, uint32_t expert) {
    uint32_t index = expert - f->op->layer.first_expert;
    return index < f->op->n_experts && f->room->n_uses[index];
}

LANES bool is_free(const struct fetching *f, struct kern_spare *spare) {
    struct kern_spare s = *spare;
    if (!s.data || s.kept_until > f->op->step || s.copy > f->cache.n_landed ||
        is_chosen(f, s.expert))
        return false;
    if (!s.guessed_read) return true;
    if (!has_ended(f->op->ring, f->cache.n_earlier_reads + s.guessed_read)) return false;
    spare->guessed_read = 0;
    return true;
}

/* What is taken for the background may stay out of reach, so it leaves enough for any layer. */
LANES uint32_t cheapest_spare(const struct fetching *f, const struct kern_layer *layer,
                              enum kern_tier tier, bool is_for_background) {
    const struct kern_fetch *op = f->op;
    uint32_t first = layer->first_spare[tier], least = UINT32_MAX, n_free = 0;
    FOR_LANES (i, layer->n_spares[tier]) {
        if (!is_free(f, &op->spares[first + i])) continue;
        uint32_t key = leading_bits(op->spares[first + i].cost) / KERN_MAX_SPARES;
        if (key * KERN_MAX_SPARES + i < least) least = key * KERN_MAX_SPARES + i;
        n_free++;
    }
    n_free = lanes_total(n_free);
    if (is_for_background && n_free <= op->n_tokens * op->n_choices && n_free <= op->n_experts)
        return KERN_NO_SPARE;
    return first + lanes_least(least) % KERN_MAX_SPARES;
}

LANES void vacate(const struct fetching *f, struct kern_spare *spare, enum kern_tier tier) {
    if (spare->expert == KERN_NO_EXPERT) return;
    struct kern_entry *entry = &f->op->entries[spare->expert];
    if (spare->twin != KERN_NO_SPARE) { /* which is now the only copy */
        struct kern_spare *twin = &f->op->spares[spare->twin];
        twin->cost = tier == KERN_RAM ? KERN_STORAGE_FACTOR * twin->cost : entry->rate;
        twin->twin = spare->twin = KERN_NO_SPARE;
    }
    entry->slots[tier] = NULL;
    entry->is_guess = false;
    if (tier == KERN_VRAM) entry->copy = 0;
    if (tier == KERN_RAM) entry->read = 0;
    spare->expert = KERN_NO_EXPERT;
}

LANES void assign(const struct fetching *f, struct kern_spare *spare, enum kern_tier tier,
                  uint32_t expert, double cost, bool is_guess) {
    const struct kern_fetch *op = f->op;
    vacate(f, spare, tier);
    spare->expert = expert;
    spare->cost = cost;
    spare->kept_until = is_guess ? op->step + KERN_GUESS_DISTANCE : 0;
    op->entries[expert].slots[tier] = spare->data;
    op->entries[expert].is_guess = is_guess;
}

LANES double newcomer_cost(const struct fetching *f, double heat, uint32_t n_uses) {
    return (heat + n_uses * f->cache.use_heat) * f->cache.newcomer_factor;
}

/* Transfers. Each returns whether there was a slot for it. */

LANES bool ask_for_read(struct fetching *f, const struct kern_layer *layer, uint32_t expert,
                        uint32_t rank) {
    const struct kern_fetch *op = f->op;
    bool is_guess = rank > 0;
    uint32_t found = cheapest_spare(f, layer, KERN_RAM, is_guess);
    if (found == KERN_NO_SPARE) return false;
    uint32_t read = ++f->cache.n_reads, number = f->cache.n_earlier_reads + read;
    lanes_meet();
    if (lane_index() == 0) {
        struct kern_spare *spare = &op->spares[found];
        struct kern_entry *entry = &op->entries[layer->first_expert + expert];
        double n_uses = is_guess ? 0 : f->room->n_uses[expert];
        assign(f, spare, KERN_RAM, layer->first_expert + expert,
               entry->rate + n_uses * f->cache.use_rate, is_guess);
        entry->read = read;
        bool has_place = await_place(op, read, number);
        spare->guessed_read = is_guess && has_place ? read : 0;
        if (has_place) {
            write_request(&op->ring->requests[number % IO_RING_PLACES], layer, expert, spare, rank);
            post(&op->ring->n_posted, number);
        }
    }
    lanes_meet();
    return true;
}

LANES bool loses_nothing(const struct kern_fetch *op, uint32_t spare) {
    uint32_t expert = op->spares[spare].expert;
    return expert == KERN_NO_EXPERT || op->entries[expert].slots[KERN_RAM];
}

/* The host starts it whenever it next runs, so both slots are kept until it has landed. RAM's list
 * must therefore be able to do without one, too. A guess may displace a hotter expert, unless that
 * would then have to be read again. */
LANES bool ask_for_copy(struct fetching *f, const struct kern_layer *layer, uint32_t expert,
                        double cost, bool is_guess) {
    const struct kern_fetch *op = f->op;
    if (f->cache.n_copies == KERN_MAX_COPIES ||
        (layer->n_spares[KERN_RAM] && cheapest_spare(f, layer, KERN_RAM, true) == KERN_NO_SPARE))
        return false;
    uint32_t found = cheapest_spare(f, layer, KERN_VRAM, true);
    if (found == KERN_NO_SPARE) return false;
    if (op->spares[found].cost >= cost && !(is_guess && loses_nothing(op, found))) return false;
    uint32_t copy = ++f->cache.n_copies;
    expert += layer->first_expert;
    lanes_meet();
    FOR_LANES (i, layer->n_spares[KERN_RAM]) {
        struct kern_spare *source = &op->spares[layer->first_spare[KERN_RAM] + i];
        if (source->expert == expert) source->copy = copy;
    }
    if (lane_index() == 0) {
        post_alone(&op->copies[copy - 1], (found + 1) << KERN_COPY_EXPERT_BITS | expert);
        assign(f, &op->spares[found], KERN_VRAM, expert, cost, is_guess);
        op->spares[found].copy = op->entries[expert].copy = copy;
    }
    lanes_meet();
    return true;
}

/* The layer's needs */

LANES enum urgency urgency_of(const struct fetching *f, const struct kern_entry *entry) {
    if (entry->slots[KERN_VRAM]) return entry->copy > f->cache.n_landed ? BEING_COPIED : AT_HAND;
    if (!entry->slots[KERN_RAM] || entry->read) return BEING_READ;
    return near_tier(f->op) == KERN_RAM ? AT_HAND : ONLY_IN_RAM;
}

/* Copies go in their order, and reads in the file's. The CPU takes its share from the end of those
 * in RAM, so there the most used come first, and of those the hottest. */
LANES uint64_t miss_key(const struct fetching *f, const struct chosen *need, enum urgency urgency) {
    uint64_t rank = urgency == BEING_COPIED ? need->entry.copy : 0;
    if (urgency == ONLY_IN_RAM)
        rank = (uint64_t)(KERN_FETCH_MAX_TOKENS - f->room->n_uses[need->expert]) << 32 |
               ~leading_bits(need->entry.heat);
    return (uint64_t)urgency << 62 | rank << 24 | (uint64_t)need->expert << 8;
}

LANES void list_needs(const struct fetching *f) {
    const struct kern_fetch *op = f->op;
    struct fetch_room *room = f->room;
    FOR_LANES (i, op->n_tokens * op->n_choices) {
        uint32_t expert = op->choices[i].expert, guess = op->guesses ? op->guesses[i].expert : 0;
        struct kern_entry entry = op->entries[op->layer.first_expert + expert];
        bool is_absent =
            op->guesses && !op->entries[op->later.first_expert + guess].slots[near_tier(op)];
        room->absent[i] = is_absent ? guess : KERN_MAX_EXPERTS;
        if (count_up(&room->n_uses[expert])) continue;
        uint32_t origin = entry.slots[KERN_RAM] ? KERN_RAM : KERN_STORAGE;
        if (entry.slots[KERN_VRAM] && !entry.copy) origin = KERN_VRAM;
        struct chosen need = {entry, (uint16_t)expert, false, entry.read ? KERN_STORAGE : origin};
        room->needs[count_up(&room->n_needs)] = need;
        if (!entry.is_guess) continue;
        count_up(&room->n_guessed_right);
        op->entries[op->layer.first_expert + expert].is_guess = false;
    }
    lanes_meet();
    FOR_LANES (i, room->n_needs) {
        enum urgency urgency = urgency_of(f, &room->needs[i].entry);
        if (urgency != AT_HAND)
            room->keys[count_up(&room->n_misses)] = miss_key(f, &room->needs[i], urgency) | i;
    }
    lanes_meet();
    FOR_LANES (i, room->n_misses) {
        uint32_t n_before = 0;
        for (uint32_t other = 0; other < room->n_misses; other++)
            n_before += room->keys[other] < room->keys[i];
        room->misses[n_before] = (uint8_t)room->keys[i];
    }
    lanes_meet();
}

LANES struct chosen *nth_miss(const struct fetching *f, uint32_t place) {
    return &f->room->needs[f->room->misses[place]];
}

LANES uint32_t count_misses(const struct fetching *f, enum urgency most) {
    uint32_t count = 0;
    while (count < f->room->n_misses && urgency_of(f, &nth_miss(f, count)->entry) <= most) count++;
    return count;
}

/* The CPU's share */

/* How many experts the link carries until the first `count` misses are there. One copy is about
 * half done, and the kernel's own moves share the link with those in the background. */
LANES float link_load(const struct fetching *f, uint32_t count, uint32_t n_being_copied) {
    uint32_t n_awaited = count < n_being_copied ? count : n_being_copied, n_own = count - n_awaited;
    float n_pending = fmaxf((float)(f->cache.n_copies - f->cache.n_landed) - 0.5f, 0);
    float awaited = 0;
    if (n_awaited)
        awaited = (float)(nth_miss(f, n_awaited - 1)->entry.copy - f->cache.n_landed) - 0.5f;
    return (float)n_own + fmaxf(awaited, fminf((float)n_own, n_pending));
}

/* How many of the first `count` misses the device takes, so that the layer ends soonest. It
 * computes when all its experts are there, and the CPU works meanwhile. While the drive reads, the
 * link has time to spare. */
LANES uint32_t count_for_device(struct fetching *f, uint32_t count) {
    const struct kern_terms *terms = &f->room->terms;
    if (count == 0 || !terms->is_cpu_ready) return count;
    if (terms->cpu_fraction >= 0) {
        f->cache.owed += terms->cpu_fraction * (float)count;
        uint32_t n_for_cpu = (uint32_t)fminf(f->cache.owed, (float)count);
        f->cache.owed -= (float)n_for_cpu;
        return count - n_for_cpu;
    }
    if (count < f->room->n_misses) return count;

    uint32_t n_being_copied = count_misses(f, BEING_COPIED), best = count;
    float best_s = INFINITY, cpu_s = 0;
    for (uint32_t n = count;; n--) {
        float device_s = link_load(f, n, n_being_copied) * terms->link_s +
                         (float)(f->room->n_needs - (count - n)) * terms->device_s;
        float end_s = fmaxf(f->expert_gb * device_s, n < count ? terms->cpu_lead_s + cpu_s : 0);
        if (end_s < best_s) best_s = end_s, best = n;
        if (n == 0) return best;
        float n_uses = (float)f->room->n_uses[nth_miss(f, n - 1)->expert];
        cpu_s += f->expert_gb * (terms->cpu_read_s + n_uses * terms->cpu_use_s);
    }
}

LANES void report_needs(const struct fetching *f, bool has_job) {
    const struct kern_fetch *op = f->op;
    FOR_LANES (i, f->room->n_needs) {
        const struct chosen *need = &f->room->needs[i];
        struct kern_need told = {need->is_for_cpu ? need->entry.slots[KERN_RAM] : NULL,
                                 need->expert, (uint16_t)f->room->n_uses[need->expert],
                                 need->origin};
        op->needs[i] = told;
    }
    lanes_meet();
    if (lane_index() != 0) return;
    op->report->n_needs = f->room->n_needs;
    if (has_job) post(&op->report->has_job, 1);
}

/* The device's share */

LANES void review_vram(const struct fetching *f) {
    const struct kern_layer *layer = &f->op->layer;
    FOR_LANES (i, layer->n_spares[KERN_VRAM]) {
        struct kern_spare *spare = &f->op->spares[layer->first_spare[KERN_VRAM] + i];
        if (is_chosen(f, spare->expert))
            spare->cost +=
                newcomer_cost(f, 0, f->room->n_uses[spare->expert - layer->first_expert]);
    }
}

/* The chosen experts are worth more to RAM. The reads that were guessed for this step are needed
 * now, or give up their slots. */
LANES void review_ram(const struct fetching *f) {
    const struct kern_fetch *op = f->op;
    FOR_LANES (i, op->layer.n_spares[KERN_RAM]) {
        struct kern_spare *spare = &op->spares[op->layer.first_spare[KERN_RAM] + i];
        if (is_chosen(f, spare->expert))
            spare->cost +=
                f->room->n_uses[spare->expert - op->layer.first_expert] * f->cache.use_rate;
        if (!spare->guessed_read || spare->expert == KERN_NO_EXPERT) continue;
        uint32_t number = f->cache.n_earlier_reads + spare->guessed_read;
        if (is_chosen(f, spare->expert)) {
            post_alone(&op->ring->needed[number % IO_RING_PLACES], number);
            spare->guessed_read = 0;
        } else if (spare->kept_until == op->step) {
            post_alone(&op->ring->dropped[number % IO_RING_PLACES], number);
            vacate(f, spare, KERN_RAM);
            spare->cost = 0;
        }
    }
    lanes_meet();
}

/* A background copy that the host has started is worth waiting for, but not for long: the kernel
 * can write the same bytes itself. */
LANES void plan_move(struct fetching *f, struct chosen *need, struct kern_move *move) {
    const struct kern_fetch *op = f->op;
    uint32_t expert = op->layer.first_expert + need->expert, found = KERN_NO_SPARE;
    struct kern_entry *entry = &op->entries[expert];
    if (!need->entry.slots[KERN_RAM]) ask_for_read(f, &op->layer, need->expert, 0);
    if (!need->entry.slots[KERN_VRAM] && near_tier(op) == KERN_VRAM)
        found = cheapest_spare(f, &op->layer, KERN_VRAM, false);
    lanes_meet();
    if (lane_index() == 0) {
        if (found != KERN_NO_SPARE)
            assign(f, &op->spares[found], KERN_VRAM, expert,
                   newcomer_cost(f, entry->heat, f->room->n_uses[need->expert]), false);
        uint32_t copy = entry->copy <= f->room->terms.n_started ? entry->copy : 0;
        float n_ahead = copy ? (float)(copy - f->cache.n_landed) : 0;
        float patience_s = fminf(2 * n_ahead * f->expert_gb * f->room->terms.link_s, 0.1f);
        struct kern_move planned = {entry->slots[KERN_VRAM], entry->slots[KERN_RAM], entry->read,
                                    copy, (uint32_t)(1e9f * patience_s)};
        *move = planned;
        need->entry = *entry;
    }
    lanes_meet();
}

/* In the background */

LANES uint32_t count_pending(const struct fetching *f) {
    return f->cache.n_copies - f->cache.n_landed;
}

/* Each token's likeliest go first. The last quarter is so often wrong that it is not copied: the
 * link cannot take a copy back, whereas a drive's guesses wait their turn. Returns how many
 * transfers that starts. */
LANES uint32_t follow_guesses(struct fetching *f) {
    const struct kern_fetch *op = f->op;
    uint32_t count = 0, n_likely = op->n_choices - op->n_choices / 4;
    for (uint32_t choice = 0; op->guesses && choice < op->n_choices; choice++)
        for (uint32_t token = 0; token < op->n_tokens; token++) {
            bool may_copy = choice < n_likely && count_pending(f) < f->cache.most_pending;
            if (!may_copy && !op->ring) return count;
            uint32_t expert = f->room->absent[token * op->n_choices + choice];
            if (expert == KERN_MAX_EXPERTS) continue;
            struct kern_entry entry = op->entries[op->later.first_expert + expert];
            if (entry.slots[near_tier(op)] || entry.read) continue;
            if (!entry.slots[KERN_RAM])
                count += ask_for_read(f, &op->later, expert, 1 + choice);
            else if (may_copy)
                count += ask_for_copy(f, &op->later, expert, newcomer_cost(f, entry.heat, 0), true);
        }
    return count;
}

/* If the CPU took every miss, the cache would never learn. So an idle link brings it the hottest.
 */
LANES void promote(struct fetching *f, const struct chosen *need) {
    if (count_pending(f) || !f->cache.most_pending || f->cache.use_heat == 0) return;
    double cost = newcomer_cost(f, need->entry.heat, f->room->n_uses[need->expert]);
    ask_for_copy(f, &f->op->layer, need->expert, cost, false);
}

/* The operation, in the order of its parts */

/* By any one thread. */
LANES void fetch_close_last_report(const struct kern_fetch *op) {
    if (op->step) post(&op->report[-1].is_complete, 1);
}

/* Neither that nor this reads what routing writes. */
LANES void fetch_prepare(const struct kern_fetch *op, struct fetch_room *room) {
    if (lane_index() == 0) room->n_needs = room->n_misses = room->n_guessed_right = 0;
    FOR_LANES (i, sizeof room->terms / sizeof(uint32_t))
        room->term_words[i] = peek((const uint32_t *)op->terms + i);
    FOR_LANES (i, op->n_experts) room->n_uses[i] = 0;
    lanes_meet();
}

/* Fills in the plan, and returns the first miss that is left to the CPU, or NULL. */
LANES const struct chosen *fetch_decide(struct fetching *f) {
    const struct kern_fetch *op = f->op;
    struct fetch_room *room = f->room;
    bool may_read = op->layer.n_spares[KERN_RAM] > 0;
    if (may_read && lane_index() == 0) op->plan->deadline_ns = clock_ns() + KERN_PATIENCE_NS;
    f->expert_gb = 1e-9f * (float)op->layer.slot_bytes;
    list_needs(f);

    uint32_t n_in_ram = count_misses(f, ONLY_IN_RAM), n_for_device = count_for_device(f, n_in_ram);
    FOR_LANES (i, n_in_ram) nth_miss(f, i)->is_for_cpu = i >= n_for_device;
    lanes_meet();
    report_needs(f, n_for_device < n_in_ram);

    review_vram(f);
    review_ram(f);
    uint32_t n_moves = 0;
    for (uint32_t i = 0; i < room->n_misses; i++)
        if (!nth_miss(f, i)->is_for_cpu) plan_move(f, nth_miss(f, i), &op->plan->moves[n_moves++]);
    if (lane_index() == 0) op->plan->n_moves = n_moves;
    FOR_LANES (i, room->n_needs) {
        const struct chosen *need = &room->needs[i];
        const uint8_t *slot = need->is_for_cpu ? NULL : need->entry.slots[near_tier(op)];
        op->plan->experts[need->expert] = kern_expert_in(&op->layer, need->expert, slot);
    }
    return n_for_device < n_in_ram ? nth_miss(f, n_for_device) : NULL;
}

/* The moves may be under way meanwhile. */
LANES void fetch_look_ahead(struct fetching *f, const struct chosen *first_for_cpu) {
    const struct kern_fetch *op = f->op;
    uint32_t n_guessed = follow_guesses(f);
    if (first_for_cpu) promote(f, first_for_cpu);
    if (lane_index() != 0) return;
    op->cache->n_reads = f->cache.n_reads;
    op->cache->n_copies = f->cache.n_copies;
    op->cache->owed = f->cache.owed;
    op->report->n_guessed = n_guessed;
    op->report->n_guessed_right = f->room->n_guessed_right;
}

/* By one thread, before a move. Returns whether its bytes have yet to be copied. */
LANES bool fetch_await(const struct kern_fetch *op, struct kern_move move, uint64_t *read_wait_ns) {
    uint64_t start_ns = clock_ns();
    if (move.read) {
        await_read(op, op->cache->n_earlier_reads + move.read);
        *read_wait_ns += clock_ns() - start_ns;
    }
    while (move.copy && clock_ns() - start_ns < move.patience_ns) {
        if (peek(&op->cache->n_landed) >= move.copy) return false;
        idle();
    }
    return move.to != NULL;
}

#endif
