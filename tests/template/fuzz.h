/* The Jinja engine's fuzz target, in libFuzzer's form. docs/templates.md says how to run it. */
#ifndef NTX_TESTS_TEMPLATE_FUZZ_H
#define NTX_TESTS_TEMPLATE_FUZZ_H

#include <stddef.h>
#include <stdint.h>

/* Renders the input as a template, and aborts if the engine breaks a promise. Returns 0. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

extern size_t fuzz_n_rendered; /* the inputs that were valid templates and gave text */

#endif
