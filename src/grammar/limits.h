/* The limits of constraints. docs/structured-output.md states them for users. */
#pragma once

enum {
    /* Compiling */
    FB_MAX_SOURCE_BYTES = 4 << 20, /* All the text of one constraint. */
    FB_MAX_NESTING = 256,          /* Of JSON, of groups, and of schemas applied to one value. */
    FB_MAX_REPEAT = 1000000,       /* The counts in {n,m}. */
    FB_MAX_DFA_STATES = 50000,     /* For one pattern or number, or several combined. */
    FB_MAX_CASES = 4096,           /* The alternatives that one value's schema comes to. */
    FB_MAX_WITNESSES = 4,          /* Demands that some key or item exist, on one value. */
    FB_MAX_DECIMAL_PLACES = 400,   /* Of a number in a schema, on each side of the point. */
    FB_MAX_COMPILE_WORK = 1 << 26, /* Steps of a few nanoseconds. Four bytes count as one. */

    /* Matching */
    FB_MAX_STEP_WORK = 1 << 22, /* Parser items visited for one mask or one token. */
    FB_MAX_CHART_BYTES = 64 << 20,
    FB_MAX_TOKEN_BYTES = 1024,

    /* JSON output */
    FB_MAX_INDENT = 32,
};
