/* Standard output. A failed write is an error: OUTCOME_NO_READER if the pipe was closed. */
#ifndef NTX_FRONTEND_CLI_OUTPUT_H
#define NTX_FRONTEND_CLI_OUTPUT_H

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>

#include "frontend/text/span.h"
#include "frontend/text/tokens.h"
#include "shared/err.h"

/* Call first: turns the signals of a failed write into errors, and keeps our own descriptors from
 * taking the place of a standard one that was closed. */
void output_init(void);

/* After a report made with printf. */
int output_flush(struct err *err);

/* Generated text, written at once. A terminal gets control characters in a visible form. */
int output_text(struct span text, struct err *err);

/* What a model thinks before it answers. That goes to standard error, marked, unless -q is given.
 */
void output_reasoning(struct span text);

/* Ends the text's last line wherever a person reads it, and adds nothing to a file or pipe. */
void output_end_text(void);

/* Copies to standard error the daemons' lines that `fd` has ready. Returns false at its end. */
bool output_relay_notes(int fd);

/* printf for a name from the disk, which must not pass for a line's end or a terminal's command. */
void output_name(const char *name);

/* Prints `value` on one line, and releases it. */
int output_json(json_t *value, struct err *err);

/* Once JSON is out, a failure adds no object of its own. The launcher may be the one to tell of
 * that failure, so it gets a report on `fd` just before. */
bool output_has_json(void);
void output_report_json_to(int fd);

json_t *output_json_text(const char *text); /* bytes that are not UTF-8 become U+FFFD */
json_t *output_json_number(double number);  /* NAN, for "not measured", becomes null */
json_t *output_json_tokens(const struct tokens *tokens);

#endif
