/* The inside of struct openai, for the files of this folder. */
#ifndef NTX_FRONTEND_SERVER_API_SERVICE_H
#define NTX_FRONTEND_SERVER_API_SERVICE_H

#include "frontend/server/api/openai.h"
#include "frontend/text/prompt/template.h"
#include "frontend/text/tokenizer/tokenizer.h"

struct openai {
    /* These never change, so any thread may read them. */
    const struct options *options;
    json_t *name;
    uint32_t ctx_size, n_vocab;
    struct sampler_params sampling; /* the defaults */
    struct tokenizer *tokenizer;
    struct template *template; /* or NULL, for this reason: */
    struct err template_fault;

    /* These belong to the client's thread. */
    struct generator *generator;
    struct openai_totals totals;
};

/* For seeds and ids, which need to differ but not to be secret. */
uint64_t openai_random(void);

#endif
