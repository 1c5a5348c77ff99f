/* Which keys or items the keywords beside additionalProperties, items and their like deal with. */
#pragma once

#include "grammar/dfa.h"
#include "grammar/reference.h"

typedef struct {
    bool is_array, everything;
    uint32_t items;
    fb_texts names;
    const fb_dfa *unmatched; /* The keys that no pattern matches. */
} fb_coverage;

/* With `in_place`, as the unevaluated keywords ask, looks through allOf and $ref too. */
fb_coverage fb_coverage_beside(fb_references *references, fb_patterns *patterns,
                               const fb_datum *keyword, bool is_array, bool in_place);
