/* Writes JSON straight into a buffer. A stream writes an event for each token, and with
 * log-probabilities that has hundreds of values: too many to build a tree of them each time. */
#pragma once

#include "text/utf8.h"

/* Appends the pattern, in which ' stands for " and these take an argument:
 *
 *   %s  const char *: a string, or null    %d  int        %b  bool
 *   %t  fb_text: a string                  %l  int64_t    %f  float: a log-probability
 *   %r  const char *: copied as it is      %,  size_t: a comma, unless it is zero
 *
 * Bytes that are not UTF-8 become U+FFFD. Running out of memory shows in out->failed. */
void fb_emit(fb_buffer *out, const char *pattern, ...);

void fb_emit_ids(fb_buffer *out, const int32_t *ids, size_t count); /* As an array. */
