/* Following $ref inside one document. Nothing is ever fetched. */
#pragma once

#include "grammar/datum.h"

/* Starts zeroed but for the first four fields. */
typedef struct {
    fb_compiler *c;
    const fb_datum *root;
    bool ref_hides_siblings; /* As before draft 2019-09. */
    bool bare_ids;           /* `id` may stand for $id, as in draft 4. */
    bool indexed;
    fb_memo by_address;
} fb_references;

/* Returns what a $ref keyword points to. */
const fb_datum *fb_reference_follow(fb_references *r, const fb_datum *ref);
