#include "frontend/server/models/model_list.h"

#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/field.h"
#include "shared/log.h"
#include "shared/util.h"

enum { NOT_FOUND = 404, NAMES_IN_ERROR_BYTES = 400 };

/* Scanning */

static struct model_entry *entry_for(struct model_list *list, const char *name) {
    struct model_entry *next = TAILQ_FIRST(&list->entries);
    while (next && strcmp(next->listed.name, name) < 0) next = TAILQ_NEXT(next, link);
    if (next && strcmp(next->listed.name, name) == 0) return next;
    struct model_entry *entry = xcalloc(1, sizeof *entry);
    if (next)
        TAILQ_INSERT_BEFORE(next, entry, link);
    else
        TAILQ_INSERT_TAIL(&list->entries, entry, link);
    return entry;
}

/* Of two with one name, the first counts. */
static void take_model(struct model_list *list, const struct launch_model *listed) {
    json_t *name = field_of_bytes(span_of(listed->name));
    struct model_entry *entry = entry_for(list, json_string_value(name));
    if (entry->seen_scan <= list->n_scans) {
        if (entry->listed.size_bytes != listed->size_bytes) entry->has_started = false;
        entry->listed = *listed;
        snprintf(entry->listed.name, sizeof entry->listed.name, "%s", json_string_value(name));
        entry->seen_scan = list->n_scans + 1;
    }
    json_decref(name);
}

static void end_scan(struct model_list *list, bool is_whole) {
    launch_close(list->scan);
    list->scan = NULL;
    list->n_scans++;
    if (is_whole)
        list->whole_scan = list->n_scans;
    else
        log_note("the launcher could not list the models, so some may be missing");
    list->host->on_change(list->host);
}

static void on_answer(void *context, const union launch_answer *answer) {
    if (answer && answer->model.name[0])
        take_model(context, &answer->model);
    else
        end_scan(context, answer != NULL);
}

void model_list_scan(struct model_list *list) {
    if (list->scan) return;
    struct launch_request request = {.kind = LAUNCH_LIST};
    list->scan = launch_open(list->host->loop, list->host->launcher_fd, &request, on_answer, list,
                             &(struct err){0});
    if (!list->scan) end_scan(list, false);
}

void model_list_init(struct model_list *list, struct instance_host *host) {
    *list = (struct model_list){.host = host};
    TAILQ_INIT(&list->entries);
}

void model_list_fini(struct model_list *list) {
    launch_close(list->scan);
    for (struct model_entry *entry = TAILQ_FIRST(&list->entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        free(entry);
    }
    model_list_init(list, list->host);
}

/* Names */

unsigned model_list_count(const struct model_list *list) {
    unsigned count = 0;
    FOR_EACH_MODEL(entry, list) count += model_list_offers(list, entry);
    return count;
}

static struct span shortened(const char *name) {
    static const char *const prefixes[] = {"hf:", "ollama:"};
    struct span rest = span_of(name), tag = span_of(":latest");
    for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
        if (span_starts_with(span_of(name), span_of(prefixes[i])))
            rest = span_of(name + strlen(prefixes[i]));
    if (rest.size > tag.size && span_equals(span_slice(rest, rest.size - tag.size, rest.size), tag))
        rest.size -= tag.size;
    return rest;
}

static void refuse(const struct model_list *list, const char *name, struct api_error *error) {
    struct buffer names = {0};
    FOR_EACH_MODEL(entry, list) {
        if (!model_list_offers(list, entry)) continue;
        bool is_full = names.size + strlen(entry->listed.name) > NAMES_IN_ERROR_BYTES;
        buffer_append(&names, span_of(names.size ? ", " : ": "));
        buffer_append(&names, span_of(is_full ? "..." : entry->listed.name));
        if (is_full) break;
    }
    buffer_push(&names, '\0');
    if (name)
        api_fail(error, NOT_FOUND, "model_not_found", "model",
                 "there is no model \"%.200s\"; name one that /v1/models lists%s", name,
                 names.data);
    else
        api_refuse(error, "model", "model is missing; name one that /v1/models lists%s",
                   names.data);
    buffer_fini(&names);
}

struct model_entry *model_list_find(const struct model_list *list, const char *name,
                                    struct api_error *error) {
    if (name && !*name) name = NULL;
    struct model_entry *found = NULL;
    unsigned n_found = 0;
    FOR_EACH_MODEL(entry, list) {
        if (!model_list_offers(list, entry)) continue;
        if (name && strcmp(name, entry->listed.name) == 0) return entry;
        if (name && !span_equals(shortened(name), shortened(entry->listed.name))) continue;
        found = entry;
        n_found++;
    }
    if (n_found == 1) return found;
    refuse(list, name, error);
    return NULL;
}
