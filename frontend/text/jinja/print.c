#include "frontend/text/jinja/print.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "frontend/text/jinja/unicode.h"

struct printer {
    struct vm *vm;
    struct writer out;
    const struct json_style *json; /* NULL for repr */
    int level;
};

/* A number, or the escape for one character. */
struct word {
    char text[40];
};

static void print_value(struct printer *printer, struct value value);

static void punctuate(struct printer *printer, const char *text) {
    writer_put(printer->vm, &printer->out, text, true);
}

/* The fewest digits that read back as the same number, with an exponent where Python has one. */
static struct word spell_finite(struct vm *vm, double real) {
    struct word word;
    int decimals = -1;
    do {
        vm_step(vm, 16);
        snprintf(word.text, sizeof word.text, "%.*e", ++decimals, real);
    } while (decimals < DBL_DECIMAL_DIG - 1 && strtod(word.text, NULL) != real);
    int exponent = (int)strtol(strchr(word.text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(word.text, sizeof word.text, "%.*f", decimals > exponent ? decimals - exponent : 1,
                 real);
    return word;
}

static struct word spell_scalar(struct vm *vm, struct value value, bool json) {
    static const struct word nones[] = {{"None"}, {"null"}}, nans[] = {{"nan"}, {"NaN"}};
    static const struct word bools[][2] = {{{"False"}, {"True"}}, {{"false"}, {"true"}}};
    static const struct word infinities[][2] = {{{"inf"}, {"-inf"}}, {{"Infinity"}, {"-Infinity"}}};
    if (value.kind == VALUE_NONE) return nones[json];
    if (value.kind == VALUE_BOOL) return bools[json][value.integer];
    if (value.kind == VALUE_INT) {
        struct word word;
        snprintf(word.text, sizeof word.text, "%" PRId64, value.integer);
        return word;
    }
    if (isnan(value.real)) return nans[json];
    return isinf(value.real) ? infinities[json][value.real < 0] : spell_finite(vm, value.real);
}

/* Empty if the character stands for itself. */
static struct word escape(const struct printer *printer, int32_t code, char quote) {
    static const char letters[' '] = {
        ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't', ['\b'] = 'b', ['\f'] = 'f'};
    const struct json_style *json = printer->json;
    if (code == quote || code == '\\') return (struct word){{'\\', (char)code}};
    if (code < ' ' && letters[code] && (json || (code != '\b' && code != '\f')))
        return (struct word){{'\\', letters[code]}};

    struct word word = {""};
    bool plain = json ? code >= ' ' && (code < 0x7F || !json->ascii)
                      : unicode_is_printable(printer->vm, code);
    if (plain) return word;
    if (!json && code < 0x100)
        snprintf(word.text, sizeof word.text, "\\x%02x", code);
    else if (code < 0x10000)
        snprintf(word.text, sizeof word.text, "\\u%04x", code);
    else if (!json)
        snprintf(word.text, sizeof word.text, "\\U%08x", code);
    else
        snprintf(word.text, sizeof word.text, "\\u%04x\\u%04x", 0xD7C0 + (code >> 10),
                 0xDC00 + (code & 0x3FF));
    return word;
}

static void print_quoted(struct printer *printer, struct str str) {
    bool has_single = memchr(str.data, '\'', str.size),
         has_double = memchr(str.data, '"', str.size);
    const char *quote = printer->json || (has_single && !has_double) ? "\"" : "'";
    size_t done = 0;
    str_charge(printer->vm, str);
    punctuate(printer, quote);
    for (size_t at = 0; at < str.size; at = str_next(str, at)) {
        struct word escaped = escape(printer, str_code(str, at), *quote);
        if (!escaped.text[0]) continue;
        writer_add(printer->vm, &printer->out, str_slice(str, done, at));
        punctuate(printer, escaped.text);
        done = str_next(str, at);
    }
    writer_add(printer->vm, &printer->out, str_from(str, done));
    punctuate(printer, quote);
}

static void break_line(struct printer *printer) {
    if (!printer->json || !printer->json->multiline) return;
    punctuate(printer, "\n");
    writer_repeat(printer->vm, &printer->out, printer->json->indent, printer->level);
}

static void print_key(struct printer *printer, struct value key) {
    if (printer->json && key.kind != VALUE_STRING) {
        if (key.kind != VALUE_NONE && !value_is_number(key))
            value_reject(printer->vm, key, "a key for JSON");
        struct word word = spell_scalar(printer->vm, key, true);
        punctuate(printer, "\"");
        punctuate(printer, word.text);
        punctuate(printer, "\"");
    } else {
        print_value(printer, key);
    }
    writer_add(printer->vm, &printer->out, printer->json ? printer->json->colon : str_of(": "));
}

/* `keys` is NULL for a list. */
static void print_items(struct printer *printer, const char *open, const struct list *keys,
                        const struct list *items, const char *close) {
    struct str comma = printer->json ? printer->json->comma : str_of(", ");
    punctuate(printer, open);
    printer->level++;
    for (size_t i = 0; i < items->count; i++) {
        if (i > 0) writer_add(printer->vm, &printer->out, comma);
        break_line(printer);
        if (keys) print_key(printer, keys->items[i]);
        print_value(printer, items->items[i]);
    }
    printer->level--;
    if (items->count > 0) break_line(printer);
    punctuate(printer, close);
}

static void print_dict(struct printer *printer, struct dict dict) {
    if (printer->json && printer->json->sort_keys)
        dict = (struct dict){list_sorted(printer->vm, dict.keys, dict.keys, false),
                             list_sorted(printer->vm, dict.values, dict.keys, false)};
    print_items(printer, "{", &dict.keys, &dict.values, "}");
}

static void print_value(struct printer *printer, struct value value) {
    struct vm *vm = printer->vm;
    bool json = printer->json;
    vm_enter(vm);
    if (value.kind == VALUE_FLOAT && value.digits) {
        writer_put(vm, &printer->out, value.digits, true);
    } else if (value.kind == VALUE_NONE || value_is_number(value)) {
        struct word word = spell_scalar(vm, value, json);
        writer_put(vm, &printer->out, word.text, value.foreign);
    } else if (value.kind == VALUE_STRING) {
        if (value.markup && !json) punctuate(printer, "Markup(");
        print_quoted(printer, value.str);
        if (value.markup && !json) punctuate(printer, ")");
    } else if (value.kind == VALUE_LIST || (value.kind == VALUE_TUPLE && json)) {
        print_items(printer, "[", NULL, value.list, "]");
    } else if (value.kind == VALUE_TUPLE) {
        print_items(printer, "(", NULL, value.list, value.list->count == 1 ? ",)" : ")");
    } else if (value.kind == VALUE_DICT) {
        print_dict(printer, *value.dict);
    } else if (json) {
        value_reject(vm, value, "something that JSON can hold");
    } else if (value.kind == VALUE_NAMESPACE) {
        print_items(printer, "<Namespace {", &value.dict->keys, &value.dict->values, "}>");
    } else if (value.kind == VALUE_UNDEFINED) {
        punctuate(printer, "Undefined");
    } else {
        vm_fail(vm, "printing %s is not supported", value_type_name(value));
    }
    vm_leave(vm);
}

struct str print_json(struct vm *vm, struct value value, const struct json_style *style) {
    struct printer printer = {.vm = vm, .json = style};
    print_value(&printer, value);
    return writer_str(&printer.out);
}

struct str print_repr(struct vm *vm, struct value value) {
    return print_json(vm, value, NULL);
}

struct str print_str(struct vm *vm, struct value value) {
    if (value.kind == VALUE_STRING) return value.str;
    return value.kind == VALUE_UNDEFINED ? str_of("") : print_repr(vm, value);
}
