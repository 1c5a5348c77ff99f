/* Balanced context parallelism: how a run of a prompt's pages is dealt to ranks. Plain logic. */
#pragma once

#include "cluster/rank.h"

#define FB_BLOCKS_A_RANK 4

typedef struct {
    int32_t rank; /* Counted from the prompt's owner, which has the first block. */
    fb_range pages;
} fb_prompt_block;

/* Cuts the pages into blocks, in order, and returns how many. A row costs more the later it is: it
 * scores more entries, and near the end goes through more of the decoder. So blocks are dealt from
 * the last, to and fro. The ranks' pages differ by at most one. */
int32_t fb_cut_blocks(fb_range pages, int32_t ranks,
                      fb_prompt_block out[FB_BLOCKS_A_RANK * FB_MAX_RANKS]);
