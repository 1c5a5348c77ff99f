/* The inside of a grammar. */
#pragma once

#include <stdatomic.h>

#include "grammar/machine.h"

struct fb_grammar {
    atomic_size_t references;
    fb_machine machine;
    /* Where matching starts: */
    uint32_t content;      /* Meaningless if free_content. */
    uint32_t after_marker; /* As in fb_calls_rules. Meaningless without tools. */
    uint32_t after_header;
    bool free_content, has_tools;
};
