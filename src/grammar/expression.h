/* The syntax tree of regular expressions and of GBNF rules. */
#pragma once

#include "grammar/machine.h"
#include "grammar/scanner.h"

typedef enum {
    FB_EXPR_CHAR, /* One character of `chars`. */
    FB_EXPR_SEQUENCE,
    FB_EXPR_CHOICE,
    FB_EXPR_REPEAT, /* parts[0], from min to max times. */
    FB_EXPR_RULE,

    /* Assertions */
    FB_EXPR_BEGIN,
    FB_EXPR_END,
    FB_EXPR_BOUNDARY, /* Of a word, whose characters are `chars`; if `negated`, anywhere else. */
    FB_EXPR_AHEAD,    /* What follows starts with parts[0], or if `negated` does not. */
} fb_expr_kind;

typedef struct fb_expr {
    fb_expr_kind kind;
    bool negated;
    bool among_ascii; /* A boundary holds only where its neighbours are ASCII. */
    uint32_t min, max, rule;
    fb_charset chars;
    FB_LIST(const struct fb_expr *) parts;
} fb_expr;

/* `part` may be NULL. */
fb_expr *fb_expr_new(fb_compiler *c, fb_expr_kind kind, const fb_expr *part);
fb_expr *fb_expr_chars(fb_compiler *c, fb_charset chars);
fb_expr *fb_expr_range(fb_compiler *c, uint32_t low, uint32_t high);

/* Whether the tree holds a node of this kind or of a later one. */
bool fb_expr_has(const fb_expr *expr, fb_expr_kind first);

/* If ?, *, + or {n,m} comes next, reads it and returns the repetition of `part`. Else NULL.
 * Any of `blanks` may stand inside the braces. */
fb_expr *fb_expr_scan_repeat(fb_scanner *s, const fb_expr *part, const char *blanks);

/* Takes a tree without assertions. */
uint32_t fb_expr_emit(fb_builder *b, const fb_expr *expr, uint32_t next);

/* regex.c */

/* Flags. Without the first a pattern matches the whole text, and in []a] the first bracket is a
 * member. */
enum {
    FB_REGEX_WHOLE = 0,
    FB_REGEX_SEARCH = 1, /* JSON Schema's: matches anywhere, and [] is the empty class. */
    FB_REGEX_AGREED = 2, /* Leaves out what Python, whose \d, \w and \s are wider, would refuse. */
};

typedef unsigned fb_regex_use;

const fb_expr *fb_regex_parse(fb_scanner source, fb_regex_use use);

/* Turns a schema's pattern ^X{n,m}$, for one character X, into ^X*$ and the lengths n to m, which
 * cost no states. Leaves others as they are, with any length. */
fb_range fb_regex_take_lengths(fb_compiler *c, fb_text *source);

/* False if FB_REGEX_AGREED would make no difference. */
bool fb_regex_may_be_disputed(fb_text source);

/* Returns the rule for texts that the regular expression matches whole. */
uint32_t fb_regex_emit(fb_builder *b, fb_text source);

/* gbnf.c */

/* Returns the rule named root. */
uint32_t fb_gbnf_emit(fb_builder *b, fb_text source);
