#include "grammar/value.h"

#include "base/numbers.h"

static uint32_t emit_word(fb_builder *b, const char *word, uint32_t next)
{
    return fb_emit_bytes(b, fb_text_of(word), next);
}

static uint32_t emit_optional(fb_builder *b, const char *word, uint32_t next)
{
    return fb_emit_either(b, emit_word(b, word, next), next);
}

/* Between tokens: nothing, one space, or one line break and a bounded indent. */
static uint32_t emit_gap(fb_builder *b, uint32_t next)
{
    uint32_t indent = next, gap = fb_add_node(b);

    for (int i = 0; i < FB_MAX_INDENT; i++) {
        uint32_t node = fb_add_node(b);

        fb_add_edge(b, node, '\t', '\t', indent);
        fb_add_edge(b, node, ' ', ' ', indent);
        fb_add_link(b, node, next);
        indent = node;
    }
    fb_add_edge(b, gap, '\n', '\n', indent);
    fb_add_edge(b, gap, '\r', '\r', emit_word(b, "\n", indent));
    fb_add_edge(b, gap, ' ', ' ', next);
    fb_add_link(b, gap, next);
    return gap;
}

static fb_container_syntax bracketed(fb_builder *b, const char *open, const char *close,
                                     uint32_t gap, uint32_t comma)
{
    uint32_t closing = fb_emit_call(b, gap, emit_word(b, close, FB_RETURN));

    return (fb_container_syntax){.empty = emit_word(b, open, closing),
                                 .open = emit_word(b, open, gap),
                                 .separator = comma,
                                 .close = closing};
}

static uint32_t after_key(fb_writer *w, fb_formula *value)
{
    return fb_emit_call(w->b, w->json->colon, fb_value_rule(w, value));
}

fb_writer fb_writer_start(fb_builder *b, fb_json_rules *json, bool lenient)
{
    if (!json->colon) {
        uint32_t gap = emit_gap(b, FB_RETURN),
                 comma = emit_optional(b, " ", emit_word(b, ",", gap));

        json->array = bracketed(b, "[", "]", gap, comma);
        json->object = bracketed(b, "{", "}", gap, comma);
        json->object.keys = fb_dfa_anything();
        json->object.spelling = FB_SPELL_JSON;
        json->object.before_key = FB_TEXT("\"");
        json->object.value = after_key;
        json->number =
            fb_regex_emit(b, FB_TEXT("-?(0|[1-9]\\d*)(\\.\\d+)?([eE][+-]?\\d\\d?\\d?)?"));
        json->colon = emit_word(
            b, "\"", emit_optional(b, " ", emit_word(b, ":", emit_optional(b, " ", FB_RETURN))));
    }
    return (fb_writer){b, .logic = {.c = b->c, .lenient = lenient}, .json = json};
}

static uint32_t text_rule(fb_writer *w, const fb_dfa *dfa, fb_range lengths, fb_spelling spelling)
{
    uintptr_t key[] = {(uintptr_t)dfa, lengths.low, lengths.high, spelling};
    fb_memo_entry *entry = fb_memo_at(w->b->c, &w->json->texts, key, sizeof key);
    const char *quote = spelling == FB_SPELL_JSON ? "\"" : "";

    if (!entry->id) {
        uint32_t end = emit_word(w->b, quote, FB_RETURN);

        entry->id = emit_word(
            w->b, quote, fb_spell_counted(w->b, dfa, spelling, lengths.low, lengths.high, end));
    }
    return entry->id;
}

uint32_t fb_string_rule(fb_writer *w, fb_case of, fb_spelling spelling)
{
    return text_rule(w, fb_case_strings(&w->logic, of, true), fb_case_counts(of, FB_TYPE_STRING),
                     spelling);
}

static uint32_t number_rule(fb_writer *w, fb_case of)
{
    /* Few enough digits that a double keeps the fraction. */
    static const char fraction[] = "-?(0|[1-9]\\d{0,6})\\.\\d{0,7}[1-9]";
    fb_formulas facts = fb_case_facts(&w->logic, of, FB_TYPE_NUMBER);
    fb_numeral numeral = of.types & FB_TYPE_FRACTION ? FB_NUMERAL_SCIENTIFIC : FB_NUMERAL_INTEGER;
    fb_compiler *c = w->b->c;
    const fb_range any_length = {0, FB_UNBOUNDED};
    const fb_dfa *numerals, *integers;

    if (facts.count == 0 && (of.types & FB_TYPE_NUMBER) == FB_TYPE_NUMBER)
        return w->json->number;
    for (size_t i = 0; i < facts.count; i++)
        if (facts.items[i]->kind == FB_SPELLED)
            numeral = FB_MIN(numeral, FB_NUMERAL_PLAIN);
    numerals = fb_case_numerals(&w->logic, of, numeral);
    for (size_t i = 0; i < facts.count && numeral != FB_NUMERAL_INTEGER; i++)
        if (facts.items[i]->kind == FB_COMPARES && !(facts.items[i]->orders & FB_EQUAL))
            numerals = fb_dfa_and(c, numerals, fb_decimal_apart(c, facts.items[i]->bound, numeral));
    if (!(of.types & FB_TYPE_INTEGER))
        numerals =
            fb_dfa_and(c, numerals, fb_dfa_from_pattern(c, FB_TEXT(fraction), FB_REGEX_WHOLE));
    if (numeral != FB_NUMERAL_PLAIN)
        return text_rule(w, numerals, any_length, FB_SPELL_RAW);
    /* Whether a number is a multiple hangs on its last digits, which only an integer is sure to
     * keep. */
    integers = fb_dfa_and(c, numerals,
                          fb_decimal_compare(c, (fb_decimal){0}, FB_ANY_ORDER, FB_NUMERAL_INTEGER));
    return fb_emit_either(w->b, text_rule(w, integers, any_length, FB_SPELL_RAW),
                          text_rule(w, numerals, (fb_range){0, FB_SURE_DIGITS + 1}, FB_SPELL_RAW));
}

uint32_t fb_case_rule(fb_writer *w, fb_case of, unsigned types)
{
    static const struct {
        unsigned type;
        const char *word;
    } words[] = {{FB_TYPE_NULL, "null"}, {FB_TYPE_FALSE, "false"}, {FB_TYPE_TRUE, "true"}};
    uint32_t rule = fb_add_node(w->b);

    of.types &= types;
    FB_EACH_FACT (fact, of)
        if (fact->kind == FB_UNKNOWN && (fact->types & of.types))
            fb_fact_give_up(&w->logic, fact,
                            "its opposite cannot be enforced, as not, oneOf or if needs");
    for (size_t i = 0; i < FB_COUNT(words); i++)
        if (of.types & words[i].type)
            fb_add_link(w->b, rule, emit_word(w->b, words[i].word, FB_RETURN));
    if (of.types & FB_TYPE_NUMBER)
        fb_add_link(w->b, rule, number_rule(w, of));
    if (of.types & FB_TYPE_STRING)
        fb_add_link(w->b, rule, fb_string_rule(w, of, FB_SPELL_JSON));
    if (of.types & FB_TYPE_ARRAY)
        fb_add_link(w->b, rule, fb_array_rule(w, of));
    if (of.types & FB_TYPE_OBJECT)
        fb_add_link(w->b, rule, fb_object_rule(w, of, &w->json->object));
    return rule;
}

uint32_t fb_value_rule(fb_writer *w, fb_formula *formula)
{
    if (!formula->rule) {
        uint32_t rule = fb_add_node(w->b);

        FB_PUSH(w->b->c, w->unwritten, formula);
        formula->rule = rule;
    }
    return formula->rule;
}

typedef struct {
    fb_writer *w;
    fb_formula *formula;
} writing;

static void write_value(void *argument)
{
    const writing *job = argument;
    fb_builder *b = job->w->b;
    uint32_t any_case = fb_add_node(b);
    fb_cases cases;

    b->c->place = job->formula->place;
    cases = fb_cases_of(&job->w->logic, job->formula);
    for (size_t i = 0; i < cases.count; i++)
        fb_add_link(b, any_case, fb_case_rule(job->w, cases.items[i], FB_TYPE_ANY));
    fb_add_link(b, job->formula->rule, any_case);
}

void fb_writer_finish(fb_writer *w)
{
    while (w->unwritten.count) {
        writing job = {w, w->unwritten.items[--w->unwritten.count]};

        if (!w->logic.lenient || job.formula == w->logic.truth)
            write_value(&job);
        else if (!fb_attempt_optional(w->b->c, write_value, &job))
            fb_add_link(w->b, job.formula->rule, fb_value_rule(w, fb_formula_true(&w->logic)));
    }
    w->b->c->place = NULL;
}

uint32_t fb_schema_emit(fb_builder *b, fb_json_rules *json, fb_text source)
{
    fb_writer w = fb_writer_start(b, json, false);
    uint32_t rule = fb_value_rule(&w, fb_schema_read(&w.logic, fb_datum_parse(b->c, source)));

    fb_writer_finish(&w);
    return rule;
}
