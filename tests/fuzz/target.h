/* What a fuzz target gives libFuzzer, or replay.c in a build without it. */
#ifndef NTX_TESTS_FUZZ_TARGET_H
#define NTX_TESTS_FUZZ_TARGET_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "shared/err.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition)                                                                         \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: false: %s\n", __FILE__, __LINE__, #condition), abort()))

#endif
