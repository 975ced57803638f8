#include "frontend/text/grammar/schema.h"

#include <ctype.h>
#include <errno.h>

#include "frontend/text/grammar/interner.h"
#include "frontend/text/grammar/scalars.h"
#include "frontend/text/grammar/terms.h"
#include "shared/util.h"

enum { MAX_NESTING = 128, MAX_PROPERTIES = 1024, STEPS_PER_TERM = 100 };

/* The shapes of a rule from `first` to `end` came from one branch of a "oneOf", and those from
 * `start` to `first` from the branches before it. */
struct branch {
    const struct rule *rule;
    uint32_t start, first, end;
    const char *path;
};

struct compiler {
    struct arena *arena;
    struct scalars scalars;
    struct interner identities; /* of the terms of each rule, which is how recursion ends */
    struct buffer rules;        /* of struct rule *, one for each identity */
    struct buffer branches;
    struct buffer path; /* of the value at hand, such as $.user.tags[]; a failure leaves it there */
    int nesting;
    bool has_sets;
    json_t *own_schemas; /* a list, since a schema is known by its address */
    struct err *err;
};

/* Which part of a value is meant, for the functions that find a term's schema for it. */
struct part {
    json_t *(*schema_in)(const struct terms *terms, int index, const struct part *part);
    const char *step; /* for the path, before the name */
    const char *name; /* of a property */
    size_t position;  /* of an item */
    json_t *also;     /* a schema of our own that applies too, or NULL */
};

static const struct rule *compile(struct compiler *c, struct terms *terms);

static int append(struct compiler *c, struct rule *rule, const struct shape *shape) {
    if (rule->n_shapes++ == RULE_MAX_SHAPES)
        return err_set(c->err, EINVAL, "\"anyOf\" and \"oneOf\" give more than %d alternatives",
                       RULE_MAX_SHAPES);
    struct shape **end = &rule->shapes;
    while (*end) end = &(*end)->next;
    *end = arena_copy(c->arena, (struct span){(const char *)shape, sizeof *shape});
    return 0;
}

static int add_literals(struct compiler *c, struct rule *rule, const struct terms *terms,
                        unsigned types) {
    struct shape shape = {.kind = SHAPE_LITERALS};
    if (scalars_literals(&c->scalars, terms, types, &shape, c->err) < 0) return -1;
    return shape.literals.count ? append(c, rule, &shape) : 0;
}

static int add_words(struct compiler *c, struct rule *rule, unsigned types) {
    struct span *texts = arena_alloc(c->arena, 3, sizeof *texts);
    uint32_t count = 0;
    if (types & TYPE_BOOLEAN) texts[count++] = span_of("false");
    if (types & TYPE_NULL) texts[count++] = span_of("null");
    if (types & TYPE_BOOLEAN) texts[count++] = span_of("true");
    return append(
        c, rule,
        &(struct shape){.kind = SHAPE_LITERALS, .types = types, .literals = {texts, count}});
}

static int add_number(struct compiler *c, struct rule *rule, const struct terms *terms,
                      unsigned types) {
    struct shape shape = {.kind = SHAPE_NUMBER, .types = types};
    if (scalars_number(terms, types, &shape.number, c->err) < 0) return -1;
    return number_prepare(&shape.number) ? append(c, rule, &shape) : 0;
}

static int add_string(struct compiler *c, struct rule *rule, const struct terms *terms) {
    struct shape shape = {.kind = SHAPE_STRING, .types = TYPE_STRING};
    if (scalars_string(&c->scalars, terms, &shape.string, c->err) < 0) return -1;
    return quoted_is_possible(&shape.string) ? append(c, rule, &shape) : 0;
}

/* Before 2020-12, a tuple was an array in "items", and "additionalItems" was for the rest. */
static json_t *tuple_of(const struct terms *terms, int index) {
    json_t *items = terms_get(terms, index, "items");
    return json_is_array(items) ? items : terms_get(terms, index, "prefixItems");
}

static json_t *item_in(const struct terms *terms, int index, const struct part *part) {
    json_t *own = json_array_get(tuple_of(terms, index), part->position);
    if (own) return own;
    json_t *items = terms_get(terms, index, "items");
    return json_is_array(items) ? terms_get(terms, index, "additionalItems") : items;
}

static json_t *property_in(const struct terms *terms, int index, const struct part *part) {
    json_t *own = json_object_get(terms_get(terms, index, "properties"), part->name);
    return own ? own : terms_get(terms, index, "additionalProperties");
}

/* Where there is one pattern for keys, only such keys are written. */
static json_t *other_in(const struct terms *terms, int index, const struct part *part) {
    (void)part;
    void *patterned = json_object_iter(terms_get(terms, index, "patternProperties"));
    return patterned ? json_object_iter_value(patterned)
                     : terms_get(terms, index, "additionalProperties");
}

static json_t *key_in(const struct terms *terms, int index, const struct part *part) {
    (void)part;
    return terms_get(terms, index, "propertyNames");
}

static const struct rule *compile_part(struct compiler *c, const struct terms *whole,
                                       struct part part) {
    size_t path_size = c->path.size;
    buffer_append(&c->path, span_of(part.step));
    if (part.name) buffer_append(&c->path, (struct span){part.name, strnlen(part.name, 64)});
    struct terms terms = {0};
    if (terms_add(&terms, part.also, part.also, TERM_NONE, c->err) < 0) return NULL;
    for (int i = 0; i < whole->count; i++) {
        json_t *schema = part.schema_in(whole, i, &part);
        if (terms_add(&terms, schema, whole->at[i].base, TERM_NONE, c->err) < 0) return NULL;
    }
    const struct rule *rule = compile(c, &terms);
    if (rule) c->path.size = path_size;
    return rule;
}

static int add_array(struct compiler *c, struct rule *rule, const struct terms *terms) {
    struct array array = {.n_items = 1};
    scalars_counts(terms, "minItems", "maxItems", &array.least, &array.most);
    if (array.least > array.most) return 0;
    for (int i = 0; i < terms->count; i++)
        array.is_unique |= json_is_true(terms_get(terms, i, "uniqueItems"));
    c->has_sets |= array.is_unique;
    for (int i = 0; i < terms->count; i++)
        array.n_items = max_u64(array.n_items, json_array_size(tuple_of(terms, i)) + 1);
    array.items = arena_alloc(c->arena, array.n_items, sizeof(void *));
    for (uint32_t i = 0; i < array.n_items; i++) {
        array.items[i] = compile_part(c, terms, (struct part){item_in, "[]", .position = i});
        if (!array.items[i]) return -1;
    }
    return append(c, rule,
                  &(struct shape){.kind = SHAPE_ARRAY, .types = TYPE_ARRAY, .array = array});
}

static int require(struct compiler *c, json_t *names, const json_t *name) {
    if (strlen(json_string_value(name)) != json_string_length(name))
        return err_set(c->err, EINVAL, "a name in \"required\" holds U+0000");
    json_object_set_new(names, json_string_value(name), json_true());
    return arena_spend(c->arena, STEPS_PER_TERM + json_string_length(name), c->err);
}

/* Maps the name of each property, in order, to whether it is required. */
static int list_properties(struct compiler *c, const struct terms *terms, json_t *names) {
    for (int i = 0; i < terms->count; i++) {
        json_t *properties = terms_get(terms, i, "properties");
        for (void *at = json_object_iter(properties); at;
             at = json_object_iter_next(properties, at))
            json_object_set_new(names, json_object_iter_key(at), json_false());
    }
    for (int i = 0; i < terms->count; i++) {
        const json_t *required = terms_get(terms, i, "required");
        for (size_t j = 0; j < json_array_size(required); j++)
            if (require(c, names, json_array_get(required, j)) < 0) return -1;
        /* Pydantic needs the tag of a union, yet does not list one that has a default. */
        const json_t *tag = json_object_get(terms_get(terms, i, "discriminator"), "propertyName");
        if (json_is_string(tag) && require(c, names, tag) < 0) return -1;
    }
    if (json_object_size(names) <= MAX_PROPERTIES) return 0;
    return err_set(c->err, EINVAL, "an object has more than %d \"properties\"", MAX_PROPERTIES);
}

/* Any key but these, however it is escaped: a repeated key would replace the checked value. */
static const struct rule *compile_other_key(struct compiler *c, json_t *names) {
    struct buffer source = {0};
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        buffer_append(&source, span_of(source.size ? "$|^" : "^"));
        for (const char *byte = json_object_iter_key(at); *byte; byte++) {
            if (ispunct((uint8_t)*byte)) buffer_push(&source, '\\');
            buffer_push(&source, *byte);
        }
    }
    buffer_push(&source, '$');
    struct shape shape = {.kind = SHAPE_STRING, .types = TYPE_STRING, .string = QUOTED_ANY};
    shape.string.pattern = pattern_new(buffer_span(&source), true, NULL, c->arena, c->err);
    buffer_fini(&source);
    if (!shape.string.pattern) {
        err_prefix(c->err, "\"additionalProperties\" beside names this long");
        return NULL;
    }
    struct rule *rule = arena_alloc(c->arena, 1, sizeof *rule);
    return append(c, rule, &shape) < 0 ? NULL : rule;
}

static int add_key_rule(struct compiler *c, const struct terms *terms, const struct rule **rule) {
    const char *pattern = NULL;
    for (int i = 0; i < terms->count && !pattern; i++)
        pattern = json_object_iter_key(json_object_iter(terms_get(terms, i, "patternProperties")));
    json_t *own = json_pack("{ss ss*}", "type", "string", "pattern", pattern);
    json_array_append_new(c->own_schemas, own);
    *rule = compile_part(c, terms, (struct part){key_in, ".(key)", .also = own});
    return *rule ? 0 : -1;
}

/* zod lists the keys of a record both ways. */
static int check_names(struct compiler *c, const struct terms *terms, json_t *names) {
    const struct rule *rule;
    if (add_key_rule(c, terms, &rule) < 0) return -1;
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        json_t *name = json_string(json_object_iter_key(at));
        bool fits = rule_accepts(rule, name, c->arena);
        json_decref(name);
        if (!fits)
            return err_set(c->err, EINVAL, "\"propertyNames\" rules out the property \"%.100s\"",
                           json_object_iter_key(at));
    }
    return 0;
}

static int add_others(struct compiler *c, const struct terms *terms, json_t *names,
                      struct object *object) {
    size_t n_names = json_object_size(names), n_patterns = 0;
    for (int i = 0; i < terms->count; i++)
        n_patterns += json_object_size(terms_get(terms, i, "patternProperties"));
    if (n_patterns > 1 || (n_patterns && n_names))
        return err_set(c->err, EINVAL,
                       "\"patternProperties\" is supported only with one pattern and no names");
    object->other_value = compile_part(c, terms, (struct part){other_in, .step = ".*"});
    if (!object->other_value) return -1;
    if (n_names && terms_find(terms, "propertyNames")) return check_names(c, terms, names);

    /* Who lists the properties and says no more does not want the model to invent others. */
    const json_t *others = terms_find(terms, "additionalProperties");
    bool is_wanted = others ? !json_is_false(others)
                            : !terms_find(terms, "properties") || object->least > n_names;
    if (!is_wanted && !n_patterns) return 0;
    if (!n_names) return add_key_rule(c, terms, &object->other_key);
    object->other_key = compile_other_key(c, names);
    return object->other_key ? 0 : -1;
}

static struct span with_colon(struct compiler *c, struct span text) {
    char *copy = memcpy(arena_alloc(c->arena, text.size + 1, 1), text.data, text.size);
    copy[text.size] = ':';
    return (struct span){copy, text.size + 1};
}

static void spell_key(struct compiler *c, const char *name, struct property *property) {
    json_t *string = json_string_nocheck(name);
    struct span text = span_of(name), quoted = scalars_spell(c->arena, string);
    json_decref(string);
    bool is_plain = text.size > 0 && quoted.size == text.size + 2 && !strpbrk(name, ":,{}[]'<") &&
                    name[0] != ' ' && name[text.size - 1] != ' ';
    property->name = (struct span){arena_copy(c->arena, text), text.size};
    property->key = with_colon(c, quoted);
    property->bare_key = is_plain ? with_colon(c, text) : property->key;
}

static int fill_object(struct compiler *c, const struct terms *terms, json_t *names,
                       struct object *object) {
    if (list_properties(c, terms, names) < 0) return -1;
    object->properties = arena_alloc(c->arena, json_object_size(names), sizeof *object->properties);
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        const char *name = json_object_iter_key(at);
        const struct rule *value =
            compile_part(c, terms, (struct part){property_in, ".", .name = name});
        if (!value) return -1;
        struct property *property = &object->properties[object->n_properties++];
        *property =
            (struct property){.value = value, .required = json_is_true(json_object_iter_value(at))};
        spell_key(c, name, property);
    }
    return add_others(c, terms, names, object);
}

static int add_object(struct compiler *c, struct rule *rule, const struct terms *terms) {
    struct shape shape = {.kind = SHAPE_OBJECT, .types = TYPE_OBJECT, .object = {0}};
    struct object *object = &shape.object;
    scalars_counts(terms, "minProperties", "maxProperties", &object->least, &object->most);
    json_t *names = json_object();
    int status = fill_object(c, terms, names, object);
    json_decref(names);
    if (status < 0) return -1;
    uint32_t n_required = 0;
    for (uint32_t i = 0; i < object->n_properties; i++)
        n_required += object->properties[i].required;
    if (max_u64(object->least, n_required) > object->most) return 0;
    if (object->least <= n_required) object->least = 0;
    if (object->least > 0 && object->n_properties > RULE_MAX_UNORDERED)
        return err_set(c->err, EINVAL, "\"minProperties\" is not supported beside over %d names",
                       RULE_MAX_UNORDERED);
    c->has_sets |= object->least > 1 && object->other_key;
    return append(c, rule, &shape);
}

static int add_shapes(struct compiler *c, struct rule *rule, struct terms *terms);

/* Adds the shapes of each branch in turn, taken together with all the other terms. */
static int add_branches(struct compiler *c, struct rule *rule, struct terms *terms, int index,
                        json_t **choice) {
    json_t *branches = *choice;
    bool exclusive = choice == &terms->at[index].one_of;
    int n_terms = terms->count;
    struct branch branch = {.rule = rule, .start = rule->n_shapes};
    if (exclusive) branch.path = arena_copy(c->arena, buffer_span(&c->path));
    *choice = NULL;
    for (size_t i = 0; i < json_array_size(branches); i++) {
        branch.first = rule->n_shapes;
        if (terms_add(terms, json_array_get(branches, i), terms->at[index].base, index, c->err) <
                0 ||
            add_shapes(c, rule, terms) < 0)
            return -1;
        branch.end = rule->n_shapes;
        if (exclusive && branch.end > branch.first) LIST_PUSH(&c->branches, branch);
        terms->count = n_terms;
        terms->impossible = false;
    }
    *choice = branches;
    return 0;
}

static int add_shapes(struct compiler *c, struct rule *rule, struct terms *terms) {
    if (arena_spend(c->arena, STEPS_PER_TERM * (terms->count + 1), c->err) < 0) return -1;
    if (terms->impossible) return 0;
    for (int i = 0; i < terms->count; i++) {
        if (terms->at[i].any_of) return add_branches(c, rule, terms, i, &terms->at[i].any_of);
        if (terms->at[i].one_of) return add_branches(c, rule, terms, i, &terms->at[i].one_of);
    }
    unsigned types;
    if (scalars_types(terms, &types, c->err) < 0) return -1;
    if (terms_find(terms, "const") || terms_find(terms, "enum"))
        return add_literals(c, rule, terms, types);

    unsigned words = types & (TYPE_NULL | TYPE_BOOLEAN), numbers = types & TYPE_NUMBER;
    if (words && add_words(c, rule, words) < 0) return -1;
    if (numbers && add_number(c, rule, terms, numbers) < 0) return -1;
    if ((types & TYPE_STRING) && add_string(c, rule, terms) < 0) return -1;
    if ((types & TYPE_ARRAY) && add_array(c, rule, terms) < 0) return -1;
    return types & TYPE_OBJECT ? add_object(c, rule, terms) : 0;
}

/* The result may still be in the making, further up the stack. */
static const struct rule *compile(struct compiler *c, struct terms *terms) {
    if (arena_spend(c->arena, STEPS_PER_TERM * (terms->count + 1), c->err) < 0) return NULL;
    struct buffer identity = {0};
    terms_identify(terms, &identity);
    uint32_t id = interner_add(&c->identities, identity.data, identity.size);
    buffer_fini(&identity);
    if (id < LIST_COUNT(&c->rules, void *)) return LIST_ITEMS(&c->rules, struct rule *)[id];

    if (c->nesting == MAX_NESTING) {
        err_format(c->err, EINVAL, "schemas nest more than %d deep", MAX_NESTING);
        return NULL;
    }
    struct rule *rule = arena_alloc(c->arena, 1, sizeof *rule);
    rule->depth = RULE_NEVER;
    buffer_append(&c->rules, (struct span){(const char *)&rule, sizeof(void *)});
    c->nesting++;
    int status = add_shapes(c, rule, terms);
    c->nesting--;
    return status < 0 ? NULL : rule;
}

/* "oneOf" is "anyOf" as long as no value fits two branches. */
static int check_branch(struct compiler *c, const struct branch *branch) {
    const struct shape *shapes[RULE_MAX_SHAPES] = {0};
    uint32_t count = 0;
    for (const struct shape *shape = branch->rule->shapes; shape; shape = shape->next)
        shapes[count++] = shape;
    for (uint32_t i = branch->start; i < branch->first; i++) {
        for (uint32_t j = branch->first; j < branch->end; j++) {
            if (shapes_are_disjoint(shapes[i], shapes[j], c->arena)) continue;
            c->path.size = 0;
            buffer_append(&c->path, span_of(branch->path));
            if (arena_spend(c->arena, 0, c->err) < 0) return -1;
            return err_set(c->err, EINVAL,
                           "\"oneOf\" is not supported where a value might fit two branches; use "
                           "\"anyOf\", or give each a required property with its own \"const\"");
        }
    }
    return 0;
}

static const struct rule *compile_root(struct compiler *c, json_t *schema) {
    struct terms terms = {0};
    if (terms_add(&terms, schema, schema, TERM_NONE, c->err) < 0) return NULL;
    const struct rule *root = compile(c, &terms);
    if (!root) return NULL;
    rules_measure(LIST_ITEMS(&c->rules, struct rule *), LIST_COUNT(&c->rules, void *));
    for (size_t i = 0; i < LIST_COUNT(&c->branches, struct branch); i++)
        if (check_branch(c, &LIST_ITEMS(&c->branches, struct branch)[i]) < 0) return NULL;
    for (size_t i = 0; i < LIST_COUNT(&c->rules, void *); i++)
        LIST_ITEMS(&c->rules, struct rule *)[i]->may_have_sets = c->has_sets;
    if (root->depth != RULE_NEVER) return root;
    err_format(c->err, EINVAL,
               "no value satisfies it with numbers of 64 bits and %d levels of nesting",
               RULE_MAX_DEPTH);
    return NULL;
}

const struct rule *schema_compile(json_t *schema, struct arena *arena, struct err *err) {
    struct compiler c = {
        .arena = arena, .scalars = {.arena = arena}, .own_schemas = json_array(), .err = err};
    buffer_push(&c.path, '$');
    const struct rule *root = compile_root(&c, schema);
    if (!root) err_prefix(err, "the schema for %.*s", (int)c.path.size, c.path.data);
    json_decref(c.own_schemas);
    scalars_fini(&c.scalars);
    interner_fini(&c.identities);
    buffer_fini(&c.rules);
    buffer_fini(&c.branches);
    buffer_fini(&c.path);
    return root;
}
