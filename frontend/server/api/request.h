/* The inside of struct openai_request, for the files of this folder. */
#ifndef NTX_FRONTEND_SERVER_API_REQUEST_H
#define NTX_FRONTEND_SERVER_API_REQUEST_H

#include "frontend/server/api/form.h"
#include "frontend/server/api/params.h"

struct request_prompt {
    struct tokens tokens;
    size_t n_characters; /* of a text completion's prompt: where its text_offset starts */
};

struct openai_request {
    struct openai *openai;
    enum openai_route route;
    struct params params;
    struct form form;
    struct request_prompt *prompts; /* each has params.n choices, which are numbered in a row */
    uint32_t n_prompts;
};

#endif
