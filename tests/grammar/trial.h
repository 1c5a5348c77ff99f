/* The reference for masks. */
#pragma once

#include "grammar/grammar.h"

/* Writes the mask that is found by trying each of `count` tokens in turn, and rolling it back. */
fb_status mask_by_trial(fb_matcher *matcher, int32_t count, uint32_t *mask, fb_error *err);

static inline bool mask_has(const uint32_t *mask, int32_t token)
{
    return mask[token / 32] >> token % 32 & 1;
}
