/* The operation with which a device sees to a layer's missing experts by itself. It comes between
 * route and experts, in a pass of a few tokens.
 *
 * The device holds a table of all experts, and lists of spare slots: those that the caches would
 * give up first. A chosen expert that is only in RAM is copied into a spare slot of VRAM, or left
 * to the CPU. One on storage is first read into a spare slot of RAM, through the ioserver's ring.
 * Experts that a later layer will probably choose are asked for in the background. The device keeps
 * its table up to date, and the host learns from the lists, after the pass, where everything is.
 *
 * Nothing in the operation depends on the choices or on what the caches hold. */
#ifndef NTX_KERNELS_FETCH_H
#define NTX_KERNELS_FETCH_H

#include "kernels/mixture.h"
#include "shared/ipc/io_ring.h"

enum {
    KERN_FETCH_MAX_TOKENS = 16,
    KERN_MAX_NEEDS = KERN_FETCH_MAX_TOKENS * KERN_MAX_CHOICES, /* distinct experts of a layer */
    KERN_MAX_SPARES = 512,                                     /* in one list */
    KERN_MAX_COPIES = 4096,                                    /* in the background of one pass */
    KERN_GUESS_DISTANCE = 2, /* in steps: copying an expert takes longer than computing a layer */
};

enum kern_tier { KERN_VRAM, KERN_RAM, KERN_STORAGE, KERN_N_MEMORIES = KERN_STORAGE };

#define KERN_NO_EXPERT UINT32_MAX
#define KERN_NO_SPARE UINT32_MAX

/* Storage is about so many times slower than PCIe. */
#define KERN_STORAGE_FACTOR 16

/* In device memory. Reads and background copies are each counted from 1 in a pass; 0 is none. */

struct kern_entry {
    uint8_t *slots[KERN_N_MEMORIES]; /* or NULL */
    double heat, rate;               /* what earns it VRAM, and RAM */
    uint32_t read;                   /* that fills its slot in RAM */
    uint16_t copy;                   /* that fills its slot in VRAM */
    uint16_t is_guess;               /* that began as one */
};

struct kern_spare {
    uint8_t *data;               /* NULL in the unused end of a list */
    double cost;                 /* not negative; the cheapest is taken first */
    uint32_t expert;             /* that it holds, as an index of the table; or KERN_NO_EXPERT */
    uint32_t region, first_page; /* in RAM: its place for the ioserver, in IO_RING_ALIGN */
    uint32_t twin; /* the spare slot with that expert's other copy, or KERN_NO_SPARE */
    /* It cannot be taken before this step, or until these two have ended. */
    uint32_t kept_until, guessed_read, copy;
};

struct kern_cache {
    double use_heat, newcomer_factor; /* a newcomer costs (heat + n_uses * use_heat) * factor */
    double use_rate;                  /* in RAM it costs rate + n_uses * use_rate */
    uint32_t most_pending;            /* background copies that may be under way */
    uint32_t n_earlier_reads;         /* in the ring, before this pass */
    uint32_t n_reads, n_copies;
    float owed; /* to the CPU under a fixed fraction, in experts */
    /* For a GPU's other blocks: a count of steps, with one of the latest step's moves. */
    uint32_t planned, arrived;
    uint32_t n_landed; /* background copies; the copy stream writes it after each */
};

struct kern_move {
    uint8_t *to; /* NULL if the device computes in RAM */
    const uint8_t *from;
    uint32_t read;              /* to wait for first */
    uint32_t copy, patience_ns; /* if that lands within this time, there is nothing to do */
};

/* What one step has decided. */
struct kern_fetch_plan {
    struct kern_expert experts[KERN_MAX_EXPERTS]; /* the chosen ones; the CPU's are left out */
    struct kern_choice guesses[KERN_MAX_NEEDS];   /* room for routing to leave them in */
    uint64_t deadline_ns;                         /* for all its reads, by the device's clock */
    uint32_t n_moves;
    struct kern_move moves[KERN_MAX_NEEDS];
};

/* In host memory that the device can reach. */

/* The host may change any word at any time. Times are for 1 GB of experts. */
struct kern_terms {
    uint32_t is_cpu_ready; /* only in a pass whose routing leaves it x and the choices */
    uint32_t n_started;    /* background copies */
    float cpu_fraction;    /* of the misses in RAM, or negative to follow the times */
    float link_s, device_s;
    float cpu_read_s, cpu_use_s; /* the second is for each token */
    float cpu_lead_s;            /* for a job of any size */
};

/* What the host is told of one step. It starts as zeros. */
struct kern_report {
    uint32_t has_job;     /* for the CPU: the needs are good, and so is what routing copied */
    uint32_t is_job_done; /* the CPU's answer, for which mix waits */
    uint32_t is_complete; /* set by the next step: the device is done with this one */
    uint32_t n_needs, n_moved;
    uint32_t n_guessed, n_guessed_right; /* transfers started here, and those used here */
    uint64_t link_wait_ns, read_wait_ns, cpu_wait_ns;
};

struct kern_need {
    const uint8_t *for_cpu; /* its slot in RAM, if the CPU is to compute it; else NULL */
    uint16_t expert, n_uses;
    uint32_t origin; /* the fastest tier that had it before the pass */
};

/* A background copy, as one word that is never 0: from an expert's slot in RAM, to a spare slot
 * that is counted from the start of all lists. */
enum { KERN_COPY_EXPERT_BITS = 20, KERN_MAX_ALL_SPARES = (1 << (32 - KERN_COPY_EXPERT_BITS)) - 1 };

/* The operation */

struct kern_stored_matrix {
    uint64_t offset, stride; /* of the first expert's matrix in its source, and to the next */
    uint64_t read_at;        /* in a slot */
    uint32_t source, size_bytes;
};

/* A slot holds the aligned reads of an expert's matrices, alike in both memories. */
struct kern_layer {
    uint32_t first_expert; /* in the table */
    uint32_t first_spare[KERN_N_MEMORIES], n_spares[KERN_N_MEMORIES];
    uint32_t slot_bytes;
    struct kern_stored_matrix stacks[KERN_EXPERT_MATRICES];
};

KERN_INLINE struct kern_expert kern_expert_in(const struct kern_layer *layer, uint32_t expert,
                                              const uint8_t *slot) {
    struct kern_expert found;
    for (int i = 0; i < KERN_EXPERT_MATRICES; i++) {
        const struct kern_stored_matrix *stack = &layer->stacks[i];
        uint64_t lead = (stack->offset + expert * stack->stride) % IO_RING_ALIGN;
        found.matrices[i] = slot ? slot + stack->read_at + lead : NULL;
    }
    return found;
}

/* Leaves in plan->experts where the device finds each chosen expert, once all of it is there.
 *
 * Each list in use must have as many slots as the layer can need. Without a list for VRAM, the
 * device computes in RAM. Without one for RAM, there must be no expert on storage. If the ring has
 * failed, nothing waits for it, and slots hold arbitrary bytes. So it is too once `has_given_up` is
 * set, as it is if the step's reads take more than KERN_PATIENCE_NS in all. */
struct kern_fetch {
    uint32_t step; /* in the pass, from 0 */
    uint32_t n_tokens, n_experts, n_choices;
    const struct kern_choice *choices;
    const struct kern_choice *guesses; /* for `later`, KERN_GUESS_DISTANCE steps on; or NULL */
    struct kern_layer layer, later;

    struct kern_entry *entries;
    struct kern_spare *spares;
    struct kern_cache *cache;
    struct kern_fetch_plan *plan;

    const struct kern_terms *terms;
    struct kern_report *report; /* the earlier steps' lie before it */
    struct kern_need *needs;
    uint32_t *copies; /* [KERN_MAX_COPIES], which start as zeros */
    struct io_ring *ring;
    uint32_t *has_given_up; /* as kern_mix's */
};

#endif
