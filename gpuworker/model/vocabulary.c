#include "gpuworker/model/vocabulary.h"

#include <ctype.h>
#include <string.h>

#include "shared/log.h"
#include "shared/util.h"

/* Common words only, which even a list of 32,000 holds whole. Each ends in a space. */
static const char passage[] =
    "The old bridge over the river was built in the year after the war , when the town had only "
    "one school and no train . Today more than ten thousand people cross it every morning on "
    "their way to work . Why does it still stand ? The answer is simple : the weight of each stone "
    "pushes against the next , so that the force moves down into the ground . My father told me "
    "this when I was a child , but I did not believe him until we made a small model at home . "
    "If you want to write a program that finds the largest number in a list , first set the "
    "result to the first value , then compare it with each of the others and return it at the "
    "end . Prices rose again last month , and the government said that it would not change its "
    "policy before the next election . ";

/* Both kinds of tokenizer mark a word that follows a space. Punctuation follows none. */
static bool spells(struct gguf_str text, struct gguf_str word) {
    if (text.size < word.size) return false;
    struct gguf_str mark = {text.data, text.size - word.size};
    if (memcmp(text.data + mark.size, word.data, word.size) != 0) return false;
    if (ispunct((unsigned char)word.data[0])) return mark.size == 0;
    return gguf_str_is(mark, "\u0120") || gguf_str_is(mark, "\u2581");
}

static bool look_up(struct gguf_array texts, struct gguf_str word, uint32_t *id) {
    for (uint32_t next = 0; texts.count; next++) {
        if (!spells(gguf_next_str(&texts), word)) continue;
        *id = next;
        return true;
    }
    return false;
}

uint32_t vocabulary_sample(const struct gguf *metadata, uint32_t n_vocab,
                           int32_t tokens[VOCABULARY_MAX_SAMPLE]) {
    struct err ignored; /* the frontend names what is wrong with a tokenizer */
    struct gguf_array list = {0};
    uint32_t bos = 0, count = 0, n_found = 0;
    gguf_get_array(metadata, "tokenizer.ggml.tokens", GGUF_STRING, &list, &ignored);
    gguf_get_u32(metadata, "tokenizer.ggml.bos_token_id", &bos, &ignored);

    tokens[count++] = (int32_t)(bos % n_vocab);
    for (const char *at = passage; *at && count < VOCABULARY_MAX_SAMPLE; count++) {
        struct gguf_str word = {at, strcspn(at, " ")};
        uint32_t id = count * UINT32_C(0x9e3779b9);
        n_found += look_up(list, word, &id);
        tokens[count] = (int32_t)(id % n_vocab);
        at += word.size + 1;
    }
    log_debug("the vocabulary holds %u of the sample's %u words", n_found, count - 1);
    return count;
}
