#include "frontend/text/prompt/marks.h"

#include "shared/util.h"

#define ANSWER "4817203965"
#define QUESTION "9362048175"

static bool is_blank(struct span text) {
    size_t at = 0;
    while (at < text.size && (text.data[at] == ' ' || text.data[at] == '\n')) at++;
    return at == text.size;
}

/* `gap` lies between two messages' texts: what closes the one, then what opens the other. In some
 * templates one token does both. */
static struct opener opener_in(const struct tokenizer *tokenizer, struct span gap) {
    struct tokens tokens = {0};
    struct err ignored; /* there are no tokens then */
    tokenizer_encode(tokenizer, gap.data, gap.size, TOKENIZE_PARSE_SPECIAL, &tokens, &ignored);
    size_t first = tokens.count && tokenizer_is_end(tokenizer, tokens.ids[0]);
    while (first < tokens.count && is_blank(tokenizer_spelling(tokenizer, tokens.ids[first])))
        first++;
    if (first == tokens.count) first = 0;

    /* A trailing space would merge with the message's first word. */
    struct opener opener = {0};
    for (size_t i = first; i < tokens.count && opener.count < ARRAY_SIZE(opener.ids); i++) {
        if (is_blank(tokenizer_spelling(tokenizer, tokens.ids[i]))) break;
        opener.ids[opener.count++] = tokens.ids[i];
    }
    tokens_fini(&tokens);
    return opener;
}

struct openers marks_find_openers(const struct template *template,
                                  const struct tokenizer *tokenizer) {
    json_t *request =
        json_pack("{s:[{s:s,s:s},{s:s,s:s},{s:s,s:s}]}", "messages", "role", "user", "content", "?",
                  "role", "assistant", "content", ANSWER, "role", "user", "content", QUESTION);
    struct buffer text = {0};
    struct err ignored; /* there is no text then */
    template_render_text(template, request, &text, &ignored);
    buffer_push(&text, '\0');
    const char *answer = strstr(text.data, ANSWER);
    const char *question = answer ? strstr(answer, QUESTION) : NULL;
    struct openers openers = {0};
    if (question) {
        answer += strlen(ANSWER);
        openers.user = opener_in(tokenizer, (struct span){answer, (size_t)(question - answer)});
        openers.answer = opener_in(tokenizer, span_of(question + strlen(QUESTION)));
    }
    buffer_fini(&text);
    json_decref(request);
    return openers;
}

static bool opens_at(const struct opener *opener, const struct tokens *prompt, size_t at) {
    return opener->count && at + opener->count <= prompt->count &&
           memcmp(prompt->ids + at, opener->ids, opener->count * sizeof *opener->ids) == 0;
}

uint32_t marks_find(const struct openers *openers, const struct tokens *prompt, uint32_t *marks,
                    uint32_t capacity) {
    size_t first = 0;
    while (first < prompt->count && !opens_at(&openers->user, prompt, first)) first++;
    if (first == prompt->count) first = 0;

    uint32_t count = 0; /* they are found from the end, and fill `marks` from its end */
    for (size_t at = sub_or_zero(prompt->count, 1); at > first && count + 1 < capacity; at--)
        if (opens_at(&openers->user, prompt, at) ||
            (count == 0 && opens_at(&openers->answer, prompt, at)))
            marks[capacity - ++count] = (uint32_t)at;
    if (first > 0) marks[capacity - ++count] = (uint32_t)first;
    memmove(marks, marks + capacity - count, count * sizeof *marks);
    return count;
}
