/* Dots, subscripts and slices. As in Jinja2, a dot prefers a method to an item and a subscript does
 * the reverse; what neither finds is undefined. The sandbox hides methods that change things. */
#ifndef NTX_FRONTEND_TEXT_JINJA_ACCESS_H
#define NTX_FRONTEND_TEXT_JINJA_ACCESS_H

#include "frontend/text/jinja/value.h"

struct value access_attribute(struct vm *vm, struct value value, struct str name);
struct value access_item(struct vm *vm, struct value value, struct value key);

/* Never an item of a dict. */
struct value access_member(struct vm *vm, struct value value, struct str name);

/* `bounds` are start, stop and step; each may be none or absent. */
struct value access_slice(struct vm *vm, struct value value, const struct value bounds[3]);

/* The `attribute` argument of a filter, such as "function.name" or 0; none or absent for the value
 * itself. If `fallback` is given, it stands in for whatever is undefined. */
struct value access_path(struct vm *vm, struct value value, struct value path,
                         struct value fallback);

#endif
