#include "frontend/text/jinja/jinja.h"

#include <stdlib.h>

#include "frontend/text/field.h"
#include "frontend/text/jinja/eval.h"
#include "frontend/text/json.h"
#include "frontend/text/utf8.h"
#include "shared/util.h"

struct jinja {
    struct vm vm; /* owns the tree */
    struct node *statements;
};

struct compilation {
    struct span source;
    struct node *statements;
};

struct rendering {
    const struct jinja *jinja;
    const json_t *variables, *trusted;
    struct writer out;
};

static void compile(struct vm *vm, void *context) {
    struct compilation *job = context;
    if (job->source.size > JINJA_MAX_SOURCE_BYTES)
        vm_abort(vm, E2BIG, "the template is larger than the limit of %s",
                 format_size(JINJA_MAX_SOURCE_BYTES).text);
    job->statements = syntax_parse(vm, lexer_run(vm, job->source));
    syntax_check(vm, job->statements);
}

struct jinja *jinja_new(struct span source, struct err *err) {
    struct jinja *jinja = xcalloc(1, sizeof *jinja);
    struct compilation job = {.source = source};
    if (vm_run(&jinja->vm, compile, &job, err) < 0) {
        jinja_free(jinja);
        return NULL;
    }
    jinja->statements = job.statements;
    return jinja;
}

void jinja_free(struct jinja *jinja) {
    if (!jinja) return;
    vm_fini(&jinja->vm);
    free(jinja);
}

static struct value import_string(struct vm *vm, const char *data, size_t size, bool foreign) {
    struct str str = {.data = data, .size = size};
    if (utf8_valid_size(str_span(str)) < size) vm_fail(vm, "a variable's text is not UTF-8");
    if (foreign) str.foreign = memset(vm_alloc(vm, size), true, size);
    return value_string(str);
}

static bool is_trusted(const json_t *string, const json_t *trusted) {
    for (size_t i = 0; i < json_array_size(trusted); i++)
        if (json_array_get(trusted, i) == string) return true;
    return false;
}

static struct value import_pieces(struct vm *vm, const json_t *pieces) {
    struct writer whole = {0};
    for (size_t i = 1; i < json_array_size(pieces); i++) {
        const json_t *piece = json_array_get(pieces, i), *own = json_array_get(piece, 0);
        struct span text = field_span(own ? own : piece);
        writer_add(vm, &whole, import_string(vm, text.data, text.size, !own).str);
    }
    return value_string(writer_str(&whole));
}

/* NULL unless the string stands for an integer. */
static const char *digits_of(const json_t *string) {
    struct span text = field_span(string), mark = JSON_DIGITS_MARK;
    if (!span_starts_with(text, mark) || text.size == mark.size) return NULL;
    const char *digits = text.data + mark.size;
    return strspn(digits, "-0123456789") == text.size - mark.size ? digits : NULL;
}

static struct value import(struct vm *vm, const json_t *json, const json_t *trusted);

static struct value import_array(struct vm *vm, const json_t *array, const json_t *trusted) {
    struct list items = {0};
    for (size_t i = 0; i < json_array_size(array); i++)
        list_push(vm, &items, import(vm, json_array_get(array, i), trusted));
    return value_list(vm, VALUE_LIST, items);
}

static struct value import_object(struct vm *vm, const json_t *object, const json_t *trusted) {
    struct dict dict = {0};
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)object, key, member) {
        list_push(vm, &dict.keys, import_string(vm, key, strlen(key), true));
        list_push(vm, &dict.values, import(vm, member, trusted));
    }
    return value_dict(vm, VALUE_DICT, dict);
}

static struct value import(struct vm *vm, const json_t *json, const json_t *trusted) {
    struct value value = value_none();
    vm_enter(vm);
    if (json_is_object(json)) value = import_object(vm, json, trusted);
    if (json_is_array(json))
        value = trusted && json_array_get(json, 0) == trusted ? import_pieces(vm, json)
                                                              : import_array(vm, json, trusted);
    if (json_is_boolean(json)) value = value_bool(json_is_true(json));
    if (json_is_integer(json)) value = value_int(json_integer_value(json));
    if (json_is_real(json)) value = value_float(json_real_value(json));
    const char *digits = digits_of(json);
    if (digits)
        value = (struct value){VALUE_FLOAT, .real = strtod(digits, NULL), .digits = digits};
    else if (json_is_string(json))
        value = import_string(vm, json_string_value(json), json_string_length(json),
                              !is_trusted(json, trusted));
    vm_leave(vm);
    value.foreign = true;
    return value;
}

static void render(struct vm *vm, void *context) {
    struct rendering *job = context;
    const struct node *statements = job->jinja->statements;
    struct dict variables = *import_object(vm, job->variables, job->trusted).dict;
    for (size_t i = 0; i < variables.keys.count; i++) {
        struct str name = variables.keys.items[i].str;
        if (syntax_hides(vm, statements, name)) variables.values.items[i] = value_undefined(name);
    }
    struct scope *scope = eval_new_scope(vm, NULL);
    scope->variables = variables;
    eval_statements(vm, scope, statements, &job->out);
}

int jinja_render(const struct jinja *jinja, const json_t *variables, const json_t *trusted,
                 enum jinja_sandbox sandbox, struct jinja_output *output, struct err *err) {
    struct vm vm = {.lets_lists_change = sandbox == JINJA_LISTS_CHANGE};
    struct rendering job = {jinja, variables, trusted, {0}};
    int status = vm_run(&vm, render, &job, err);
    if (status == 0 && job.out.size > 0) {
        buffer_append(&output->text, (struct span){job.out.data, job.out.size});
        buffer_append(&output->foreign, (struct span){(const char *)job.out.foreign, job.out.size});
    }
    vm_fini(&vm);
    return status;
}

void jinja_output_fini(struct jinja_output *output) {
    buffer_fini(&output->text);
    buffer_fini(&output->foreign);
}
