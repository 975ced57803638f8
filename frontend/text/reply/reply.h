/* Splits a model's answer, as it is generated, into reasoning, content and tool calls. How the text
 * is cut into chunks never changes the result. White space beside a tag or a call is dropped;
 * what looked like a call but is malformed, cut off or names no offered tool is text. */
#ifndef NTX_FRONTEND_TEXT_REPLY_REPLY_H
#define NTX_FRONTEND_TEXT_REPLY_REPLY_H

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "frontend/text/grammar/grammar.h"
#include "frontend/text/span.h"
#include "frontend/text/tokenizer/tokenizer.h"
#include "shared/err.h"

enum reply_style {
    REPLY_STYLE_NONE,    /* the template has no tool calls, or none that we can read */
    REPLY_STYLE_LLAMA3,  /* {"name": ..., "parameters": ...}, perhaps after <|python_tag|> */
    REPLY_STYLE_HERMES,  /* <tool_call>{"name": ..., "arguments": ...}</tool_call> */
    REPLY_STYLE_XML,     /* <tool_call><function=NAME><parameter=KEY>...</tool_call> */
    REPLY_STYLE_HARMONY, /* a message to=functions.NAME */
};

/* How a chat template, given as its source, writes tool calls. */
enum reply_style reply_style_of(struct span template_source);

/* CHANNELS for a template in harmony; OPEN if the rendered prompt (its end is enough) stops inside
 * <think>; OPTIONAL if the template knows of reasoning and the prompt has not just closed it;
 * otherwise NONE. */
enum grammar_reasoning reply_reasoning_of(struct span template_source, struct span prompt);

struct reply_options {
    enum reply_style style;
    /* OpenAI's array of {"type": "function", "function": {"name", "parameters"}}, which is only
     * read. With NULL nothing is a call. */
    json_t *tools;
    /* If it is NONE or OPTIONAL, a <think> that begins the answer starts the reasoning. */
    enum grammar_reasoning reasoning;
};

enum reply_kind { REPLY_REASONING, REPLY_CONTENT, REPLY_CALL };

/* Text is never empty, and is valid UTF-8 if the chunks were. A call comes whole, in one delta. */
struct reply_delta {
    enum reply_kind kind;
    struct span text; /* for a call, its arguments: a JSON object */
    const char *name; /* of the function called */
    uint32_t index;   /* of the call, from 0 */
};

struct reply;

/* Holds a reference to the tools. */
struct reply *reply_new(const struct reply_options *options);
void reply_free(struct reply *reply);

/* What a token is to the answer, if it comes next. */
struct reply_piece {
    struct span text; /* its bytes, or the name of a control token such as </think> */
    enum marker marker;
    bool may_stop; /* stop strings apply to it: in harmony, only to content */
};
struct reply_piece reply_piece(const struct reply *reply, const struct tokenizer *tokenizer,
                               int32_t token);

/* Takes text, and then the marker that follows it, or MARKER_NONE. An end token is MARKER_END. */
void reply_push(struct reply *reply, struct span text, enum marker marker);

/* At the end of generation, for whatever reason: releases what was held back. */
void reply_finish(struct reply *reply);

/* After either of those, call this until it returns false. A delta is valid until the next call of
 * any function on `reply`. */
bool reply_next(struct reply *reply, struct reply_delta *delta);

/* The grammar of an answer that is one call of the tool `name`, or of any of the tools if that is
 * NULL. Fails with EINVAL if there is no such tool, if the style is NONE, or as grammar_new. */
struct grammar *reply_call_grammar(const struct reply_options *options, const char *name,
                                   struct err *err);

#endif
