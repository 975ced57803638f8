/* What lies behind a struct ntx, and how each call on it begins and ends. */
#ifndef NTX_FRONTEND_LIBNTX_HANDLE_H
#define NTX_FRONTEND_LIBNTX_HANDLE_H

#include <stdatomic.h>
#include <stdbool.h>

#include "frontend/engine/model.h"
#include "frontend/libntx/keeper.h"
#include "frontend/libntx/ntx.h"

struct ntx {
    atomic_bool is_cancelled;
    int wake_fd; /* an eventfd, for a cancel that comes during a wait */
    struct err failure;

    struct keeper keeper;
    struct client *client;
    struct model *model;              /* with it, the handle is connected */
    int32_t speculation, draft_nodes; /* of struct ntx_params, as the generator has them */
    bool is_generating;

    /* Lent to the caller. */
    struct tokens tokens;
    struct buffer spelling, answer;
    struct ntx_result result;
};

/* The library's own codes in a struct err. Any that errno has is NTX_ERROR_FAILED. */
enum { HANDLE_CODES = 2000 };
#define HANDLE_CODE(status) (HANDLE_CODES + (status))
#define handle_refuse(err, ...) err_set(err, HANDLE_CODE(NTX_ERROR_INVALID), __VA_ARGS__)

/* For the failure of a module that was given the caller's input, and uses EINVAL and E2BIG. */
int handle_blame_input(struct err *err);

/* Fails with NTX_ERROR_CANCELLED. */
int handle_cancelled(struct err *err);

int handle_check_connected(const struct ntx *ntx, struct err *err);
int handle_check_tokens(const struct ntx *ntx, const int32_t *tokens, size_t n_tokens,
                        struct err *err);

/* The buffer's bytes, with a NUL after them. */
static inline const char *handle_lend(struct buffer *buffer) {
    *buffer_reserve(buffer, 1) = '\0';
    return buffer->data;
}

/* Forgets any cancel from before this call. */
void handle_arm(struct ntx *ntx);

/* Turns 0, or -1 with ntx->failure, into an enum ntx_status. */
int handle_finish(struct ntx *ntx, int status);

#endif
