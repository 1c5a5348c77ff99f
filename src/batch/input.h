/* A batch's input file. */
#pragma once

#include "batch/lines.h"

/* Sets input->fd from input->path; close it even on failure. Refuses a file that is not UTF-8 text
 * from its start, or that is the output too. */
fb_status fb_input_open(fb_lines *input, const char *output, fb_error *err);
