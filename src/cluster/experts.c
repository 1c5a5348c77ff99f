/* Layers take turns. One step reads a layer's load, and the next revises its placement while the
 * device works. The moves and the new tickets follow that step in the queue, so no row can meet an
 * expert that is half there, and a step never waits for more than one expert a rank.
 */
#include "cluster/experts.h"

#include <stdlib.h>
#include <string.h>

static size_t ticket_bytes(int32_t experts)
{
    return (size_t)experts * FB_TICKETS * sizeof(int32_t);
}

bool fb_expert_share_init(fb_expert_share *share, fb_rank *rank, fb_backend *backend,
                          int32_t layers, int32_t most_experts)
{
    size_t bytes = most_experts * sizeof(uint32_t);

    *share = (fb_expert_share){.rank = rank, .backend = backend, .most_experts = most_experts};
    share->layers = calloc(layers, sizeof *share->layers);
    share->loads = calloc(2 * (size_t)rank->count, bytes);
    if (!share->layers || !share->loads)
        return false;
    share->layer_count = layers;
    if (!rank->team)
        return true;
    share->counted = backend->alloc_host(backend, bytes);
    share->dealt = backend->alloc_host(backend, ticket_bytes(most_experts));
    share->zeros = backend->alloc_host(backend, bytes);
    if (share->zeros)
        memset(share->zeros, 0, bytes);
    return share->zeros;
}

static void upload_tickets(fb_expert_share *share, const fb_expert_layer *layer)
{
    fb_placement_deal(&layer->placement, share->dealt);
    share->backend->exchange->copy(share->backend, layer->tickets, share->dealt,
                                   ticket_bytes(layer->placement.experts));
}

static void clear_load(fb_expert_share *share, fb_expert_layer *layer)
{
    share->backend->exchange->copy(share->backend, layer->load, share->zeros,
                                   layer->placement.experts * sizeof *layer->load);
    layer->passes = 0;
}

bool fb_expert_share_add(fb_expert_share *share, int32_t index, int32_t experts, int32_t top)
{
    fb_expert_layer *layer = &share->layers[index];
    fb_backend *backend = share->backend;

    layer->top = top;
    layer->tickets = backend->alloc(backend, ticket_bytes(experts));
    layer->load = backend->alloc(backend, experts * sizeof *layer->load);
    if (!fb_placement_init(&layer->placement, experts, share->rank->count,
                           share->rank->spare_experts))
        return false;
    if (share->rank->team) {
        upload_tickets(share, layer);
        clear_load(share, layer);
        backend->exchange->drain(backend);
    }
    return true;
}

void fb_expert_share_destroy(fb_expert_share *share)
{
    for (int32_t i = 0; i < share->layer_count; i++)
        fb_placement_destroy(&share->layers[i].placement);
    free(share->layers);
    free(share->loads);
}

/* Gives the placement all ranks' load. */
static bool pool_load(fb_expert_share *share, fb_expert_layer *layer)
{
    fb_placement *placement = &layer->placement;
    size_t experts = placement->experts;
    uint32_t *mine = share->loads + 2 * experts * share->rank->index;
    fb_range home = fb_home_experts(placement, share->rank->index);
    fb_region regions[FB_EXPERT_REGIONS];

    memcpy(mine, share->counted, experts * sizeof *mine);
    for (int32_t slot = 0; slot < home.count; slot++)
        mine[experts + home.first + slot] =
            share->backend->exchange->expert_regions(layer->experts, slot, regions) == 0;
    if (!fb_rank_share(share->rank, share->loads, 2 * experts * sizeof *mine))
        return false;
    for (int32_t expert = 0; expert < placement->experts; expert++) {
        uint64_t pairs = 0;

        for (int32_t rank = 0; rank < placement->ranks; rank++)
            pairs += share->loads[2 * experts * rank + expert];
        placement->load[expert] = (float)pairs / (float)share->turn_passes;
        placement->fixed[expert] =
            share->loads[(2 * fb_home_rank(placement, expert) + 1) * experts + expert];
    }
    return true;
}

static void revise(fb_expert_share *share, fb_expert_layer *layer)
{
    fb_move moves[FB_MAX_RANKS] = {0};
    /* A move is a small part only of a long step. */
    bool is_long = share->layers[0].pairs >= FB_LEAST_BALANCED_LOAD * share->rank->count;
    int32_t move_count = fb_placement_revise(&layer->placement, is_long ? moves : NULL), count = 0;

    for (const fb_move *move = moves; move < moves + move_count; move++) {
        bool incoming = move->to == share->rank->index;
        fb_region regions[FB_EXPERT_REGIONS];

        if (!incoming && move->from != share->rank->index)
            continue;

        int32_t region_count = share->backend->exchange->expert_regions(
            layer->experts, incoming ? move->to_slot : move->from_slot, regions);

        for (int32_t i = 0; i < region_count; i++)
            share->messages[count++] = (fb_transfer){incoming ? move->from : move->to, incoming,
                                                     regions[i].data, regions[i].bytes};
    }
    if (move_count > 0)
        fb_rank_swap(share->rank, share->messages, count);
    share->moves += move_count;
    upload_tickets(share, layer);
}

void fb_expert_share_tend(fb_expert_share *share)
{
    fb_expert_layer *layer = &share->layers[share->turn];

    if (share->turn_passes > 0 && pool_load(share, layer))
        revise(share, layer);
    share->turn = (share->turn + 1) % share->layer_count;
    layer = &share->layers[share->turn];
    share->turn_passes = layer->placement.spares > 0 ? layer->passes : 0;
    if (share->turn_passes == 0)
        return;
    share->backend->exchange->copy(share->backend, share->counted, layer->load,
                                   layer->placement.experts * sizeof *layer->load);
    clear_load(share, layer);
}
