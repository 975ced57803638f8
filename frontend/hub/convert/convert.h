/* Converts a repository of safetensors to one GGUF file, a row of weights at a time. */
#ifndef NTX_FRONTEND_HUB_CONVERT_CONVERT_H
#define NTX_FRONTEND_HUB_CONVERT_CONVERT_H

#include "frontend/hub/convert/header.h"
#include "frontend/hub/convert/source.h"
#include "frontend/hub/hub.h"
#include "shared/model/quant.h"

#define CONVERT_TARGET_NAMES "Q8_0, F16, BF16 or F32"

struct convert_target {
    const char *name;
    enum quant_type type; /* of matrices; vectors stay F32 */
    uint32_t file_type;   /* general.file_type */
};

/* By name in any letter case, or NULL if there is none. A NULL name gives the default, Q8_0. */
const struct convert_target *convert_find_target(const char *name);

/* Whether a source has every file that it takes. It fetches them all, so it suits only folders. */
bool convert_is_complete(const struct convert_source *source);

struct convert;

/* Fetches only the small files, and refuses a model that cannot be converted.
 * `source` must outlive the result. */
struct convert *convert_open(const struct convert_source *source,
                             const struct convert_target *target, struct err *err);
void convert_close(struct convert *convert);

/* What convert_write will fetch, what it will write first, and how much in all. */
const struct hub_files *convert_weight_files(const struct convert *convert);
const struct header *convert_header(const struct convert *convert);
uint64_t convert_output_bytes(const struct convert *convert);

int convert_write(struct convert *convert, const char *path, const struct hub_options *options,
                  struct err *err);

#endif
