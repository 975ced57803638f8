#include "frontend/launcher/companion.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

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

char *companion_find(const char *model_path) {
    const char *model = strrchr(model_path, '/') + 1;
    char *folder = xasprintf("%.*s", (int)(model - model_path), model_path), *found = NULL;
    struct dirent **files = NULL;
    size_t n_best = 0;
    for (int i = scandir(folder, &files, NULL, alphasort); i-- > 0; free(files[i])) {
        size_t count = n_matching(files[i]->d_name, model);
        if (count == 0 || count < n_best) continue;
        n_best = count;
        free(found);
        found = xasprintf("%s%s", folder, files[i]->d_name);
    }
    free(files);
    free(folder);
    return found;
}
