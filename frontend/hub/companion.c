#include "frontend/hub/companion.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/hub/files.h"
#include "frontend/hub/variant.h"
#include "shared/model/gguf.h"
#include "shared/util.h"

/* How much of the model's name the file's name stands for; 0 if it is another model's. */
static size_t n_matching(const char *file, const char *model) {
    if (fnmatch("mtp-*.gguf", file, 0) != 0) return 0;
    file += strlen("mtp-");
    if (strcmp(file, model) == 0) return strlen(model);
    const char *quant = strrchr(file, '-');
    size_t count = quant ? (size_t)(quant + 1 - file) : 0;
    return strncmp(file, model, count) == 0 ? count : 0;
}

const char *companion_choose(const struct hub_files *names, const char *model) {
    struct hub_files best = {.paths = xcalloc(names->count, sizeof *best.paths)};
    size_t n_best = 1;
    for (size_t i = 0; i < names->count; i++) {
        size_t count = n_matching(path_base(names->paths[i]), path_base(model));
        if (count < n_best) continue;
        if (count > n_best) best.count = 0;
        n_best = count;
        best.paths[best.count++] = names->paths[i];
    }
    const char *chosen = variant_choose(&best, NULL);
    if (!chosen && best.count) chosen = best.paths[0];
    free(best.paths);
    return chosen;
}

char *companion_find(const char *model_path) {
    char *folder = xasprintf("%.*s", (int)(path_base(model_path) - model_path), model_path);
    struct hub_files names = files_in(folder);
    const char *name = companion_choose(&names, model_path);
    char *found = name ? xasprintf("%s%s", folder, name) : NULL;
    hub_files_fini(&names);
    free(folder);
    return found;
}

static bool has_tensor(const struct hub_files *model, const char *pattern) {
    bool is_found = false;
    for (size_t i = 0; !is_found && i < model->count; i++) {
        struct gguf *header = gguf_read_file(model->paths[i], &(struct err){0});
        size_t count = 0;
        const struct gguf_tensor *tensors = header ? gguf_tensors(header, &count) : NULL;
        for (size_t t = 0; t < count; t++) is_found |= fnmatch(pattern, tensors[t].name, 0) == 0;
        gguf_free(header);
    }
    return is_found;
}

bool companion_is_inside(const struct hub_files *model) {
    return has_tensor(model, "blk.*.nextn.eh_proj.weight");
}

/* Companions are published for the families with delta nets, and for Gemma 4. */
static bool may_have_companion(const struct hub_files *model) {
    return has_tensor(model, "blk.*.ssm_a") || has_tensor(model, "blk.*.post_ffw_norm.weight");
}

bool companion_is_lacking(const struct hub_files *model) {
    char *beside = companion_find(model->paths[0]);
    bool is_lacking = !beside && may_have_companion(model) && !companion_is_inside(model);
    free(beside);
    return is_lacking;
}
