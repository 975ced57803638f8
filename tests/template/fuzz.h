/* The Jinja engine's fuzz target, in libFuzzer's form. To run it:
 *
 *     clang -g -O1 -fsanitize=fuzzer,address,undefined -D_GNU_SOURCE -I. -o build/fuzz \
 *         tests/template/fuzz.c $(find frontend/text/jinja -name '*.c') \
 *         frontend/text/{buffer,utf8}.c shared/{err,log,util}.c -ljansson -lm
 *     mkdir -p build/corpus && split -l 1 tests/template/cases.txt build/corpus/
 *     build/fuzz -max_len=400 build/corpus
 */
#ifndef NTX_TESTS_TEMPLATE_FUZZ_H
#define NTX_TESTS_TEMPLATE_FUZZ_H

#include <stddef.h>
#include <stdint.h>

/* Renders the input as a template, and aborts if the engine breaks a promise. Returns 0. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

extern size_t fuzz_n_rendered; /* the inputs that were valid templates and gave text */

#endif
