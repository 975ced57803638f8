/* Lets test_quant.py call the block decoders and the conversions of halves.
 *
 *     quant_filter types     a line for each known type: number, name, weights, bytes, supported
 *     quant_filter NUMBER    blocks of that type in, floats out
 *     quant_filter halves    floats in, halves out */
#include <stdio.h>
#include <string.h>

#include "shared/model/half.h"
#include "shared/model/quant.h"
#include "shared/util.h"

static void list_types(void) {
    for (uint32_t type = 0; type < 2 * QUANT_TYPE_END; type++) {
        const struct quant_info *info = quant_info(type);
        if (info)
            printf("%u %s %u %u %d\n", type, info->name, info->block_weights, info->block_bytes,
                   info->decode_block != NULL);
    }
}

static void write_halves(void) {
    for (float value; fread(&value, sizeof value, 1, stdin) == 1;) {
        uint16_t half = half_from_float(value);
        fwrite(&half, sizeof half, 1, stdout);
    }
}

/* Two blocks at a time, so that the step between blocks is tried too. */
static void decode(enum quant_type type) {
    float blocks[2 * 256], weights[2 * 256];
    size_t n_weights = 2 * quant_info(type)->block_weights;
    while (fread(blocks, quant_bytes(type, n_weights), 1, stdin) == 1) {
        quant_decode(type, blocks, weights, n_weights);
        fwrite(weights, sizeof *weights, n_weights, stdout);
    }
}

int main(int argc, char **argv) {
    const char *mode = argc == 2 ? argv[1] : "";
    int64_t type;
    struct err err;
    if (strcmp(mode, "types") == 0) {
        list_types();
    } else if (strcmp(mode, "halves") == 0) {
        write_halves();
    } else if (parse_int(mode, 0, QUANT_TYPE_END, &type, &err) == 0 && quant_info((uint32_t)type) &&
               quant_info((uint32_t)type)->decode_block) {
        decode((enum quant_type)type);
    } else {
        fputs("usage: quant_filter types|halves|NUMBER\n", stderr);
        return 2;
    }
    return 0;
}
