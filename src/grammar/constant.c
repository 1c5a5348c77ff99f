/* The values of `enum` and `const` as formulas. */
#include "grammar/formula.h"

static bool is_plain_integer(const fb_datum *value)
{
    fb_scanner s = fb_scanner_over(NULL, value->text);

    return value->kind == FB_DATUM_NUMBER && !fb_text_equal(value->text, FB_TEXT("-0")) &&
           fb_scan_while(&s, "-" FB_DIGITS).length == value->text.length;
}

static fb_formula *equal_number(fb_logic *l, const fb_datum *value)
{
    fb_formula *fact = fb_formula_new(l, FB_COMPARES, FB_TYPE_NUMBER);

    fact->bound = fb_decimal_parse(l->c, value->text);
    fact->orders = FB_EQUAL;
    return fb_formula_pair(l, FB_ALL_OF, fb_formula_type(l, FB_TYPE_NUMBER), fact);
}

static fb_formula *equal_array(fb_logic *l, const fb_datum *array)
{
    fb_formula *all =
        fb_formula_pair(l, FB_ALL_OF, fb_formula_type(l, FB_TYPE_ARRAY),
                        fb_formula_count(l, FB_AT_LEAST, FB_TYPE_ARRAY, array->count));
    uint32_t index = 0;

    FB_PUSH(l->c, all->parts, fb_formula_count(l, FB_AT_MOST, FB_TYPE_ARRAY, array->count));
    FB_EACH_CHILD (item, array)
        FB_PUSH(l->c, all->parts,
                fb_formula_items(l, FB_ITEM, index++, fb_formula_constants(l, item, false)));
    return all;
}

static fb_formula *equal_object(fb_logic *l, const fb_datum *object)
{
    fb_formula *others = fb_formula_new(l, FB_EVERY_KEY, FB_TYPE_OBJECT);
    fb_formula *all = fb_formula_new(l, FB_ALL_OF, 0);

    FB_PUSH(l->c, all->parts, fb_formula_type(l, FB_TYPE_OBJECT));
    FB_EACH_CHILD (member, object) {
        fb_formula *fact =
            fb_formula_member(l, member->key, fb_formula_constants(l, member, false));

        FB_PUSH(l->c, others->names, member->key);
        FB_PUSH(l->c, all->parts, fb_formula_has_key(l, member->key));
        FB_PUSH(l->c, all->parts, fact);
    }
    others->names = fb_texts_sorted(l->c, others->names.items, others->names.count);
    others->child = fb_formula_false(l);
    FB_PUSH(l->c, all->parts, others);
    return all;
}

fb_formula *fb_formula_constants(fb_logic *l, const fb_datum *first, bool siblings)
{
    static const unsigned simple_types[] = {[FB_DATUM_NULL] = FB_TYPE_NULL,
                                            [FB_DATUM_FALSE] = FB_TYPE_FALSE,
                                            [FB_DATUM_TRUE] = FB_TYPE_TRUE};
    fb_formula *any = fb_formula_new(l, FB_ANY_OF, 0);
    fb_texts strings = {0}, integers = {0}; /* Each list shares one automaton. */
    unsigned types = 0;

    for (const fb_datum *value = first; value; value = siblings ? value->next : NULL) {
        if (value->kind == FB_DATUM_STRING)
            FB_PUSH(l->c, strings, value->text);
        else if (is_plain_integer(value))
            FB_PUSH(l->c, integers, value->text);
        else if (value->kind == FB_DATUM_NUMBER)
            FB_PUSH(l->c, any->parts, equal_number(l, value));
        else if (value->kind == FB_DATUM_ARRAY)
            FB_PUSH(l->c, any->parts, equal_array(l, value));
        else if (value->kind == FB_DATUM_OBJECT)
            FB_PUSH(l->c, any->parts, equal_object(l, value));
        else
            types |= simple_types[value->kind];
    }
    if (strings.count)
        FB_PUSH(l->c, any->parts, fb_formula_strings(l, FB_TYPE_STRING, strings));
    if (integers.count)
        FB_PUSH(l->c, any->parts, fb_formula_strings(l, FB_TYPE_INTEGER, integers));
    if (types)
        FB_PUSH(l->c, any->parts, fb_formula_type(l, types));
    return any->parts.count == 1 ? any->parts.items[0] : any;
}
