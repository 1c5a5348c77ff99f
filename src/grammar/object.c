/* Objects: the keys that the schema names, in its order, then any others that it allows. */
#include "base/numbers.h"
#include "grammar/value.h"

/* One named key, or a set of other keys that the facts treat alike. */
typedef struct {
    fb_text name;
    const fb_dfa *keys; /* NULL for a named key. */
    bool required;
    fb_case about; /* For a named key, the facts that may bear on it. */
    fb_formula *value;
    unsigned may_meet; /* The witnesses that it could be. */
    uint32_t rules[1 << FB_MAX_WITNESSES];
} member;

typedef struct {
    fb_writer *w;
    fb_builder *b;
    fb_logic *l;
    const fb_container_syntax *syntax;
    fb_formulas facts, needed;
    fb_case about_all; /* The FB_EVERY_KEY facts. */
    fb_range counts;
    FB_LIST(member) named, others;
    bool has_one_order;  /* One `properties` lists all the named keys. */
    size_t required_end; /* One past the last required key. */
    /* Both are named by the first key that may still come, with the other keys last. */
    fb_stages before_member, after_member;
} object;

static member *add_named(object *o, fb_memo *positions, fb_text name)
{
    fb_memo_entry *entry = fb_memo_at(o->l->c, positions, name.data, name.length);

    if (!entry->id) {
        FB_PUSH(o->l->c, o->named, (member){.name = name, .about = o->about_all});
        entry->id = (uint32_t)o->named.count;
    }
    return &o->named.items[entry->id - 1];
}

/* Those in `properties` come first, in their order there. */
static void find_named(object *o)
{
    const fb_datum *list = NULL; /* The first `properties`. */
    fb_memo positions = {0};
    size_t listed = 0;

    for (size_t i = 0; i < o->facts.count; i++) {
        const fb_formula *fact = o->facts.items[i];

        if (fact->kind == FB_MEMBER && fact->declares) {
            add_named(o, &positions, fact->name);
            list = list ? list : fact->place;
            listed = fact->place == list ? o->named.count : listed;
        }
    }
    for (size_t i = 0; i < o->facts.count; i++) {
        fb_formula *fact = o->facts.items[i];

        if (fact->kind == FB_MEMBER)
            fb_case_add(o->l, &add_named(o, &positions, fact->name)->about, fact);
        if (fact->kind == FB_HAS_KEY)
            add_named(o, &positions, fact->name)->required = true;
        for (size_t k = 0; k < fact->names.count; k++)
            add_named(o, &positions, fact->names.items[k]);
    }
    o->has_one_order = listed == o->named.count;
}

static void describe_named(object *o)
{
    for (size_t i = 0; i < o->named.count; i++) {
        member *m = &o->named.items[i];

        m->value = fb_dfa_matches(o->l->c, o->syntax->keys, m->name)
                       ? fb_case_member(o->l, m->about, m->name)
                       : fb_formula_false(o->l);
        for (size_t k = 0; k < o->needed.count; k++)
            m->may_meet |= (unsigned)fb_fact_chooses(o->l, o->needed.items[k], m->name) << k;
        if (m->required)
            o->required_end = i + 1;
    }
}

/* Splits each set of other keys into those that the fact chooses and those that it does not. */
static void split_others(object *o, fb_formula *fact, unsigned witness)
{
    const fb_dfa *chosen = fb_fact_keys(o->l, fact), *rest = fb_dfa_not(o->l->c, chosen);
    const member *sets = o->others.items;
    size_t count = o->others.count;

    memset(&o->others, 0, sizeof o->others);
    for (size_t i = 0; i < count; i++) {
        member inside = sets[i], outside = sets[i];

        inside.keys = fb_dfa_and(o->l->c, inside.keys, chosen);
        inside.may_meet |= witness;
        if (!witness)
            inside.value = fb_formula_both(o->l, inside.value, fact->child);
        outside.keys = fb_dfa_and(o->l->c, outside.keys, rest);
        if (fb_dfa_is_live(inside.keys, 0) && inside.value != o->l->falsehood)
            FB_PUSH(o->l->c, o->others, inside);
        if (fb_dfa_is_live(outside.keys, 0))
            FB_PUSH(o->l->c, o->others, outside);
    }
}

static void find_others(object *o)
{
    fb_compiler *c = o->l->c;
    const fb_dfa *unnamed;
    fb_text *names;

    FB_PUSH(c, o->others, (member){.keys = o->syntax->keys, .value = fb_formula_true(o->l)});
    for (size_t i = 0; i < o->facts.count; i++)
        if (o->facts.items[i]->kind == FB_EVERY_KEY)
            split_others(o, o->facts.items[i], 0);
    for (size_t k = 0; k < o->needed.count; k++)
        split_others(o, o->needed.items[k], 1u << k);
    if (o->others.count == 0 || o->named.count == 0)
        return;
    names = FB_NEW(c, fb_text, o->named.count);
    for (size_t i = 0; i < o->named.count; i++)
        names[i] = o->named.items[i].name;
    unnamed = fb_dfa_not(c, fb_dfa_from_strings(c, names, o->named.count));
    for (size_t i = 0; i < o->others.count; i++)
        o->others.items[i].keys = fb_dfa_and(c, o->others.items[i].keys, unnamed);
}

static uint32_t member_rule(const object *o, member *m, unsigned witnesses)
{
    if (!m->rules[witnesses]) {
        fb_formula *value = fb_witness_formula(o->w, m->value, o->needed, witnesses);
        uint32_t node = o->syntax->value(o->w, value);

        node = m->keys ? fb_spell_dfa(o->b, m->keys, o->syntax->spelling, node)
                       : fb_spell_literal(o->b, m->name, o->syntax->spelling, node);
        m->rules[witnesses] = fb_emit_bytes(o->b, o->syntax->before_key, node);
    }
    return m->rules[witnesses];
}

static void add_member(object *o, member *m, fb_stage stage, uint32_t from)
{
    uint32_t most_counted = o->counts.high == FB_UNBOUNDED ? o->counts.low : o->counts.high;

    FB_EACH_SUBSET (chosen, m->may_meet & ~stage.met) {
        /* Other keys may repeat, and the last one counts. So a witness among them comes last,
         * unless its being there is all that matters. */
        bool ends = m->keys && fb_witness_formula(o->w, m->value, o->needed, chosen) != m->value;
        fb_stage next = {stage.position + (!m->keys || ends), FB_MIN(stage.count + 1, most_counted),
                         stage.met | chosen};

        fb_add_link(o->b, from,
                    fb_emit_call(o->b, member_rule(o, m, chosen),
                                 fb_stage_node(o->b, &o->after_member, next)));
    }
}

static void write_before_member(object *o, fb_stage stage, uint32_t node)
{
    if (stage.position < o->named.count) {
        member *m = &o->named.items[stage.position];

        add_member(o, m, stage, node);
        stage.position++;
        if (!m->required)
            fb_add_link(o->b, node, fb_stage_node(o->b, &o->before_member, stage));
    } else if (stage.count + 1 >= o->counts.low) { /* Only one key that may repeat can count. */
        for (size_t i = 0; i < o->others.count; i++)
            add_member(o, &o->others.items[i], stage, node);
    }
}

static void write_after_member(object *o, fb_stage stage, uint32_t node, bool at_start)
{
    if (stage.position >= o->required_end && stage.count >= o->counts.low &&
        stage.met == (1u << o->needed.count) - 1)
        fb_add_link(o->b, node, at_start ? o->syntax->empty : o->syntax->close);
    if (stage.position <= o->named.count && stage.count < o->counts.high)
        fb_add_link(o->b, node,
                    fb_emit_call(o->b, at_start ? o->syntax->open : o->syntax->separator,
                                 fb_stage_node(o->b, &o->before_member, stage)));
}

static uint32_t ordered_rule(object *o)
{
    uint32_t entry = fb_add_node(o->b), node;

    write_after_member(o, (fb_stage){0}, entry, true);
    for (fb_stage stage;;) {
        if (fb_stage_next(&o->before_member, &stage, &node))
            write_before_member(o, stage, node);
        else if (fb_stage_next(&o->after_member, &stage, &node))
            write_after_member(o, stage, node, false);
        else
            return entry;
    }
}

static uint32_t unordered_rule(const object *o)
{
    uint32_t others = fb_add_node(o->b), required = 0;
    fb_ids rules = {0};

    for (size_t i = 0; i < o->named.count; i++) {
        FB_PUSH(o->l->c, rules, member_rule(o, &o->named.items[i], 0));
        required |= (uint32_t)o->named.items[i].required << i;
    }
    for (size_t i = 0; i < o->others.count; i++)
        fb_add_link(o->b, others, member_rule(o, &o->others.items[i], 0));
    return fb_unordered_rule(o->b, o->syntax, rules, required, others, o->counts.low == 0);
}

static void settle_counts(object *o)
{
    if (o->others.count == 0 && o->counts.high >= o->named.count)
        o->counts.high = FB_UNBOUNDED;
    if (o->others.count == 0 || o->counts.low <= o->named.count + 1)
        return;
    for (size_t i = 0; i < o->facts.count; i++)
        if (o->facts.items[i]->kind == FB_AT_LEAST && o->facts.items[i]->count == o->counts.low)
            fb_fact_give_up(
                o->l, o->facts.items[i],
                "it cannot be enforced, as keys that the schema does not name could repeat");
    o->counts.low = 1;
}

uint32_t fb_object_rule(fb_writer *w, fb_case of, const fb_container_syntax *syntax)
{
    object o = {w,
                w->b,
                &w->logic,
                syntax,
                .facts = fb_case_facts(&w->logic, of, FB_TYPE_OBJECT),
                .counts = fb_case_counts(of, FB_TYPE_OBJECT)};

    if (o.counts.low > o.counts.high)
        return FB_NOWHERE;
    o.needed = fb_witnesses_needed(w, o.facts, FB_SOME_KEY);
    for (size_t i = 0; i < o.facts.count; i++)
        if (o.facts.items[i]->kind == FB_EVERY_KEY)
            fb_case_add(o.l, &o.about_all, o.facts.items[i]);
    find_named(&o);
    describe_named(&o);
    find_others(&o);
    settle_counts(&o);
    if ((w->any_key_order || !o.has_one_order) && o.named.count <= FB_MAX_UNORDERED &&
        o.needed.count == 0 && o.counts.low <= 1 && o.counts.high == FB_UNBOUNDED)
        return unordered_rule(&o);
    return ordered_rule(&o);
}
