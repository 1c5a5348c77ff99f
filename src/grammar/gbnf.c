/* GBNF, as llama.cpp and XGrammar read it. A rule runs on to the next `name ::=`. */
#include <ctype.h>

#include "grammar/expression.h"

typedef struct {
    fb_text name; /* At its first mention. */
    uint32_t node;
    bool defined;
} rule;

typedef struct {
    fb_scanner s;
    fb_builder *b;
    fb_memo by_name;
    FB_LIST(rule *) rules;
} parser;

static void skip_space(fb_scanner *s)
{
    for (fb_scan_while(s, " \t\r\n"); fb_scan_word(s, "#"); fb_scan_while(s, " \t\r\n"))
        while (s->at < s->end && *s->at != '\n' && *s->at != '\r')
            s->at++;
}

static fb_text scan_name(fb_scanner *s)
{
    return fb_scan_while(s, FB_LETTERS FB_DIGITS "-_");
}

static bool at_definition(fb_scanner ahead)
{
    if (scan_name(&ahead).length == 0)
        return false;
    skip_space(&ahead);
    return fb_scan_word(&ahead, "::=");
}

static rule *find_rule(parser *p, fb_text name)
{
    fb_memo_entry *entry = fb_memo_at(p->s.c, &p->by_name, name.data, name.length);

    if (!entry->pointer) {
        rule *added = FB_NEW(p->s.c, rule, 1);

        *added = (rule){name, fb_add_node(p->b), false};
        FB_PUSH(p->s.c, p->rules, added);
        entry->pointer = added;
    }
    return entry->pointer;
}

static uint32_t scan_character(fb_scanner *s, char close)
{
    static const char names[] = "abtnvfr";
    const char *name;
    uint32_t letter, code;

    if (s->at == s->end || (*s->at == '\\' && s->at + 1 == s->end))
        fb_scan_refuse(s, "expected '%c'", close);
    if (!fb_scan_word(s, "\\"))
        return fb_utf8_next(&s->at);
    letter = fb_utf8_next(&s->at);
    if (letter >= 0x80 || !isalnum((int)letter))
        return letter;
    if ((name = strchr(names, (int)letter)))
        return '\a' + (uint32_t)(name - names);
    if (letter == '0')
        return 0;
    if (letter != 'x' && letter != 'u' && letter != 'U')
        fb_scan_refuse(s, "unknown escape \\%c", (char)letter);
    if (!(letter == 'u' ? fb_take_utf16(&s->at, s->end, &code)
                        : fb_take_hex(&s->at, s->end, letter == 'x' ? 2 : 8, &code)) ||
        code > FB_LAST_CHAR)
        fb_scan_refuse(s, "\\%c is not followed by a character's code", (char)letter);
    return code;
}

static const fb_expr *parse_literal(fb_scanner *s)
{
    fb_expr *sequence = fb_expr_new(s->c, FB_EXPR_SEQUENCE, NULL);

    while (!fb_scan_word(s, "\"")) {
        uint32_t character = scan_character(s, '"');

        FB_PUSH(s->c, sequence->parts, fb_expr_range(s->c, character, character));
    }
    return sequence;
}

static const fb_expr *parse_class(fb_scanner *s)
{
    bool negated = fb_scan_word(s, "^");
    fb_charset set = {0};

    while (!fb_scan_word(s, "]")) {
        uint32_t low = scan_character(s, ']'), high = low;

        if (s->end - s->at >= 2 && s->at[1] != ']' && fb_scan_word(s, "-"))
            high = scan_character(s, ']');
        if (low > high)
            fb_scan_refuse(s, "the range of characters runs backwards");
        fb_charset_add(s->c, &set, low, high);
    }
    fb_charset_sort(&set);
    return fb_expr_chars(s->c, negated ? fb_charset_invert(s->c, set) : set);
}

static const fb_expr *parse_choice(parser *p);

static const fb_expr *parse_atom(parser *p)
{
    fb_scanner *s = &p->s;
    fb_expr *reference;
    fb_text name;

    if (fb_scan_word(s, "\""))
        return parse_literal(s);
    if (fb_scan_word(s, "["))
        return parse_class(s);
    if (fb_scan_word(s, "."))
        return fb_expr_range(s->c, 0, FB_LAST_CHAR);
    if (fb_scan_word(s, "(")) {
        const fb_expr *inner;

        if (fb_scan_word(s, "="))
            fb_scan_refuse(s, "lookahead is not supported");
        fb_descend(s->c);
        inner = parse_choice(p);
        fb_ascend(s->c);
        if (!fb_scan_word(s, ")"))
            fb_scan_refuse(s, "expected ')'");
        return inner;
    }
    name = scan_name(s);
    if (name.length == 0)
        fb_scan_refuse(s, "expected a string, a class, a group or a rule's name");
    reference = fb_expr_new(s->c, FB_EXPR_RULE, NULL);
    reference->rule = find_rule(p, name)->node;
    return reference;
}

static const fb_expr *parse_repeated(parser *p)
{
    enum { MAX_STACKED = 4 }; /* As in "a"+? */
    const fb_expr *expr = parse_atom(p);

    for (int stacked = 0;; stacked++) {
        const fb_expr *repeat;

        skip_space(&p->s);
        repeat = fb_expr_scan_repeat(&p->s, expr, " \t");
        if (!repeat)
            return expr;
        if (stacked == MAX_STACKED)
            fb_scan_refuse(&p->s, "more than %d repetitions in a row", MAX_STACKED);
        expr = repeat;
    }
}

static const fb_expr *parse_choice(parser *p)
{
    fb_scanner *s = &p->s;
    fb_expr *choice = fb_expr_new(s->c, FB_EXPR_CHOICE, NULL);

    do {
        fb_expr *sequence = fb_expr_new(s->c, FB_EXPR_SEQUENCE, NULL);

        skip_space(s);
        while (s->at < s->end && *s->at != '|' && *s->at != ')' && !at_definition(*s))
            FB_PUSH(s->c, sequence->parts, parse_repeated(p));
        FB_PUSH(s->c, choice->parts, sequence);
    } while (fb_scan_word(s, "|"));
    return choice->parts.count == 1 ? choice->parts.items[0] : choice;
}

static void parse_definition(parser *p)
{
    fb_scanner *s = &p->s;
    rule *defined;

    if (!at_definition(*s))
        fb_scan_refuse(s, "expected a rule: name ::= ...");
    defined = find_rule(p, scan_name(s));
    if (defined->defined)
        fb_scan_refuse(s, "the rule %.*s is defined twice", FB_QUOTE(defined->name));
    defined->defined = true;
    skip_space(s);
    fb_scan_word(s, "::=");
    fb_add_link(p->b, defined->node, fb_expr_emit(p->b, parse_choice(p), FB_RETURN));
}

uint32_t fb_gbnf_emit(fb_builder *b, fb_text source)
{
    parser p = {.s = fb_scanner_open(b->c, source), .b = b};
    const rule *root = find_rule(&p, FB_TEXT("root"));

    for (skip_space(&p.s); p.s.at < p.s.end;)
        parse_definition(&p);
    if (!root->defined)
        fb_refuse(b->c, "no rule is named root");
    for (size_t i = 0; i < p.rules.count; i++) {
        if (!p.rules.items[i]->defined) {
            p.s.at = p.rules.items[i]->name.data;
            fb_scan_refuse(&p.s, "the rule %.*s is not defined", FB_QUOTE(p.rules.items[i]->name));
        }
    }
    return root->node;
}
