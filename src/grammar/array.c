/* Arrays: a stage for each leading item that is special, then a counted loop for the rest. */
#include "base/numbers.h"
#include "grammar/value.h"

typedef struct {
    fb_writer *w;
    fb_builder *b;
    const fb_container_syntax *syntax;
    fb_case of;
    fb_range counts;
    uint32_t uniform_from; /* The facts treat all items from this index on alike. */
    fb_formulas needed;
    fb_stages stages; /* After `position` items. */
} array;

static uint32_t less(uint32_t count, uint32_t taken)
{
    return count == FB_UNBOUNDED ? count : count - FB_MIN(count, taken);
}

static uint32_t emit_tail(const array *a, uint32_t written)
{
    uint32_t rule = fb_value_rule(a->w, fb_case_item(&a->w->logic, a->of, written));
    uint32_t again = fb_add_node(a->b);
    uint32_t body = fb_emit_call(a->b, a->syntax->separator, fb_emit_call(a->b, rule, again));

    if (a->counts.low <= written && a->counts.high == FB_UNBOUNDED) {
        fb_add_link(a->b, again, body);
        fb_add_link(a->b, again, a->syntax->close);
        return again;
    }
    return fb_emit_call(a->b,
                        fb_emit_loop(a->b, body, again, less(a->counts.low, written),
                                     less(a->counts.high, written)),
                        a->syntax->close);
}

static void write_stage(array *a, fb_stage stage, uint32_t node)
{
    unsigned unmet = ((1u << a->needed.count) - 1) & ~stage.met, may_meet = 0;
    uint32_t index = stage.position, next = index + 1, item;
    bool uniform = index >= FB_MAX(a->uniform_from, 1);
    fb_formula *base;

    if (uniform && !unmet) {
        fb_add_link(a->b, node, emit_tail(a, index));
        return;
    }
    if (!unmet && index >= a->counts.low)
        fb_add_link(a->b, node, index ? a->syntax->close : a->syntax->empty);
    if (index == a->counts.high)
        return;
    if (uniform && index >= a->counts.low && a->counts.high == FB_UNBOUNDED)
        next = index; /* There is nothing left to count. */
    for (size_t i = 0; i < a->needed.count; i++)
        may_meet |= (unsigned)(index >= a->needed.items[i]->count) << i;
    base = fb_case_item(&a->w->logic, a->of, index);
    item = fb_add_node(a->b);
    fb_add_link(a->b, node,
                fb_emit_call(a->b, index ? a->syntax->separator : a->syntax->open, item));
    FB_EACH_SUBSET (chosen, unmet & may_meet) {
        uint32_t rule = fb_value_rule(a->w, fb_witness_formula(a->w, base, a->needed, chosen));
        uint32_t after = fb_stage_node(a->b, &a->stages, (fb_stage){next, 0, stage.met | chosen});

        fb_add_link(a->b, item, fb_emit_call(a->b, rule, after));
    }
}

/* Lists the values that an item may have, if they are a few constant strings or integers. */
static bool list_constants(const array *a, fb_formula *item, fb_ids *rules)
{
    fb_logic *l = &a->w->logic;
    fb_cases cases = fb_cases_of(l, item);
    fb_memo seen[2] = {0};

    for (size_t i = 0; i < cases.count; i++) {
        const fb_formula *list = NULL;

        FB_EACH_FACT (fact, cases.items[i])
            if (fact->kind == FB_SPELLED && fact->names.count &&
                fact->types == cases.items[i].types)
                list = fact;
        if (!list)
            return false;
        for (size_t k = 0; k < list->names.count; k++) {
            fb_text *name = &list->names.items[k];
            fb_memo_entry *entry =
                fb_memo_at(l->c, &seen[list->types == FB_TYPE_STRING], name->data, name->length);
            fb_formula *constant;

            if (entry->id++)
                continue;
            if (rules->count == FB_MAX_UNORDERED)
                return false;
            constant = fb_formula_strings(l, list->types, (fb_texts){name, 1, 1});
            FB_PUSH(l->c, *rules, fb_value_rule(a->w, fb_formula_both(l, constant, item)));
        }
    }
    return true;
}

/* Returns FB_NOWHERE if uniqueness cannot be enforced. */
static uint32_t unique_rule(const array *a)
{
    fb_ids rules = {0};

    if (a->uniform_from > 0 || a->needed.count || a->counts.low > 1 ||
        !list_constants(a, fb_case_item(&a->w->logic, a->of, 0), &rules) ||
        a->counts.high < rules.count)
        return FB_NOWHERE;
    return fb_unordered_rule(a->b, a->syntax, rules, 0, FB_NOWHERE, a->counts.low == 0);
}

uint32_t fb_array_rule(fb_writer *w, fb_case of)
{
    fb_formulas facts = fb_case_facts(&w->logic, of, FB_TYPE_ARRAY);
    array a = {w, w->b, &w->json->array, of, .counts = fb_case_counts(of, FB_TYPE_ARRAY)};
    const fb_formula *unique = NULL;
    uint32_t entry, node;

    if (a.counts.low > a.counts.high)
        return FB_NOWHERE;
    a.needed = fb_witnesses_needed(w, facts, FB_SOME_ITEM);
    for (size_t i = 0; i < facts.count; i++) {
        const fb_formula *fact = facts.items[i];

        if (fact->child)
            a.uniform_from = FB_MAX(a.uniform_from, fact->count + (fact->kind == FB_ITEM));
        if (fact->kind == FB_UNIQUE && a.counts.high > 1)
            unique = fact;
    }
    if (unique) {
        entry = unique_rule(&a);
        if (entry != FB_NOWHERE)
            return entry;
        fb_fact_give_up(&w->logic, unique,
                        "it can be enforced only for an enum of up to 32 strings or integers, with "
                        "no bound on the count but minItems 1");
    }
    entry = fb_stage_node(w->b, &a.stages, (fb_stage){0});
    for (fb_stage stage; fb_stage_next(&a.stages, &stage, &node);)
        write_stage(&a, stage, node);
    return entry;
}
