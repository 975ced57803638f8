#include "tests/fuzz/peer.h"

#include <unistd.h>

#include "shared/util.h"
#include "tests/fuzz/target.h"

enum { PAGE_BYTES = 4096, MAX_REQUESTS = 1024 };

/* In both protocols a message begins with its kind and id. */
union message {
    struct {
        uint32_t kind, id;
    };
    uint32_t words[CHANNEL_MESSAGE_BYTES / 4];
    uint64_t alignment;
};

struct player {
    struct channel *channel;
    const struct peer_ops *ops;
    struct script script;
    uint32_t n_sent, n_answered;
    struct {
        uint32_t kind;
        bool is_answered;
    } sent[MAX_REQUESTS]; /* by id */
};

static uint32_t script_byte(struct script *script) {
    return script->next < script->end ? *script->next++ : 0;
}

uint32_t script_word(struct script *script) {
    uint32_t byte = script_byte(script), word = 0;
    if (byte < 0xa0) return byte;
    if (byte < 0xc0) return (byte - 0xa0) * PAGE_BYTES;
    if (byte < 0xe0) return UINT32_C(1) << (byte - 0xc0);
    if (byte < 0xf0) return 0xdf - byte;
    for (int shift = 0; shift < 32; shift += 8) word |= script_byte(script) << shift;
    return word;
}

/* They lie in the pages before the arena. */
struct ring_memory *peer_rings(const struct channel *channel) {
    uint8_t *arena = channel_arena(channel);
    return (struct ring_memory *)(arena - round_up(2 * sizeof(struct ring_memory), PAGE_BYTES));
}

/* Each of these returns whether the script goes on. */

static bool send_request(struct player *p) {
    union message model = {.words = {0}};
    size_t n_words = min_u64(script_word(&p->script), p->ops->request_bytes / 4);
    for (size_t i = 0; i < n_words; i++) model.words[i] = script_word(&p->script);
    /* In a script, the id's word says how often the request is repeated. */
    for (uint32_t i = 0; i <= model.id % (CHANNEL_SLOTS + 1); i++) {
        union message request = model;
        struct err err;
        request.id = p->n_sent;
        if (!p->ops->vet(&request)) break;
        if (p->n_sent == MAX_REQUESTS ||
            channel_send(p->channel, &request, p->ops->request_bytes, -1, &err) < 0)
            return false;
        p->sent[p->n_sent++].kind = request.kind;
    }
    return true;
}

static bool await_replies(struct player *p) {
    while (p->n_answered < p->n_sent) {
        union message reply;
        struct err err;
        int fd, count = channel_receive(p->channel, &reply, sizeof reply, &fd, &err);
        if (count < 0) return false;
        if (count == 0) {
            p->ops->await(p->channel);
            continue;
        }
        if (fd >= 0) close(fd);
        REQUIRE(reply.id < p->n_sent && !p->sent[reply.id].is_answered);
        p->sent[reply.id].is_answered = p->ops->is_final(&reply, p->sent[reply.id].kind);
        p->n_answered += p->sent[reply.id].is_answered;
    }
    return true;
}

/* No reply can be believed after this, so it is the last action. */
static bool scribble(struct player *p) {
    struct ring_memory *rings = peer_rings(p->channel);
    struct ring_slot *last = &rings[0].slots[(rings[0].tail - 1) % RING_SLOTS];
    _Atomic uint32_t *places[] = {&rings[0].tail, &rings[0].head, &rings[1].tail,
                                  &rings[1].head, &last->size,    &last->flags};
    _Atomic uint32_t *place = places[script_word(&p->script) % ARRAY_SIZE(places)];
    *place = script_word(&p->script);
    return false;
}

static bool take_action(struct player *p) {
    if (p->script.next == p->script.end) {
        await_replies(p);
        return false;
    }
    switch (script_byte(&p->script) % N_ACTIONS) {
    case ACTION_SEND: return send_request(p);
    case ACTION_WAIT: return await_replies(p);
    case ACTION_OWN: p->ops->act(p->channel, &p->script); return true;
    case ACTION_SCRIBBLE: return scribble(p);
    default: return false;
    }
}

void peer_play(struct channel *channel, const struct peer_ops *ops, struct script script) {
    struct player player = {.channel = channel, .ops = ops, .script = script};
    while (take_action(&player)) continue;
    channel_close(channel);
}
