/* The values of JSON Schema's `format`. */
#pragma once

#include "grammar/dfa.h"

typedef struct {
    const fb_dfa *dfa; /* Made once, and kept for the life of the process. */
    uint32_t max_length;
} fb_format;

/* Names that the standard does not define are annotations, and get a NULL automaton. */
fb_format fb_format_find(fb_compiler *c, fb_text name);
