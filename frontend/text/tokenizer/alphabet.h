/* How a vocabulary spells text. Neither kind stores a plain space. */
#ifndef NTX_FRONTEND_TEXT_TOKENIZER_ALPHABET_H
#define NTX_FRONTEND_TEXT_TOKENIZER_ALPHABET_H

#include "frontend/text/buffer.h"
#include "frontend/text/span.h"

#define SENTENCEPIECE_SPACE "\xE2\x96\x81" /* U+2581 */

enum alphabet {
    ALPHABET_SENTENCEPIECE, /* the text itself, with U+2581 for a space */
    ALPHABET_BYTE_LEVEL,    /* GPT-2's: one visible character for each byte */
};

/* Both append to `out`. Reading copies a character that is not of the alphabet as it is. */
void alphabet_spell(enum alphabet alphabet, struct span text, struct buffer *out);
void alphabet_read(enum alphabet alphabet, struct span spelling, struct buffer *out);

#endif
