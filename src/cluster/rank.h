/* One rank, and all the ways in which it talks to the others.
 *
 * Near ranks reach each other's device memory, and write there directly. The others send messages
 * over a wire. Every rank makes the same calls in the same order. After a failure, which the team
 * keeps, the calls do nothing and return false.
 */
#pragma once

#include "backend/backend.h"
#include "cluster/team.h"

typedef struct {
    int32_t first, count;
} fb_range;

static inline bool fb_range_has(fb_range range, int32_t index)
{
    return index >= range.first && index < range.first + range.count;
}

/* Part `index` of `total` things that are cut into `parts` as evenly as can be. */
static inline fb_range fb_range_part(int32_t total, int32_t parts, int32_t index)
{
    int32_t first = index * total / parts;

    return (fb_range){first, (index + 1) * total / parts - first};
}

typedef struct fb_rank {
    /* All that it takes to size a rank's memory. */
    int32_t index, count;
    fb_range machine, near; /* Both include this rank. */
    int32_t spare_experts;  /* Slots a layer for copies of other ranks' experts. */
    fb_range group;         /* The ranks that share a long prompt with it. */

    fb_team *team;              /* NULL for a rank that is only measured. */
    struct fb_rank *neighbours; /* The machine's ranks, in order. */
    fb_backend *backend;
    fb_wire *host_wire;   /* To other machines. */
    fb_wire *device_wire; /* To all ranks that are not near. */

    /* What its neighbours read during a call. */
    const uint8_t *table;
    void *addresses[FB_MAX_RANKS];
    const fb_transfer *messages;
    int32_t message_count;

    fb_meet_op meet;
} fb_rank;

/* Once the back ends are open: finds the near ranks' flags, and opens a GPU's wire. */
fb_status fb_rank_connect(fb_rank *rank, fb_error *err);
void fb_rank_disconnect(fb_rank *rank);

/* In host memory, at once: `table` has a row for each rank. Each fills in its own, and gets the
 * others'. The memory must outlive a failure, since a neighbour may still be reading it. */
bool fb_rank_share(fb_rank *rank, void *table, size_t row_bytes);

/* The same for one address each. Only those of the machine's own ranks mean anything. */
bool fb_rank_share_address(fb_rank *rank, void *mine, void *all[FB_MAX_RANKS]);

/* In the order of the device's queue. `send` tells the near ranks that what was written to them is
 * complete, and posts messages to the others. Operations queued after `receive` see what every rank
 * sent. Those queued in between overlap with the exchange. */
bool fb_rank_send(fb_rank *rank, const fb_transfer *messages, int32_t count);
bool fb_rank_receive(fb_rank *rank);

/* Both at once, with messages to any other rank. The list must outlive a failure. */
bool fb_rank_swap(fb_rank *rank, const fb_transfer *messages, int32_t count);

/* Waits for a wire's messages. Returns the peer that was not on time, or -1. `team` may be NULL;
 * otherwise its failure ends the wait. */
int32_t fb_wire_wait(fb_wire *wire, double seconds, fb_team *team);
