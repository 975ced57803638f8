#include "frontend/hub/match.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "frontend/hub/files.h"
#include "shared/util.h"

enum { MAX_NAMED = 6 }; /* in a message, which is one line */

typedef bool match_fn(const char *name, const char *part);

static bool is_whole(const char *name, const char *part) {
    if (strcmp(name, part) == 0) return true;
    const char *colon = strchr(name, ':');
    if (!colon || strncasecmp(colon + 1, part, strlen(part)) != 0) return false;
    const char *rest = colon + 1 + strlen(part);
    return !*rest || strcmp(rest, ":latest") == 0;
}

/* A file that is missing, such as model.gguf, must not come to mean other-model.gguf. */
static bool is_part(const char *name, const char *part) {
    if (!path_has_suffix(part, ".gguf")) return strcasestr(name, part) != NULL;
    const char *end = name + sub_or_zero(strlen(name), strlen(part));
    return end > name && strchr(":/", end[-1]) && strcasecmp(end, part) == 0;
}

static size_t count_matches(const struct hub_models *models, match_fn *matches, const char *part,
                            const struct hub_model *first[MAX_NAMED]) {
    size_t count = 0;
    for (size_t i = 0; i < models->count; i++) {
        if (!matches(models->items[i].name, part)) continue;
        if (count < MAX_NAMED) first[count] = &models->items[i];
        count++;
    }
    return count;
}

const struct hub_model *match_model(const struct hub_models *models, const char *part,
                                    struct err *err) {
    const struct hub_model *first[MAX_NAMED];
    size_t count = count_matches(models, is_whole, part, first);
    if (count == 0) count = count_matches(models, is_part, part, first);
    if (count == 1) return first[0];
    if (count == 0) {
        err_format(err, ENOENT, "no model that `ntx list` shows has '%s' in its name", part);
        return NULL;
    }
    char *names = xstrdup(first[0]->name);
    for (size_t i = 1; i < min_u64(count, MAX_NAMED); i++) {
        char *longer = xasprintf("%s, %s", names, first[i]->name);
        free(names);
        names = longer;
    }
    err_format(err, ENOTUNIQ, "'%s' fits %zu models: %s%s", part, count, names,
               count > MAX_NAMED ? ", ...; see `ntx list`" : "");
    free(names);
    return NULL;
}
