#include "tests/template/fuzz.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/jinja/jinja.h"
#include "frontend/text/utf8.h"

/* No case, escape or digit turns into this character, so it can only have been copied. */
#define TRACER "\u2603"

static const char variables_text[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \"hi " TRACER "\"}], \"nothing\": null,"
    " \"text\": \" Grüße, wide " TRACER " 🌍\\n\", \"odd\": \"a'b\\\"\\u0000\\u2028\","
    " \"numbers\": [3, 1, 2.5, -7, 0], \"floats\": [0.1, 1e16], \"words\": [\"pear\", \"Fig\"],"
    " \"data\": {\"b\": [1, {\"c\": null}], \"a\": true, \"items\": 1, \"" TRACER "\": {}},"
    " \"people\": [{\"name\": \"b\", \"age\": 30, \"home\": {}}, {\"name\": \"A\", \"age\": 4}]}";

size_t fuzz_n_rendered;

static void require(bool truth, const char *promise, struct span source) {
    if (truth) return;
    fprintf(stderr, "not true that %s, for: %.*s\n", promise, (int)source.size, source.data);
    abort();
}

static bool contains(struct span text, const char *word) {
    return memmem(text.data, text.size, word, strlen(word));
}

static void check_output(const struct jinja_output *output, struct span source) {
    struct span text = buffer_span(&output->text), tracer = span_of(TRACER);
    require(output->foreign.size == text.size, "each byte has an origin", source);
    require(utf8_valid_size(text) == text.size, "the output is UTF-8", source);
    if (contains(source, TRACER) || contains(source, "2603")) return;
    for (size_t at = 0; at < text.size; at++)
        if (span_starts_with(span_slice(text, at, text.size), tracer))
            require(output->foreign.data[at], "what came from the variables is foreign", source);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static json_t *variables;
    if (!variables) variables = json_loads(variables_text, JSON_ALLOW_NUL, NULL);
    struct span source = {size ? (const char *)data : "", size};
    struct jinja_output output = {0};
    struct err err;
    struct jinja *jinja = jinja_new(source, &err);
    if (jinja && jinja_render(jinja, variables, NULL, JINJA_LISTS_CHANGE, &output, &err) == 0) {
        check_output(&output, source);
        fuzz_n_rendered++;
    } else if (err.code != ECANCELED && size <= JINJA_MAX_SOURCE_BYTES) {
        require(strncmp(err.text, "line ", 5) == 0, "an error names its line", source);
    }
    jinja_output_fini(&output);
    jinja_free(jinja);
    return 0;
}
