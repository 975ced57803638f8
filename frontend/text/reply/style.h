/* How model families write reasoning and tool calls. A style is a table of tags and a syntax of
 * values; the parser (reply.h), the grammar (constraint.h) and our own writer of calls
 * (prompt/writer.h) all follow from it. An answer with calls reads
 *
 *   THINK_OPEN reasoning THINK_CLOSE content CALLS_OPEN call BETWEEN_CALLS call CALLS_CLOSE
 *
 * and a call is CALL_OPEN NAME_PREFIX name ID_OPEN id NAME_CLOSE arguments CALL_CLOSE. In a style
 * with an `arguments_key`, one JSON object holds the name and the arguments in place of that.
 * White space in a tag is as the family's template writes it, and a model may leave it out. */
#ifndef NTX_FRONTEND_TEXT_REPLY_STYLE_H
#define NTX_FRONTEND_TEXT_REPLY_STYLE_H

#include <stdbool.h>

#include "frontend/text/span.h"

enum tag {
    TAG_THINK_OPEN,
    TAG_THINK_CLOSE,
    TAG_OTHER_THINK_OPEN, /* a second pair, since fine-tunes borrow another family's */
    TAG_OTHER_THINK_CLOSE,

    TAG_CALLS_OPEN,
    TAG_BETWEEN_CALLS, /* without it, each call has its own CALLS_OPEN and CALLS_CLOSE */
    TAG_CALLS_CLOSE,
    TAG_CALL_OPEN,
    TAG_OTHER_CALL_OPEN,
    TAG_NAME_PREFIX,
    TAG_ID_OPEN,
    TAG_NAME_CLOSE,
    TAG_OTHER_NAME_CLOSE,
    TAG_CALL_CLOSE,

    /* SYNTAX_TAGS */
    TAG_KEY_OPEN,
    TAG_KEY_CLOSE,
    TAG_STRING_KEY_CLOSE, /* if strings have their own */
    TAG_VALUE_CLOSE,

    /* SYNTAX_GEMMA */
    TAG_QUOTE,

    /* An answer that is a series of messages */
    TAG_MESSAGE_OPEN,
    TAG_CHANNEL,
    TAG_CONSTRAIN,
    TAG_BODY_OPEN,
    TAG_CONTENT_OPEN,
    TAG_MESSAGE_CLOSE,

    N_TAGS,
};

enum argument_syntax {
    SYNTAX_JSON,
    SYNTAX_GEMMA, /* JSON with bare keys, and strings unescaped between two QUOTEs */
    SYNTAX_TAGS,  /* KEY_OPEN key KEY_CLOSE value VALUE_CLOSE; a string is bare, the rest JSON */
};

enum style_framing { FRAMING_NONE, FRAMING_HARMONY, FRAMING_INKLING };

enum call_ids {
    IDS_ANY,
    IDS_NINE_CHARACTERS, /* letters and digits; Mistral's templates refuse any other */
    IDS_NUMBERED,        /* functions.NAME:N, which Kimi's templates show the model */
};

struct style {
    const char *name;
    const char *signs[2];      /* a template's source has both, */
    const char *excluding;     /* and not this */
    const char *tags[N_TAGS];  /* NULL where it has none; read them with style_tag */
    const char *arguments_key; /* or NULL */
    enum argument_syntax syntax;
    enum style_framing framing;
    enum call_ids ids;
    bool is_list;     /* the calls are a JSON list */
    bool pads_values; /* with a line break at each end */
    bool is_generic;  /* the model was not trained on it, so the grammar holds every call */
};

/* For templates that have no style of their own. */
extern const struct style STYLE_GENERIC;

/* Never NULL. */
const struct style *style_of(struct span template_source);

/* "" for a tag that the style lacks. */
const char *style_tag(const struct style *style, enum tag tag);

/* Where a prompt leaves the model. */
enum reply_opening {
    REPLY_OPENS_ANSWER,    /* no reasoning is expected, and a grammar allows none */
    REPLY_OPENS_EITHER,    /* reasoning may come first */
    REPLY_OPENS_REASONING, /* the prompt ends in THINK_OPEN */
    REPLY_CONTINUES,       /* it ends within the content of the model's own message */
};

/* Any but REPLY_CONTINUES. */
enum reply_opening style_opening(const struct style *style, struct span template_source,
                                 struct span prompt);

#endif
