#include "frontend/text/reply/replay.h"

#include <pthread.h>
#include <stdlib.h>

#include "frontend/text/field.h"
#include "frontend/text/grammar/arena.h"
#include "frontend/text/json.h"
#include "frontend/text/reply/parser.h"
#include "shared/util.h"

/* A template's way of writing an answer is looked for within this many times the model's, and this
 * many bytes more. */
enum { WINDOW_FACTOR = 3, WINDOW_BYTES = 1024 };

struct kept {
    uint64_t prompt_hash;
    size_t prompt_bytes;
    const struct style *style;
    enum reply_opening opening;
    uint64_t last_use;
    struct buffer answer;
    struct tokens tokens;
};

struct replay {
    pthread_mutex_t lock;
    struct kept *answers; /* by the size of their prompts; of equals, the latest first */
    size_t count, size_bytes;
    uint64_t clock;
};

/* What an answer says, whatever its spelling. */
struct meaning {
    struct buffer texts[REPLY_CONTENT + 1];
    json_t *calls;
    size_t end; /* of its last call, in the marked text */
};

/* One call of replay_encode. */
struct encoding {
    const struct replay_prompt *prompt;
    struct markup markup;
    size_t done; /* of the prompt's text */
    struct buffer *text;
    struct tokens *tokens;
};

/* FNV-1a. A collision costs nothing, since meanings are compared too. */
static uint64_t hash_more(uint64_t hash, struct span text) {
    for (size_t i = 0; i < text.size; i++) hash = (hash ^ (uint8_t)text.data[i]) * 0x100000001b3;
    return hash;
}

/* Keeping */

struct replay *replay_new(void) {
    struct replay *replay = xcalloc(1, sizeof *replay);
    pthread_mutex_init(&replay->lock, NULL);
    return replay;
}

static size_t size_of(const struct kept *kept) {
    return kept->answer.size + kept->tokens.count * sizeof *kept->tokens.ids;
}

static void kept_fill(struct kept *kept, struct span answer, const struct tokens *tokens) {
    kept->answer = (struct buffer){0};
    kept->tokens = (struct tokens){0};
    buffer_append(&kept->answer, answer);
    for (size_t i = 0; i < tokens->count; i++) tokens_push(&kept->tokens, tokens->ids[i]);
}

static void kept_fini(struct kept *kept) {
    buffer_fini(&kept->answer);
    tokens_fini(&kept->tokens);
}

static void forget(struct replay *replay, size_t index) {
    struct kept *kept = &replay->answers[index];
    replay->size_bytes -= size_of(kept);
    kept_fini(kept);
    memmove(kept, kept + 1, (--replay->count - index) * sizeof *kept);
}

void replay_free(struct replay *replay) {
    if (!replay) return;
    while (replay->count) forget(replay, replay->count - 1);
    pthread_mutex_destroy(&replay->lock);
    free(replay->answers);
    free(replay);
}

static void forget_oldest(struct replay *replay) {
    size_t oldest = 0;
    for (size_t i = 1; i < replay->count; i++)
        if (replay->answers[i].last_use < replay->answers[oldest].last_use) oldest = i;
    forget(replay, oldest);
}

void replay_keep(const struct reply_start *start, struct span answer, const struct tokens *tokens) {
    struct replay *replay = start->replay;
    if (!replay) return;
    struct kept kept = {start->prompt_hash, start->prompt_bytes, start->style,
                        .opening = start->opening};
    kept_fill(&kept, answer, tokens);

    pthread_mutex_lock(&replay->lock);
    kept.last_use = ++replay->clock;
    size_t at = 0;
    while (at < replay->count && replay->answers[at].prompt_bytes < kept.prompt_bytes) at++;
    replay->answers = xrealloc(replay->answers, replay->count + 1, sizeof kept);
    memmove(replay->answers + at + 1, replay->answers + at, (replay->count++ - at) * sizeof kept);
    replay->answers[at] = kept;
    replay->size_bytes += size_of(&kept);
    while (replay->count > REPLAY_MAX_ANSWERS || replay->size_bytes > REPLAY_MAX_BYTES)
        forget_oldest(replay);
    pthread_mutex_unlock(&replay->lock);
}

/* Comparing */

/* Numbers are doubles, since clients write 1.0 back as 1. An argument at its default is left out,
 * since they fill those in. NULL if it cannot be read. */
static json_t *read_arguments(const struct parser_event *call) {
    json_t *arguments = json_read(call->text, JSON_READ_REALS, NULL), *property;
    const char *key;
    json_object_foreach(field_get(field_get(call->function, "parameters"), "properties"), key,
                        property) {
        const json_t *given = json_object_get(arguments, key);
        const json_t *usual = json_object_get(property, "default");
        if (json_is_number(given) && json_is_number(usual)
                ? json_number_value(given) == json_number_value(usual)
                : json_equal(given, usual))
            json_object_del(arguments, key);
    }
    return arguments;
}

/* Reads up to the end of `n_calls` calls. If another follows at once, it is taken too, so that the
 * answers differ. */
static struct meaning read_meaning(const struct markup *markup, enum reply_opening opening,
                                   struct span answer, size_t n_calls) {
    struct meaning meaning = {.calls = json_array()};
    struct reply_parser parser;
    parser_init(&parser, markup, opening, false);
    struct cursor cursor = {.text = answer, .is_final = true};
    for (struct parser_event event; parser_next(&parser, cursor, &event);) {
        bool is_past = json_array_size(meaning.calls) == n_calls;
        if (event.kind == REPLY_CALL_BROKEN || (is_past && event.kind == REPLY_CALL))
            json_array_append_new(meaning.calls, json_null());
        if (is_past) break;
        if (event.kind <= REPLY_CONTENT) markup_unmark(event.text, &meaning.texts[event.kind]);
        if (event.kind == REPLY_CALL_END)
            json_array_append_new(meaning.calls,
                                  json_pack("[O o?]", json_object_get(event.function, "name"),
                                            read_arguments(&event)));
    }
    meaning.end = parser.state.calls_end;
    parser_fini(&parser);
    return meaning;
}

static bool means_the_same(const struct meaning *a, const struct meaning *b) {
    for (size_t i = 0; i < ARRAY_SIZE(a->texts); i++)
        if (!span_equals(space_trim(buffer_span(&a->texts[i])),
                         space_trim(buffer_span(&b->texts[i]))))
            return false;
    return json_array_size(a->calls) > 0 && json_equal(a->calls, b->calls);
}

static void meaning_fini(struct meaning *meaning) {
    for (size_t i = 0; i < ARRAY_SIZE(meaning->texts); i++) buffer_fini(&meaning->texts[i]);
    json_decref(meaning->calls);
}

/* How many bytes the template takes to write the kept answer after its prompt, or 0 if it writes
 * something else there. */
static size_t match(const struct encoding *encoding, const struct kept *kept) {
    const struct replay_prompt *prompt = encoding->prompt;
    size_t start = kept->prompt_bytes, size = 0;
    size_t end =
        min_u64(prompt->text.size, start + WINDOW_FACTOR * kept->answer.size + WINDOW_BYTES);
    struct buffer written = {0};
    markup_mark(&encoding->markup, span_slice(prompt->text, start, end), prompt->foreign + start,
                &written);
    struct meaning said =
        read_meaning(&encoding->markup, kept->opening, buffer_span(&kept->answer), SIZE_MAX);
    struct meaning shown = read_meaning(&encoding->markup, kept->opening, buffer_span(&written),
                                        json_array_size(said.calls));
    for (size_t i = means_the_same(&said, &shown) ? shown.end : 0; i-- > 0;)
        size += (uint8_t)written.data[i] != GRAMMAR_MARKER;
    if (size > 0 && is_space(kept->answer.data[kept->answer.size - 1]))
        while (start + size < end && is_space(prompt->text.data[start + size])) size++;
    meaning_fini(&shown);
    meaning_fini(&said);
    buffer_fini(&written);
    return size;
}

/* Encoding */

/* Only the first part may begin with BOS. */
static int encode_until(struct encoding *encoding, size_t end, struct err *err) {
    const struct replay_prompt *prompt = encoding->prompt;
    struct span part = span_slice(prompt->text, encoding->done, end);
    struct tokens own = {0};
    int status =
        tokenizer_encode_chat(prompt->tokenizer, part, prompt->foreign + encoding->done, &own, err);
    size_t first = encoding->done > 0 && tokenizer_adds_bos(prompt->tokenizer);
    for (size_t i = first; i < own.count; i++) tokens_push(encoding->tokens, own.ids[i]);
    tokens_fini(&own);
    buffer_append(encoding->text, part);
    encoding->done = end;
    return status;
}

static int put_answer(struct encoding *encoding, const struct kept *kept, size_t n_replaced,
                      struct err *err) {
    if (encode_until(encoding, kept->prompt_bytes, err) < 0) return -1;
    markup_unmark(buffer_span(&kept->answer), encoding->text);
    for (size_t i = 0; i < kept->tokens.count; i++)
        tokens_push(encoding->tokens, kept->tokens.ids[i]);
    encoding->done += n_replaced;
    return 0;
}

static void hash_until(struct reply_start *start, struct span text, size_t end) {
    start->prompt_hash = hash_more(start->prompt_hash, span_slice(text, start->prompt_bytes, end));
    start->prompt_bytes = end;
}

/* Lists copies of the answers to any beginning of the text, so that the slow work needs no lock. */
static void find_answers(struct reply_start *start, struct span text, struct buffer *found) {
    struct replay *replay = start->replay;
    pthread_mutex_lock(&replay->lock);
    for (size_t i = 0; i < replay->count && replay->answers[i].prompt_bytes < text.size; i++) {
        struct kept *kept = &replay->answers[i], copy = *kept;
        hash_until(start, text, kept->prompt_bytes);
        if (kept->prompt_hash != start->prompt_hash || kept->style != start->style) continue;
        kept->last_use = ++replay->clock;
        kept_fill(&copy, buffer_span(&kept->answer), &kept->tokens);
        LIST_PUSH(found, copy);
    }
    pthread_mutex_unlock(&replay->lock);
}

int replay_encode(struct reply_start *start, const struct replay_prompt *prompt,
                  struct buffer *text, struct tokens *tokens, struct err *err) {
    struct encoding encoding = {.prompt = prompt, .text = text, .tokens = tokens};
    struct buffer found = {0};
    start->prompt_hash = hash_more(0xcbf29ce484222325 + prompt->salt.size, prompt->salt);
    start->prompt_bytes = 0;
    find_answers(start, prompt->text, &found);
    hash_until(start, prompt->text, prompt->text.size);

    int status = 0;
    markup_init(&encoding.markup, start->style, prompt->tokenizer, prompt->tools, NULL);
    for (size_t i = 0; i < LIST_COUNT(&found, struct kept); i++) {
        struct kept *kept = &LIST_ITEMS(&found, struct kept)[i];
        bool is_open = status == 0 && kept->prompt_bytes >= encoding.done;
        size_t n_replaced = is_open ? match(&encoding, kept) : 0;
        if (n_replaced) status = put_answer(&encoding, kept, n_replaced, err);
        kept_fini(kept);
    }
    markup_fini(&encoding.markup);
    buffer_fini(&found);
    return status < 0 ? -1 : encode_until(&encoding, prompt->text.size, err);
}
