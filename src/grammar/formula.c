#include "grammar/formula.h"

#include <assert.h>

fb_formula *fb_formula_new(fb_logic *l, fb_formula_kind kind, unsigned types)
{
    fb_formula *formula = FB_NEW(l->c, fb_formula, 1);

    formula->kind = kind;
    formula->types = types;
    formula->place = l->c->place;
    return formula;
}

fb_formula *fb_formula_type(fb_logic *l, unsigned types)
{
    return fb_formula_new(l, FB_TYPE, types);
}

fb_formula *fb_formula_true(fb_logic *l)
{
    if (!l->truth)
        l->truth = fb_formula_new(l, FB_ALL_OF, 0);
    return l->truth;
}

fb_formula *fb_formula_false(fb_logic *l)
{
    if (!l->falsehood)
        l->falsehood = fb_formula_new(l, FB_ANY_OF, 0);
    return l->falsehood;
}

fb_formula *fb_formula_not(fb_logic *l, fb_formula *formula)
{
    if (formula == l->truth)
        return fb_formula_false(l);
    if (formula == l->falsehood)
        return fb_formula_true(l);
    if (!formula->negation) {
        fb_formula *negation = fb_formula_new(l, FB_NOT, 0);

        negation->place = formula->place;
        negation->child = negation->negation = formula;
        formula->negation = negation;
    }
    return formula->negation;
}

fb_formula *fb_formula_pair(fb_logic *l, fb_formula_kind kind, fb_formula *a, fb_formula *b)
{
    fb_formula *pair = fb_formula_new(l, kind, 0);

    FB_PUSH(l->c, pair->parts, a);
    FB_PUSH(l->c, pair->parts, b);
    return pair;
}

fb_formula *fb_formula_count(fb_logic *l, fb_formula_kind kind, unsigned types, uint32_t count)
{
    fb_formula *fact = fb_formula_new(l, kind, types);

    fact->count = count;
    return fact;
}

fb_formula *fb_formula_has_key(fb_logic *l, fb_text name)
{
    fb_formula *fact = fb_formula_new(l, FB_HAS_KEY, FB_TYPE_OBJECT);

    fact->name = name;
    return fact;
}

fb_formula *fb_formula_member(fb_logic *l, fb_text name, fb_formula *child)
{
    fb_formula *fact = fb_formula_new(l, FB_MEMBER, FB_TYPE_OBJECT);

    fact->name = name;
    fact->child = child;
    return fact;
}

fb_formula *fb_formula_items(fb_logic *l, fb_formula_kind kind, uint32_t index, fb_formula *child)
{
    fb_formula *fact = fb_formula_count(l, kind, FB_TYPE_ARRAY, index);

    fact->child = child;
    return fact;
}

fb_formula *fb_formula_strings(fb_logic *l, unsigned types, fb_texts strings)
{
    fb_formula *fact = fb_formula_new(l, FB_SPELLED, types);

    fact->dfa = fb_dfa_from_strings(l->c, strings.items, strings.count);
    fact->names = strings;
    return fb_formula_pair(l, FB_ALL_OF, fb_formula_type(l, types), fact);
}

static fb_formula *copy_as(fb_logic *l, const fb_formula *fact, fb_formula_kind kind)
{
    fb_formula *copy = fb_formula_count(l, kind, fact->types, fact->count);

    copy->bound = fact->bound;
    copy->dfa = fact->dfa;
    copy->key_rule = fact->key_rule;
    if (fact->child) {
        copy->names = fact->names;
        copy->child = fb_formula_not(l, fact->child);
    }
    return copy;
}

static fb_formula *contradict(fb_logic *l, const fb_formula *fact)
{
    fb_formula *other;

    switch (fact->kind) {
    case FB_SPELLED:
        other = copy_as(l, fact, FB_SPELLED);
        other->dfa = fb_dfa_not(l->c, fact->dfa);
        return other;
    case FB_COMPARES:
        other = copy_as(l, fact, FB_COMPARES);
        other->orders = FB_ANY_ORDER & ~fact->orders;
        return other;
    case FB_AT_LEAST:
        return fact->count ? fb_formula_count(l, FB_AT_MOST, fact->types, fact->count - 1)
                           : fb_formula_false(l);
    case FB_AT_MOST:
        return fb_formula_count(l, FB_AT_LEAST, fact->types, fact->count + 1);
    case FB_HAS_KEY:
        return fb_formula_member(l, fact->name, fb_formula_false(l));
    case FB_MEMBER:
        return fb_formula_pair(l, FB_ALL_OF, fb_formula_has_key(l, fact->name),
                               fb_formula_member(l, fact->name, fb_formula_not(l, fact->child)));
    case FB_ITEM:
        return fb_formula_pair(l, FB_ALL_OF,
                               fb_formula_count(l, FB_AT_LEAST, FB_TYPE_ARRAY, fact->count + 1),
                               copy_as(l, fact, FB_ITEM));
    case FB_EVERY_KEY:
        return copy_as(l, fact, FB_SOME_KEY);
    case FB_SOME_KEY:
        return copy_as(l, fact, FB_EVERY_KEY);
    case FB_EVERY_ITEM:
        return copy_as(l, fact, FB_SOME_ITEM);
    case FB_SOME_ITEM:
        return copy_as(l, fact, FB_EVERY_ITEM);
    default:
        assert(fact->kind == FB_UNIQUE || fact->kind == FB_UNKNOWN);
        return copy_as(l, fact, FB_UNKNOWN);
    }
}

fb_formula *fb_formula_opposite(fb_logic *l, fb_formula *fact)
{
    if (!fact->opposite) {
        const fb_datum *outer = l->c->place;

        l->c->place = fact->place;
        fact->opposite =
            fb_formula_pair(l, FB_ALL_OF, fb_formula_type(l, fact->types), contradict(l, fact));
        l->c->place = outer;
    }
    return fact->opposite;
}

static void add_conjunct(fb_logic *l, fb_formulas *conjuncts, fb_formula *part)
{
    /* A schema that is only a $ref stands for its target. A cycle of them is refused later. */
    for (int i = 0; i < FB_MAX_NESTING && part->kind == FB_ALL_OF && part->parts.count == 1; i++)
        part = part->parts.items[0];
    if (part->kind == FB_ALL_OF && (part->joined || part->parts.count == 0)) {
        for (size_t i = 0; i < part->parts.count; i++)
            add_conjunct(l, conjuncts, part->parts.items[i]);
        return;
    }
    fb_spend(l->c, 1 + conjuncts->count);
    for (size_t i = 0; i < conjuncts->count; i++)
        if (conjuncts->items[i] == part)
            return;
    FB_PUSH(l->c, *conjuncts, part);
}

fb_formula *fb_formula_join(fb_logic *l, fb_formulas parts)
{
    fb_formulas conjuncts = {0};
    fb_memo_entry *entry;

    for (size_t i = 0; i < parts.count; i++) {
        if (parts.items[i] == l->falsehood)
            return l->falsehood;
        add_conjunct(l, &conjuncts, parts.items[i]);
    }
    if (conjuncts.count < 2)
        return conjuncts.count ? conjuncts.items[0] : fb_formula_true(l);
    entry = fb_memo_at(l->c, &l->conjunctions, conjuncts.items,
                       conjuncts.count * sizeof *conjuncts.items);
    if (!entry->pointer) {
        fb_formula *joined = fb_formula_new(l, FB_ALL_OF, 0);

        joined->place = conjuncts.items[0]->place;
        joined->parts = conjuncts;
        joined->joined = true;
        entry->pointer = joined;
    }
    return entry->pointer;
}

fb_formula *fb_formula_both(fb_logic *l, fb_formula *a, fb_formula *b)
{
    return fb_formula_join(l, (fb_formulas){(fb_formula *[]){a, b}, 2, 2});
}
