#include "engine/adjustments.h"

#include <stdlib.h>

#include "base/numbers.h"

static fb_adjustment *entry_of(fb_adjustments *list, int32_t token)
{
    uint32_t slot = ((uint32_t)token * 0x9E3779B9u >> 10) & list->slot_mask;

    while (list->slots[slot] && list->items[list->slots[slot] - 1].token != token)
        slot = (slot + 1) & list->slot_mask;
    if (!list->slots[slot]) {
        list->items[list->count++] = (fb_adjustment){.token = token};
        list->slots[slot] = list->count;
    }
    return &list->items[list->slots[slot] - 1];
}

bool fb_adjustments_init(fb_adjustments *list, const fb_request *request, int32_t max_tokens,
                         int32_t vocab_size)
{
    bool repetition = request->repetition_penalty != 1;
    bool penalized = repetition || request->presence_penalty || request->frequency_penalty;
    size_t prompt_count = repetition ? request->prompt_count : 0;
    size_t most = request->bias_count + prompt_count + (penalized ? max_tokens : 0);
    size_t capacity = FB_MIN(most, (size_t)vocab_size), slots = 1;

    *list = (fb_adjustments){.penalized = penalized};
    if (capacity == 0)
        return true;
    while (slots < 2 * capacity)
        slots *= 2;
    list->items = calloc(capacity, sizeof *list->items);
    list->slots = calloc(slots, sizeof *list->slots);
    list->slot_mask = slots - 1;
    if (!list->items || !list->slots)
        return false;
    for (size_t i = 0; i < request->bias_count; i++)
        entry_of(list, request->biases[i].token)->bias += request->biases[i].bias;
    for (size_t i = 0; i < prompt_count; i++)
        entry_of(list, request->prompt[i])->in_prompt = true;
    return true;
}

void fb_adjustments_destroy(fb_adjustments *list)
{
    free(list->items);
    free(list->slots);
}

void fb_adjustments_count(fb_adjustments *list, int32_t generated_token)
{
    if (list->penalized)
        entry_of(list, generated_token)->generated++;
}
