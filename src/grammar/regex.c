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
    bool in_negated_class;
    bool disputed; /* Python may refuse a character of the set being read. */
    bool as_python;
} parser;

static const fb_range digits[] = {{'0', '9'}};
static const fb_range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
static const fb_range spaces[] = {
    {'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
    {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
static const fb_range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};

#define CHARSET(ranges) ((fb_charset){(fb_range *)(ranges), FB_COUNT(ranges), FB_COUNT(ranges)})

static fb_charset named_class(const parser *p, int letter)
{
    static const fb_range python_spaces[] = {{'\t', '\r'}, {0x1C, 0x1F}, {0x85, 0x85}};
    fb_compiler *c = p->s.c;
    fb_charset set = {0};

    if (!p->as_python)
        return letter == 'd' ? CHARSET(digits) : letter == 'w' ? CHARSET(word) : CHARSET(spaces);
    if (letter == 'd')
        return fb_charset_category(c, FB_TEXT("Nd"));
    fb_charset_add_all(c, &set, letter == 'w' ? CHARSET(word) : CHARSET(python_spaces));
    fb_charset_add_all(c, &set, fb_charset_category(c, fb_text_of(letter == 'w' ? "L" : "Z")));
    if (letter == 'w')
        fb_charset_add_all(c, &set, fb_charset_category(c, FB_TEXT("N")));
    fb_charset_sort(&set);
    return set;
}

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
        set = named_class(p, tolower(letter));
        p->disputed |= tolower(letter) == 's' || !!isupper(letter) != p->in_negated_class;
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
static uint32_t scan_escape(fb_scanner *s)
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
    if (letter == 'b') /* Inside a class. */
        return '\b';
    fb_scan_refuse(s, "%s \\%c is not supported",
                   isdigit((int)letter) || letter == 'k' ? "the back-reference" : "the escape",
                   (char)letter);
}

/* Returns true with one character, or false after adding a class such as \d to *set. */
static bool scan_member(parser *p, fb_charset *set, uint32_t *character)
{
    if (!fb_scan_word(&p->s, "\\"))
        *character = fb_utf8_next(&p->s.at);
    else if (scan_class_escape(p, set))
        return false;
    else
        *character = scan_escape(&p->s);
    return true;
}

/* Case is folded for the characters that were written out, and not for classes such as \W. */
static fb_charset finish_set(const parser *p, fb_charset written, fb_charset classes)
{
    if (p->ignore_case)
        written = fb_charset_fold_case(p->s.c, written);
    fb_charset_add_all(p->s.c, &written, classes);
    fb_charset_sort(&written);
    return written;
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
    fb_charset set = {0}, classes = {0};

    p->in_negated_class = fb_scan_word(s, "^");
    for (bool first = !(p->use & FB_REGEX_SEARCH); first || !fb_scan_word(s, "]"); first = false) {
        uint32_t low, high;

        if (s->at == s->end)
            fb_scan_refuse(s, "expected ']'");
        refuse_posix_class(*s);
        if (!scan_member(p, &classes, &low))
            continue;
        high = low;
        if (s->end - s->at >= 2 && s->at[1] != ']' && fb_scan_word(s, "-") &&
            !scan_member(p, &classes, &high))
            fb_charset_add(s->c, &set, '-', '-'); /* [a-\d] holds a, the hyphen and digits. */
        if (low > high)
            fb_scan_refuse(s, "the range of characters runs backwards");
        fb_charset_add(s->c, &set, low, high);
    }
    set = finish_set(p, set, classes);
    return p->in_negated_class ? fb_charset_invert(s->c, set) : set;
}

static fb_charset parse_class_or_member(parser *p)
{
    fb_charset set = {0}, classes = {0};
    uint32_t character;

    if (fb_scan_word(&p->s, "["))
        return parse_class(p);
    if (scan_member(p, &classes, &character))
        fb_charset_add(p->s.c, &set, character, character);
    return finish_set(p, set, classes);
}

static fb_charset parse_set(parser *p)
{
    parser ecmascript = *p, python = *p;
    fb_charset set = parse_class_or_member(&ecmascript);

    p->s = ecmascript.s;
    if (!ecmascript.disputed || !(p->use & FB_REGEX_AGREED))
        return set;
    python.as_python = true;
    return fb_charset_common(p->s.c, set, parse_class_or_member(&python));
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
        if (ahead->negated) /* Leaving characters out of it would let more texts match. */
            p->use &= ~FB_REGEX_AGREED;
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
    p->use = outer.use;
    if (!ahead)
        return inner;
    FB_PUSH(s->c, ahead->parts, inner);
    return ahead;
}

/* NULL if only flags were read. */
static const fb_expr *parse_atom(parser *p)
{
    fb_scanner *s = &p->s;

    if (fb_expr_scan_repeat(s, NULL, ""))
        fb_scan_refuse(s, "nothing to repeat; possessive repetition is not supported");
    if (fb_scan_word(s, "("))
        return parse_group(p);
    if (fb_scan_word(s, "^") || fb_scan_word(s, "\\A"))
        return fb_expr_new(s->c, FB_EXPR_BEGIN, NULL);
    if (fb_scan_word(s, "$") || fb_scan_word(s, "\\Z") || fb_scan_word(s, "\\z"))
        return fb_expr_new(s->c, FB_EXPR_END, NULL);
    if (fb_scan_word(s, "\\b") || fb_scan_word(s, "\\B")) {
        fb_expr *boundary = fb_expr_new(s->c, FB_EXPR_BOUNDARY, NULL);

        boundary->chars = CHARSET(word);
        boundary->negated = s->at[-1] == 'B';
        boundary->among_ascii = p->use & FB_REGEX_AGREED;
        return boundary;
    }
    if (fb_scan_word(s, "."))
        return fb_expr_chars(
            s->c, fb_charset_invert(s->c, p->dot_all ? (fb_charset){0} : CHARSET(line_ends)));
    return fb_expr_chars(s->c, parse_set(p));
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

fb_range fb_regex_take_lengths(fb_compiler *c, fb_text *source)
{
    const fb_range any = {0, FB_UNBOUNDED};
    const fb_expr *expr, *const *parts;
    const char *brace;

    if (!fb_text_ends_with(*source, "}$"))
        return any;
    expr = fb_regex_parse(fb_scanner_over(c, *source), FB_REGEX_SEARCH);
    parts = expr->parts.items;
    if (expr->kind != FB_EXPR_SEQUENCE || expr->parts.count != 3 ||
        parts[0]->kind != FB_EXPR_BEGIN || parts[1]->kind != FB_EXPR_REPEAT ||
        parts[1]->parts.items[0]->kind != FB_EXPR_CHAR)
        return any;
    brace = memrchr(source->data, '{', source->length);
    *source =
        fb_text_join(c, fb_text_slice(*source, 0, (size_t)(brace - source->data)), FB_TEXT("*$"));
    return (fb_range){parts[1]->min, parts[1]->max};
}

bool fb_regex_may_be_disputed(fb_text source)
{
    const char *letters = memmem(source.data, source.length, "[^", 2) ? "DWSsbBdw" : "DWSsbB";

    for (size_t i = 1; i < source.length; i++)
        if (source.data[i - 1] == '\\' && memchr(letters, source.data[i], strlen(letters)))
            return true;
    return false;
}

uint32_t fb_regex_emit(fb_builder *b, fb_text source)
{
    const fb_expr *expr = fb_regex_parse(fb_scanner_open(b->c, source), FB_REGEX_AGREED);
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
    if (!fb_expr_has(&bare, FB_EXPR_BEGIN))
        return fb_expr_emit(b, &bare, FB_RETURN);
    return fb_spell_dfa(b, fb_dfa_from_regex(b->c, expr, FB_REGEX_WHOLE), FB_SPELL_RAW, FB_RETURN);
}
