/* llama-server's /infill, which its plug-ins for editors call. */
#include <stdlib.h>

#include "frontend/server/api/answer.h"
#include "shared/util.h"

static int read_files(const json_t *extra, struct infill_file *files, struct api_error *error) {
    for (size_t i = 0; i < json_array_size(extra); i++) {
        const json_t *name = field_get(json_array_get(extra, i), "filename");
        const json_t *text = field_get(json_array_get(extra, i), "text");
        if (!json_is_string(text) || (name && !json_is_string(name)))
            return api_refuse(error, "input_extra",
                              "input_extra[%zu] must be {\"filename\": ..., \"text\": ...}", i);
        files[i] = (struct infill_file){name ? field_span(name) : span_of("tmp"), field_span(text)};
    }
    return 0;
}

int infill_read(struct api_request *request, const json_t *body, struct api_error *error) {
    json_t *prefix = NULL, *suffix = NULL, *typed = NULL, *extra = NULL;
    if (field_typed(body, "input_prefix", JSON_STRING, &prefix, error) < 0 ||
        field_typed(body, "input_suffix", JSON_STRING, &suffix, error) < 0 ||
        field_typed(body, "prompt", JSON_STRING, &typed, error) < 0 ||
        field_typed(body, "input_extra", JSON_ARRAY, &extra, error) < 0)
        return -1;
    const char *missing = !prefix ? "input_prefix" : !suffix ? "input_suffix" : NULL;
    if (missing) return api_refuse(error, missing, "%s is missing", missing);
    if (json_array_size(extra) > request->model->ctx_size)
        return api_refuse(error, "input_extra",
                          "input_extra has more files than the context tokens");

    struct infill_file *files = xcalloc(json_array_size(extra) + 1, sizeof *files);
    struct infill infill = {
        field_span(prefix),    field_span(typed), field_span(suffix), true, files,
        json_array_size(extra)};
    int status = read_files(extra, files, error);
    if (status == 0) {
        struct turn_prompt *prompt = &request_add_prompt(request)->turn;
        status = turn_prompt_infill(prompt, request->model, &infill, &error->err);
        status = request_check_prompt(request, status, "input_prefix", error);
    }
    free(files);
    return status;
}

/* The answer */

/* Cuts the text at the first line, after its first, that is indented less than n_indent. */
static bool cut_at_outdent(struct buffer *text, size_t from, uint32_t n_indent) {
    const char *newline = from ? memrchr(text->data, '\n', from) : NULL;
    for (size_t at = newline ? (size_t)(newline - text->data) : from; at < text->size; at++) {
        if (text->data[at] != '\n') continue;
        size_t word = at + 1;
        while (word < text->size && (text->data[word] == ' ' || text->data[word] == '\t')) word++;
        bool is_blank = word == text->size || text->data[word] == '\n' || text->data[word] == '\r';
        if (is_blank || word - at - 1 >= n_indent) continue;
        text->size = word;
        return true;
    }
    return false;
}

static bool should_stop(struct choice *choice) {
    const struct params *params = &choice->request->params;
    if (choice->n_parts == 0) return false;
    struct buffer *text = &choice->parts[0].text;
    size_t from = choice->n_seen_bytes;
    choice->n_seen_bytes = text->size;
    if (params->n_indent && cut_at_outdent(text, from, params->n_indent)) return true;
    return params->max_predict_ns && now_ns() - choice->first_token_ns > params->max_predict_ns &&
           memchr(text->data + from, '\n', text->size - from);
}

/* Takes over `content`. */
static json_t *result(const struct api_answer *answer, json_t *content) {
    const struct choice *choice = &answer->lanes[0].choice;
    const struct generation_end *end = &choice->end.generation;
    const char *word = choice_stop_string(choice);
    /* clang-format off */
    return json_pack("{s:i,s:o,s:b,s:o,s:s,s:s,s:b,s:I,s:I,s:I,s:o*}",
        "index", 0,
        "content", content,
        "stop", true,
        "model", answer_model(answer),
        "stop_type", word ? "word" : end->reason == GENERATION_STOP ? "eos" : "limit",
        "stopping_word", word ? word : "",
        "truncated", end->reason == GENERATION_CONTEXT_FULL,
        "tokens_evaluated", (json_int_t)end->n_prompt,
        "tokens_cached", (json_int_t)end->n_cached,
        "tokens_predicted", (json_int_t)end->n_generated,
        "timings", answer_timings(answer));
    /* clang-format on */
}

static void write_whole(struct api_answer *answer, struct buffer *out) {
    field_write(out, result(answer, choice_join(&answer->lanes[0].choice, PART_TEXT)));
}

static void send_new(struct api_answer *answer, struct choice *choice) {
    for (struct part_delta delta; choice_next_delta(choice, &delta);)
        if (delta.text.size)
            answer_send(answer, NULL,
                        json_pack("{s:i,s:o,s:b}", "index", 0, "content",
                                  field_of_bytes(delta.text), "stop", false));
}

static void finish(struct api_answer *answer) {
    answer_send(answer, NULL, result(answer, json_string("")));
}

const struct answer_writer infill_writer = {send_new, finish, .write = write_whole,
                                            .should_stop = should_stop};
