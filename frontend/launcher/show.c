#include "frontend/launcher/show.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/cli/output.h"
#include "frontend/hub/companion.h"
#include "frontend/hub/files.h"
#include "frontend/launcher/candidates.h"
#include "frontend/launcher/models.h"
#include "frontend/launcher/vet.h"
#include "frontend/text/reply/style.h"
#include "shared/model/gguf.h"
#include "shared/model/quant.h"
#include "shared/util.h"

struct description {
    const char *path; /* NULL if the model is not on this machine */
    char *name, *family;
    uint64_t size_bytes, n_parameters;
    uint64_t type_bytes[QUANT_TYPE_END];
    uint32_t n_layers, n_experts, n_experts_used, ctx_size;
    const struct style *style; /* NULL without a template */
    bool can_reason;
    const char *draft_kind;
    char *draft_path;
    bool is_supported;
    struct err refusal;
};

/* A key that is missing or of another type reads as empty, or 0. */
static struct span text_of(const struct gguf *header, const char *key) {
    struct gguf_str text = {"", 0};
    gguf_get_str(header, key, &text, &(struct err){0});
    return (struct span){text.data, text.size};
}

static char *copy_of(const struct gguf *header, const char *key) {
    struct span text = text_of(header, key);
    return xasprintf("%.*s", (int)text.size, text.data);
}

static uint32_t count_of(const struct gguf *header, const char *family, const char *name) {
    char *key = xasprintf("%s.%s", family, name);
    uint32_t count = 0;
    gguf_get_u32(header, key, &count, &(struct err){0});
    free(key);
    return count;
}

static void read_keys(struct description *d, const struct gguf *header) {
    d->name = copy_of(header, "general.name");
    d->family = copy_of(header, "general.architecture");
    d->n_layers = count_of(header, d->family, "block_count");
    d->n_experts = count_of(header, d->family, "expert_count");
    d->n_experts_used = count_of(header, d->family, "expert_used_count");
    d->ctx_size = count_of(header, d->family, "context_length");
    struct span template = text_of(header, "tokenizer.chat_template");
    if (!template.size) return;
    d->style = style_of(template);
    d->can_reason = style_opening(d->style, template, span_of("")) != REPLY_OPENS_ANSWER;
}

static void count_weights(struct description *d, const struct gguf *header) {
    size_t count;
    const struct gguf_tensor *tensors = gguf_tensors(header, &count);
    for (const struct gguf_tensor *t = tensors; t < tensors + count; t++) {
        d->n_parameters += t->dims[0] * t->dims[1] * t->dims[2] * t->dims[3];
        d->type_bytes[t->type] += t->size_bytes;
    }
}

/* What a command would offer its worker, which uses it if that gains speed. */
static void find_draft(struct description *d, const struct hub_files *files) {
    d->draft_kind = "mtp";
    if (companion_is_inside(files)) return;
    d->draft_path = companion_find(files->paths[0]);
    if (d->draft_path) return;
    struct hub_files candidates = candidates_find(files, 1);
    d->draft_kind = candidates.count ? "model" : "none";
    if (candidates.count) d->draft_path = xstrdup(candidates.paths[0]);
    hub_files_fini(&candidates);
}

static int describe(struct description *d, const struct hub_files *files, struct err *err) {
    for (size_t i = 0; i < files->count; i++) {
        struct gguf *header = gguf_read_file(files->paths[i], err);
        if (!header) return -1;
        if (i == 0) read_keys(d, header);
        count_weights(d, header);
        d->size_bytes += path_size(files->paths[i]);
        gguf_free(header);
    }
    if (!files->are_stubs) d->path = files->paths[0];
    find_draft(d, files);
    d->is_supported = vet_support(files, &d->refusal) == 0;
    return 0;
}

/* The type of most of the weights. */
static const char *main_type(const struct description *d) {
    uint32_t best = QUANT_F32;
    for (uint32_t type = 0; type < QUANT_TYPE_END; type++)
        if (d->type_bytes[type] > d->type_bytes[best]) best = type;
    return quant_info(best)->name;
}

static json_t *text_or_null(const char *text) {
    return text ? output_json_text(text) : json_null();
}

static json_t *description_json(const struct description *d) {
    /* clang-format off */
    return json_pack("{s:o,s:o,s:o,s:I,s:I,s:s,s:I,s:I,s:I,s:b,s:b,s:b,s:{s:s,s:o},s:o}",
        "name", output_json_text(d->name),
        "path", text_or_null(d->path),
        "family", output_json_text(d->family),
        "size_bytes", (json_int_t)d->size_bytes,
        "parameters", (json_int_t)d->n_parameters,
        "type", main_type(d),
        "layers", (json_int_t)d->n_layers,
        "experts", (json_int_t)d->n_experts,
        "ctx_size", (json_int_t)d->ctx_size,
        "template", d->style != NULL,
        "tools", d->style && !d->style->is_generic,
        "reasoning", d->can_reason,
        "draft", "kind", d->draft_kind, "path", text_or_null(d->draft_path),
        "unsupported", text_or_null(d->is_supported ? NULL : d->refusal.text));
    /* clang-format on */
}

/* Takes over `text`. */
static void print_row(const char *label, char *text) {
    printf("%-11s", label);
    output_name(text);
    putchar('\n');
    free(text);
}

static char *size_text(const struct description *d) {
    double count = (double)d->n_parameters;
    bool is_large = count >= 1e9;
    return xasprintf("%s: %.*f%c parameters, mostly %s", format_size(d->size_bytes).text, is_large,
                     count / (is_large ? 1e9 : 1e6), is_large ? 'B' : 'M', main_type(d));
}

static char *tools_text(const struct style *style) {
    if (!style) return xstrdup("no");
    if (!style->is_generic) return xasprintf("yes, in the style \"%s\"", style->name);
    return xstrdup("not of its own; ntx tells it how to call them");
}

static char *draft_text(const struct description *d) {
    if (d->draft_path) return xasprintf("%s, if `ntx plan` expects a gain", d->draft_path);
    return xstrdup(strcmp(d->draft_kind, "mtp") == 0 ? "its own MTP layer"
                                                     : "none on this machine");
}

static int print_description(const struct description *d, struct err *err) {
    if (*d->name) print_row("name", xstrdup(d->name));
    print_row("file", xstrdup(d->path ? d->path : "not on this machine; `ntx pull` downloads it"));
    print_row("family", xasprintf("%s, with %" PRIu32 " layers", d->family, d->n_layers));
    if (d->n_experts)
        print_row("experts", xasprintf("%" PRIu32 " a layer, of which a token uses %" PRIu32,
                                       d->n_experts, d->n_experts_used));
    print_row("size", size_text(d));
    print_row("context", xasprintf("%" PRIu32 " tokens", d->ctx_size));
    print_row("template", xstrdup(d->style ? "yes" : "none; to chat, give --template FILE"));
    print_row("tools", tools_text(d->style));
    print_row("reasoning", xstrdup(d->can_reason ? "yes" : "no"));
    print_row("draft", draft_text(d));
    if (!d->is_supported) print_row("cannot run", xstrdup(d->refusal.text));
    return output_flush(err);
}

int show_run(const struct options *options, struct err *err) {
    struct hub_files files;
    if (models_resolve(options, options->model, &files, err) < 0) return -1;
    struct description d = {0};
    int status = describe(&d, &files, err);
    if (status == 0)
        status = is_given(options->json) ? output_json(description_json(&d), err)
                                         : print_description(&d, err);
    free(d.draft_path);
    free(d.family);
    free(d.name);
    hub_files_fini(&files);
    return status;
}
