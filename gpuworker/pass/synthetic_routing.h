/* Made-up choices of experts in place of a model's own, for `ntx bench`. A router with random
 * weights may repeat itself, which would flatter the caches. */
#ifndef NTX_GPUWORKER_PASS_SYNTHETIC_ROUTING_H
#define NTX_GPUWORKER_PASS_SYNTHETIC_ROUTING_H

#include "gpuworker/model/model.h"
#include "shared/ipc/work_proto.h"

struct synthetic_routing;

/* `routing` is not the model's. The caller frees it. */
struct synthetic_routing *synthetic_routing_new(const struct model *model,
                                                enum work_routing routing);

/* Fills [n_tokens][n_choices], never twice alike. Skewed routing has two hot sets, which have no
 * expert in common. */
void synthetic_routing_choose(struct synthetic_routing *s, uint32_t layer, bool is_shifted,
                              uint32_t n_tokens, struct kern_choice *choices);

#endif
