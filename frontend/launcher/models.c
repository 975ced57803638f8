#include "frontend/launcher/models.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/cli/outcome.h"
#include "frontend/cli/output.h"
#include "frontend/cli/progress.h"
#include "frontend/hub/remove.h"
#include "frontend/launcher/signals.h"
#include "frontend/launcher/vet.h"
#include "shared/util.h"

struct step {
    char *label;
    struct progress bar;
};

static bool on_progress(void *context, const char *label, uint64_t done_bytes,
                        uint64_t total_bytes) {
    struct step *step = context;
    if (!step->label || strcmp(step->label, label) != 0) {
        free(step->label);
        step->label = xstrdup(label);
        progress_begin(&step->bar, label, PROGRESS_BYTES);
    }
    if (total_bytes)
        progress_update(&step->bar, done_bytes, total_bytes);
    else
        progress_tick(&step->bar);
    signals_wait(-1, 0);
    return !signals_stop();
}

int models_resolve(const struct options *options, const char *name, struct hub_files *files,
                   struct err *err) {
    *files = (struct hub_files){0};
    if (!name) return 0;
    struct step step = {0};
    bool is_target = name != options->draft_model.text;
    struct hub_options how = {
        .offline = is_given(options->offline),
        .progress = on_progress,
        .context = &step,
        .is_for_root = options->has_root_reader,
        .vet = is_target ? vet_model : NULL,
        .completes = options->command == COMMAND_PULL,
        .accepts_stubs =
            is_target && (options->command == COMMAND_PLAN || options->command == COMMAND_SHOW),
    };
    int status = hub_resolve(name, &how, files, err);
    progress_end(&step.bar);
    free(step.label);
    return status < 0 && signals_stop() ? outcome_interrupted(err) : status;
}

int models_pull(const struct options *options, struct err *err) {
    struct hub_files files;
    const char *name = options->model ? options->model : HUB_DEFAULT_MODEL;
    if (models_resolve(options, name, &files, err) < 0) return -1;
    int status;
    if (is_given(options->json)) {
        status = output_json(json_pack("{s:o}", "path", output_json_text(files.paths[0])), err);
    } else { /* byte for byte, for a script to take */
        status = output_text(span_of(files.paths[0]), err);
        if (status == 0) status = output_text(span_of("\n"), err);
    }
    hub_files_fini(&files);
    return status;
}

int models_remove(const struct options *options, struct err *err) {
    struct step step = {0};
    struct hub_options how = {.progress = on_progress, .context = &step};
    struct removal removal;
    int status = remove_model(options->model, &how, &removal, err);
    progress_end(&step.bar);
    free(step.label);
    json_t *paths = json_array();
    for (size_t i = 0; i < removal.files.count; i++) {
        log_note("removed %s", removal.files.paths[i]);
        json_array_append_new(paths, output_json_text(removal.files.paths[i]));
    }
    if (status == 0) log_note("freed %s", format_size(removal.freed_bytes).text);
    if (status == 0 && is_given(options->json))
        status = output_json(json_pack("{s:O,s:I}", "removed", paths, "freed_bytes",
                                       (json_int_t)removal.freed_bytes),
                             err);
    json_decref(paths);
    hub_files_fini(&removal.files);
    return status < 0 && signals_stop() ? outcome_interrupted(err) : status;
}

static json_t *models_json(const struct hub_models *models) {
    json_t *list = json_array();
    for (size_t i = 0; i < models->count; i++) {
        const struct hub_model *model = &models->items[i];
        json_array_append_new(list,
                              json_pack("{s:o,s:o,s:I}", "name", output_json_text(model->name),
                                        "path", output_json_text(model->path), "size_bytes",
                                        (json_int_t)model->size_bytes));
    }
    return json_pack("{s:o}", "models", list);
}

static int print_models(const struct hub_models *models, struct err *err) {
    if (models->count == 0) log_note("no models were found; `ntx pull hf:ORG/REPO` downloads one");
    for (size_t i = 0; i < models->count; i++) {
        printf("%10s  ", format_size(models->items[i].size_bytes).text);
        output_name(models->items[i].name);
        putchar('\n');
    }
    return output_flush(err);
}

int models_list(const struct options *options, struct err *err) {
    struct hub_models models;
    hub_list(&models);
    int status = is_given(options->json) ? output_json(models_json(&models), err)
                                         : print_models(&models, err);
    hub_models_fini(&models);
    return status;
}
