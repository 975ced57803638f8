#include "frontend/text/jinja/str.h"

#include "frontend/text/jinja/jinja.h"
#include "frontend/text/jinja/unicode.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

enum { BYTES_PER_STEP = 16 };

static bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

struct str str_head(struct str str, size_t size) {
    if (size >= str.size) return str;
    return str_slice(str, 0, str_previous(str, size + 1));
}

bool str_is_among(struct str word, const char *list) {
    while (*list) {
        size_t size = strcspn(list, " ");
        if (span_equals(str_span(word), (struct span){list, size})) return true;
        list += size + (list[size] == ' ');
    }
    return false;
}

void str_charge(struct vm *vm, struct str str) {
    vm_step(vm, 1 + str.size / BYTES_PER_STEP);
}

int32_t str_code(struct str str, size_t offset) {
    return utf8_decode(str_span(str), offset).code;
}

size_t str_next(struct str str, size_t offset) {
    do offset++;
    while (offset < str.size && is_continuation(str.data[offset]));
    return offset;
}

size_t str_previous(struct str str, size_t offset) {
    do offset--;
    while (offset > 0 && is_continuation(str.data[offset]));
    return offset;
}

size_t str_length(struct vm *vm, struct str str) {
    size_t length = 0;
    str_charge(vm, str);
    for (size_t at = 0; at < str.size; at++) length += !is_continuation(str.data[at]);
    return length;
}

size_t str_offset(struct vm *vm, struct str str, size_t index) {
    size_t at = 0;
    for (; index > 0 && at < str.size; index--) at = str_next(str, at);
    str_charge(vm, str_slice(str, 0, at));
    return at;
}

size_t str_find(struct vm *vm, struct str str, struct str needle, size_t start) {
    const char *found = memmem(str.data + start, str.size - start, needle.data, needle.size);
    size_t end = found ? (size_t)(found - str.data) + needle.size : str.size;
    str_charge(vm, str_slice(str, start, end));
    return found ? end - needle.size : STR_NOWHERE;
}

size_t str_find_last(struct vm *vm, struct str str, struct str needle) {
    for (size_t end = str.size + 1; end-- > needle.size;) {
        str_charge(vm, needle);
        if (str_equals(str_slice(str, end - needle.size, end), needle)) return end - needle.size;
    }
    return STR_NOWHERE;
}

static bool is_stripped(struct vm *vm, struct str str, size_t at, const struct str *set) {
    if (set) return str_find(vm, *set, str_slice(str, at, str_next(str, at)), 0) != STR_NOWHERE;
    vm_step(vm, 1);
    return unicode_is_space(str_code(str, at));
}

struct str str_strip(struct vm *vm, struct str str, const struct str *set, enum str_side sides) {
    size_t start = 0, end = str.size;
    while (sides & STR_LEFT && start < end && is_stripped(vm, str, start, set))
        start = str_next(str, start);
    while (sides & STR_RIGHT && start < end && is_stripped(vm, str, str_previous(str, end), set))
        end = str_previous(str, end);
    return str_slice(str, start, end);
}

struct str str_replace(struct vm *vm, struct str str, struct str from, struct str to,
                       int64_t most) {
    struct writer out = {0};
    size_t done = 0;
    for (size_t at = 0; most != 0 && at <= str.size; most -= most > 0) {
        at = str_find(vm, str, from, at);
        if (at == STR_NOWHERE) break;
        writer_add(vm, &out, str_slice(str, done, at));
        writer_add(vm, &out, to);
        done = at + from.size;
        at = from.size ? done : str_next(str, at);
    }
    if (done == 0 && out.size == 0) return str;
    writer_add(vm, &out, str_from(str, done));
    return writer_str(&out);
}

/* Templates build their output by `text = text + more`, which copying would make quadratic. */
struct str str_concat(struct vm *vm, struct str a, struct str b) {
    struct writer *maker = a.maker;
    if (!maker || maker->size != a.size) {
        maker = vm_alloc(vm, sizeof *maker);
        writer_add(vm, maker, a);
    }
    writer_add(vm, maker, b);
    struct str sum = writer_str(maker);
    sum.maker = maker;
    return sum;
}

struct str str_escape_html(struct vm *vm, struct str str) {
    static const char *const entities[256] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;"};
    struct writer out = {0};
    for (size_t at = 0; at < str.size; at++) {
        const char *entity = entities[(uint8_t)str.data[at]];
        if (entity)
            writer_put(vm, &out, entity, str_is_foreign(str, at));
        else
            writer_add(vm, &out, str_slice(str, at, at + 1));
    }
    return writer_str(&out);
}

struct str str_pad(struct vm *vm, struct str str, int64_t width, struct str fill,
                   enum str_side sides) {
    int64_t length = (int64_t)str_length(vm, str);
    if (width <= length) return str;
    int64_t gap = width - length;
    int64_t left = sides == STR_LEFT ? gap : 0;
    if (sides == STR_BOTH) left = gap / 2 + (gap & width & 1); /* as Python's `center` leans */
    struct writer out = {0};
    writer_repeat(vm, &out, fill, left);
    writer_add(vm, &out, str);
    writer_repeat(vm, &out, fill, gap - left);
    return writer_str(&out);
}

static void reserve(struct vm *vm, struct writer *writer, size_t size) {
    if (size > JINJA_MAX_TEXT_BYTES)
        vm_abort(vm, E2BIG, "the text is longer than the limit of %s",
                 format_size(JINJA_MAX_TEXT_BYTES).text);
    size_t capacity = min_u64(max_u64(size + 32, 2 * writer->capacity), JINJA_MAX_TEXT_BYTES);
    char *data = vm_alloc(vm, capacity);
    bool *foreign = vm_alloc(vm, capacity);
    if (writer->size) {
        memcpy(data, writer->data, writer->size);
        memcpy(foreign, writer->foreign, writer->size);
    }
    *writer = (struct writer){data, foreign, writer->size, capacity};
}

void writer_add(struct vm *vm, struct writer *writer, struct str str) {
    if (str.size == 0) return;
    if (str.size > writer->capacity - writer->size) reserve(vm, writer, writer->size + str.size);
    memcpy(writer->data + writer->size, str.data, str.size);
    if (str.foreign) memcpy(writer->foreign + writer->size, str.foreign, str.size);
    writer->size += str.size;
}

void writer_repeat(struct vm *vm, struct writer *writer, struct str str, int64_t count) {
    for (; count > 0 && str.size > 0; count--) writer_add(vm, writer, str);
}

static void add_marked(struct vm *vm, struct writer *writer, struct str str, bool foreign) {
    writer_add(vm, writer, str);
    if (str.size) memset(writer->foreign + writer->size - str.size, foreign, str.size);
}

void writer_put(struct vm *vm, struct writer *writer, const char *text, bool foreign) {
    add_marked(vm, writer, str_of(text), foreign);
}

void writer_put_code(struct vm *vm, struct writer *writer, int32_t code, bool foreign) {
    char bytes[8];
    struct buffer encoded = {bytes, 0, sizeof bytes}; /* has room, so it is never reallocated */
    utf8_append(&encoded, code);
    add_marked(vm, writer, (struct str){.data = bytes, .size = encoded.size}, foreign);
}

struct str writer_str(const struct writer *writer) {
    return (struct str){writer->data ? writer->data : "", writer->foreign, writer->size, NULL};
}
