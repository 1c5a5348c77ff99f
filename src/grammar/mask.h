/* Finding the tokens that a parser state allows. */
#pragma once

#include "grammar/chart.h"
#include "grammar/token_index.h"

/* Writes the whole mask, but for the end ids. *searches numbers the searches made on this chart,
 * and starts at zero. Returns how many trie nodes were tried: a measure of the cost. */
size_t fb_mask_fill(fb_chart *chart, fb_state *state, const fb_token_index *index,
                    uint32_t *searches, uint32_t *mask);
