#include "grammar/coverage.h"

#include "base/numbers.h"

typedef struct {
    fb_compiler *c;
    fb_references *references;
    fb_patterns *patterns;
} survey;

static void cover_own(const survey *s, const fb_datum *schema, fb_coverage *covered)
{
    const fb_datum *names =
        fb_datum_get(s->c, schema, covered->is_array ? "prefixItems" : "properties");
    const fb_datum *more =
        fb_datum_get(s->c, schema, covered->is_array ? "items" : "patternProperties");

    if (covered->is_array) {
        covered->items = FB_MAX(covered->items, names ? names->count : 0);
        covered->items =
            FB_MAX(covered->items, more && more->kind == FB_DATUM_ARRAY ? more->count : 0);
        return;
    }
    for (const fb_datum *member = names ? names->first : NULL; member; member = member->next)
        FB_PUSH(s->c, covered->names, member->key);
    for (const fb_datum *member = more ? more->first : NULL; member; member = member->next)
        covered->unmatched =
            fb_dfa_and(s->c, covered->unmatched,
                       fb_dfa_not(s->c, fb_patterns_find(s->c, s->patterns, member->key, false)));
}

/* Adds what the schemas applied to the same value evaluate, if that is the same for all values. */
static void cover_in_place(const survey *s, const fb_datum *schema, const fb_datum *asker,
                           fb_coverage *covered)
{
    static const char *const varying[] = {"anyOf", "oneOf", "if", "dependentSchemas", "contains"};
    const fb_datum *all = fb_datum_get(s->c, schema, "allOf"),
                   *ref = fb_datum_get(s->c, schema, "$ref");
    const fb_datum *items = covered->is_array ? fb_datum_get(s->c, schema, "items") : NULL;
    const fb_datum *same = fb_datum_find(s->c, schema, asker->key);

    cover_own(s, schema, covered);
    if (same && same != asker && same->kind != FB_DATUM_NULL)
        covered->everything = true;
    else if (!covered->is_array)
        covered->everything |= fb_datum_get(s->c, schema, "additionalProperties") != NULL;
    else if (items)
        covered->everything |=
            items->kind != FB_DATUM_ARRAY || fb_datum_get(s->c, schema, "additionalItems");
    for (size_t i = 0; i < FB_COUNT(varying) && !covered->everything; i++)
        if (fb_datum_get(s->c, schema, varying[i]))
            fb_refuse(s->c, "it cannot be enforced together with %s", varying[i]);
    fb_descend(s->c);
    fb_spend(s->c, 32);
    if (ref)
        cover_in_place(s, fb_reference_follow(s->references, ref), asker, covered);
    for (const fb_datum *part = all ? all->first : NULL; part; part = part->next)
        cover_in_place(s, part, asker, covered);
    fb_ascend(s->c);
}

fb_coverage fb_coverage_beside(fb_references *references, fb_patterns *patterns,
                               const fb_datum *keyword, bool is_array, bool in_place)
{
    const survey s = {references->c, references, patterns};
    fb_coverage covered = {.is_array = is_array, .unmatched = fb_dfa_anything()};

    if (in_place)
        cover_in_place(&s, keyword->parent, keyword, &covered);
    else
        cover_own(&s, keyword->parent, &covered);
    return covered;
}
