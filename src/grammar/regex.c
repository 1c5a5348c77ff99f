/* The regular expressions that ECMAScript, Python and PCRE share, with ECMAScript's classes. */
#include <ctype.h>

#include "base/numbers.h"
#include "grammar/dfa.h"
#include "grammar/expression.h"
#include "grammar/spelling.h"

typedef struct {
    fb_scanner s;
    fb_regex_use use;
    bool ignore_case, dot_all;
} parser;

static const fb_range digits[] = {{'0', '9'}};
static const fb_range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
static const fb_range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};

#define CHARSET(ranges) ((fb_charset){(fb_range *)(ranges), FB_COUNT(ranges), FB_COUNT(ranges)})

/* After a backslash, adds the class that \d, \w, \s, \p or their capitals name. */
static bool scan_class_escape(parser *p, fb_charset *out)
{
    fb_scanner *s = &p->s;
    int letter = fb_scan_peek(s);
    fb_charset set;

    if (letter <= 0 || !strchr("dDwWsSpP", letter))
        return false;
    s->at++;
    if (tolower(letter) == 'p') {
        fb_text name = {s->at, s->at < s->end && isalpha((uint8_t)*s->at)};

        s->at += name.length;
        if (name.length == 0 && fb_scan_word(s, "{")) {
            name = fb_scan_while(s, FB_LETTERS "_=");
            if (!fb_scan_word(s, "}"))
                fb_scan_refuse(s, "expected '}' after the category's name");
        }
        set = fb_charset_category(s->c, name);
    } else {
        set = tolower(letter) == 'd'   ? CHARSET(digits)
              : tolower(letter) == 'w' ? CHARSET(word)
                                       : fb_charset_spaces();
    }
    fb_charset_add_all(s->c, out, isupper(letter) ? fb_charset_invert(s->c, set) : set);
    return true;
}

static uint32_t scan_code(fb_scanner *s, uint32_t letter)
{
    uint32_t code = 0;
    bool valid;

    if (fb_scan_word(s, "{")) {
        fb_text hex = fb_scan_while(s, FB_DIGITS "abcdefABCDEF");

        valid = hex.length >= 1 && hex.length <= 6 &&
                fb_take_hex(&hex.data, s->end, (int)hex.length, &code) && fb_scan_word(s, "}");
    } else if (letter == 'u') {
        valid = fb_take_utf16(&s->at, s->end, &code);
    } else {
        valid = fb_take_hex(&s->at, s->end, letter == 'x' ? 2 : 8, &code);
    }
    if (!valid || code > FB_LAST_CHAR)
        fb_scan_refuse(s, "\\%c is not followed by a character's code", (char)letter);
    return code;
}

/* After a backslash, reads one character. */
static uint32_t scan_escape(fb_scanner *s, bool in_class)
{
    static const char names[] = "tnvfr";
    const char *name;
    uint32_t letter;

    if (s->at == s->end)
        fb_scan_refuse(s, "the pattern ends in a backslash");
    letter = fb_utf8_next(&s->at);
    if (letter >= 0x80 || !isalnum((int)letter))
        return letter;
    if ((name = strchr(names, (int)letter)))
        return '\t' + (uint32_t)(name - names);
    if (letter == 'x' || letter == 'u' || letter == 'U')
        return scan_code(s, letter);
    if (letter == 'c' && isalpha(fb_scan_peek(s)))
        return *s->at++ & 0x1F;
    if (letter == '0' && !isdigit(fb_scan_peek(s)))
        return 0;
    if (letter == 'b' && in_class)
        return '\b';
    fb_scan_refuse(s, "%s \\%c is not supported",
                   tolower((int)letter) == 'b'             ? "the word boundary"
                   : isdigit((int)letter) || letter == 'k' ? "the back-reference"
                                                           : "the escape",
                   (char)letter);
}

/* Returns true with one character, or false after adding a class such as \d to *set. */
static bool scan_member(parser *p, bool in_class, fb_charset *set, uint32_t *character)
{
    if (!fb_scan_word(&p->s, "\\"))
        *character = fb_utf8_next(&p->s.at);
    else if (scan_class_escape(p, set))
        return false;
    else
        *character = scan_escape(&p->s, in_class);
    return true;
}

static fb_charset finish_set(const parser *p, fb_charset set)
{
    fb_charset_sort(&set);
    return p->ignore_case ? fb_charset_fold_case(p->s.c, set) : set;
}

static void refuse_posix_class(fb_scanner ahead)
{
    if (fb_scan_word(&ahead, "[:") && fb_scan_while(&ahead, FB_LETTERS).length &&
        fb_scan_word(&ahead, ":]"))
        fb_scan_refuse(&ahead, "POSIX classes such as [:alpha:] are not supported");
}

static fb_charset parse_class(parser *p)
{
    fb_scanner *s = &p->s;
    bool negated = fb_scan_word(s, "^");
    fb_charset set = {0};

    for (bool first = p->use == FB_REGEX_WHOLE; first || !fb_scan_word(s, "]"); first = false) {
        uint32_t low, high;

        if (s->at == s->end)
            fb_scan_refuse(s, "expected ']'");
        refuse_posix_class(*s);
        if (!scan_member(p, true, &set, &low))
            continue;
        high = low;
        if (s->end - s->at >= 2 && s->at[1] != ']' && fb_scan_word(s, "-") &&
            !scan_member(p, true, &set, &high))
            fb_charset_add(s->c, &set, '-', '-'); /* [a-\d] holds a, the hyphen and digits. */
        if (low > high)
            fb_scan_refuse(s, "the range of characters runs backwards");
        fb_charset_add(s->c, &set, low, high);
    }
    set = finish_set(p, set);
    return negated ? fb_charset_invert(s->c, set) : set;
}

static const fb_expr *parse_choice(parser *p);

static void scan_flags(parser *p)
{
    for (bool on = true;;) {
        if (fb_scan_word(&p->s, "i"))
            p->ignore_case = on;
        else if (fb_scan_word(&p->s, "s"))
            p->dot_all = on;
        else if (on && fb_scan_word(&p->s, "-"))
            on = false;
        else
            return;
    }
}

/* The opening parenthesis has been read. */
static const fb_expr *parse_group(parser *p)
{
    fb_scanner *s = &p->s;
    const parser outer = *p;
    const fb_expr *inner;
    fb_expr *ahead = NULL;

    if (fb_scan_word(s, "?=") || fb_scan_word(s, "?!")) {
        ahead = fb_expr_new(s->c, FB_EXPR_AHEAD, NULL);
        ahead->negated = s->at[-1] == '!';
    } else if (fb_scan_word(s, "?<=") || fb_scan_word(s, "?<!")) {
        fb_scan_refuse(s, "lookbehind is not supported");
    } else if (fb_scan_word(s, "?<") || fb_scan_word(s, "?P<")) {
        if (!fb_scan_while(s, FB_LETTERS FB_DIGITS "_").length || !fb_scan_word(s, ">"))
            fb_scan_refuse(s, "expected a group's name and '>'");
    } else if (fb_scan_word(s, "?")) {
        scan_flags(p);
        if (fb_scan_word(s, ")")) /* The flags hold to the end of the enclosing group. */
            return NULL;
        if (!fb_scan_word(s, ":"))
            fb_scan_refuse(s, "this kind of group is not supported; the flags are i and s");
    }
    fb_descend(s->c);
    inner = parse_choice(p);
    fb_ascend(s->c);
    if (!fb_scan_word(s, ")"))
        fb_scan_refuse(s, "expected ')'");
    p->ignore_case = outer.ignore_case;
    p->dot_all = outer.dot_all;
    if (!ahead)
        return inner;
    FB_PUSH(s->c, ahead->parts, inner);
    return ahead;
}

/* NULL if only flags were read. */
static const fb_expr *parse_atom(parser *p)
{
    fb_scanner *s = &p->s;
    fb_charset set = {0};
    uint32_t character;

    if (fb_expr_scan_repeat(s, NULL, ""))
        fb_scan_refuse(s, "nothing to repeat; possessive repetition is not supported");
    if (fb_scan_word(s, "("))
        return parse_group(p);
    if (fb_scan_word(s, "["))
        return fb_expr_chars(s->c, parse_class(p));
    if (fb_scan_word(s, "^") || fb_scan_word(s, "\\A"))
        return fb_expr_new(s->c, FB_EXPR_BEGIN, NULL);
    if (fb_scan_word(s, "$") || fb_scan_word(s, "\\Z") || fb_scan_word(s, "\\z"))
        return fb_expr_new(s->c, FB_EXPR_END, NULL);
    if (fb_scan_word(s, "."))
        return fb_expr_chars(s->c, fb_charset_invert(s->c, p->dot_all ? set : CHARSET(line_ends)));
    if (scan_member(p, false, &set, &character))
        fb_charset_add(s->c, &set, character, character);
    return fb_expr_chars(s->c, finish_set(p, set));
}

static const fb_expr *parse_sequence(parser *p)
{
    fb_scanner *s = &p->s;
    fb_expr *sequence = fb_expr_new(s->c, FB_EXPR_SEQUENCE, NULL);

    while (s->at < s->end && *s->at != '|' && *s->at != ')') {
        const fb_expr *atom = parse_atom(p), *repeat;

        if (!atom)
            continue;
        repeat = fb_expr_scan_repeat(s, atom, "");
        if (repeat)
            fb_scan_word(s, "?"); /* Lazy repetition matches the same texts. */
        FB_PUSH(s->c, sequence->parts, repeat ? repeat : atom);
    }
    return sequence;
}

static const fb_expr *parse_choice(parser *p)
{
    fb_expr *choice = fb_expr_new(p->s.c, FB_EXPR_CHOICE, NULL);

    do {
        const fb_expr *sequence = parse_sequence(p);

        FB_PUSH(p->s.c, choice->parts, sequence);
    } while (fb_scan_word(&p->s, "|"));
    return choice->parts.count == 1 ? choice->parts.items[0] : choice;
}

const fb_expr *fb_regex_parse(fb_scanner source, fb_regex_use use)
{
    parser p = {.s = source, .use = use};
    const fb_expr *expr = parse_choice(&p);

    if (p.s.at < p.s.end)
        fb_scan_refuse(&p.s, "')' closes no group");
    return expr;
}

static bool has_assertion(const fb_expr *expr)
{
    for (size_t i = 0; i < expr->parts.count; i++)
        if (has_assertion(expr->parts.items[i]))
            return true;
    return expr->kind == FB_EXPR_BEGIN || expr->kind == FB_EXPR_END || expr->kind == FB_EXPR_AHEAD;
}

uint32_t fb_regex_emit(fb_builder *b, fb_text source)
{
    const fb_expr *expr = fb_regex_parse(fb_scanner_open(b->c, source), FB_REGEX_WHOLE);
    fb_expr bare = *expr;

    if (bare.kind == FB_EXPR_SEQUENCE) { /* Outer anchors say nothing new. */
        if (bare.parts.count && bare.parts.items[bare.parts.count - 1]->kind == FB_EXPR_END)
            bare.parts.count--;
        if (bare.parts.count && bare.parts.items[0]->kind == FB_EXPR_BEGIN) {
            bare.parts.items++;
            bare.parts.count--;
        }
    }
    /* The matcher makes only the states it meets. Assertions need them all made beforehand. */
    if (!has_assertion(&bare))
        return fb_expr_emit(b, &bare, FB_RETURN);
    return fb_spell_dfa(b, fb_dfa_from_regex(b->c, expr, FB_REGEX_WHOLE), FB_SPELL_RAW, FB_RETURN);
}
