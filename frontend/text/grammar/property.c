#include "frontend/text/grammar/property.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#include "frontend/text/grammar/regex.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

/* In a text of all characters in order, each match is a range. */
static void add_matches(const pcre2_code *code, struct buffer *ranges) {
    struct buffer all = {0};
    for (int32_t c = 0; c <= UTF8_LAST_CODE; c++)
        if (c < 0xD800 || c > 0xDFFF) utf8_append(&all, c);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    for (size_t at = 0; match && pcre2_match(code, (PCRE2_SPTR)all.data, all.size, at,
                                             PCRE2_NO_UTF_CHECK, match, NULL) > 0;) {
        const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(match);
        size_t last = (at = ends[1]) - 1;
        while (utf8_is_continuation(all.data[last])) last--;
        struct code_range range = {utf8_decode(buffer_span(&all), ends[0]).code,
                                   utf8_decode(buffer_span(&all), last).code};
        LIST_PUSH(ranges, range);
    }
    pcre2_match_data_free(match);
    buffer_fini(&all);
}

bool property_add_ranges(struct span name, struct buffer *ranges) {
    const char *equals = memchr(name.data, '=', name.size); /* as in Script=Han */
    if (equals) name = span_slice(name, equals + 1 - name.data, name.size);
    char *source = xasprintf("\\p{%.*s}++", (int)name.size, name.data);
    int fault;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &fault, &offset, NULL);
    bool is_known = code != NULL;
    if (is_known) add_matches(code, ranges);
    pcre2_code_free(code);
    free(source);
    return is_known;
}
