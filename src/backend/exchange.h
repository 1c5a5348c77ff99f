/* What ranks need of a back end, beside a model's operations.
 *
 * A row travels to a rank as a letter: an envelope, then the row's FB_Q8 items. What each of its
 * experts makes of it comes back as a term, a row of FB_BF16. Addresses may be another rank's, if
 * the two devices reach each other's memory.
 */
#pragma once

#include "backend/ops.h"
#include "finback.h"

#define FB_MAX_TOP 8

typedef struct {
    int32_t slots[FB_MAX_TOP];  /* By choice: the expert among the receiver's, or -1. */
    int32_t places[FB_MAX_TOP]; /* Which row of the reply its term takes. */
    float weights[FB_MAX_TOP];
    int32_t source;
    float scale; /* The row's, on a GPU. */
    int32_t padding[6];
} fb_envelope;

FB_INLINE size_t fb_letter_bytes(fb_tensor rows)
{
    return sizeof(fb_envelope) + (size_t)rows.cols * rows.item_bytes;
}

/* A rank, and a slot or a place there. */
FB_INLINE int32_t fb_address(int32_t rank, int32_t index)
{
    return rank << 24 | index;
}

FB_INLINE int32_t fb_address_rank(int32_t address)
{
    return address >> 24;
}

FB_INLINE int32_t fb_address_index(int32_t address)
{
    return address & 0xFFFFFF;
}

/* An expert's rows are dealt to this many tickets, each the address of one of its copies. */
#define FB_TICKETS 64

/* Row `serial` of all ranks' rows. The odd factor keeps neighbours apart. */
FB_INLINE int32_t fb_ticket(const int32_t *tickets, int32_t expert, int32_t serial)
{
    return tickets[expert * FB_TICKETS + (uint32_t)serial * 37 % FB_TICKETS];
}

typedef struct {
    int32_t letters, terms;
} fb_traffic;

/* Writes each row once to every rank that has one of its experts.
 *
 * Row i is letter i of to[rank], and a term's place is i * (top + 1) + choice; a rank that does not
 * need the row gets only its envelope. To a `packed` rank go only the letters that it needs, in any
 * order, with places from 0 on; both are counted in traffic[rank], which starts zeroed. */
typedef struct {
    int32_t rows, top, source, ranks;
    int32_t first_serial;
    fb_tensor in;              /* FB_Q8 */
    fb_tensor chosen, weights; /* As fb_moe_op leaves them. */
    const int32_t *tickets;
    uint8_t *to[FB_MAX_RANKS];
    uint64_t packed; /* A bit a rank. */
    fb_traffic *traffic;
    int32_t *places; /* [rows * top], written: the address of each term. */
} fb_dispatch_op;

/* Runs the experts that letters ask for, with the bits that fb_moe_op gives. */
typedef struct {
    int32_t count, top;
    const uint8_t *letters;
    const fb_experts *experts;
    fb_tensor terms; /* FB_BF16 [dim]; letter i has the rows from i * (top + 1) on, by choice. */
} fb_serve_op;

/* Copies the terms that were served to their places in to[source]. */
typedef struct {
    fb_serve_op served;
    uint8_t *to[FB_MAX_RANKS];
} fb_combine_op;

/* Copies terms from the replies of the ranks whose `from` is not NULL to their rows. */
typedef struct {
    int32_t rows, top;
    const int32_t *places;
    const uint8_t *from[FB_MAX_RANKS];
    fb_tensor out; /* FB_BF16 [(top + 1) * dim] */
} fb_collect_op;

/* Copies one slice of some pages to a dense list, or back. Its size is a multiple of 16. */
typedef struct {
    int32_t count;
    const int32_t *pages;
    fb_cache cache;
    size_t slice_bytes;
    uint8_t *list;
    bool to_pages;
} fb_slices_op;

/* Where the queues of ranks that share memory meet. Each has a flag for every rank. */
typedef struct {
    int32_t rank, first, count; /* This rank, and the range of those that meet. */
    uint32_t meeting;           /* Counts up from 1. */
    uint32_t *flags[FB_MAX_RANKS];
    double timeout_seconds;
} fb_meet_op;

typedef struct {
    void *data;
    size_t bytes;
} fb_region;

#define FB_EXPERT_REGIONS 6

struct fb_backend;

/* All but the last two are queued. */
typedef struct {
    /* Writes only the operation's `chosen` and `weights`, and adds each choice to load[expert]. */
    void (*route)(struct fb_backend *, const fb_moe_op *, int32_t experts, uint32_t *load);
    void (*dispatch)(struct fb_backend *, const fb_dispatch_op *);
    void (*serve)(struct fb_backend *, const fb_serve_op *);
    void (*combine)(struct fb_backend *, const fb_combine_op *);
    void (*collect)(struct fb_backend *, const fb_collect_op *);
    void (*slices)(struct fb_backend *, const fb_slices_op *);

    /* Between any two of the device's memory, a peer's, and what `alloc_host` gave. */
    void (*copy)(struct fb_backend *, void *to, const void *from, size_t bytes);

    /* NULL where operations run at once. `await` holds the queue until all ranks' queues have
     * passed `arrive`. If that takes too long, `finish` fails and names the rank. */
    void (*arrive)(struct fb_backend *, const fb_meet_op *);
    void (*await)(struct fb_backend *, const fb_meet_op *);

    /* Waits for the queue. Unlike `finish`, it leaves staged memory alone. */
    void (*drain)(struct fb_backend *);

    /* The memory that holds a slot's expert. Copied to a spare slot's, it makes that the same
     * expert. Returns how many regions there are, or 0 for an expert that cannot be copied. */
    int32_t (*expert_regions)(const fb_experts *, int32_t slot, fb_region out[FB_EXPERT_REGIONS]);
} fb_exchange_ops;

/* ---- Between ranks that do not share memory ---- */

typedef struct {
    int32_t peer;
    bool incoming;
    void *data;
    size_t bytes; /* Not 0. */
} fb_transfer;

#define FB_MAX_MESSAGES (4 * FB_MAX_RANKS)

/* One rank's end. The messages between two ranks pair up in order, and have equal sizes. */
typedef struct fb_wire fb_wire;
struct fb_wire {
    /* Starts them. The list is copied; the memory is the wire's until they have arrived. */
    void (*post)(fb_wire *, const fb_transfer *, int32_t count);
    /* A peer whose message is still under way, or -1. A wire that holds up a device's queue until
     * they have arrived says -1 at once. */
    int32_t (*pending)(fb_wire *);
    void (*close)(fb_wire *);
};
