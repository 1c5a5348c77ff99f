/* From automata over characters to machines over bytes. */
#pragma once

#include "grammar/dfa.h"

typedef enum {
    FB_SPELL_RAW,  /* UTF-8. */
    FB_SPELL_JSON, /* The inside of a JSON string, with its escapes. */
} fb_spelling;

uint32_t fb_spell_dfa(fb_builder *b, const fb_dfa *dfa, fb_spelling spelling, uint32_t next);

/* Keeps to texts of min to max characters. They are counted in the register, which must be zero. */
uint32_t fb_spell_counted(fb_builder *b, const fb_dfa *dfa, fb_spelling spelling, uint32_t min,
                          uint32_t max, uint32_t next);

uint32_t fb_spell_literal(fb_builder *b, fb_text text, fb_spelling spelling, uint32_t next);
