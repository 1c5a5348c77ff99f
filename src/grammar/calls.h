/* The DSML block in which DeepSeek's models call tools. */
#pragma once

#include "grammar/value.h"

/* Rules for a block, from different points in its opening. */
typedef struct {
    uint32_t whole;        /* From the line breaks that may come before it. */
    uint32_t after_marker; /* After "<｜DSML｜". */
    uint32_t after_header; /* After "<｜DSML｜ calls>\n". */
} fb_calls_rules;

/* Sets *current to the tool being compiled. */
fb_calls_rules fb_calls_emit(fb_builder *b, fb_json_rules *json, const fb_constraint *constraint,
                             const fb_tool **current);
