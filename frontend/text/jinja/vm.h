/* The memory, limits and way out of one compilation or rendering. Everything is allocated here and
 * freed at once, so a fault can unwind straight to vm_run, and no function between checks for it.
 */
#ifndef NTX_FRONTEND_TEXT_JINJA_VM_H
#define NTX_FRONTEND_TEXT_JINJA_VM_H

#include <errno.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shared/err.h"

struct vm {
    struct vm_block *blocks;
    char *spare; /* the unused end of a block */
    size_t spare_bytes, total_bytes;
    uint64_t n_steps;
    int depth;
    bool lets_lists_change;
    int line; /* for errors; 0 for none */
    struct err *err;
    jmp_buf way_out;
};

/* `vm` starts as {0}. Returns -1 if `job` ended in a fault. */
int vm_run(struct vm *vm, void (*job)(struct vm *vm, void *context), void *context,
           struct err *err);
void vm_fini(struct vm *vm);

_Noreturn void vm_abort(struct vm *vm, int code, const char *format, ...) ERR_PRINTF(3);
#define vm_fail(vm, ...) vm_abort(vm, EINVAL, __VA_ARGS__)

/* Zeroed. */
void *vm_alloc(struct vm *vm, size_t size) __attribute__((returns_nonnull));

/* `items`, or a larger copy if `count` has reached *capacity. The old ones stay valid. */
void *vm_grow(struct vm *vm, void *items, size_t count, size_t *capacity, size_t item_size);

/* Accounts for work that does not allocate. A step is about one node of the syntax tree. */
void vm_step(struct vm *vm, uint64_t n_steps);

/* Around anything that recurses. Entering is a step too. */
void vm_enter(struct vm *vm);
void vm_leave(struct vm *vm);

#endif
