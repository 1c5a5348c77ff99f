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
    FB_EXPR_BEGIN,
    FB_EXPR_END,
    FB_EXPR_AHEAD, /* What follows starts with parts[0], or if `negated` does not. */
} fb_expr_kind;

typedef struct fb_expr {
    fb_expr_kind kind;
    bool negated;
    uint32_t min, max, rule;
    fb_charset chars;
    FB_LIST(const struct fb_expr *) parts;
} fb_expr;

/* `part` may be NULL. */
fb_expr *fb_expr_new(fb_compiler *c, fb_expr_kind kind, const fb_expr *part);
fb_expr *fb_expr_chars(fb_compiler *c, fb_charset chars);
fb_expr *fb_expr_range(fb_compiler *c, uint32_t low, uint32_t high);

/* If ?, *, + or {n,m} comes next, reads it and returns the repetition of `part`. Else NULL.
 * Any of `blanks` may stand inside the braces. */
fb_expr *fb_expr_scan_repeat(fb_scanner *s, const fb_expr *part, const char *blanks);

/* Takes a tree without anchors or lookahead. */
uint32_t fb_expr_emit(fb_builder *b, const fb_expr *expr, uint32_t next);

/* regex.c */

typedef enum {
    FB_REGEX_WHOLE,  /* Matches the whole text. In []a] the first bracket is a member. */
    FB_REGEX_SEARCH, /* JSON Schema's: matches anywhere, and [] is the empty class. */
} fb_regex_use;

const fb_expr *fb_regex_parse(fb_scanner source, fb_regex_use use);

/* Returns the rule for texts that the regular expression matches whole. */
uint32_t fb_regex_emit(fb_builder *b, fb_text source);

/* gbnf.c */

/* Returns the rule named root. */
uint32_t fb_gbnf_emit(fb_builder *b, fb_text source);
