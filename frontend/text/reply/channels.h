/* The parser for an answer in harmony: messages, each with a header that names its channel and
 * perhaps a recipient. Only markers divide them, so no text can. */
#ifndef NTX_FRONTEND_TEXT_REPLY_CHANNELS_H
#define NTX_FRONTEND_TEXT_REPLY_CHANNELS_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/marker.h"
#include "frontend/text/reply/deltas.h"
#include "frontend/text/span.h"

struct channels;

/* `tools` may be NULL. Both must outlive the result. */
struct channels *channels_new(json_t *tools, struct deltas *out);
void channels_free(struct channels *channels); /* accepts NULL */

void channels_push(struct channels *channels, struct span text);

/* MARKER_END also stands for an end token. */
void channels_mark(struct channels *channels, enum marker marker);

/* At the end of generation. A header that was cut off is dropped. */
void channels_finish(struct channels *channels);

/* Whether the text that comes next is content. */
bool channels_in_content(const struct channels *channels);

#endif
