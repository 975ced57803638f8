/* The functions that every template has: Jinja's, and the two that Hugging Face adds. */
#include <time.h>

#include "frontend/text/jinja/builtin.h"
#include "frontend/text/jinja/jinja.h"
#include "frontend/text/jinja/print.h"
#include "shared/util.h"

static struct value make_range(struct vm *vm, const struct invocation *call) {
    bool has_start = call->arg[1].kind != VALUE_ABSENT;
    int64_t next = has_start ? value_as_int(vm, call->arg[0]) : 0;
    int64_t stop = value_as_int(vm, call->arg[has_start]);
    int64_t step = value_as_int_or(vm, call->arg[2], 1);
    if (step == 0) vm_fail(vm, "a range's step cannot be zero");
    struct list items = {0};
    while (step > 0 ? next < stop : next > stop) {
        if (items.count == JINJA_MAX_RANGE)
            vm_abort(vm, E2BIG, "a range is longer than the limit of %d", JINJA_MAX_RANGE);
        list_push(vm, &items, value_int(next));
        if (__builtin_add_overflow(next, step, &next)) break;
    }
    return value_list(vm, VALUE_RANGE, items);
}

static void add_pairs(struct vm *vm, struct dict *dict, struct list pairs) {
    for (size_t i = 0; i < pairs.count; i++) {
        struct list pair = value_iterate(vm, pairs.items[i]);
        if (pair.count != 2) vm_fail(vm, "a dict is made of pairs");
        dict_set(vm, dict, pair.items[0], pair.items[1]);
    }
}

static struct value make_dict(struct vm *vm, const struct invocation *call) {
    struct dict dict = {0};
    if (call->rest.listed.count > 1) vm_fail(vm, "a dict is made from at most one other");
    if (call->rest.listed.count == 1) {
        struct value from = call->rest.listed.items[0];
        value_require_defined(vm, from);
        add_pairs(vm, &dict,
                  from.kind == VALUE_DICT ? dict_items(vm, from.dict) : value_iterate(vm, from));
    }
    add_pairs(vm, &dict, dict_items(vm, &call->rest.named));
    return value_dict(vm, call->variant, dict);
}

static struct value raise_exception(struct vm *vm, const struct invocation *call) {
    struct str message = str_head(print_str(vm, call->arg[0]), ERR_TEXT_BYTES - 1);
    vm_abort(vm, ECANCELED, "%.*s", (int)message.size, message.data);
}

/* `at` is a percent sign. Returns the offset after its directive. */
static size_t write_directive(struct vm *vm, struct writer *out, struct str format, size_t at,
                              const struct tm *now) {
    size_t end = at + 2 + (at + 1 < format.size && format.data[at + 1] == '-');
    char directive[4] = "", text[64] = "";
    if (end <= format.size) memcpy(directive, format.data + at, end - at);
    if (end > format.size || !format.data[end - 1] ||
        !strchr("aAbBcCdDeFgGhHIjklmMnpPrRsStTuUVwWxXyY%", format.data[end - 1]))
        vm_fail(vm, "the time format '%.*s' is not supported", STR_QUOTED(str_from(format, at)));
    vm_step(vm, 16);
    strftime(text, sizeof text, directive, now);
    writer_put(vm, out, text, str_is_foreign(format, at));
    return end;
}

static struct value strftime_now(struct vm *vm, const struct invocation *call) {
    struct str format = value_as_str(vm, call->arg[0]);
    struct tm now;
    localtime_r(&(time_t){time(NULL)}, &now);
    struct writer out = {0};
    size_t done = 0;
    for (size_t at; (at = str_find(vm, format, str_of("%"), done)) != STR_NOWHERE;) {
        writer_add(vm, &out, str_slice(format, done, at));
        done = write_directive(vm, &out, format, at, &now);
    }
    writer_add(vm, &out, str_from(format, done));
    return value_string(writer_str(&out));
}

static const struct builtin globals[] = {
    {"range", "start stop? step?", make_range, 0},
    {"dict", "*", make_dict, VALUE_DICT},
    {"namespace", "*", make_dict, VALUE_NAMESPACE},
    {"raise_exception", "message", raise_exception, 0},
    {"strftime_now", "format", strftime_now, 0},
};

const struct builtins builtin_globals = {"function", globals, ARRAY_SIZE(globals),
                                         "cycler joiner lipsum"};
