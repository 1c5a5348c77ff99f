#include "model/relay.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "cluster/blocks.h"
#include "model/family.h"
#include "model/sampling.h"

#define HISTORY_TOKENS FB_PAGE_TOKENS /* More than any n-gram. */

/* A rank's shared span, or zeros. */
typedef struct {
    uint64_t key;
    int32_t first, count, exact_from, cached;
    fb_range missing; /* Earlier pages that the others lack. */
} offer;

struct fb_relay {
    const fb_model *model;
    fb_rank *rank;
    int32_t most_pages; /* Of a span. */
    uint8_t *list;      /* On the device: that many pages. */

    /* A helper's view of the prompt. It holds the pages below `held` of the one with this key. */
    uint64_t key;
    int32_t held;
    int32_t *tokens, *guest_pages, *guest_windows;

    /* The step. */
    offer offers[FB_MAX_RANKS];
    int32_t *offered_tokens; /* A row for each rank. */
    bool active;             /* In any group. */
    int32_t owner;           /* In this one, or -1. */
    const int32_t *pages, *windows;
    fb_prompt_block blocks[FB_BLOCKS_A_RANK * FB_MAX_RANKS];
    int32_t block_count;
    int32_t *new_pages;              /* Those that the span writes, by rank. */
    const int32_t *device_new_pages; /* The same. */
    fb_range new_of[FB_MAX_RANKS];
    fb_span *spans;

    fb_transfer messages[FB_MAX_MESSAGES];
    int32_t message_count;
};

static int32_t pages_of(int32_t positions)
{
    return FB_CEIL_DIV(positions, FB_PAGE_TOKENS);
}

int32_t fb_lent_rows(const fb_model_limits *limits)
{
    return limits->rows * 3 / 4 / FB_PAGE_TOKENS * FB_PAGE_TOKENS;
}

int32_t fb_guest_windows(const fb_model_limits *limits)
{
    return fb_lent_rows(limits) / FB_PAGE_TOKENS + FB_BLOCKS_A_RANK;
}

void fb_relay_widen(fb_model_limits *limits)
{
    limits->spans += FB_BLOCKS_A_RANK;
    limits->table_pages += FB_BLOCKS_A_RANK * pages_of(limits->positions);
}

fb_relay *fb_relay_create(const fb_model *model, size_t *staging_bytes)
{
    const fb_model_limits *limits = &model->limits;
    fb_relay *r = calloc(1, sizeof *r);
    int32_t pages = pages_of(limits->positions);

    if (!r)
        return NULL;
    r->model = model;
    r->rank = limits->rank;
    r->most_pages = r->rank->group.count * fb_lent_rows(limits) / FB_PAGE_TOKENS;
    r->list = model->backend->alloc(model->backend, r->most_pages * model->info.page_bytes);
    r->tokens = calloc(limits->positions, sizeof *r->tokens);
    r->guest_pages = calloc(pages, sizeof *r->guest_pages);
    r->guest_windows = calloc(pages, sizeof *r->guest_windows);
    r->offered_tokens = calloc((size_t)r->most_pages * FB_PAGE_TOKENS + HISTORY_TOKENS,
                               r->rank->count * sizeof *r->offered_tokens);
    r->new_pages = calloc(r->most_pages, sizeof *r->new_pages);
    r->spans = calloc(limits->spans, sizeof *r->spans);
    if (!r->tokens || !r->guest_pages || !r->guest_windows || !r->offered_tokens || !r->new_pages ||
        !r->spans) {
        fb_relay_free(r);
        return NULL;
    }
    for (int32_t page = 0; page < pages; page++)
        r->guest_pages[page] = limits->guest_page + page;
    *staging_bytes +=
        fb_staged_bytes(pages * sizeof(int32_t)) + fb_staged_bytes(r->most_pages * sizeof(int32_t));
    return r;
}

void fb_relay_free(fb_relay *r)
{
    if (!r)
        return;
    free(r->tokens);
    free(r->guest_pages);
    free(r->guest_windows);
    free(r->offered_tokens);
    free(r->new_pages);
    free(r->spans);
    free(r);
}

static void add_message(fb_relay *r, int32_t peer, bool incoming, uint8_t *data, size_t bytes)
{
    if (peer != r->rank->index && bytes > 0)
        r->messages[r->message_count++] = (fb_transfer){peer, incoming, data, bytes};
}

static void swap(fb_relay *r)
{
    fb_rank_swap(r->rank, r->messages, r->message_count);
    r->message_count = 0;
}

static void copy_slices(const fb_relay *r, fb_slices_op op)
{
    if (op.count > 0)
        r->model->backend->exchange->slices(r->model->backend, &op);
}

/* The start of a step. */

static offer offer_of(const fb_relay *r, const fb_span *span)
{
    int32_t held = span->shared == r->key ? r->held : 0;
    int32_t filled = FB_MAX(span->first, span->cached) / FB_PAGE_TOKENS;

    return (offer){span->shared,     span->first,  span->count,
                   span->exact_from, span->cached, {held, FB_MAX(filled - held, 0)}};
}

/* Finds the group's owner, and gives all the tokens of its span. False if no group has one. */
static bool agree(fb_relay *r, const fb_span *shared)
{
    fb_rank *rank = r->rank;
    size_t width = 0;

    r->offers[rank->index] = shared ? offer_of(r, shared) : (offer){0};
    r->owner = -1;
    if (!fb_rank_share(rank, r->offers, sizeof *r->offers))
        return false;
    for (int32_t other = 0; other < rank->count; other++) {
        if (r->offers[other].key)
            width = FB_MAX(width, (size_t)r->offers[other].count + HISTORY_TOKENS);
        if (r->offers[other].key && fb_range_has(rank->group, other))
            r->owner = other;
    }
    if (width == 0)
        return false;
    if (r->owner < 0)
        return fb_rank_share(rank, r->offered_tokens, width * sizeof *r->tokens);

    const offer *span = &r->offers[r->owner];
    int32_t from = FB_MAX(span->first - HISTORY_TOKENS, 0);
    int32_t *row = r->offered_tokens + r->owner * width;
    size_t bytes = (span->first + span->count - from) * sizeof *row;

    if (shared)
        memcpy(row, shared->tokens + from, bytes);
    if (!fb_rank_share(rank, r->offered_tokens, width * sizeof *row))
        return false;
    memcpy(r->tokens + from, row, bytes);
    r->key = span->key;
    r->held = FB_MAX(span->missing.first + span->missing.count,
                     (span->first + span->count) / FB_PAGE_TOKENS);
    return true;
}

static void send_missing_pages(fb_relay *r)
{
    const fb_rank *rank = r->rank;
    fb_range missing = r->owner < 0 ? (fb_range){0} : r->offers[r->owner].missing;
    const int32_t *pages =
        fb_upload_copy(r->model->backend, r->pages + missing.first, missing.count * sizeof *pages);
    bool owns = r->owner == rank->index;
    int32_t most = 0;

    for (int32_t other = 0; other < rank->count; other++)
        most = FB_MAX(most, r->offers[other].missing.count);
    for (int32_t done = 0; done < most; done += r->most_pages) {
        int32_t count = FB_MIN(FB_MAX(missing.count - done, 0), r->most_pages);
        fb_slices_op op = {count,
                           count ? pages + done : NULL,
                           fb_page_cache(r->model, 0),
                           r->model->info.page_bytes,
                           r->list,
                           !owns};

        if (owns)
            copy_slices(r, op);
        for (int32_t peer = rank->group.first; fb_range_has(rank->group, peer); peer++)
            if (owns || peer == r->owner)
                add_message(r, peer, !owns, r->list, count * op.slice_bytes);
        swap(r);
        if (!owns)
            copy_slices(r, op);
    }
}

static void deal_blocks(fb_relay *r)
{
    const offer *span = &r->offers[r->owner];
    fb_range group = r->rank->group;
    int32_t first = span->first / FB_PAGE_TOKENS, listed = 0;

    r->block_count = fb_cut_blocks((fb_range){first, pages_of(span->first + span->count) - first},
                                   group.count, r->blocks);
    for (fb_prompt_block *block = r->blocks; block < r->blocks + r->block_count; block++)
        block->rank = group.first + (r->owner - group.first + block->rank) % group.count;
    for (int32_t rank = group.first; fb_range_has(group, rank); rank++) {
        r->new_of[rank].first = listed;
        for (const fb_prompt_block *block = r->blocks; block < r->blocks + r->block_count; block++)
            for (int32_t page = block->pages.first; fb_range_has(block->pages, page); page++)
                if (block->rank == rank && page >= span->cached / FB_PAGE_TOKENS)
                    r->new_pages[listed++] = r->pages[page];
        r->new_of[rank].count = listed - r->new_of[rank].first;
    }
    r->device_new_pages =
        fb_upload_copy(r->model->backend, r->new_pages, listed * sizeof *r->new_pages);
}

static void add_own_blocks(fb_relay *r, int32_t *count)
{
    const offer *span = &r->offers[r->owner];
    int32_t window = r->model->limits.guest_window, assigned = 0;

    for (const fb_prompt_block *block = r->blocks; block < r->blocks + r->block_count; block++) {
        int32_t end_page = block->pages.first + block->pages.count;
        int32_t first = FB_MAX(block->pages.first * FB_PAGE_TOKENS, span->first);
        int32_t end = FB_MIN(end_page * FB_PAGE_TOKENS, span->first + span->count);

        if (block->rank != r->rank->index)
            continue;
        for (assigned = FB_MAX(assigned, block->pages.first - 1); assigned < end_page; assigned++)
            r->guest_windows[assigned] = window++;
        r->spans[(*count)++] = (fb_span){.tokens = r->tokens,
                                         .first = first,
                                         .count = end - first,
                                         .exact_from = span->exact_from,
                                         .cached = span->cached,
                                         .pages = r->pages,
                                         .window_pages = r->windows};
    }
}

const fb_span *fb_relay_begin(fb_relay *r, const fb_span *spans, int32_t *count)
{
    const fb_span *shared = NULL, *end = spans + *count;

    for (*count = 0; spans < end; spans++) {
        if (spans->shared)
            shared = spans;
        else
            r->spans[(*count)++] = *spans;
    }
    r->pages = shared ? shared->pages : r->guest_pages;
    r->windows = shared ? shared->window_pages : r->guest_windows;
    r->block_count = 0;
    r->active = agree(r, shared);
    if (r->active)
        send_missing_pages(r);
    if (r->active && r->owner >= 0) {
        deal_blocks(r);
        add_own_blocks(r, count);
    }
    return r->spans;
}

/* The layers, and the end. */

/* Sends a slice of a window page, if this rank is either end. */
static void pass_window(fb_relay *r, int32_t from, int32_t to, int32_t page, fb_cache windows,
                        size_t bytes)
{
    bool incoming = to == r->rank->index;

    if (incoming || from == r->rank->index)
        add_message(r, incoming ? from : to, incoming,
                    windows.base + r->windows[page] * windows.page_bytes, bytes);
}

void fb_relay_windows(fb_relay *r, fb_cache windows, size_t slice_bytes)
{
    if (!r->active)
        return;
    for (const fb_prompt_block *block = r->blocks + 1; block < r->blocks + r->block_count; block++)
        pass_window(r, block[-1].rank, block->rank, block->pages.first - 1, windows, slice_bytes);
    swap(r);
}

void fb_relay_entries(fb_relay *r, fb_cache entries, size_t slice_bytes)
{
    fb_range group = r->rank->group, mine = r->new_of[r->rank->index];
    fb_range last = r->new_of[group.first + group.count - 1];
    uint8_t *my_list = r->list + mine.first * slice_bytes;

    if (!r->active)
        return;
    if (r->owner < 0 || !r->device_new_pages) {
        swap(r);
        return;
    }
    copy_slices(r, (fb_slices_op){mine.count, r->device_new_pages + mine.first, entries,
                                  slice_bytes, my_list, false});
    for (int32_t peer = group.first; fb_range_has(group, peer); peer++) {
        add_message(r, peer, true, r->list + r->new_of[peer].first * slice_bytes,
                    r->new_of[peer].count * slice_bytes);
        add_message(r, peer, false, my_list, mine.count * slice_bytes);
    }
    swap(r);
    copy_slices(r, (fb_slices_op){last.first + last.count, r->device_new_pages, entries,
                                  slice_bytes, r->list, true});
}

/* The owner keeps the windows at the span's end, and may keep any from exact_from on. */
void fb_relay_end(fb_relay *r)
{
    if (!r->active)
        return;
    for (const fb_prompt_block *block = r->blocks; block < r->blocks + r->block_count; block++) {
        const offer *span = &r->offers[r->owner];
        int32_t kept = FB_MIN(span->exact_from, span->first + span->count - FB_PAGE_TOKENS);

        for (int32_t page = block->pages.first; fb_range_has(block->pages, page); page++)
            if (page >= kept / FB_PAGE_TOKENS)
                pass_window(r, block->rank, r->owner, page, fb_window_cache(r->model, 0),
                            r->model->info.window_page_bytes);
    }
    swap(r);
    r->active = false;
}
