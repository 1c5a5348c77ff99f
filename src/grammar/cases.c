/* Splits a formula into cases. Each branch is taken with the facts gathered so far in hand, and is
 * dropped as soon as they rule it out, so the usual oneOf comes to one case for each branch. */
#include <stdlib.h>

#include "base/numbers.h"
#include "grammar/formula.h"

/* How far the search for a contradiction follows required keys and items. */
enum { MAX_LOOK_DEPTH = FB_MAX_NESTING / 4 };

void fb_fact_give_up(fb_logic *l, const fb_formula *fact, const char *reason)
{
    if (l->lenient)
        return;
    l->c->place = fact->place;
    fb_refuse(l->c, "%s", reason);
}

void fb_case_add(fb_logic *l, fb_case *to, fb_formula *fact)
{
    fb_facts *facts = FB_NEW(l->c, fb_facts, 1);

    *facts = (fb_facts){fact, to->facts};
    to->facts = facts;
    to->size++;
}

fb_formulas fb_case_facts(fb_logic *l, fb_case of, unsigned type)
{
    fb_formula **end = FB_NEW(l->c, fb_formula *, of.size) + of.size, **first = end;

    FB_EACH_FACT (fact, of)
        if (fact->types & type)
            *--first = fact;
    return (fb_formulas){first, (size_t)(end - first), (size_t)(end - first)};
}

fb_range fb_case_counts(fb_case of, unsigned type)
{
    fb_range counts = {0, FB_UNBOUNDED};

    FB_EACH_FACT (fact, of) {
        if (fact->kind == FB_AT_LEAST && fact->types == type)
            counts.low = FB_MAX(counts.low, fact->count);
        if (fact->kind == FB_AT_MOST && fact->types == type)
            counts.high = FB_MIN(counts.high, fact->count);
    }
    return counts;
}

static const fb_dfa *intersect(fb_logic *l, const fb_dfa *a, const fb_dfa *b)
{
    fb_memo_entry *entry = fb_memo_at(l->c, &l->products, (const fb_dfa *[]){a, b}, 2 * sizeof a);

    if (!entry->constant)
        entry->constant = fb_dfa_and(l->c, a, b);
    return entry->constant;
}

const fb_dfa *fb_case_strings(fb_logic *l, fb_case of, bool agreed)
{
    const fb_dfa *strings = fb_dfa_anything();

    FB_EACH_FACT (fact, of)
        if (fact->kind == FB_SPELLED && fact->types == FB_TYPE_STRING)
            strings = intersect(l, strings, agreed && fact->agreed ? fact->agreed : fact->dfa);
    return strings;
}

static const fb_dfa *compare(fb_logic *l, fb_decimal bound, unsigned orders, fb_numeral numeral)
{
    int head[] = {bound.negative, bound.point, (int)orders, numeral};
    char key[sizeof head + 2 * FB_MAX_DECIMAL_PLACES];
    fb_memo_entry *entry;

    memcpy(key, head, sizeof head);
    if (bound.digits.length)
        memcpy(key + sizeof head, bound.digits.data, bound.digits.length);
    entry = fb_memo_at(l->c, &l->comparisons, key, sizeof head + bound.digits.length);
    if (!entry->constant)
        entry->constant = fb_decimal_compare(l->c, bound, orders, numeral);
    return entry->constant;
}

const fb_dfa *fb_case_numerals(fb_logic *l, fb_case of, fb_numeral numeral)
{
    const fb_dfa *numerals = fb_dfa_anything();
    bool well_formed = false;

    FB_EACH_FACT (fact, of) {
        if (fact->kind == FB_SPELLED && (fact->types & FB_TYPE_NUMBER))
            numerals = intersect(l, numerals, fact->dfa);
        if (fact->kind == FB_COMPARES)
            numerals = intersect(l, numerals, compare(l, fact->bound, fact->orders, numeral));
        well_formed |= fact->kind == FB_COMPARES;
    }
    return well_formed ? numerals
                       : intersect(l, numerals, compare(l, (fb_decimal){0}, FB_ANY_ORDER, numeral));
}

const fb_dfa *fb_fact_keys(fb_logic *l, fb_formula *fact)
{
    if (fact->key_rule && !fact->dfa) {
        const fb_dfa *keys = fb_dfa_from_strings(l->c, NULL, 0);
        fb_cases cases =
            fb_cases_of(l, fb_formula_both(l, fb_formula_type(l, FB_TYPE_STRING), fact->key_rule));

        for (size_t i = 0; i < cases.count; i++) {
            fb_range lengths = fb_case_counts(cases.items[i], FB_TYPE_STRING);
            bool known = lengths.low <= lengths.high;

            FB_EACH_FACT (other, cases.items[i])
                known &= other->kind != FB_UNKNOWN;
            if (known)
                keys = fb_dfa_or(l->c, keys,
                                 fb_dfa_and(l->c, fb_case_strings(l, cases.items[i], false),
                                            fb_dfa_from_lengths(l->c, lengths.low, lengths.high)));
        }
        fact->dfa = keys;
    }
    return fact->dfa ? fact->dfa : fb_dfa_anything();
}

bool fb_fact_chooses(fb_logic *l, fb_formula *fact, fb_text name)
{
    fb_spend(l->c, 8);
    if (fact->names.count &&
        bsearch(&name, fact->names.items, fact->names.count, sizeof name, fb_text_compare))
        return false;
    return fb_dfa_matches(l->c, fb_fact_keys(l, fact), name);
}

static fb_formula *join_oldest_first(fb_logic *l, fb_formulas parts)
{
    for (size_t i = 0; i < parts.count / 2; i++) {
        fb_formula *first = parts.items[i];

        parts.items[i] = parts.items[parts.count - 1 - i];
        parts.items[parts.count - 1 - i] = first;
    }
    return fb_formula_join(l, parts);
}

fb_formula *fb_case_member(fb_logic *l, fb_case of, fb_text name)
{
    fb_formulas parts = {0};

    fb_spend(l->c, of.size);
    FB_EACH_FACT (fact, of)
        if ((fact->kind == FB_MEMBER && fb_text_equal(fact->name, name)) ||
            (fact->kind == FB_EVERY_KEY && fb_fact_chooses(l, fact, name)))
            FB_PUSH(l->c, parts, fact->child);
    return join_oldest_first(l, parts);
}

fb_formula *fb_case_item(fb_logic *l, fb_case of, uint32_t index)
{
    fb_formulas parts = {0};

    fb_spend(l->c, of.size);
    FB_EACH_FACT (fact, of)
        if ((fact->kind == FB_ITEM && fact->count == index) ||
            (fact->kind == FB_EVERY_ITEM && fact->count <= index))
            FB_PUSH(l->c, parts, fact->child);
    return join_oldest_first(l, parts);
}

/* Looking for contradictions. Missing one costs time but is safe: the machine drops dead paths. */

static bool string_may_hold(fb_logic *l, fb_case of)
{
    fb_range lengths = fb_case_counts(of, FB_TYPE_STRING);
    const fb_dfa *strings;

    /* A single string is tried directly. A oneOf of constants would else make n^2 automata. */
    FB_EACH_FACT (fact, of) {
        if (fact->kind != FB_SPELLED || fact->types != FB_TYPE_STRING || fact->names.count != 1)
            continue;
        for (const fb_facts *other = of.facts; other; other = other->older)
            if (other->fact->kind == FB_SPELLED && other->fact->types == FB_TYPE_STRING &&
                !fb_dfa_matches(l->c, other->fact->dfa, fact->names.items[0]))
                return false;
        return true;
    }
    strings = fb_case_strings(l, of, false);
    return lengths.low <= lengths.high && fb_dfa_is_live(strings, 0) &&
           strings->distance[0] <= lengths.high;
}

static bool array_may_hold(fb_logic *l, fb_case of)
{
    enum { ITEMS_TRIED = 8 };
    fb_range counts = fb_case_counts(of, FB_TYPE_ARRAY);

    for (uint32_t i = 0; i < FB_MIN(counts.low, ITEMS_TRIED); i++)
        if (!fb_formula_may_hold(l, fb_case_item(l, of, i)))
            return false;
    return counts.low <= counts.high;
}

static bool object_may_hold(fb_logic *l, fb_case of)
{
    fb_range counts = fb_case_counts(of, FB_TYPE_OBJECT);

    FB_EACH_FACT (fact, of)
        if (fact->kind == FB_HAS_KEY && !fb_formula_may_hold(l, fb_case_member(l, of, fact->name)))
            return false;
    return counts.low <= counts.high;
}

/* Takes from the case the types that no value of could meet it. */
static fb_case prune(fb_logic *l, fb_case of)
{
    unsigned spoken = 0;

    fb_spend(l->c, 4 * (size_t)of.size);
    FB_EACH_FACT (fact, of)
        spoken |= fact->types & of.types;
    if ((spoken & FB_TYPE_NUMBER) &&
        !fb_dfa_is_live(
            fb_case_numerals(l, of,
                             of.types & FB_TYPE_FRACTION ? FB_NUMERAL_PLAIN : FB_NUMERAL_INTEGER),
            0))
        of.types &= ~FB_TYPE_NUMBER;
    if ((spoken & FB_TYPE_STRING) && !string_may_hold(l, of))
        of.types &= ~FB_TYPE_STRING;
    if ((spoken & FB_TYPE_ARRAY) && !array_may_hold(l, of))
        of.types &= ~FB_TYPE_ARRAY;
    if ((spoken & FB_TYPE_OBJECT) && !object_may_hold(l, of))
        of.types &= ~FB_TYPE_OBJECT;
    return of;
}

/* Splitting */

static void refine(fb_logic *l, fb_case of, fb_formula *formula, bool holds, fb_cases *out);

static void add_case(fb_logic *l, fb_cases *out, fb_case added)
{
    if (!added.types)
        return;
    if (out->count == FB_MAX_CASES)
        fb_refuse(l->c, "too complex: it comes to more than the limit of %d alternatives",
                  FB_MAX_CASES);
    FB_PUSH(l->c, *out, added);
}

/* As refine, leaving out the results that cannot hold. */
static void branch(fb_logic *l, fb_case of, fb_formula *formula, bool holds, fb_cases *out)
{
    size_t kept = out->count;

    refine(l, of, formula, holds, out);
    for (size_t i = kept; i < out->count; i++) {
        out->items[kept] = prune(l, out->items[i]);
        kept += out->items[kept].types != 0;
    }
    out->count = kept;
}

/* Adds the part of the case where the formula fails. Often that is all of it, unsplit. */
static void subtract(fb_logic *l, fb_case of, fb_formula *formula, fb_cases *out)
{
    size_t first = out->count;
    unsigned shared = 0;

    branch(l, of, formula, true, out);
    while (out->count > first)
        shared |= out->items[--out->count].types;
    add_case(l, out, (fb_case){of.types & ~shared, of.size, of.facts});
    if (shared)
        branch(l, (fb_case){shared, of.size, of.facts}, formula, false, out);
}

/* Narrows the cases from out->items[first] on by each part but `skipped`, which is to hold or to
 * fail. They are worked on at the end of the list, which saves a list for each step. */
static void refine_by_each(fb_logic *l, size_t first, fb_formulas parts, size_t skipped, bool holds,
                           fb_cases *out)
{
    for (size_t p = 0; p < parts.count && out->count > first; p++) {
        size_t end = out->count;

        if (p == skipped)
            continue;
        for (size_t i = first; i < end; i++) {
            if (holds)
                refine(l, out->items[i], parts.items[p], true, out);
            else
                subtract(l, out->items[i], parts.items[p], out);
        }
        memmove(out->items + first, out->items + end, (out->count - end) * sizeof *out->items);
        out->count -= end - first;
    }
}

static void refine_by_all(fb_logic *l, fb_case of, fb_formulas parts, bool holds, fb_cases *out)
{
    size_t first = out->count;

    add_case(l, out, of);
    refine_by_each(l, first, parts, SIZE_MAX, holds, out);
}

static void refine_by_one_of(fb_logic *l, fb_case of, fb_formulas parts, bool holds, fb_cases *out)
{
    if (!holds) /* Either none holds, or two do. */
        refine_by_all(l, of, parts, false, out);
    for (size_t p = 0; p < parts.count; p++) {
        size_t first = out->count;

        if (holds) {
            branch(l, of, parts.items[p], true, out);
            refine_by_each(l, first, parts, p, false, out);
        }
        for (size_t q = 0; q < p && !holds; q++)
            branch(l, of, fb_formula_both(l, parts.items[q], parts.items[p]), true, out);
    }
}

/* Appends the cases of the values in `of` for which the formula holds, or fails. */
static void refine(fb_logic *l, fb_case of, fb_formula *formula, bool holds, fb_cases *out)
{
    const fb_datum *outer = l->c->place;

    if (formula->parts.count && formula->kind != FB_ALL_OF)
        l->c->place = formula->place;
    fb_spend(l->c, 4);
    fb_descend(l->c);
    switch (formula->kind) {
    case FB_ALL_OF:
    case FB_ANY_OF:
        if (holds == (formula->kind == FB_ALL_OF))
            refine_by_all(l, of, formula->parts, holds, out);
        else
            for (size_t p = 0; p < formula->parts.count; p++)
                branch(l, of, formula->parts.items[p], holds, out);
        break;
    case FB_ONE_OF:
        refine_by_one_of(l, of, formula->parts, holds, out);
        break;
    case FB_NOT:
        if (holds)
            subtract(l, of, formula->child, out);
        else
            refine(l, of, formula->child, true, out);
        break;
    case FB_TYPE:
        of.types &= holds ? formula->types : ~formula->types;
        add_case(l, out, of);
        break;
    default:
        if (!holds) {
            refine(l, of, fb_formula_opposite(l, formula), true, out);
            break;
        }
        if (of.types & formula->types)
            fb_case_add(l, &of, formula);
        add_case(l, out, of);
    }
    fb_ascend(l->c);
    l->c->place = outer;
}

fb_cases fb_cases_of(fb_logic *l, fb_formula *formula)
{
    if (!formula->cases) {
        fb_cases *cases = FB_NEW(l->c, fb_cases, 1);

        refine(l, (fb_case){.types = FB_TYPE_ANY}, formula, true, cases);
        formula->cases = cases;
    }
    return *formula->cases;
}

bool fb_formula_may_hold(fb_logic *l, fb_formula *formula)
{
    if (formula->verdict == FB_UNTRIED && l->c->depth < MAX_LOOK_DEPTH) {
        bool possible = false;
        fb_cases cases;

        formula->verdict = FB_MAY_HOLD; /* The answer if it is met again on the way. */
        fb_descend(l->c);
        cases = fb_cases_of(l, formula);
        for (size_t i = 0; i < cases.count && !possible; i++)
            possible = prune(l, cases.items[i]).types != 0;
        fb_ascend(l->c);
        formula->verdict = possible ? FB_MAY_HOLD : FB_CANNOT_HOLD;
    }
    return formula->verdict != FB_CANNOT_HOLD;
}
