#include "shared/model/quant_codes.h"

const int8_t iq4_levels[] = {IQ4_LEVELS};
const int8_t mxfp4_levels[] = {MXFP4_LEVELS};
const uint64_t iq1_grid[] = {IQ1_GRID};
const uint64_t iq2_xxs_grid[] = {IQ2_XXS_GRID};
const uint64_t iq2_xs_grid[] = {IQ2_XS_GRID};
const uint64_t iq2_s_grid[] = {IQ2_S_GRID};
const uint32_t iq3_xxs_grid[] = {IQ3_XXS_GRID};
const uint32_t iq3_s_grid[] = {IQ3_S_GRID};
