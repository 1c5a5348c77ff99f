/* A JSON Schema as logic. Every keyword becomes a formula of a few kinds of fact, and the opposite
 * of a fact is again made of facts. So allOf, oneOf, not and if need no code for each keyword.
 *
 *   schema.c     keywords to formulas (reference.c follows $ref)
 *   cases.c      a formula to its cases: the lists of facts that a value may meet
 *   value.c      cases to a machine (object.c and array.c for the containers)
 */
#pragma once

#include "grammar/datum.h"
#include "grammar/decimal.h"

enum {
    FB_TYPE_NULL = 1,
    FB_TYPE_FALSE = 2,
    FB_TYPE_TRUE = 4,
    FB_TYPE_INTEGER = 8,
    FB_TYPE_FRACTION = 16,
    FB_TYPE_STRING = 32,
    FB_TYPE_ARRAY = 64,
    FB_TYPE_OBJECT = 128,
    FB_TYPE_NUMBER = FB_TYPE_INTEGER | FB_TYPE_FRACTION,
    FB_TYPE_ANY = 255,
};

typedef enum {
    FB_ALL_OF, /* Of `parts`. With none it is true. */
    FB_ANY_OF, /* With none it is false. */
    FB_ONE_OF,
    FB_NOT,  /* `child` fails. */
    FB_TYPE, /* The value has one of `types`. */

    /* Facts. Each speaks of the values of its `types`, and holds for all others. */
    FB_SPELLED,    /* The string, or the numeral without an exponent, is in `dfa`. */
    FB_COMPARES,   /* The number stands to `bound` in one of `orders`. */
    FB_AT_LEAST,   /* It has `count` or more characters, items or keys. */
    FB_AT_MOST,    /* It has `count` or fewer. */
    FB_HAS_KEY,    /* `name` is present. */
    FB_MEMBER,     /* If `name` is present, its value meets `child`. */
    FB_EVERY_KEY,  /* The value of each chosen key meets `child`. */
    FB_SOME_KEY,   /* The value of some chosen key does. */
    FB_ITEM,       /* If there is an item at index `count`, it meets `child`. */
    FB_EVERY_ITEM, /* Each item from index `count` on meets `child`. */
    FB_SOME_ITEM,  /* Some such item does. */
    FB_UNIQUE,     /* No two items are equal. */
    FB_UNKNOWN,    /* Cannot be enforced, and neither can its opposite. */
} fb_formula_kind;

typedef struct fb_formula fb_formula;
typedef FB_LIST(fb_formula *) fb_formulas;

/* Cases are lists that share their tails. The newest fact is first. */
typedef struct fb_facts {
    fb_formula *fact;
    const struct fb_facts *older;
} fb_facts;

typedef struct {
    unsigned types;
    uint32_t size; /* How many facts. */
    const fb_facts *facts;
} fb_case;

typedef FB_LIST(fb_case) fb_cases;

struct fb_formula {
    fb_formula_kind kind;
    unsigned types, orders;
    uint32_t count;
    const fb_datum *place; /* The schema or keyword that it came from. */
    fb_formulas parts;
    bool joined;   /* Made by fb_formula_join. */
    bool declares; /* An FB_MEMBER that was written in `properties`. */
    fb_formula *child;
    fb_text name;
    fb_decimal bound;
    /* Keys are chosen if they are not in the sorted `names`, are in `dfa` (NULL for any) and, as
     * strings, meet `key_rule` (NULL for any). For FB_SPELLED, `names` lists the strings if there
     * is a list. */
    const fb_dfa *dfa;
    fb_texts names;
    fb_formula *key_rule;
    const fb_dfa *agreed; /* The part of a pattern's `dfa` that is written, if not all of it. */

    /* Worked out when first needed. */
    fb_formula *negation; /* FB_NOT of this. */
    fb_formula *opposite; /* For a fact: the negation, spelled out in facts. */
    const fb_cases *cases;
    enum { FB_UNTRIED, FB_MAY_HOLD, FB_CANNOT_HOLD } verdict;
    uint32_t rule;
};

/* The state of compiling one schema. Starts zeroed but for the first two fields. */
typedef struct {
    fb_compiler *c;
    bool lenient; /* What cannot be enforced is left free. */
    fb_formula *truth, *falsehood;
    fb_memo conjunctions, products, comparisons;
} fb_logic;

/* formula.c */

/* Blames the compiler's current place. */
fb_formula *fb_formula_new(fb_logic *l, fb_formula_kind kind, unsigned types);
fb_formula *fb_formula_type(fb_logic *l, unsigned types);
fb_formula *fb_formula_true(fb_logic *l);
fb_formula *fb_formula_false(fb_logic *l);
fb_formula *fb_formula_not(fb_logic *l, fb_formula *formula);
fb_formula *fb_formula_pair(fb_logic *l, fb_formula_kind kind, fb_formula *a, fb_formula *b);
fb_formula *fb_formula_count(fb_logic *l, fb_formula_kind kind, unsigned types, uint32_t count);
fb_formula *fb_formula_has_key(fb_logic *l, fb_text name);
fb_formula *fb_formula_member(fb_logic *l, fb_text name, fb_formula *child);
fb_formula *fb_formula_items(fb_logic *l, fb_formula_kind kind, uint32_t index, fb_formula *child);
fb_formula *fb_formula_strings(fb_logic *l, unsigned types, fb_texts strings);

/* Holds for the values of the fact's types that the fact does not hold for. */
fb_formula *fb_formula_opposite(fb_logic *l, fb_formula *fact);

/* The conjunction, once the whole schema has been read. Equal lists of parts give the same formula,
 * which is what brings recursive schemas to an end. */
fb_formula *fb_formula_join(fb_logic *l, fb_formulas parts);
fb_formula *fb_formula_both(fb_logic *l, fb_formula *a, fb_formula *b);

/* schema.c */

fb_formula *fb_schema_read(fb_logic *l, const fb_datum *root);

/* constant.c */

/* Holds for `first` alone or, with `siblings`, for it and the values after it. */
fb_formula *fb_formula_constants(fb_logic *l, const fb_datum *first, bool siblings);

/* cases.c */

#define FB_EACH_FACT(fact_, of)                                                                    \
    for (const fb_facts *link = (of).facts; link; link = link->older)                              \
        for (fb_formula *fact_ = link->fact; (fact_); (fact_) = NULL) /* NOLINT */

/* A value meets the formula exactly if it meets one of the cases. Some may be impossible. */
fb_cases fb_cases_of(fb_logic *l, fb_formula *formula);

/* False only if no value meets the formula. */
bool fb_formula_may_hold(fb_logic *l, fb_formula *formula);

void fb_case_add(fb_logic *l, fb_case *to, fb_formula *fact);

/* What a case asks of values of one type. */
fb_formulas fb_case_facts(fb_logic *l, fb_case of, unsigned type); /* Oldest first. */
fb_range fb_case_counts(fb_case of, unsigned type);
const fb_dfa *fb_case_strings(fb_logic *l, fb_case of, bool agreed);
const fb_dfa *fb_case_numerals(fb_logic *l, fb_case of, fb_numeral numeral);
fb_formula *fb_case_member(fb_logic *l, fb_case of, fb_text name);
fb_formula *fb_case_item(fb_logic *l, fb_case of, uint32_t index);

/* For FB_EVERY_KEY and FB_SOME_KEY. The automaton leaves `names` out of account. */
const fb_dfa *fb_fact_keys(fb_logic *l, fb_formula *fact);
bool fb_fact_chooses(fb_logic *l, fb_formula *fact, fb_text name);

/* Refuses, naming the fact's keyword, unless the logic is lenient. */
void fb_fact_give_up(fb_logic *l, const fb_formula *fact, const char *reason);
