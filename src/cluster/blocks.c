#include "cluster/blocks.h"

int32_t fb_cut_blocks(fb_range pages, int32_t ranks,
                      fb_prompt_block out[FB_BLOCKS_A_RANK * FB_MAX_RANKS])
{
    int32_t count = 0, first = pages.first, owner = 0;

    for (int32_t from_end = FB_BLOCKS_A_RANK * ranks - 1; from_end >= 0; from_end--) {
        int32_t round = from_end / ranks, turn = from_end % ranks;
        int32_t lane = round % 2 ? ranks - 1 - turn : turn;
        int32_t of_lane = (pages.count + ranks - 1 - lane) / ranks;
        int32_t size = (of_lane + FB_BLOCKS_A_RANK - 1 - round) / FB_BLOCKS_A_RANK;

        if (size == 0)
            continue;
        if (count == 0)
            owner = lane;
        out[count++] = (fb_prompt_block){(lane - owner + ranks) % ranks, {first, size}};
        first += size;
    }
    return count;
}
