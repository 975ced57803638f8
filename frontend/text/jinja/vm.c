#include "frontend/text/jinja/vm.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/text/jinja/jinja.h"
#include "shared/util.h"

/* Under AddressSanitizer each allocation is a block of its own, so that overruns are seen. */
#if defined(__SANITIZE_ADDRESS__) || defined(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
enum { BLOCK_BYTES = 0 };
#else
enum { BLOCK_BYTES = 64 << 10 };
#endif

struct vm_block {
    struct vm_block *next;
    uint64_t memory[];
};

int vm_run(struct vm *vm, void (*job)(struct vm *vm, void *context), void *context,
           struct err *err) {
    vm->err = err;
    if (setjmp(vm->way_out)) return -1;
    job(vm, context);
    return 0;
}

void vm_fini(struct vm *vm) {
    while (vm->blocks) {
        struct vm_block *block = vm->blocks;
        vm->blocks = block->next;
        free(block);
    }
}

void vm_abort(struct vm *vm, int code, const char *format, ...) {
    char text[ERR_TEXT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    err_format(vm->err, code, "%s", text);
    if (vm->line && code != ECANCELED) err_prefix(vm->err, "line %d", vm->line);
    longjmp(vm->way_out, 1);
}

static void *add_block(struct vm *vm, size_t size) {
    size_t whole = sizeof(struct vm_block) + size;
    if (whole > JINJA_MAX_MEMORY_BYTES - vm->total_bytes)
        vm_abort(vm, E2BIG, "the template needs more memory than the limit of %s",
                 format_size(JINJA_MAX_MEMORY_BYTES).text);
    struct vm_block *block = calloc(1, whole);
    if (!block) vm_abort(vm, ENOMEM, "out of memory");
    block->next = vm->blocks;
    vm->blocks = block;
    vm->total_bytes += whole;
    return block->memory;
}

void *vm_alloc(struct vm *vm, size_t size) {
    if (size == 0 || size > BLOCK_BYTES / 8) return add_block(vm, size);
    size = round_up(size, sizeof(uint64_t));
    if (size > vm->spare_bytes) {
        vm->spare = add_block(vm, BLOCK_BYTES);
        vm->spare_bytes = BLOCK_BYTES;
    }
    vm->spare += size;
    vm->spare_bytes -= size;
    return vm->spare - size;
}

void *vm_grow(struct vm *vm, void *items, size_t count, size_t *capacity, size_t item_size) {
    if (count < *capacity) return items;
    *capacity = max_u64(2, 2 * count);
    void *larger = vm_alloc(vm, *capacity * item_size);
    return count ? memcpy(larger, items, count * item_size) : larger;
}

void vm_step(struct vm *vm, uint64_t n_steps) {
    vm->n_steps += n_steps;
    if (vm->n_steps > JINJA_MAX_STEPS)
        vm_abort(vm, E2BIG, "the template takes more steps than the limit of %d", JINJA_MAX_STEPS);
}

void vm_enter(struct vm *vm) {
    vm_step(vm, 1);
    if (++vm->depth > JINJA_MAX_DEPTH)
        vm_abort(vm, E2BIG, "the nesting is deeper than the limit of %d", JINJA_MAX_DEPTH);
}

void vm_leave(struct vm *vm) {
    vm->depth--;
}
