/* Engram hashes classes of tokens: those that differ only in case, accents or spacing share one. */
#pragma once

#include "text/tokenizer.h"

/* Writes the class of each id below vocab_size to classes[vocab_size]. Classes are numbered in
 * order of first appearance. */
fb_status fb_token_classes(const fb_tokenizer *tokenizer, int32_t vocab_size, int32_t *classes,
                           int32_t *class_count, fb_error *err);
