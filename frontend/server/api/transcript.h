/* Builds the messages that chat templates take from an API's parts, blocks or items.
 *
 * A client sends its whole history again with each request, so one item that was refused would end
 * the conversation. What ntx cannot show the model is therefore refused only in the new message of
 * the user. Elsewhere the model is told that it was left out. */
#ifndef NTX_FRONTEND_SERVER_API_TRANSCRIPT_H
#define NTX_FRONTEND_SERVER_API_TRANSCRIPT_H

#include "frontend/server/api/fields.h"

/* Start from {json_array()}. */
struct transcript {
    json_t *messages;

    /* The message that is being built, if `role` is not NULL. */
    const char *role;
    struct buffer text, reasoning;
    json_t *calls, *call_id;
};

/* Ends the message that is being built, and begins one. `role` is a constant. */
void transcript_begin(struct transcript *transcript, const char *role);
void transcript_begin_result(struct transcript *transcript, json_t *call_id);

/* The same, unless the message that is being built has this role. */
void transcript_continue(struct transcript *transcript, const char *role);
void transcript_end(struct transcript *transcript);
void transcript_fini(struct transcript *transcript);

/* These add to the message, on a line of their own. */
void transcript_add_text(struct transcript *transcript, struct span text);
void transcript_add_reasoning(struct transcript *transcript, struct span text);

/* Copies `name`, and takes over `arguments`: a string of JSON. */
void transcript_add_call(struct transcript *transcript, json_t *id, struct span name,
                         json_t *arguments);

/* One part of any API: text, reasoning, or what is left out. The error names no parameter. */
int transcript_add_part(struct transcript *transcript, const json_t *part, bool is_new,
                        struct err *err);

/* NULL, a string, or a list of parts. */
int transcript_add_content(struct transcript *transcript, const json_t *content, bool is_new,
                           struct err *err);

/* A message of the user's or an instruction has its text under another name if it lacks content. */
int transcript_require_content(const json_t *message, struct err *err);

/* Whether a tool's result is a list of parts. Data, too, may be a list of things with a type. */
bool transcript_is_parts(const json_t *result);

/* As content; but a result may be any other JSON too, which is shown as it is. */
int transcript_add_result(struct transcript *transcript, const json_t *result, struct err *err);

/* The index of the user's new message, if it is the last but for instructions and the start of an
 * answer, and does not come with a tool's result; else the list's size. */
size_t transcript_find_new(const json_t *messages);

#endif
