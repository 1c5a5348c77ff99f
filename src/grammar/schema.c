/* The keywords of JSON Schema, drafts 4 to 2020-12, as formulas. Unknown keywords are annotations.
 */
#include "base/numbers.h"
#include "grammar/coverage.h"
#include "grammar/formats.h"
#include "grammar/formula.h"
#include "grammar/reference.h"

typedef struct {
    fb_logic *l;
    fb_compiler *c;
    fb_references references;
    fb_patterns patterns;
    fb_memo formulas;
    fb_formulas unread; /* Queued, so that chains of references do not deepen the stack. */
} reader;

typedef struct keyword {
    fb_text name;
    fb_formula *(*read)(reader *, const fb_datum *value, const struct keyword *);
    unsigned types;
    int variant;
} keyword;

static const fb_datum *expect(const reader *r, const fb_datum *value, fb_datum_kind kind)
{
    static const char *const names[] = {"null",     "a boolean", "a boolean", "a number",
                                        "a string", "an array",  "an object"};

    if (value->kind != kind)
        fb_refuse(r->c, "expected %s, found %s", names[kind], names[value->kind]);
    return value;
}

static const fb_datum *sibling(const reader *r, const fb_datum *value, const char *name)
{
    return fb_datum_get(r->c, value->parent, name);
}

static fb_formula *subschema(reader *r, const fb_datum *schema)
{
    fb_memo_entry *entry;

    if (schema->kind == FB_DATUM_TRUE)
        return fb_formula_true(r->l);
    if (schema->kind == FB_DATUM_FALSE)
        return fb_formula_false(r->l);
    if (schema->kind != FB_DATUM_OBJECT) {
        r->c->place = schema;
        fb_refuse(r->c, "expected a schema: an object or a boolean");
    }
    entry = fb_memo_at(r->c, &r->formulas, &schema, sizeof schema);
    if (!entry->pointer) {
        fb_formula *formula = fb_formula_new(r->l, FB_ALL_OF, 0);

        formula->place = schema;
        FB_PUSH(r->c, r->unread, formula);
        entry->pointer = formula;
    }
    return entry->pointer;
}

static fb_formula *spelled(const reader *r, unsigned types, const fb_dfa *dfa)
{
    fb_formula *fact = fb_formula_new(r->l, FB_SPELLED, types);

    fact->dfa = dfa;
    return fact;
}

static fb_decimal number_of(const reader *r, const fb_datum *value)
{
    return fb_decimal_parse(r->c, expect(r, value, FB_DATUM_NUMBER)->text);
}

/* Counts too large ever to be reached come out as FB_UNBOUNDED. */
static uint32_t count_of(const reader *r, const fb_datum *value)
{
    fb_decimal number = number_of(r, value);
    uint32_t count = 0;

    if (number.negative || (int)number.digits.length > number.point)
        fb_refuse(r->c, "expected a whole number, zero or more");
    if (number.point > 9)
        return FB_UNBOUNDED;
    for (size_t i = 0; i < (size_t)number.point; i++)
        count = 10 * count + (i < number.digits.length ? (uint32_t)number.digits.data[i] - '0' : 0);
    return count;
}

/* Any value */

static unsigned type_named(const reader *r, const fb_datum *name)
{
    static const struct {
        const char *name;
        unsigned types;
    } known[] = {{"string", FB_TYPE_STRING}, {"object", FB_TYPE_OBJECT},
                 {"array", FB_TYPE_ARRAY},   {"integer", FB_TYPE_INTEGER},
                 {"number", FB_TYPE_NUMBER}, {"boolean", FB_TYPE_FALSE | FB_TYPE_TRUE},
                 {"null", FB_TYPE_NULL}};

    for (size_t i = 0; i < FB_COUNT(known); i++)
        if (fb_text_equal(expect(r, name, FB_DATUM_STRING)->text, fb_text_of(known[i].name)))
            return known[i].types;
    fb_refuse(r->c, "\"%.*s\" is not one of JSON's types", FB_QUOTE(name->text));
}

static fb_formula *read_type(reader *r, const fb_datum *value, const keyword *k)
{
    unsigned types = value->kind == FB_DATUM_ARRAY ? 0 : type_named(r, value);

    (void)k;
    FB_EACH_CHILD (name, value)
        types |= type_named(r, name);
    return fb_formula_type(r->l, types);
}

static fb_formula *read_constants(reader *r, const fb_datum *value, const keyword *k)
{
    bool is_list = k->variant;

    return fb_formula_constants(r->l, is_list ? expect(r, value, FB_DATUM_ARRAY)->first : value,
                                is_list);
}

static fb_formula *read_in_place(reader *r, const fb_datum *value, const keyword *k)
{
    return k->variant == FB_NOT ? fb_formula_not(r->l, subschema(r, value))
                                : subschema(r, fb_reference_follow(&r->references, value));
}

static fb_formula *read_combination(reader *r, const fb_datum *value, const keyword *k)
{
    fb_formula *combination = fb_formula_new(r->l, k->variant, 0);

    FB_EACH_CHILD (schema, expect(r, value, FB_DATUM_ARRAY))
        FB_PUSH(r->c, combination->parts, subschema(r, schema));
    return combination;
}

static fb_formula *branch(const reader *r, fb_formula *test, fb_formula *then,
                          fb_formula *otherwise)
{
    return fb_formula_pair(r->l, FB_ANY_OF, fb_formula_pair(r->l, FB_ALL_OF, test, then),
                           fb_formula_pair(r->l, FB_ALL_OF, fb_formula_not(r->l, test), otherwise));
}

static fb_formula *read_if(reader *r, const fb_datum *value, const keyword *k)
{
    const fb_datum *then = sibling(r, value, "then"), *otherwise = sibling(r, value, "else");
    fb_formula *truth = fb_formula_true(r->l);

    (void)k;
    if (!then && !otherwise)
        return truth;
    return branch(r, subschema(r, value), then ? subschema(r, then) : truth,
                  otherwise ? subschema(r, otherwise) : truth);
}

static fb_formula *read_unsupported(reader *r, const fb_datum *value, const keyword *k)
{
    (void)value, (void)k;
    fb_refuse(r->c, "this keyword cannot be enforced");
}

static fb_formula *read_count(reader *r, const fb_datum *value, const keyword *k)
{
    uint32_t count = count_of(r, value);

    if (k->variant == FB_AT_LEAST && count > FB_MAX_REPEAT)
        fb_refuse(r->c, "the count is above the limit of %d", FB_MAX_REPEAT);
    return count == FB_UNBOUNDED ? fb_formula_true(r->l)
                                 : fb_formula_count(r->l, k->variant, k->types, count);
}

/* Numbers and strings */

static fb_formula *read_bound(reader *r, const fb_datum *value, const keyword *k)
{
    fb_formula *fact = fb_formula_new(r->l, FB_COMPARES, FB_TYPE_NUMBER);

    fact->orders = (unsigned)k->variant;
    /* In draft 4 the exclusive keywords are flags on the other two. */
    if (fact->orders & FB_EQUAL) {
        const fb_datum *flag =
            sibling(r, value, fact->orders & FB_ABOVE ? "exclusiveMinimum" : "exclusiveMaximum");

        if (flag && flag->kind == FB_DATUM_TRUE)
            fact->orders &= ~FB_EQUAL;
    } else if (value->kind == FB_DATUM_TRUE || value->kind == FB_DATUM_FALSE) {
        return fb_formula_true(r->l);
    }
    fact->bound = number_of(r, value);
    return fact;
}

static fb_formula *read_multiple(reader *r, const fb_datum *value, const keyword *k)
{
    return spelled(r, k->types, fb_decimal_multiples(r->c, number_of(r, value)));
}

static fb_formula *with_lengths(const reader *r, fb_formula *fact, fb_range lengths)
{
    if (lengths.low > 0)
        fact = fb_formula_pair(r->l, FB_ALL_OF, fact,
                               fb_formula_count(r->l, FB_AT_LEAST, FB_TYPE_STRING, lengths.low));
    if (lengths.high != FB_UNBOUNDED)
        fact = fb_formula_pair(r->l, FB_ALL_OF, fact,
                               fb_formula_count(r->l, FB_AT_MOST, FB_TYPE_STRING, lengths.high));
    return fact;
}

static fb_formula *read_pattern(reader *r, const fb_datum *value, const keyword *k)
{
    fb_text source = expect(r, value, FB_DATUM_STRING)->text;
    fb_range lengths = fb_regex_take_lengths(r->c, &source);
    fb_formula *fact = spelled(r, k->types, fb_patterns_find(r->c, &r->patterns, source, false));

    if (fb_regex_may_be_disputed(source))
        fact->agreed = fb_patterns_find(r->c, &r->patterns, source, true);
    return with_lengths(r, fact, lengths);
}

static fb_formula *read_format(reader *r, const fb_datum *value, const keyword *k)
{
    fb_format format = fb_format_find(r->c, expect(r, value, FB_DATUM_STRING)->text);

    if (!format.dfa)
        return fb_formula_true(r->l);
    return with_lengths(r, spelled(r, k->types, format.dfa), (fb_range){0, format.max_length});
}

/* additionalProperties, unevaluatedItems and their like */

enum { ADDITIONAL, UNEVALUATED };

static fb_formula *read_rest(reader *r, const fb_datum *value, const keyword *k)
{
    fb_formula *child = subschema(r, value), *fact;
    fb_coverage covered;

    if (child == r->l->truth)
        return child;
    covered = fb_coverage_beside(&r->references, &r->patterns, value, k->types == FB_TYPE_ARRAY,
                                 k->variant == UNEVALUATED);
    if (covered.everything)
        return fb_formula_true(r->l);
    if (covered.is_array)
        return fb_formula_items(r->l, FB_EVERY_ITEM, covered.items, child);
    fact = fb_formula_new(r->l, FB_EVERY_KEY, FB_TYPE_OBJECT);
    fact->child = child;
    fact->names = fb_texts_sorted(r->c, covered.names.items, covered.names.count);
    fact->dfa = covered.unmatched;
    return fact;
}

/* Objects */

static fb_formula *read_properties(reader *r, const fb_datum *value, const keyword *k)
{
    fb_formula *all = fb_formula_new(r->l, FB_ALL_OF, 0);

    FB_EACH_CHILD (member, expect(r, value, FB_DATUM_OBJECT)) {
        fb_formula *fact = fb_formula_new(r->l, k->variant, FB_TYPE_OBJECT);

        fact->child = subschema(r, member);
        fact->declares = true;
        if (k->variant == FB_MEMBER)
            fact->name = member->key;
        else
            fact->dfa = fb_patterns_find(r->c, &r->patterns, member->key, false);
        FB_PUSH(r->c, all->parts, fact);
    }
    return all;
}

static fb_formula *read_required(reader *r, const fb_datum *value, const keyword *k)
{
    fb_formula *all = fb_formula_new(r->l, FB_ALL_OF, 0);

    (void)k;
    FB_EACH_CHILD (name, expect(r, value, FB_DATUM_ARRAY))
        FB_PUSH(r->c, all->parts, fb_formula_has_key(r->l, expect(r, name, FB_DATUM_STRING)->text));
    return all;
}

static fb_formula *read_property_names(reader *r, const fb_datum *value, const keyword *k)
{
    fb_formula *fact = fb_formula_new(r->l, FB_EVERY_KEY, k->types);

    fact->key_rule = fb_formula_not(r->l, subschema(r, value));
    fact->child = fb_formula_false(r->l);
    return fact;
}

static fb_formula *read_dependencies(reader *r, const fb_datum *value, const keyword *k)
{
    fb_formula *all = fb_formula_new(r->l, FB_ALL_OF, 0);

    FB_EACH_CHILD (member, expect(r, value, FB_DATUM_OBJECT)) {
        fb_formula *absent = fb_formula_member(r->l, member->key, fb_formula_false(r->l));
        fb_formula *then =
            member->kind == FB_DATUM_ARRAY ? read_required(r, member, k) : subschema(r, member);

        FB_PUSH(r->c, all->parts, branch(r, absent, fb_formula_true(r->l), then));
    }
    return all;
}

/* Arrays */

static fb_formula *read_tuple(reader *r, const fb_datum *value, const keyword *k)
{
    fb_formula *all = fb_formula_new(r->l, FB_ALL_OF, 0);
    uint32_t index = 0;

    (void)k;
    FB_EACH_CHILD (schema, expect(r, value, FB_DATUM_ARRAY))
        FB_PUSH(r->c, all->parts, fb_formula_items(r->l, FB_ITEM, index++, subschema(r, schema)));
    return all;
}

static fb_formula *read_items(reader *r, const fb_datum *value, const keyword *k)
{
    return (value->kind == FB_DATUM_ARRAY ? read_tuple : read_rest)(r, value, k);
}

static fb_formula *read_additional_items(reader *r, const fb_datum *value, const keyword *k)
{
    const fb_datum *items = sibling(r, value, "items");

    return items && items->kind == FB_DATUM_ARRAY ? read_rest(r, value, k) : fb_formula_true(r->l);
}

static fb_formula *read_contains(reader *r, const fb_datum *value, const keyword *k)
{
    const fb_datum *least = sibling(r, value, "minContains"),
                   *most = sibling(r, value, "maxContains");
    uint32_t min = least ? count_of(r, least) : 1;

    if (most || min > 1) {
        r->c->place = most ? most : least;
        return read_unsupported(r, value, k);
    }
    return min ? fb_formula_items(r->l, FB_SOME_ITEM, 0, subschema(r, value))
               : fb_formula_true(r->l);
}

static fb_formula *read_unique(reader *r, const fb_datum *value, const keyword *k)
{
    if (value->kind == FB_DATUM_FALSE)
        return fb_formula_true(r->l);
    expect(r, value, FB_DATUM_TRUE);
    return fb_formula_new(r->l, FB_UNIQUE, k->types);
}

#define NAME(text)                                                                                 \
    {                                                                                              \
        text, sizeof(text) - 1                                                                     \
    }

/* In the order in which they apply: plain facts first, as they prune the branches of the rest. */
static const keyword keywords[] = {
    {NAME("type"), read_type, FB_TYPE_ANY, 0},
    {NAME("properties"), read_properties, FB_TYPE_OBJECT, FB_MEMBER},
    {NAME("required"), read_required, FB_TYPE_OBJECT, 0},
    {NAME("patternProperties"), read_properties, FB_TYPE_OBJECT, FB_EVERY_KEY},
    {NAME("additionalProperties"), read_rest, FB_TYPE_OBJECT, ADDITIONAL},
    {NAME("unevaluatedProperties"), read_rest, FB_TYPE_OBJECT, UNEVALUATED},
    {NAME("propertyNames"), read_property_names, FB_TYPE_OBJECT, 0},
    {NAME("minProperties"), read_count, FB_TYPE_OBJECT, FB_AT_LEAST},
    {NAME("maxProperties"), read_count, FB_TYPE_OBJECT, FB_AT_MOST},
    {NAME("prefixItems"), read_tuple, FB_TYPE_ARRAY, 0},
    {NAME("items"), read_items, FB_TYPE_ARRAY, ADDITIONAL},
    {NAME("additionalItems"), read_additional_items, FB_TYPE_ARRAY, ADDITIONAL},
    {NAME("unevaluatedItems"), read_rest, FB_TYPE_ARRAY, UNEVALUATED},
    {NAME("contains"), read_contains, FB_TYPE_ARRAY, 0},
    {NAME("uniqueItems"), read_unique, FB_TYPE_ARRAY, 0},
    {NAME("minItems"), read_count, FB_TYPE_ARRAY, FB_AT_LEAST},
    {NAME("maxItems"), read_count, FB_TYPE_ARRAY, FB_AT_MOST},
    {NAME("pattern"), read_pattern, FB_TYPE_STRING, 0},
    {NAME("format"), read_format, FB_TYPE_STRING, 0},
    {NAME("minLength"), read_count, FB_TYPE_STRING, FB_AT_LEAST},
    {NAME("maxLength"), read_count, FB_TYPE_STRING, FB_AT_MOST},
    {NAME("minimum"), read_bound, FB_TYPE_NUMBER, FB_ABOVE | FB_EQUAL},
    {NAME("maximum"), read_bound, FB_TYPE_NUMBER, FB_BELOW | FB_EQUAL},
    {NAME("exclusiveMinimum"), read_bound, FB_TYPE_NUMBER, FB_ABOVE},
    {NAME("exclusiveMaximum"), read_bound, FB_TYPE_NUMBER, FB_BELOW},
    {NAME("multipleOf"), read_multiple, FB_TYPE_NUMBER, 0},
    {NAME("const"), read_constants, FB_TYPE_ANY, false},
    {NAME("enum"), read_constants, FB_TYPE_ANY, true},
    {NAME("$ref"), read_in_place, FB_TYPE_ANY, FB_ALL_OF},
    {NAME("$dynamicRef"), read_unsupported, FB_TYPE_ANY, 0},
    {NAME("$recursiveRef"), read_unsupported, FB_TYPE_ANY, 0},
    {NAME("allOf"), read_combination, FB_TYPE_ANY, FB_ALL_OF},
    {NAME("anyOf"), read_combination, FB_TYPE_ANY, FB_ANY_OF},
    {NAME("oneOf"), read_combination, FB_TYPE_ANY, FB_ONE_OF},
    {NAME("if"), read_if, FB_TYPE_ANY, 0},
    {NAME("dependencies"), read_dependencies, FB_TYPE_OBJECT, 0},
    {NAME("dependentRequired"), read_dependencies, FB_TYPE_OBJECT, 0},
    {NAME("dependentSchemas"), read_dependencies, FB_TYPE_OBJECT, 0},
    {NAME("not"), read_in_place, FB_TYPE_ANY, FB_NOT},
};

typedef struct {
    reader *r;
    const fb_datum *value;
    const keyword *keyword;
    fb_formula *formula;
} reading;

static void read_keyword(void *argument)
{
    reading *job = argument;

    job->formula = job->keyword->read(job->r, job->value, job->keyword);
}

static void read_schema(reader *r, fb_formula *formula)
{
    const fb_datum *values[FB_COUNT(keywords)] = {0};
    const fb_datum *only =
        r->references.ref_hides_siblings ? fb_datum_get(r->c, formula->place, "$ref") : NULL;

    FB_EACH_CHILD (member, formula->place) {
        /* Null is how many writers leave a keyword unset. */
        if ((only && member != only) ||
            (member->kind == FB_DATUM_NULL && !fb_text_equal(member->key, FB_TEXT("const"))))
            continue;
        for (size_t k = 0; k < FB_COUNT(keywords); k++)
            if (fb_text_equal(member->key, keywords[k].name))
                values[k] = member;
    }
    for (size_t k = 0; k < FB_COUNT(keywords); k++) {
        reading job = {r, values[k], &keywords[k], NULL};

        if (!job.value)
            continue;
        r->c->place = job.value;
        if (!r->l->lenient)
            read_keyword(&job);
        else if (!fb_attempt_optional(r->c, read_keyword, &job))
            job.formula = fb_formula_new(r->l, FB_UNKNOWN, keywords[k].types);
        if (job.formula != r->l->truth)
            FB_PUSH(r->c, formula->parts, job.formula);
    }
}

static bool mentions(const fb_datum *dialect, const char *word)
{
    return dialect && dialect->kind == FB_DATUM_STRING &&
           memmem(dialect->text.data, dialect->text.length, word, strlen(word));
}

fb_formula *fb_schema_read(fb_logic *l, const fb_datum *root)
{
    const fb_datum *dialect = fb_datum_get(l->c, root, "$schema");
    reader r = {l, l->c, .references = {.c = l->c, .root = root}};
    fb_formula *formula;

    r.references.ref_hides_siblings = mentions(dialect, "draft-0");
    r.references.bare_ids = !mentions(dialect, "draft/20");
    l->c->place = dialect;
    if (mentions(dialect, "draft-03") && !l->lenient)
        fb_refuse(l->c, "draft 3 is not supported; drafts 4 to 2020-12 are");
    l->c->place = root;
    formula = subschema(&r, root);
    for (size_t i = 0; i < r.unread.count; i++)
        read_schema(&r, r.unread.items[i]);
    l->c->place = root;
    return formula;
}
