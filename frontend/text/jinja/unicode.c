#include "frontend/text/jinja/unicode.h"

#include <locale.h>
#include <pthread.h>
#include <wctype.h>

#include "shared/util.h"

struct unicode_range {
    int32_t first, last;
};

static const struct unicode_range spaces[] = {
    {0x09, 0x0D},     {0x1C, 0x20},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680},
    {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000},
};

static const struct unicode_range line_breaks[] = {
    {0x0A, 0x0D}, {0x1C, 0x1E}, {0x85, 0x85}, {0x2028, 0x2029}};

/* The categories Cf and Co, which the C library prints and Python does not. */
static const struct unicode_range invisibles[] = {
    {0xAD, 0xAD},        {0x600, 0x605},     {0x61C, 0x61C},     {0x6DD, 0x6DD},
    {0x70F, 0x70F},      {0x890, 0x891},     {0x8E2, 0x8E2},     {0x180E, 0x180E},
    {0x200B, 0x200F},    {0x202A, 0x202E},   {0x2060, 0x206F},   {0xE000, 0xF8FF},
    {0xFEFF, 0xFEFF},    {0xFFF9, 0xFFFB},   {0x110BD, 0x110BD}, {0x110CD, 0x110CD},
    {0x13430, 0x1343F},  {0x1BCA0, 0x1BCA3}, {0x1D173, 0x1D17A}, {0xE0001, 0xE007F},
    {0xF0000, 0x10FFFF},
};

/* Letters whose capital is several characters, or differs at the start of a word. */
static const struct unicode_range odd_capitals[] = {
    {0x149, 0x149},   {0x1C4, 0x1CC},   {0x1F0, 0x1F3},   {0x390, 0x390},
    {0x3B0, 0x3B0},   {0x587, 0x587},   {0x10D0, 0x10FF}, {0x1E96, 0x1E9A},
    {0x1F50, 0x1F56}, {0x1F80, 0x1FFC}, {0xFB00, 0xFB17},
};

enum { SHARP_S = 0xDF, DOTTED_CAPITAL_I = 0x130, CAPITAL_SIGMA = 0x3A3, FINAL_SIGMA = 0x3C2 };

#define IS_IN(ranges, code) is_in(ranges, ARRAY_SIZE(ranges), code)

static bool is_in(const struct unicode_range *ranges, size_t count, int32_t code) {
    for (size_t i = 0; i < count && code >= ranges[i].first; i++)
        if (code <= ranges[i].last) return true;
    return false;
}

static locale_t ascii_locale, utf8_locale;

static void open_locales(void) {
    ascii_locale = newlocale(LC_CTYPE_MASK, "C", NULL);
    utf8_locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
}

/* Not the user's locale, so that a template gives the same text for everyone. */
static locale_t locale_for(struct vm *vm, int32_t code) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_locales);
    vm_step(vm, 1);
    locale_t locale = code < 0x80 ? ascii_locale : utf8_locale;
    if (!locale) vm_fail(vm, "U+%04X cannot be classified without the locale C.UTF-8", code);
    return locale;
}

bool unicode_is_space(int32_t code) {
    return IS_IN(spaces, code);
}

bool unicode_is_line_break(int32_t code) {
    return IS_IN(line_breaks, code);
}

bool unicode_is(struct vm *vm, int32_t code, const char *class) {
    locale_t locale = locale_for(vm, code);
    return iswctype_l((wint_t)code, wctype_l(class, locale), locale);
}

bool unicode_is_printable(struct vm *vm, int32_t code) {
    if (code < 0x80) return code >= ' ' && code < 0x7F;
    return !unicode_is_space(code) && !IS_IN(invisibles, code) && unicode_is(vm, code, "print");
}

static bool is_cased(struct vm *vm, int32_t code) {
    return unicode_is(vm, code, "lower") || unicode_is(vm, code, "upper");
}

static bool ends_word(struct vm *vm, struct str str, size_t at) {
    size_t next = str_next(str, at);
    return at > 0 && is_cased(vm, str_code(str, str_previous(str, at))) &&
           (next == str.size || !is_cased(vm, str_code(str, next)));
}

static bool wants_capital(struct vm *vm, struct str str, size_t at, enum letter_case style) {
    if (style == CASE_LOWER || style == CASE_UPPER) return style == CASE_UPPER;
    if (at == 0 || style == CASE_CAPITALIZE) return at == 0;
    int32_t before = str_code(str, str_previous(str, at));
    if (style == CASE_TITLE) return !is_cased(vm, before);
    return unicode_is_space(before) || (before > 0 && before < 0x80 && strchr("-({[<", before));
}

struct str unicode_recase(struct vm *vm, struct str str, enum letter_case style) {
    struct writer out = {0};
    for (size_t at = 0; at < str.size; at = str_next(str, at)) {
        int32_t code = str_code(str, at);
        locale_t locale = locale_for(vm, code);
        bool foreign = str_is_foreign(str, at), capital = wants_capital(vm, str, at, style);
        if (capital && IS_IN(odd_capitals, code))
            vm_fail(vm, "the capital of U+%04X is not supported", code);
        if (capital && code == SHARP_S)
            writer_put(vm, &out, style == CASE_UPPER || style == CASE_WORDS ? "SS" : "Ss", foreign);
        else if (capital)
            writer_put_code(vm, &out, (int32_t)towupper_l((wint_t)code, locale), foreign);
        else if (code == DOTTED_CAPITAL_I)
            writer_put(vm, &out, "i\u0307", foreign);
        else if (code == CAPITAL_SIGMA && ends_word(vm, str, at))
            writer_put_code(vm, &out, FINAL_SIGMA, foreign);
        else
            writer_put_code(vm, &out, (int32_t)towlower_l((wint_t)code, locale), foreign);
    }
    return writer_str(&out);
}

bool unicode_has_only_case(struct vm *vm, struct str str, enum letter_case style) {
    bool found = false;
    for (size_t at = 0; at < str.size; at = str_next(str, at)) {
        int32_t code = str_code(str, at);
        if (unicode_is(vm, code, style == CASE_LOWER ? "upper" : "lower")) return false;
        found |= is_cased(vm, code);
    }
    return found;
}
