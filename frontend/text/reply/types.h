/* What a tool's schema says of a parameter's type. Unlike the grammar this refuses no schema: what
 * it does not understand says nothing. */
#ifndef NTX_FRONTEND_TEXT_REPLY_TYPES_H
#define NTX_FRONTEND_TEXT_REPLY_TYPES_H

#include <jansson.h>
#include <stdbool.h>

#include "frontend/text/span.h"

struct parameter {
    unsigned types;  /* of enum value_type, with both kinds of number or neither; 0 if unknown */
    bool is_listed;  /* among the properties */
    bool lists_some; /* the schema has properties at all */
};

struct parameter types_of_parameter(const json_t *parameters, struct span key);

#endif
