/* A prefill worker's promise: the store has what another engine needs to resume a prompt. */
#pragma once

#include "engine/cache.h"
#include "engine/sequence.h"

/* Waits for the writes of the pages before the prompt's last token, and of the snapshot at their
 * end. Then asks the store for them, since it may have lost what the tiers wrote long ago, and
 * writes again what it lacks. False if some entry cannot be read even so. */
bool fb_hand_over(fb_cache_system *cache, const fb_sequence *sequence, int32_t prompt_count);
