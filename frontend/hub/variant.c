#include "frontend/hub/variant.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "frontend/hub/files.h"
#include "frontend/hub/shards.h"
#include "shared/util.h"

/* Only mixes of types that ntx runs, the nearest to the default first. */
static const char *const preferred[] = {
    VARIANT_DEFAULT, "Q4_K_S", "Q5_K_M",    "Q5_K_S", "Q4_0",   "Q4_1", "Q5_0", "Q5_1", "Q6_K",
    "Q8_0",          "MXFP4",  "MXFP4_MOE", "IQ4_XS", "IQ4_NL", "F16",  "BF16", "F32",
};

static bool starts_quant(const char *word) {
    static const char *const prefixes[] = {"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"};
    for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++) {
        size_t size = strlen(prefixes[i]);
        if (strncasecmp(word, prefixes[i], size) == 0 && isdigit((unsigned char)word[size]))
            return true;
    }
    return false;
}

static bool starts_word(const char *name, const char *at) {
    return at == name || !isalnum((unsigned char)at[-1]);
}

static bool is_word_byte(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

/* The last one counts: "model-bf16-Q4_0.gguf" was made from BF16, but is Q4_0. */
static const char *find_quant(const char *name, size_t *size) {
    const char *quant = NULL;
    for (const char *at = name; *at; at++)
        if (starts_word(name, at) && starts_quant(at)) quant = at;
    for (*size = 0; quant && is_word_byte(quant[*size]);) ++*size;
    return quant;
}

/* These lie beside a model to draft for it, and cannot run alone. gpt-oss comes only as MXFP4, so
 * its head's Q8_0 would be preferred to it. */
static bool is_draft_head(const char *name) {
    static const char *const prefixes[] = {"eagle3-", "mtp-", "dflash-", "dspark-"};
    for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
        if (strncasecmp(path_base(name), prefixes[i], strlen(prefixes[i])) == 0) return true;
    return false;
}

bool variant_is_model(const char *name) {
    size_t size;
    if (!path_has_suffix(name, ".gguf") || strcasestr(path_base(name), "mmproj")) return false;
    if (strcasestr(path_base(name), "imatrix") && !find_quant(name, &size)) return false;
    return !is_draft_head(name) && shards_parse_name(name).number == 1;
}

char *variant_label(const char *name) {
    size_t size;
    const char *quant = find_quant(name, &size);
    if (!quant) return xstrdup(name);
    char *label = xasprintf("%.*s", (int)size, quant);
    for (char *c = label; *c; c++) *c = (char)toupper((unsigned char)*c);
    return label;
}

static bool matches(const char *name, const char *wanted) {
    if (path_has_suffix(wanted, ".gguf")) return strcasecmp(name, wanted) == 0;
    size_t size = strlen(wanted), quant_size;
    if (find_quant(wanted, &quant_size) == wanted && quant_size == size) {
        const char *quant = find_quant(name, &quant_size);
        return quant && quant_size == size && strncasecmp(quant, wanted, size) == 0;
    }
    for (const char *at = strcasestr(name, wanted); at; at = strcasestr(at + 1, wanted))
        if (starts_word(name, at) && !is_word_byte(at[size])) return true;
    return false;
}

/* The shortest name is the plain model rather than a special edition, and whole if offered so. */
static const char *choose_match(const struct hub_files *names, const char *wanted) {
    const char *best = NULL;
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->paths[i];
        size_t size = strlen(name);
        if (matches(name, wanted) && (!best || size < strlen(best))) best = name;
    }
    return best;
}

const char *variant_choose(const struct hub_files *names, const char *wanted) {
    if (wanted) return choose_match(names, wanted);
    for (size_t i = 0; i < ARRAY_SIZE(preferred); i++) {
        const char *name = choose_match(names, preferred[i]);
        if (name) return name;
    }
    return names->count == 1 ? names->paths[0] : NULL;
}

char *variant_labels(const struct hub_files *names) {
    char *list = xstrdup(", ");
    for (size_t i = 0; i < names->count && strlen(list) < ERR_TEXT_BYTES; i++) {
        char *label = variant_label(names->paths[i]), *item = xasprintf(", %s, ", label);
        if (!strstr(list, item)) {
            char *longer = xasprintf("%s%s, ", list, label);
            free(list);
            list = longer;
        }
        free(item);
        free(label);
    }
    char *trimmed = xasprintf("%.*s", (int)sub_or_zero(strlen(list), 4), list + 2);
    free(list);
    return trimmed;
}
