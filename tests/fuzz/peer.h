/* A daemon's peer that does whatever a fuzzer's input says. seeds.py writes such scripts.
 *
 * A script is a run of actions, each a byte and then words. It fills a request word by word, so it
 * reaches a new kind or field without being told of it. */
#ifndef NTX_TESTS_FUZZ_PEER_H
#define NTX_TESTS_FUZZ_PEER_H

#include <stdbool.h>

#include "shared/ipc/channel.h"
#include "shared/ipc/ring.h"

struct script {
    const uint8_t *next, *end;
};

enum action {
    ACTION_SEND,     /* a count, and so many of a request's words; the rest are 0 */
    ACTION_WAIT,     /* for every reply */
    ACTION_OWN,      /* the target says what follows */
    ACTION_SCRIBBLE, /* a place in the rings, and a word to put there */
    ACTION_HANG_UP,  /* without waiting, as the script's end does not */
    N_ACTIONS,
};

/* Mostly one byte, which stands for a small number, a multiple of a page, a power of two or a small
 * negative number. Past the end of the script, 0. */
uint32_t script_word(struct script *script);

struct peer_ops {
    size_t request_bytes;
    bool (*vet)(void *request); /* may change it, or hold it back */
    void (*act)(struct channel *channel, struct script *script);
    bool (*is_final)(const void *reply, uint32_t request_kind); /* sees each reply */
    void (*await)(const struct channel *channel);
};

/* Plays the script and closes the channel. It aborts unless each request gets exactly one final
 * reply, for as long as the rings are whole and the daemon has not hung up. */
void peer_play(struct channel *channel, const struct peer_ops *ops, struct script script);

/* For a client's channel: the ring to the server, and after it the one back. */
struct ring_memory *peer_rings(const struct channel *channel);

#endif
