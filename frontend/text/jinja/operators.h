/* Python's arithmetic and comparisons. Integers have 64 bits, and going past them is an error. */
#ifndef NTX_FRONTEND_TEXT_JINJA_OPERATORS_H
#define NTX_FRONTEND_TEXT_JINJA_OPERATORS_H

#include "frontend/text/jinja/value.h"

enum operation {
    OPERATION_ADD,
    OPERATION_SUBTRACT,
    OPERATION_MULTIPLY,
    OPERATION_DIVIDE,
    OPERATION_FLOOR_DIVIDE,
    OPERATION_MODULO,
    OPERATION_POWER,
    OPERATION_CONCAT,
    OPERATION_EQUAL,
    OPERATION_UNEQUAL,
    OPERATION_LESS,
    OPERATION_AT_MOST,
    OPERATION_GREATER,
    OPERATION_AT_LEAST,
    OPERATION_IN,
    OPERATION_NOT_IN,
};

const char *operation_symbol(enum operation operation);
struct value operation_apply(struct vm *vm, enum operation operation, struct value a,
                             struct value b);

#endif
