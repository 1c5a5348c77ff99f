/* Machines for the JSON values that meet a formula. */
#pragma once

#include "grammar/formula.h"
#include "grammar/spelling.h"

typedef struct fb_writer fb_writer;

/* How a container is written. The first four are rules. */
typedef struct {
    uint32_t empty, open, separator, close;
    /* Objects: keys are drawn from `keys`, and stand between `before_key` and what `value` emits.
     */
    const fb_dfa *keys;
    fb_spelling spelling;
    fb_text before_key;
    uint32_t (*value)(fb_writer *, fb_formula *); /* Returns a rule. */
} fb_container_syntax;

/* Rules that all the schemas of a grammar share. Starts zeroed. */
typedef struct {
    fb_container_syntax object, array;
    uint32_t colon, number;
    fb_memo texts;
} fb_json_rules;

struct fb_writer {
    fb_builder *b;
    fb_logic logic;
    fb_json_rules *json;
    bool any_key_order; /* Where the register can track the keys; else the schema's order. */
    fb_formulas unwritten;
};

fb_writer fb_writer_start(fb_builder *b, fb_json_rules *json, bool lenient);

/* Returns the rule for a formula's values. It is empty until fb_writer_finish has run. */
uint32_t fb_value_rule(fb_writer *w, fb_formula *formula);
void fb_writer_finish(fb_writer *w);

/* The rule for the strings of a case: quoted for JSON, or else bare. */
uint32_t fb_string_rule(fb_writer *w, fb_case of, fb_spelling spelling);

/* The rule for a case's values of the given types. */
uint32_t fb_case_rule(fb_writer *w, fb_case of, unsigned types);

/* Returns the rule for the documents that meet the JSON Schema. */
uint32_t fb_schema_emit(fb_builder *b, fb_json_rules *json, fb_text source);

/* object.c */

uint32_t fb_object_rule(fb_writer *w, fb_case of, const fb_container_syntax *syntax);

/* array.c */

uint32_t fb_array_rule(fb_writer *w, fb_case of);

/* container.c */

enum { FB_MAX_UNORDERED = 32 }; /* One bit of the register each. */

/* The rule for a container of `elements`, which are rules, in any order and each at most once.
 * Those in the mask `required` must appear. `repeatable` may appear any number of times. */
uint32_t fb_unordered_rule(fb_builder *b, const fb_container_syntax *syntax, fb_ids elements,
                           uint32_t required, uint32_t repeatable, bool may_be_empty);

/* The facts of one kind in a case that ask for some key or item to exist. A container's states note
 * in a mask which of them have been met. */
fb_formulas fb_witnesses_needed(fb_writer *w, fb_formulas facts, fb_formula_kind kind);

/* `base`, and the child of each fact in the mask `chosen`. */
fb_formula *fb_witness_formula(fb_writer *w, fb_formula *base, fb_formulas needed, unsigned chosen);

/* Steps `subset` through the subsets of `set`, from `set` itself down to zero. */
#define FB_EACH_SUBSET(subset, set)                                                                \
    for (int subset = (int)(set); (subset) >= 0; /* NOLINT */                                      \
         (subset) = (subset) ? ((subset)-1) & (int)(set) : -1)

/* Nodes named by a state and written in turn, so that long containers do not deepen the stack. */
typedef struct {
    uint32_t position, count, met;
} fb_stage;

typedef struct {
    fb_memo nodes;
    FB_LIST(const fb_memo_entry *) queue;
    size_t written;
} fb_stages;

uint32_t fb_stage_node(fb_builder *b, fb_stages *stages, fb_stage stage);
bool fb_stage_next(fb_stages *stages, fb_stage *stage, uint32_t *node);
